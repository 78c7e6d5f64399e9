"""Runs the workloads, interleaved and as an ordinary user, and appends each trial to a log."""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from pathlib import Path

from report import Trial
from workloads import INPUTS, VARIANTS, WORKLOADS, Workload

ROOT = Path(__file__).resolve().parent.parent
NOBODY = "setpriv --reuid=65534 --regid=65534 --clear-groups " if os.geteuid() == 0 else ""


def stage(folder: Path) -> None:
    """Gathers what the workloads need where an ordinary user can reach it."""
    folder.chmod(0o777)
    for source in ("build/programs", "build/python", "bench/scripts"):
        shutil.copytree(ROOT / source, folder, dirs_exist_ok=True)
    shutil.copy(ROOT / "target/release/pagefit", folder)
    folder.chmod(0o777)
    for name, arguments in INPUTS.items():
        shell(f"./generate {arguments} > {name}", folder)


def shell(command: str, folder: Path, workload: str = "") -> bytes:
    environment = {"PATH": "/usr/bin:/bin", "HOME": str(folder), "WORKLOAD": workload}
    done = subprocess.run(
        NOBODY + command, shell=True, cwd=folder, env=environment, capture_output=True, check=False
    )
    if done.returncode:
        sys.exit(f"failed ({done.returncode}): {command}\n{done.stderr.decode()}")
    return done.stdout


def anonymous_memory() -> tuple[int, int]:
    """The machine's anonymous memory and its huge part. Reading it disturbs no process."""
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return int(fields["AnonPages:"]), int(fields["AnonHugePages:"])


def measure(workload: Workload, variant: str, round_: int, folder: Path) -> Trial:
    # A VM's host takes idle memory back, and its first touch is then several times slower.
    shell(f"{VARIANTS['everywhere']} ./pattern uniform 2200 0", folder)
    (folder / "summary.json").unlink(missing_ok=True)
    idle, seen, finished = anonymous_memory(), [anonymous_memory()], threading.Event()

    def watch() -> None:
        while not finished.wait(0.25):
            seen.append(anonymous_memory())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    command = f"/usr/bin/time -o peak -f %M {VARIANTS[variant]} {workload.command}"
    start = time.monotonic()
    output = shell(command, folder, workload.name)
    seconds = time.monotonic() - start
    finished.set()
    watcher.join()
    most = max(total for total, _ in seen) - idle[0]
    near_peak = [(h - idle[1]) / max(t - idle[0], 1) for t, h in seen if t - idle[0] >= 0.9 * most]
    summary = folder / "summary.json"
    return Trial(
        workload=workload.name,
        variant=variant,
        round=round_,
        seconds=seconds,
        peak_kib=int((folder / "peak").read_text()),
        huge=sorted(near_peak)[len(near_peak) // 2],
        # The second line of H2's answer holds its own timing.
        checksum=zlib.crc32(b"".join(x for x in output.splitlines() if b" ms)" not in x)),
        tuner_kib=json.loads(summary.read_text())["tuner_resident"] >> 10
        if summary.exists()
        else 0,
    )


def make_plan(workload: Workload, folder: Path) -> None:
    """Plans from the smaller input, and checks the plan's claim against a second recording."""
    name = workload.name
    for profile in ("first", "second"):
        shell(f"./pagefit record -o {profile} -- {workload.training}", folder)
    plan = json.loads(shell(f"./pagefit plan first --check second --json -o {name}.plan", folder))
    claimed, seen = plan["expected_coverage"], plan["checked_coverage"]
    print(f"{name:12}plan claims {claimed:.1f}%; a separate run shows {seen:.1f}%", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workloads", help="names, separated by commas")
    parser.add_argument("--variants", help="names, separated by commas")
    options = parser.parse_args()
    chosen = [w for w in WORKLOADS if w.name in (options.workloads or w.name).split(",")]
    lines = options.log.read_text().splitlines() if options.log.exists() else []
    with tempfile.TemporaryDirectory(prefix="pagefit-bench") as name:
        folder = Path(name)
        stage(folder)
        for workload in chosen:
            if workload.training and "plan" in (options.variants or "plan"):
                make_plan(workload, folder)
        # Rounds go on from those in the log, so a later run narrows the same intervals.
        first = 1 + max((json.loads(line)["round"] for line in lines), default=0)
        turns = [w for _ in range(options.rounds) for w in chosen for _ in range(w.repeats)]
        for round_, workload in enumerate(turns, first):
            variants = options.variants.split(",") if options.variants else list(workload.variants)
            random.Random(round_).shuffle(variants)
            for variant in variants:
                trial = measure(workload, variant, round_, folder)
                with options.log.open("a") as log:
                    log.write(json.dumps(trial) + "\n")
                figures = f"{trial['seconds']:6.2f} s {trial['peak_kib'] >> 10:5} MiB"
                print(
                    f"{workload.name:12}{variant:11}{figures} {trial['huge']:5.0%} huge", flush=True
                )


if __name__ == "__main__":
    main()
