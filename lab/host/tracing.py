"""Records a guest program's address trace, and runs it through the TLB model."""

import functools
import json
import mmap
import time
from pathlib import Path
from typing import Any

from .cache import ROOT, LabError, cached, run
from .checker import Checker
from .nesting import NestedTables
from .pagetables import listing

HEADER = b"pagefit-trace 1\n"
END_MARK = 3 << 62
PATIENCE = 120


def plugin(name: str) -> Path:
    source = ROOT / f"lab/host/{name}.c"

    def build(folder: Path) -> None:
        run("cc", "-O2", "-Wall", "-Werror", "-shared", "-fPIC", "-o", folder / "plugin", source)

    return cached(name, [source], build) / "plugin"


@functools.cache
def host_build() -> Path:
    run("cargo", "build", "--release", "--locked", "--target-dir", ROOT / "target", cwd=ROOT)
    return ROOT / "target/release/pagefit"


def pagefit(*arguments: str | Path) -> str:
    return run(host_build(), *arguments, cwd=ROOT)


class Tracer:
    """Give `arguments` to QEMU. The guest's `lab-trace PID` moves a process to the traced CPU."""

    def __init__(self, folder: Path, events: int) -> None:
        self.events = events
        self.trace, self.pages, self.host = (folder / name for name in ("trace", "pages", "host"))
        with (folder / "window").open("w+b") as file:
            file.truncate(8 * (events + 1))
            self.window = mmap.mmap(file.fileno(), 0)
        self.window[:8] = events.to_bytes(8, "little")
        self.arguments = ("-plugin", f"{plugin('tracer')},trace={folder / 'window'}")

    def take_window(self) -> bytes:
        """The traced CPU's next events."""
        self.window[:8], seen, end = bytes(8), 0, time.monotonic() + PATIENCE
        while (count := int.from_bytes(self.window[:8], "little")) < self.events:
            if count > seen + self.events // 100:
                seen, end = count, time.monotonic() + PATIENCE
            if time.monotonic() > end:
                raise LabError("the process is too idle to trace")
            time.sleep(0.05)
        return self.window[8:]

    def save(self, events: bytes) -> None:
        mark = (END_MARK | len(events) // 8).to_bytes(8, "little")
        self.trace.write_bytes(HEADER + events + mark)

    def record(self, checker: Checker, pid: int, nested: bool = False) -> None:
        """Saves a trace, and the page tables at its end. A nested process is one of the VM's."""
        events = self.take_window()
        with checker.monitor.paused():
            tables = NestedTables(checker.tables) if nested else checker.tables
            self.pages.write_text("\n".join(listing(tables.all_groups(f"process {pid}"), True)))
            self.host.write_text("\n".join(listing(checker.tables.all_groups("vm 0"), True)))
        self.save(events)

    def model(self, *options: str | Path) -> dict[str, Any]:
        """What else ran on the traced CPU is dropped, since the page tables do not map it."""
        host = ("--host-pages", self.host) if self.host.stat().st_size else ()
        words = ("--pages", self.pages, *host, "--tolerate", "10", "--json", *options)
        return dict(json.loads(pagefit("sim", self.trace, *words)))

    def model_with_one_size(self, size: str, *options: str) -> dict[str, Any]:
        return dict(json.loads(pagefit("sim", self.trace, "--page-size", size, "--json", *options)))
