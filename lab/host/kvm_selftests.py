"""The kernel's own KVM selftests, built from the same source."""

import os
import re
import shutil
from pathlib import Path

from . import source
from .arch import ARM64
from .cache import cached, install, run, say
from .guest import Machine, Outcome, boot
from .kernels import BUILD_PACKAGES, make

# Guest mode 3 has 48 address bits and 4 KiB pages. With 126M, the memory starts on a 32 MiB
# boundary in the guest, so that it can fold.
COMMANDS = [
    "kvm_page_table_test -m 3 -b 126M -s anonymous_thp -v 2",
    "kvm_page_table_test -m 3 -b 64M -s anonymous_hugetlb_32mb",
    "dirty_log_test -m 3 -i 4",
    "access_tracking_perf_test -m 3 -b 126M -s anonymous_thp",
    "demand_paging_test -m 3 -b 126M -s anonymous_thp",
    "demand_paging_test -m 3 -b 4M -u MISSING",
    "memslot_modification_stress_test -m 3 -b 128M -i 10",
]
# Under QEMU it stops at a userfaultfd case, on the stock kernel too.
FAILS_ANYWAY = "aarch64/page_fault_test -m 3"
COMMANDS.append(FAILS_ANYWAY)


def build() -> Path:
    tree = source.pristine()
    programs = sorted({command.split()[0] for command in COMMANDS})

    def compile_all(folder: Path) -> None:
        say("building the kernel's KVM selftests")
        install(*BUILD_PACKAGES, *ARM64.packages)
        objects = folder / "objects"
        (objects / "tools").mkdir(parents=True)
        make(ARM64, tree, objects, "headers")
        run(
            *("make", f"-j{len(os.sched_getaffinity(0))}", "ARCH=arm64", f"abs_objdir={objects}"),
            f"KHDR_INCLUDES=-isystem {objects}/usr/include",
            *(f"CROSS_COMPILE={ARM64.prefix}", f"OUTPUT={objects}"),
            *(objects / program for program in programs),
            cwd=tree / "tools/testing/selftests/kvm",
        )
        for program in programs:
            (folder / "kvm" / program).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(objects / program, folder / "kvm" / program)
        shutil.rmtree(objects)

    return cached("kvm-selftests", [tree.name, *programs], compile_all) / "kvm"


def run_all(kernel: str) -> tuple[Outcome, dict[str, int], int]:
    """Each command's exit status, of which 4 is a skip, and the stage-2 groups that folded."""
    script = """
        echo 4 >/sys/kernel/mm/hugepages/hugepages-32768kB/nr_hugepages
        for command; do kvm/$command >&2; echo "$? $command"; done
        awk '/^coalesce_fold_stage2/ { n = $2 } END { print "folds", n + 0 }' /proc/vmstat"""
    machine = Machine(kernel=kernel, memory=3 << 30, timeout=1800)
    outcome = boot(machine, ["sh", "-c", script, "sh", *COMMANDS], [build()])
    text = outcome.stdout.decode()
    statuses = {name: int(status) for status, name in re.findall(r"(?m)^(\d+) (.*)", text)}
    return outcome, statuses, sum(map(int, re.findall(r"folds (\d+)", text)))
