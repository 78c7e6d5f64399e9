"""Reads what `lab-ask pages` and `workload` print."""

import re
from collections import Counter

KIB, MIB = 1 << 10, 1 << 20
SMALL_GROUP, HUGE_PAGE, HUGE_GROUP = 64 * KIB, 2 * MIB, 32 * MIB


def bytes_by_size(pages: str, start: int = 0, end: int = 1 << 64) -> Counter[int]:
    """The memory between two addresses, by translation size."""
    found: Counter[int] = Counter()
    for first, last, size in re.findall(r"(0x\w+)-(0x\w+) (\d+)", pages):
        found[int(size)] += max(0, min(end, int(last, 16)) - max(start, int(first, 16)))
    return +found


def addresses(announcement: str) -> tuple[int, int]:
    """A workload's start and end."""
    _, start, end = announcement.split()[:3]
    return int(start, 16), int(end, 16)


def sections(output: str) -> dict[str, str]:
    """A script's output, cut at its `== NAME` lines."""
    parts = re.split(r"^== (.*)\n", output, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))
