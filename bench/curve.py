"""Measures the gain against the share of memory that is huge, where the hot blocks are known.

The program sends 95% of its reads to a scattered fifth of its memory. `pagefit run --huge-budget`
stands beside a preloaded library that is told which blocks those are.
"""

import argparse

from report import change, header, row
from run import run_round, staged
from workloads import FIRST_RUN

PROGRAM = "./pattern skewed 750 150"
SHARES = (10, 25, 50, 100)
TOLD = "env LD_PRELOAD=$PWD/partial.so PATTERN_RANGES=hot.txt PARTIAL_PERCENT="


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    commands = {"default": PROGRAM, "default-again": PROGRAM}
    for share in SHARES:
        commands[f"told {share}"] = f"{TOLD}{share} {PROGRAM}"
        commands[f"pagefit {share}"] = f"{FIRST_RUN} --huge-budget {share}% -- {PROGRAM}"
    count = parser.parse_args().rounds
    with staged() as folder:
        rounds = [run_round(commands, folder) for _ in range(count)]
    header("share that is huge", *(f"{share}%" for share in SHARES))
    for way in ("told", "pagefit"):
        row(way, *(change(rounds, f"{way} {share}") for share in SHARES))


if __name__ == "__main__":
    main()
