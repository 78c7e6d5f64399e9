"""Records a guest program's address trace, and runs it through the TLB model."""

import json
import mmap
import time
from dataclasses import dataclass
from pathlib import Path

from .cache import ROOT, LabError, cached, run
from .checker import Checker
from .pagetables import listing

HEADER = b"pagefit-trace 1\n"
PATIENCE = 120


def plugin(name: str) -> Path:
    source = ROOT / f"lab/host/{name}.c"

    def build(folder: Path) -> None:
        run("cc", "-O2", "-Wall", "-Werror", "-shared", "-fPIC", "-o", folder / "plugin", source)

    return cached(name, [source], build) / "plugin"


def pagefit(*arguments: str | Path) -> str:
    """Runs the host's own build."""
    return run("cargo", "run", "--quiet", "--release", "--locked", "--", *arguments, cwd=ROOT)


@dataclass(frozen=True)
class Modelled:
    misses_in_1000: float
    # A miss list.
    misses: Path
    # The process's translation sizes.
    pages: str


class Tracer:
    """Give `arguments` to QEMU. The trace and what comes of it are kept in the folder."""

    def __init__(self, folder: Path, accesses: int) -> None:
        self.folder, self.accesses = folder, accesses
        with (folder / "window").open("w+b") as file:
            file.truncate(8 * (accesses + 1))
            self.window = mmap.mmap(file.fileno(), 0)
        self.window[:8] = accesses.to_bytes(8, "little")
        self.arguments = ("-plugin", f"{plugin('tracer')},trace={folder / 'window'}")

    def model(self, checker: Checker, pid: int) -> Modelled:
        """Traces every process. The model drops the accesses that `pid` does not map."""
        self.window[:8], end = bytes(8), time.monotonic() + PATIENCE
        while int.from_bytes(self.window[:8], "little") < self.accesses:
            if time.monotonic() > end:
                raise LabError(f"process {pid} is too idle to trace")
            time.sleep(0.05)
        trace, pages, misses = (self.folder / name for name in ("trace", "pages", "misses"))
        with checker.monitor.paused():
            pages.write_text("\n".join(listing(checker.tables.all_groups(f"process {pid}"))))
            trace.write_bytes(HEADER + self.window[8:])
            counts = json.loads(
                pagefit("sim", trace, "--pages", pages, "--misses", misses, "--json")
            )
        return Modelled(1000 * counts["misses"] / counts["accesses"], misses, pages.read_text())
