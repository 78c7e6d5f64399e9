"""Turns a log of trials into the tables of docs/benchmarks.md."""

import json
import random
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, geometric_mean, stdev
from typing import TypedDict

from workloads import VARIANTS, WORKLOADS


class Trial(TypedDict):
    workload: str
    variant: str
    round: int
    seconds: float
    peak_kib: int
    huge: float
    checksum: int
    tuner_kib: int


# One workload's trials that ran side by side, by variant.
Round = dict[str, Trial]

# Student's t at 97.5%, by degrees of freedom. The nearest entry below is used.
T_TABLE = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 7: 2.36, 9: 2.26, 14: 2.14, 29: 2.05}


def student(freedom: int) -> float:
    return T_TABLE[max(n for n in T_TABLE if n <= freedom)]


def change(rounds: list[Round], variant: str, figure: Callable[[Trial], float]) -> str:
    """The paired change from the default, with its 95% interval."""
    changes = [100 * (figure(r[variant]) / figure(r["default"]) - 1) for r in rounds]
    if len(changes) < 2:
        return f"{changes[0]:+.1f}%"
    margin = student(len(changes) - 1) * stdev(changes) / len(changes) ** 0.5
    return f"{fmean(changes):+.1f}% ± {margin:.1f}"


def saved(rounds: list[Round], variant: str) -> float:
    """The share of the default's time that a variant saves."""
    total = sum(r["default"]["seconds"] for r in rounds)
    return 1 - sum(r[variant]["seconds"] for r in rounds) / total


def share(rounds: list[Round], variant: str) -> float:
    """The share of the head-room. A loss is negative."""
    return saved(rounds, variant) / max(saved(rounds, "everywhere"), 0.01)


def overall(shares: list[float]) -> float:
    """The geometric mean. A loss has none, so then it is the worst share."""
    return geometric_mean(shares) if min(shares) > 0 else min(shares)


def mean_share(programs: list[list[Round]], variant: str) -> str:
    """The geometric mean over programs. Its interval resamples each program's rounds."""
    programs = [[r for r in rounds if variant in r] for rounds in programs]
    mean = overall([share(rounds, variant) for rounds in programs])
    if min(map(len, programs)) < 3:
        return f"{mean:.0%} (too few rounds for an interval)"
    draw = random.Random(1)
    resampled = sorted(
        overall([share(draw.choices(rounds, k=len(rounds)), variant) for rounds in programs])
        for _ in range(2000)
    )
    return f"{mean:.0%} ({resampled[50]:.0%} to {resampled[-50]:.0%})"


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |")


def header(*names: str) -> None:
    print()
    row(*names)
    row(*["---"] * len(names))


def print_workloads(results: dict[str, list[Round]]) -> None:
    header("workload", "variant", "runs", "time", "change", "peak", "change", "huge")
    for name, all_rounds in results.items():
        for variant in VARIANTS:
            rounds = [r for r in all_rounds if variant in r]
            if not rounds:
                continue
            is_base = variant == "default"
            row(
                name if is_base else "",
                variant,
                len(rounds),
                f"{fmean(r[variant]['seconds'] for r in rounds):.2f} s",
                "" if is_base else change(rounds, variant, lambda t: t["seconds"]),
                f"{fmean(r[variant]['peak_kib'] for r in rounds) / 1024:.0f} MiB",
                "" if is_base else change(rounds, variant, lambda t: t["peak_kib"]),
                f"{abs(fmean(r[variant]['huge'] for r in rounds)):.0%}",
            )


def print_shares(results: dict[str, list[Round]], names: list[str]) -> None:
    programs = [[r for r in results[name] if "everywhere" in r] for name in names]
    header("share of head-room", *names, "geometric mean")
    for variant in list(VARIANTS)[2:]:
        subsets = [[r for r in rounds if variant in r] for rounds in programs]
        if all(subsets):
            shares = [f"{share(rounds, variant):.0%}" for rounds in subsets]
            row(variant, *shares, mean_share(programs, variant))


def read(log: Path) -> dict[str, list[Round]]:
    trials: list[Trial] = [json.loads(line) for line in log.read_text().splitlines()]
    results: dict[str, list[Round]] = {}
    for workload in WORKLOADS:
        own = [t for t in trials if t["workload"] == workload.name]
        if len({t["checksum"] for t in own}) > 1:
            sys.exit(f"{workload.name} gave different output in different runs")
        numbers = sorted({t["round"] for t in own if t["variant"] == "default"})
        if numbers:
            results[workload.name] = [
                {t["variant"]: t for t in own if t["round"] == n} for n in numbers
            ]
    return results


def main(log: Path) -> None:
    results = read(log)
    trials = [trial for rounds in results.values() for r in rounds for trial in r.values()]
    # One program with too few rounds would leave the mean without an interval.
    least = min(3, max(len(results.get(w.name, [])) for w in WORKLOADS if w.training)) or 1

    def has_head_room(name: str) -> bool:
        rounds = [r for r in results.get(name, []) if "everywhere" in r]
        return len(rounds) >= least and saved(rounds, "everywhere") >= 0.1

    judged = [w.name for w in WORKLOADS if w.training and has_head_room(w.name)]
    if len(judged) < 4:
        print(f"Only {len(judged)} programs have 10% of head-room here. The targets need four.")
    for names in (judged, [w.name for w in WORKLOADS if w.kind == "skewed" and w.name in results]):
        if names:
            print_shares(results, names)
    print_workloads(results)
    print(f"\nThe tuner's largest peak was {max(t['tuner_kib'] for t in trials) / 1024:.1f} MiB.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
