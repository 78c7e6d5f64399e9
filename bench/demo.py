"""Trains liblinear, the SVM of the Elastic Translations paper, with and without pagefit."""

import subprocess
import tempfile
from pathlib import Path
from statistics import fmean

from report import Round, change
from run import NOBODY, environment, measure, stage
from workloads import Workload

TRAINING = Workload("liblinear", "real", "liblinear-train -q -s 1 -e 1e-5 -c 10 -v 3 clicks.svm")
TITLES = {
    "default": "default",
    "everywhere": "huge everywhere",
    "online": "pagefit run",
    "no-perf": "  with no perf",
}
ROUNDS = 4


def print_table(rounds: list[Round]) -> None:
    print(f"\n{'':16}{'time':>8}  {'change':14}{'peak memory':>13}  change")
    for variant, title in TITLES.items():
        seconds = fmean(r[variant]["seconds"] for r in rounds)
        peak = fmean(r[variant]["peak_kib"] for r in rounds) / 1024
        time, memory = "", ""
        if variant != "default":
            time = change(rounds, variant, lambda trial: trial["seconds"])
            memory = change(rounds, variant, lambda trial: trial["peak_kib"])
        print(f"{title:16}{seconds:6.2f} s  {time:14}{peak:9.0f} MiB  {memory}")
    print(f"\nMeasured in {ROUNDS} rounds, taking turns, with 95% intervals.")


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="pagefit-demo") as name:
        folder = Path(name)
        stage(folder, {"clicks.svm": "svm 300000"})
        print(f"$ pagefit run -- {TRAINING.command}", flush=True)
        command = f"{NOBODY}./pagefit run -- {TRAINING.command}"
        subprocess.run(command, shell=True, cwd=folder, env=environment(folder), check=True)
        rounds, variants = [], list(TITLES)
        for number in range(ROUNDS):
            print(f"timing round {number + 1} of {ROUNDS}", flush=True)
            variants = variants[1:] + variants[:1]
            rounds.append({t["variant"]: t for t in measure(TRAINING, variants, number, folder)})
        print_table(rounds)


if __name__ == "__main__":
    main()
