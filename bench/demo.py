"""Trains liblinear, the SVM of the Elastic Translations paper, under pagefit and its peers."""

import subprocess

from report import Round, change, mean
from run import NOBODY, commands_of, environment, run_round, staged
from workloads import VARIANTS, WORKLOADS

TRAINING = next(workload for workload in WORKLOADS if workload.name == "liblinear")
TITLES = {
    "default": "default",
    "glibc": "glibc's tunable",
    "everywhere": "huge everywhere",
    "first": "pagefit run",
    "no-perf": "  with no perf",
}
ROUNDS = 4


def print_table(rounds: list[Round]) -> None:
    print(f"\n{'':16}{'time':>8}  {'change':14}{'peak memory':>13}  change")
    for variant, title in TITLES.items():
        seconds, peak = mean(rounds, variant), mean(rounds, variant, "peak_kib") / 1024
        time, memory = "", ""
        if variant != "default":
            time, memory = change(rounds, variant), change(rounds, variant, "peak_kib")
        print(f"{title:16}{seconds:6.2f} s  {time:14}{peak:9.0f} MiB  {memory}")
    print(f"\nMeasured in {ROUNDS} rounds of plain runs, with 95% intervals.")


def main() -> None:
    with staged([TRAINING]) as folder:
        print(f"$ pagefit run -- {TRAINING.command}", flush=True)
        command = f"{NOBODY}{VARIANTS['first'].replace('--quiet', '')} {TRAINING.command}"
        subprocess.run(command, shell=True, cwd=folder, env=environment(folder), check=True)
        rounds = []
        for number in range(ROUNDS):
            print(f"timing round {number + 1} of {ROUNDS}", flush=True)
            rounds.append(run_round(commands_of(TRAINING, TITLES), folder))
        print_table(rounds)


if __name__ == "__main__":
    main()
