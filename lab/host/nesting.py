"""Reads the page tables of a guest's guest, which runs the same kernel, through stage 2."""

from collections import Counter

from .pagetables import CONTIGUOUS, FRAME, GROUP, WRITABLE, PageTables, judge, span


class NestedTables(PageTables):
    """The outer guest must stay paused. Memory that stage 2 does not map reads as zeros."""

    def __init__(self, outer: PageTables) -> None:
        self.outer = outer
        self.stage2 = {
            (group.level, group.address // span(group.level) + i): entry
            for group in outer.all_groups("vm 0")
            for i, entry in enumerate(group.entries)
            if group.is_leaf(entry)
        }
        super().__init__(outer.banks, outer.layout)

    def leaf(self, physical: int) -> tuple[int, int]:
        """The stage-2 entry for an address, or 0, and the bytes that it maps."""
        found = ((self.stage2.get((n, physical // span(n)), 0), span(n)) for n in (3, 2, 1))
        return max(found)

    def read(self, physical: int, size: int) -> bytes:
        entry, length = self.leaf(physical)
        return self.outer.read((entry & FRAME) + physical % length, size) if entry else bytes(size)

    def violations(self) -> list[str]:
        verdicts = ((g, judge(g)) for g in self.all_groups() if g.is_marked())
        return [g.describe(found[0]) for g, found in verdicts if found and not found[1]]

    def sizes_in_both_stages(self, pid: int) -> Counter[int]:
        """A process's writable bytes, by the smaller of their two translations."""
        sizes: Counter[int] = Counter()
        for group in self.all_groups(f"process {pid}"):
            own = span(group.level)
            for entry in (e for e in group.entries if group.is_leaf(e) and e & WRITABLE):
                both = ((entry, own), self.leaf(entry & FRAME))
                sizes[min(n * GROUP if e & CONTIGUOUS else n if e else 0 for e, n in both)] += own
        return sizes
