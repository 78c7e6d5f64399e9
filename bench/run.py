"""Times the workloads as a user would, and appends each run to a log.

The runs follow one another, in shuffled order, as an ordinary user.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from report import Round, Trial
from workloads import INPUTS, VARIANTS, WORKLOADS, Workload

ROOT = Path(__file__).resolve().parent.parent
NOBODY = "setpriv --reuid=65534 --regid=65534 --clear-groups " if os.geteuid() == 0 else ""
STAGED = {
    "build/programs": ".",
    "build/python": ".",
    "bench/scripts": ".",
    "bench/code": "code",
    "bench/programs": "sources",
}


@contextmanager
def staged(workloads: Iterable[Workload] = (), within: str | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="pagefit-bench", dir=within) as name:
        stage(Path(name), workloads)
        yield Path(name)


def stage(folder: Path, workloads: Iterable[Workload] = ()) -> None:
    """Gathers what the workloads need where an ordinary user can reach it."""
    for source, target in STAGED.items():
        if (ROOT / source).exists():
            shutil.copytree(ROOT / source, folder / target, dirs_exist_ok=True)
    shutil.copy(ROOT / "target/release/pagefit", folder)
    folder.chmod(0o777)

    for name in {name for w in workloads for name in INPUTS if name in w.command}:
        shell(f"./generate {INPUTS[name]} > {name}", folder)


def environment(folder: Path) -> dict[str, str]:
    return {"PATH": "/usr/bin:/bin", "HOME": str(folder)}


def shell(command: str, folder: Path, user: str = NOBODY) -> bytes:
    done = subprocess.run(
        user + command,
        shell=True,
        cwd=folder,
        env=environment(folder),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
    )
    if done.returncode:
        sys.exit(f"failed ({done.returncode}): {command}\n{done.stderr.decode()}")
    return done.stdout


def measure(command: str, folder: Path) -> Trial:
    """The peak is the kernel's high-water mark for the command's largest process."""
    began = time.monotonic()
    shell(f"/usr/bin/time -o usage -f %M {command} >output", folder)
    seconds = time.monotonic() - began
    peak = (folder / "usage").read_text()
    # The second line of H2's answer holds its own timing.
    lines = (line for line in (folder / "output").read_bytes().splitlines() if b" ms)" not in line)
    return Trial(
        seconds=seconds,
        peak_kib=int(peak),
        checksum=zlib.crc32(b"".join(lines)),
    )


def run_round(commands: dict[str, str], folder: Path) -> Round:
    order = random.sample(list(commands), len(commands))
    trials = {variant: measure(commands[variant], folder) for variant in order}
    if len({trial["checksum"] for trial in trials.values()}) > 1:
        sys.exit(f"the variants of this command gave different output: {commands[order[0]]}")
    return trials


def commands_of(workload: Workload, variants: Iterable[str]) -> dict[str, str]:
    return {v: f"{VARIANTS[v]} {workload.command}" for v in variants if v in workload.variants}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, help="a later run adds rounds to it")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", help="names or kinds")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    options = parser.parse_args()
    chosen = [
        w for w in WORKLOADS if not options.workloads or {w.name, w.kind} & {*options.workloads}
    ]
    variants = options.variants
    with staged(chosen) as folder:
        for workload in chosen:
            # Each `later` run follows an earlier one, and the inputs are in the page cache.
            run_round(commands_of(workload, {"later"} & {*variants}), folder)
            # A program's rounds stay together. In a VM, whichever variant followed a smaller
            # program would wait for the host to back the rest of its memory.
            for _ in range(options.rounds * workload.repeats):
                trials = run_round(commands_of(workload, variants), folder)
                with options.log.open("a") as log:
                    print(json.dumps({"workload": workload.name, "trials": trials}), file=log)
                times = (f"{v} {trials[v]['seconds']:.2f}" for v in variants if v in trials)
                print(f"{workload.name}:", ", ".join(times), flush=True)


if __name__ == "__main__":
    main()
