"""Measures the gain against the share of memory that is huge, where the hot blocks are known.

The program sends 95% of its reads to a scattered fifth of its memory. `pagefit run --huge-budget`
stands beside a preloaded library that is told which blocks those are.
"""

import argparse
import re
from pathlib import Path
from statistics import fmean

from report import change, header, margin, row
from run import run_round, shell, staged
from workloads import FIRST_RUN

PROGRAM = "./pattern skewed 750 150"
SHARES = (10, 25, 50, 100)
TOLD = "env LD_PRELOAD=$PWD/partial.so PATTERN_RANGES=hot.txt PARTIAL_PERCENT="


def found(share: int, folder: Path) -> float:
    """The percentage of the hot blocks that fit the cap which pagefit has made huge by the end."""
    run = f"env PATTERN_RANGES=hot.txt {FIRST_RUN} -v --huge-budget {share}% -- {PROGRAM} 2>&1"
    last = {
        int(address, 16): verb
        for verb, address in re.findall(r": (collapse|split) (0x\w+)", shell(run, folder).decode())
    }
    hot = [int(line.split("-")[0], 16) for line in (folder / "hot.txt").read_text().split()]
    fitting = min(len(hot), len(hot) * 5 * share // 100)
    return 100 * sum(last.get(block) == "collapse" for block in hot) / fitting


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
        choices = [[found(share, folder) for _ in range(count)] for share in SHARES[:-1]]
    header("share that is huge", *(f"{share}%" for share in SHARES))
    for way in ("told", "pagefit"):
        row(way, *(change(rounds, f"{way} {share}") for share in SHARES))
    row("hot blocks found", *(f"{fmean(c):.0f}% ± {margin(c):.0f}" for c in choices), "")


if __name__ == "__main__":
    main()
