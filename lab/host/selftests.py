"""The kernel's own mm selftests, built from the same source, on a kernel with the series."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from . import source
from .arch import ARM64
from .cache import ROOT, cached, install, run, say
from .guest import Machine, Outcome, boot
from .kernels import BUILD_PACKAGES, make
from .rootfs import rootfs


@dataclass(frozen=True)
class Suite:
    command: str
    quick: bool = False
    # Whether it makes so many system calls that lockdep would keep it going for an hour.
    chatty: bool = False
    # Linked with these files of its folder, beside its own.
    extra: tuple[str, ...] = ()

    @property
    def program(self) -> str:
        return self.command.split()[0]


SUITES = [
    Suite("mkdirty", quick=True),
    Suite("madv_populate", quick=True),
    Suite("gup_longterm", quick=True),
    Suite("ksm_functional_tests", quick=True),
    Suite("cow"),
    Suite("mremap_test"),
    Suite("mremap_dontunmap", quick=True),
    Suite("khugepaged all:anon"),
    Suite("split_huge_page_test", chatty=True),
    Suite("uffd-unit-tests", extra=("uffd-common.c",)),
    Suite("uffd-stress anon 20 2", extra=("uffd-common.c",)),
    Suite("migration"),
    Suite("pagemap_ioctl", chatty=True),
    Suite("transhuge-stress -d 10"),
]
# Each line is a suite and the fewest of its cases that must pass. A skip is not a pass.
REQUIRED = ROOT / "lab/selftests.txt"
PASSED = re.compile(r"^ok \d+ (?!.*# SKIP)|\.\.\. done$|\[32mOK|^bounces: ")
FAILED = re.compile(r"^not ok |^Bail out|\.\.\. failed|\[31m")


def build() -> Path:
    tree = source.pristine()

    def compile_all(folder: Path) -> None:
        say("building the kernel's mm selftests")
        install(*BUILD_PACKAGES, *ARM64.packages)
        objects, sysroot = folder / "objects", rootfs(ARM64) / "tree/usr"
        objects.mkdir()
        (folder / "selftests").mkdir()
        make(ARM64, tree, objects, "headers")
        # It would say that liburing is there, and the lab's kernels have no io_uring.
        (objects / "usr/include/local_config.h").touch()
        for suite in SUITES:
            run(
                *(f"{ARM64.prefix}gcc", "-O2", "-w", "-D_GNU_SOURCE=", "-pthread", f"-I{tree}"),
                *("-isystem", objects / "usr/include", "-isystem", tree / "tools/include/uapi"),
                *("-I..", "-idirafter", sysroot / "include"),
                *(f"-o{folder}/selftests/{suite.program}", f"{suite.program}.c", *suite.extra),
                *("vm_util.c", "thp_settings.c", "-lm"),
                sysroot / "lib/aarch64-linux-gnu/libnuma.so.1",
                cwd=tree / "tools/testing/selftests/mm",
            )

    programs = [suite.program for suite in SUITES]
    return cached("selftests", [tree.name, *programs], compile_all) / "selftests"


def run_suites(
    kernel: str, suites: list[Suite], setting: str = ""
) -> tuple[Outcome, dict[str, Counter[str]]]:
    """For each suite: its exit status, and how many cases passed and failed, and groups folded."""
    script = """
        cd selftests
        coalesce=/sys/kernel/mm/coalesce
        usual=$(cat $coalesce/tlb_entries 2>/dev/null)
        echo 64 >/proc/sys/vm/nr_hugepages
        folds() { awk '/^coalesce_fold/ { n += $2 } END { print n + 0 }' /proc/vmstat; }
        for suite; do
            # One case wants a huge fault in a 2 MiB mapping, which the size policy refuses.
            case $suite in khugepaged*) entries=0 ;; *) entries=$usual ;; esac
            [ ! -d $coalesce ] || echo $entries >$coalesce/tlb_entries
            before=$(folds)
            echo "@@ $suite"
            ./$suite 2>&1
            printf '\\n@@@ %s %s\\n' $? $(($(folds) - before))
        done"""
    # With fewer than three CPUs, the migration suite skips every case.
    machine = Machine(kernel=kernel, cpus=3, nodes=2, swap=1 << 30, timeout=3600)
    outcome = boot(
        machine, ["sh", "-c", setting + script, "sh", *(s.command for s in suites)], [build()]
    )
    results: dict[str, Counter[str]] = {}
    current: Counter[str] = Counter()
    for line in outcome.stdout.decode(errors="replace").splitlines():
        if line.startswith("@@ "):
            current = results[line.split()[1]] = Counter()
        elif line.startswith("@@@ "):
            current["status"], current["folds"] = map(int, line.split()[1:])
        else:
            current["passed"] += bool(PASSED.search(line))
            current["failed"] += bool(FAILED.search(line))
    return outcome, results
