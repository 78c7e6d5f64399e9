"""Pauses a running guest to check its page tables, now and then and whenever it asks."""

import json
import time

from machines.qmp import Monitor

from .pagetables import Group, PageTables, census, judge, listing

# A group that looks half changed gets this many seconds, in turn, to be finished.
GRACES = (0.05, 0.25, 1.0)
# The checks that nobody asked for take at most about this share of the time.
DUTY = 0.1


class Checker:
    def __init__(self, monitor: Monitor, tables: PageTables) -> None:
        self.monitor, self.tables = monitor, tables
        self.violations: set[str] = set()
        self.marked_groups = 0
        self.due = 0.0

    def look(self) -> set[tuple[Group, str]]:
        """Records what is plainly wrong, and returns what may be a change in progress."""
        began = time.monotonic()
        with self.monitor.paused():
            marked = [group for group in self.tables.all_groups() if group.is_marked()]
        self.due = time.monotonic() + max((time.monotonic() - began) / DUTY, 0.3)
        self.marked_groups += len(marked)
        doubts = set()
        for group in marked:
            match judge(group):
                case (problem, True):
                    doubts.add((group, problem))
                case (problem, False):
                    self.violations.add(group.describe(problem))
        return doubts

    def check(self) -> None:
        doubts = self.look()
        for grace in GRACES:
            if doubts:
                time.sleep(grace)
                doubts &= self.look()
        self.violations.update(group.describe(problem) for group, problem in doubts)

    def answer(self, request: str) -> str:
        """The guest sends `check`, an owner such as `process 12`, or `pages` and an owner."""
        if request == "check":
            self.check()
            return "violated" if self.violations else "ok"
        with self.monitor.paused():
            if request.startswith("pages "):
                return ";".join(listing(self.tables.all_groups(request.removeprefix("pages "))))
            return json.dumps(census(self.tables.all_groups(request)))
