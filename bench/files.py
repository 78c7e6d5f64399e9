"""Programs that map their data: as they are, on a copy in anonymous huge pages, and under pagefit.

Each state of the page cache leaves other sizes of folios, so the head-room of each is timed apart.
"""

import argparse
import json
import os
import random
import re
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from report import header, paired, row
from run import ROOT, shell, staged

LLAMA = ROOT / "build/llama"
VARIANTS = {
    "default": "",
    "copy": "env LD_PRELOAD=$PWD/anonymous.so",
    "pagefit": "./pagefit run",
    "read-ahead": "env LD_PRELOAD=$PWD/readahead.so",
}


@dataclass
class Program:
    """Its store is the folder `data`. The number of passes follows the command that reads."""

    write: str
    read: str
    last_pass: Callable[[bytes], float] = lambda output: float(output.split()[-1])
    update: str = ""


def in_python(kind: str, is_updated: bool = False) -> Program:
    script = f"python3 mapped.py {kind} data"
    return Program(f"{script} write", f"{script} read", update=f"{script} update" * is_updated)


LUCENE = "java -cp /usr/share/maven-repo/org/apache/lucene/lucene-core/8.x/lucene-core-8.x.jar"
PROGRAMS = {
    "LMDB": in_python("LMDB", is_updated=True),
    "SQLite": in_python("SQLite", is_updated=True),
    "FAISS": in_python("FAISS"),
    "usearch": in_python("usearch"),
    "Lucene": Program(f"{LUCENE} Lookups.java data write", f"{LUCENE} Lookups.java data read"),
    "llama.cpp": Program(
        "env PYTHONPATH=stores sh -c 'mkdir data; python3 model.py data/model'",
        f"{LLAMA}/bin/llama-bench -m data/model -t 1 -p 0 -n 48 -o json -r",
        lambda output: json.loads(output)[0]["samples_ns"][-1] / 1e9,
    ),
}


def counter(file: str, name: str) -> int:
    return int(re.findall(rf"{name}:? +(\d+)", Path(f"/proc/{file}").read_text())[0])


class Store:
    def __init__(self, program: Program, folder: Path, rounds: int) -> None:
        self.program, self.folder, self.rounds = program, folder, range(rounds)
        self.others_huge = counter("meminfo", "FileHugePages")
        shell(program.write, folder)
        self.files = list((folder / "data").iterdir())
        self.mib = sum(file.stat().st_size for file in self.files) >> 20

    def huge_mib(self) -> int:
        return max(0, counter("meminfo", "FileHugePages") - self.others_huge) >> 10

    def evict(self) -> None:
        """It also stands in for the minute that pagefit waits after a write."""
        for path in self.files:
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            os.utime(path, (0, 0))
        self.others_huge = counter("meminfo", "FileHugePages")

    def read(self, variant: str, passes: int) -> tuple[float, float]:
        """The seconds of the last pass, and of the whole command."""
        began = time.monotonic()
        output = shell(f"{VARIANTS[variant]} {self.program.read} {passes}", self.folder)
        return self.program.last_pass(output), time.monotonic() - began

    def fault_in(self) -> None:
        self.evict()
        self.read("default", 1)

    def head_room(self) -> str:
        orders = (random.sample(["default", "copy"], 2) for _ in self.rounds)
        runs = [{variant: self.read(variant, 2)[0] for variant in order} for order in orders]
        times = ([run[variant] for run in runs] for variant in ("default", "copy"))
        return f"{paired(*times)} ({self.huge_mib()} MiB)"

    def tuned(self) -> list[str]:
        """Those that change the cache come last, since their huge pages would serve the others."""
        runs = []
        for _ in self.rounds:
            self.fault_in()
            before, order = self.huge_mib(), [*random.sample(["default", "copy"], 2), "pagefit"]
            runs.append({variant: self.read(variant, 4) for variant in order})
            after = self.huge_mib()
            self.evict()
            runs[-1]["read-ahead"] = self.read("read-ahead", 2)
        plain, copied, tuned, ahead = ([run[variant][0] for run in runs] for variant in VARIANTS)
        whole = ([run[variant][1] for run in runs] for variant in ("default", "pagefit"))
        return [
            f"{paired(plain, copied)} ({before} MiB)",
            f"{paired(plain, ahead)} ({self.huge_mib()} MiB)",
            f"{paired(plain, tuned)} ({after} MiB)",
            paired(*whole),
        ]

    def written(self) -> str:
        """What the disk gets from commits to a store that pagefit has made huge before."""
        sizes: dict[str, list[float]] = {"default": [], "pagefit": []}
        seconds: dict[str, list[float]] = {"default": [], "pagefit": []}
        for variant in (v for _ in self.rounds for v in random.sample(list(sizes), 2)):
            self.fault_in()
            self.read(variant, 2)
            os.sync()
            before, began = counter("vmstat", "pgpgout"), time.monotonic()
            shell(self.program.update, self.folder)
            os.sync()
            sizes[variant].append(counter("vmstat", "pgpgout") - before)
            seconds[variant].append(time.monotonic() - began)
        return f"bytes {paired(*sizes.values())}, time {paired(*seconds.values())}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("names", nargs="*", default=list(PROGRAMS))
    options = parser.parse_args()
    states = ("just written", "read in order", "read by its own faults")
    ways = ("read-ahead", "pagefit, last pass", "pagefit, whole run")
    header("program", *states, *ways, "later commits")
    # /tmp may be a tmpfs.
    with staged(within="/var/tmp") as folder:
        for name in options.names:
            if name == "llama.cpp" and not LLAMA.exists():
                row(name, "skipped: it is installed with micromamba")
                continue
            store = Store(PROGRAMS[name], folder, options.rounds)
            fresh = store.head_room()
            store.evict()
            shell("cksum data/*", folder)
            cells = [fresh, store.head_room(), *store.tuned()]
            row(f"{name}, {store.mib} MiB", *cells, store.written() if store.program.update else "")
            shutil.rmtree(folder / "data")


if __name__ == "__main__":
    main()
