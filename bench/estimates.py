"""Sets the gain that `pagefit record` predicts beside the one that huge pages everywhere give.

The runs are plain: one after another, in shuffled order, as an ordinary user.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import fmean, stdev

from report import header, row, student
from run import shell, stage
from workloads import H2, H2_QUERY, INPUTS, PYTHON, SQLITE_QUERY, VARIANTS

PROGRAMS = {
    "liblinear": "liblinear-train -s 1 -e 0.0001 -c 10 large.svm /dev/null",
    "jellyfish": "jellyfish count -m 25 -t 1 -L 2 -o /dev/null -s 50M small.dna small.dna",
    "Redis": "./redis.sh read 2000000 3000000",
    "zstd": "zstd -q -c --ultra -22 --single-thread small.txt",
    "CPython": f"{PYTHON} dictionary.py 1500000 4000000",
    "CaDiCaL": "cadical -q -n -c 1000 problem.cnf",
    "DuckDB": f"{PYTHON} join.py 8000000 20000000",
    "H2": f"{H2} -sql '{H2_QUERY}'",
    "xz": "xz -T1 -c -9 small.txt",
    "gzip": "gzip -nc large.txt",
    "SQLite": f"sqlite3 :memory: '{SQLITE_QUERY}'",
}
CALIBRATED = "env PAGEFIT_CALIBRATION=cache/calibration"
QUIET = "sh -c 'exec \"$@\" >/dev/null' sh"


def seconds(command: str, folder: Path) -> float:
    began = time.monotonic()
    shell(f"{QUIET} {command}", folder)
    return time.monotonic() - began


def savings(command: str, rounds: int, folder: Path) -> list[float]:
    """The percentage of the time that huge pages everywhere save, in each round."""
    found = []
    for _ in range(rounds):
        variants = random.sample(["default", "everywhere"], 2)
        times = {v: seconds(f"{VARIANTS[v]} {command}", folder) for v in variants}
        found.append(100 * (1 - times["everywhere"] / times["default"]))
    return found


def is_close(predicted: float, measured: float) -> bool:
    return abs(predicted - measured) <= 3 or measured / 1.5 <= predicted <= measured * 1.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--log", type=Path, help="keeps the timings, and reuses those in it")
    options = parser.parse_args()
    log = json.loads(options.log.read_text()) if options.log and options.log.exists() else {}
    header("program", "measured", "predicted", "waiting", "faulting", "converting", "close")
    with tempfile.TemporaryDirectory(prefix="pagefit-bench") as name:
        folder = Path(name)
        stage(folder, INPUTS)
        for program, command in PROGRAMS.items():
            saved = log.setdefault(program, [])
            saved += savings(command, options.rounds - len(saved), folder)
            if options.log:
                options.log.write_text(json.dumps(log))
            record = f"{CALIBRATED} ./pagefit record --json -o profile -- {QUIET} {command}"
            verdict = json.loads(shell(record, folder))
            margin = student(len(saved) - 1) * stdev(saved) / len(saved) ** 0.5
            row(
                program,
                f"{fmean(saved):.1f}% ± {margin:.1f}",
                *(f"{verdict[key]:.1f}%" for key in ("gain", "stalled", "faulting", "converting")),
                "yes" if is_close(verdict["gain"], fmean(saved)) else "**no**",
            )


if __name__ == "__main__":
    main()
