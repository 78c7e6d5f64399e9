"""How few pieces CA paging leaves a mapping in, beside THP and ideal paging.

It maps 512 MiB in a 2 GiB guest, with ascending and then random faults. It also gives the share of
free memory in extents of 128 MiB or more after the program exits.
"""

import re

from host.arch import ARCHES, Arch
from host.guest import Machine, boot
from host.layouts import MIB, sections

from . import CA_PAGING, header, output_of, row
from .page import headline

SYSTEMS = {"THP": "", "CA paging": CA_PAGING}
FILL = "extents {} 512"
# Between the runs, something lasting is left in memory, as on a machine in use.
AGEING = "for i in $(seq 10); do {}; head -c 16M /dev/zero >file$i; sleep 9999 & done"
CASES = {
    "fresh": "{}",
    "two at once": "{0} & {0}; wait",
    **{f"hog {share}%": f"fragment -h {share} {{}}" for share in (10, 30, 50)},
    "ten runs": AGEING,
}


def measure(arch: Arch, setting: str, case: str) -> dict[str, str]:
    runs = (
        f"echo == {order}; {case.format(FILL.format(order))}" for order in ("ascending", "random")
    )
    script = "\n".join([setting, *runs, "echo == free; extents"])
    machine = Machine(arch, policy=False, timeout=900)
    return sections(output_of(boot(machine, ["sh", "-ec", script])))


def worst(lines: str) -> tuple[int, int]:
    """The pieces, and the fewest possible, of the run that is furthest from ideal."""
    pairs = [(int(got), int(ideal)) for got, ideal in map(str.split, lines.splitlines())]
    return max(pairs, key=lambda pair: pair[0] / pair[1])


def main() -> None:
    """The series' own kernel is the THP baseline too, with all of its features off."""
    header(
        ["guest", "memory", "system", "ascending faults (ideal)", "random (ideal)"]
        + ["free after exit, in extents of 128 MiB or more", "the largest"]
    )
    ratios = []
    for arch in ARCHES.values():
        for title, case in CASES.items():
            for system, setting in SYSTEMS.items():
                found = measure(arch, setting, case)
                pairs = [worst(found[order]) for order in ("ascending", "random")]
                ranges = re.findall(r"(\w+)-(\w+)", found["free"])
                free = [(int(end, 16) - int(start, 16)) // MIB for start, end in ranges]
                large = sum(size for size in free if size >= 128) / sum(free)
                cells = (f"{got} ({ideal})" for got, ideal in pairs)
                row(arch.name, title, system, *cells, f"{large:.0%}", f"{max(free)} MiB")
                if setting and "hog" in title:
                    ratios += [got / ideal for got, ideal in pairs]
    headline("hog", max(ratios))
