"""Runs the workloads, interleaved and as an ordinary user, and appends each trial to a log."""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

from report import Trial
from turns import Runner, run_in_turns
from workloads import BASELINES, INPUTS, VARIANTS, WORKLOADS, Workload

ROOT = Path(__file__).resolve().parent.parent
NOBODY = "setpriv --reuid=65534 --regid=65534 --clear-groups " if os.geteuid() == 0 else ""


def stage(folder: Path, inputs: dict[str, str]) -> None:
    """Gathers what the workloads need where an ordinary user can reach it."""
    for source in ("build/programs", "build/python", "bench/scripts"):
        if (ROOT / source).exists():
            shutil.copytree(ROOT / source, folder, dirs_exist_ok=True)
    shutil.copy(ROOT / "target/release/pagefit", folder)
    folder.chmod(0o777)
    for name, arguments in inputs.items():
        shell(f"./generate {arguments} > {name}", folder)


def environment(folder: Path) -> dict[str, str]:
    return {"PATH": "/usr/bin:/bin", "HOME": str(folder)}


def shell(command: str, folder: Path, user: str = NOBODY) -> bytes:
    done = subprocess.run(
        user + command,
        shell=True,
        cwd=folder,
        env=environment(folder),
        capture_output=True,
        check=False,
    )
    if done.returncode:
        sys.exit(f"failed ({done.returncode}): {command}\n{done.stderr.decode()}")
    return done.stdout


def measure(workload: Workload, variants: list[str], round_: int, folder: Path) -> list[Trial]:
    runners = []
    for variant in variants:
        (folder / f"{variant}.json").unlink(missing_ok=True)
        timed = f"/usr/bin/time -o {variant}.peak -f %M {VARIANTS[variant]} {workload.command}"
        names = {"WORKLOAD": workload.name, "VARIANT": variant}
        runners.append(Runner(NOBODY + timed, environment(folder) | names, folder / variant))
    run_in_turns(runners)
    return [trial_of(runner, workload, round_) for runner in runners]


def trial_of(runner: Runner, workload: Workload, round_: int) -> Trial:
    file = runner.files.with_suffix
    if not runner.process or runner.process.returncode:
        sys.exit(f"failed: {runner.command}\n{file('.err').read_text()}")
    lines = file(".out").read_bytes().splitlines()
    summary = json.loads(file(".json").read_text()) if file(".json").exists() else {}
    return Trial(
        workload=workload.name,
        variant=runner.files.name,
        round=round_,
        seconds=runner.seconds,
        peak_kib=int(file(".peak").read_text()),
        huge=runner.huge_share(),
        # The second line of H2's answer holds its own timing.
        checksum=zlib.crc32(b"".join(line for line in lines if b" ms)" not in line)),
        tuner_kib=summary.get("tuner_resident", 0) >> 10,
    )


def rounds_of(workload: Workload, variants: list[str]) -> list[list[str]]:
    """Where not all variants fit in memory at once, each part has its own pair of baselines."""
    baselines = [variant for variant in variants if variant in BASELINES]
    others = [variant for variant in variants if variant not in BASELINES]
    room = workload.together - len(baselines)
    if room < 1 or not others:
        return [variants]
    return [baselines + others[i : i + room] for i in range(0, len(others), room)]


def make_plan(workload: Workload, folder: Path) -> None:
    """Plans from the smaller input, and checks the plan's claim against a second recording."""
    name = workload.name
    for profile in ("first", "second"):
        shell(f"./pagefit record -o {profile} -- {workload.training}", folder)
    plan = json.loads(shell(f"./pagefit plan first --check second --json -o {name}.plan", folder))
    claimed, seen = plan["expected_coverage"], plan["checked_coverage"]
    print(f"{name:12}plan claims {claimed:.1f}%; a separate run shows {seen:.1f}%", flush=True)


def record(trials: list[Trial], log: Path) -> None:
    with log.open("a") as file:
        for trial in trials:
            file.write(json.dumps(trial) + "\n")
            figures = f"{trial['seconds']:6.2f} s {trial['peak_kib'] >> 10:5} MiB"
            name = f"{trial['workload']:12}{trial['variant']:11}"
            print(f"{name}{figures} {trial['huge']:5.0%} huge", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workloads", help="names, separated by commas")
    parser.add_argument("--variants", help="names, separated by commas")
    options = parser.parse_args()
    chosen = [w for w in WORKLOADS if w.name in (options.workloads or w.name).split(",")]

    def wanted(workload: Workload) -> list[str]:
        return [v for v in workload.variants if v in (options.variants or v).split(",")]

    lines = options.log.read_text().splitlines() if options.log.exists() else []
    with tempfile.TemporaryDirectory(prefix="pagefit-bench") as name:
        folder = Path(name)
        stage(folder, INPUTS)
        for workload in chosen:
            if workload.training and "plan" in (options.variants or "plan"):
                make_plan(workload, folder)
        # Rounds go on from those in the log, so a later run narrows the same intervals.
        first = 1 + max((json.loads(line)["round"] for line in lines), default=0)
        rounds = [
            (workload, variants)
            for _ in range(options.rounds)
            for workload in chosen
            for variants in rounds_of(workload, wanted(workload)) * workload.repeats
        ]
        for round_, (workload, variants) in enumerate(rounds, first):
            order = random.Random(round_).sample(variants, len(variants))
            for batch in [order] if workload.together > 1 else [[variant] for variant in order]:
                record(measure(workload, batch, round_, folder), options.log)


if __name__ == "__main__":
    main()
