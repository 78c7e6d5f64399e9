"""Kernel instructions for each anonymous fault, counted by a QEMU plugin.

They are counted on one CPU, apart from clearing the page. The 2 MiB ratios come from only 768
faults, and vary by about 3% between builds.
"""

import bisect
import os
import struct
import tempfile
from collections import Counter
from dataclasses import dataclass

from host.arch import ARM64
from host.guest import Machine, boot
from host.kernels import kernel
from host.tracing import plugin

from . import CA_PAGING, THP, header, output_of, row

CLEARING = {"clear_page", "folio_zero_user", "clear_subpage", "__cond_resched", "rcu_all_qs"}
# The arguments of the guest's `faults`, and how many groups each makes.
SMALL, SCATTERED, HUGE = "64 4 ascending", "64 4 random", "1536 2048 ascending"
GROUPS = {SMALL: 1024, SCATTERED: 1024, HUGE: 48}
NO_THP = f"echo never >{THP}/enabled"


@dataclass
class Cost:
    faults: int
    zone_locks: int
    invalidations: int
    by_function: Counter[str]

    @property
    def instructions(self) -> int:
        return sum(n for name, n in self.by_function.items() if name not in CLEARING)


def measure(flavour: str, setting: str, arguments: str, switched_on: bool = True) -> Cost:
    built = kernel(ARM64, flavour)
    lines = (built / "System.map").read_text().splitlines()
    symbols = sorted((int(a, 16), name) for a, kind, name in map(str.split, lines) if kind in "tT")
    address_of, image = {name: at for at, name in symbols}, (built / "image").read_bytes()
    with tempfile.NamedTemporaryFile("r") as log:
        options = f"{plugin('counter')},toggle={address_of['__arm64_sys_getpgid']},log={log.name}"
        # With icount the timer ticks by instructions, so that its work is a fixed, small share.
        extra = ("-plugin", options, "-icount", "shift=0,sleep=off")
        machine = Machine(kernel=flavour, cpus=1, policy=switched_on, qemu_arguments=extra)
        output = output_of(boot(machine, ["sh", "-ec", f"{setting}\nfaults {arguments}"]))
        blocks = log.read().split("\n\n")[-2].splitlines()
    faults, zone_locks = map(int, output.split())
    cost = Cost(faults, zone_locks, 0, Counter())
    for address, length, runs in (map(int, line.split()) for line in blocks):
        cost.by_function[symbols[bisect.bisect(symbols, (address, "~")) - 1][1]] += length * runs
        offset = address - address_of["_text"]
        if 0 <= offset < len(image):
            words = struct.unpack_from(f"<{length}I", image, offset)
            cost.invalidations += runs * sum(word & 0xFFF8E000 == 0xD5088000 for word in words)
    if os.environ.get("PROFILE"):
        print(*(f"{n / faults:8.1f} {name}\n" for name, n in cost.by_function.most_common(30)))
    return cost


def main() -> None:
    header(
        ["faults", "kernel", "instructions a fault", "for each 4 KiB or 2 MiB touched"]
        + ["against stock", "placement's zone locks a group", "TLB invalidations a group"]
    )
    for title, arguments in (("4 KiB", SMALL), ("4 KiB, random", SCATTERED), ("2 MiB", HUGE)):
        huge, groups = arguments == HUGE, GROUPS[arguments]
        setting = "" if huge else NO_THP
        costs = {
            "stock": measure("stock", setting, arguments),
            "pagefit, switched off": measure("pagefit", setting, arguments, switched_on=False),
            "pagefit": measure("pagefit", "", arguments),
            "CA paging": measure(
                "pagefit", f"{setting}\n{CA_PAGING}", arguments, switched_on=False
            ),
        }
        if not huge:
            mthp = f"{NO_THP}; echo always >{THP}/hugepages-64kB/enabled"
            costs["stock, 64 KiB mTHP"] = measure("stock", mthp, arguments)
        for name, cost in costs.items():
            row(
                title if name == "stock" else "",
                name,
                f"{cost.instructions / cost.faults:.0f}",
                f"{cost.instructions / groups / 16:.0f}",
                f"{cost.instructions / costs['stock'].instructions:.3f}×",
                f"{cost.zone_locks / groups:.1f}",
                f"{cost.invalidations / groups:.1f}",
            )
