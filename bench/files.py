"""The time of programs that map their data, beside that with a copy in anonymous huge pages.

Each state of the page cache leaves other sizes of folios, so each is timed apart.
"""

import argparse
import os
import random
import tempfile
from pathlib import Path
from statistics import fmean

from report import header, margin, row
from run import shell, stage

STATES = ("just written", "read in order", "read by its own faults")


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, draw = parser.parse_args().rounds, random.Random(1)
    header("program", "page cache", "MiB huge", "time", "an anonymous copy")
    # /tmp may be a tmpfs.
    with tempfile.TemporaryDirectory(prefix="pagefit-bench", dir="/var/tmp") as name:
        stage(folder := Path(name))
        for kind in ("LMDB", "SQLite", "FAISS"):
            shell(f"python3 mapped.py {kind} write {kind}", folder)
            read, size = f"python3 mapped.py {kind} read {kind}", (folder / kind).stat().st_size
            commands = [read, f"env LD_PRELOAD=$PWD/anonymous.so {read}"]
            for state in STATES:
                if state != STATES[0]:
                    evict(folder / kind)
                    shell(f"cksum {kind}" if state == STATES[1] else read, folder)
                orders = (draw.sample(commands, 2) for _ in range(rounds))
                runs = [{own: shell(own, folder).split() for own in order} for order in orders]
                plain, copied = ([float(run[own][0]) for run in runs] for own in commands)
                changes = [100 * (b / a - 1) for a, b in zip(plain, copied, strict=True)]
                huge = f"{int(runs[-1][read][1])} of {size >> 20}"
                change = f"{fmean(changes):+.1f}% ± {margin(changes):.1f}"
                row(kind, state, huge, f"{fmean(plain):.2f} s", change)
            (folder / kind).unlink()


if __name__ == "__main__":
    main()
