"""Turns a log of runs into the tables of docs/benchmarks.md."""

import json
import random
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean, geometric_mean, stdev
from typing import Literal, TypedDict

from workloads import PAGEFIT, PEERS, WORKLOADS


class Trial(TypedDict):
    seconds: float
    peak_kib: int
    checksum: int


# One run of each variant of a workload.
Round = dict[str, Trial]
Results = dict[str, list[Round]]
# A figure of several programs together.
Overall = Callable[[list[list[Round]]], float]
Figure = Literal["seconds", "peak_kib"]

# Student's t at 97.5%, by degrees of freedom. The nearest entry below is used.
T_TABLE = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 7: 2.36, 9: 2.26, 14: 2.14, 29: 2.05}
# A program has head-room if its best peer saves this share of its time.
HEAD_ROOM = 0.05


def margin(values: Sequence[float]) -> float:
    """Half the width of the 95% interval of their mean."""
    student = T_TABLE[max(n for n in T_TABLE if n < len(values))]
    return float(student * stdev(values) / len(values) ** 0.5)


def mean(rounds: list[Round], variant: str, figure: Figure = "seconds") -> float:
    """Both copies of the default count as the default."""
    names = ["default", "default-again"] if variant == "default" else [variant]
    return fmean(r[name][figure] for r in rounds for name in names if name in r)


def change(rounds: list[Round], variant: str, figure: Figure = "seconds") -> str:
    """The change from the default of the same round, with its 95% interval."""

    def base(trials: Round) -> float:
        is_copy = variant == "default-again"
        return trials["default"][figure] if is_copy else mean([trials], "default", figure)

    return paired([base(r) for r in rounds], [r[variant][figure] for r in rounds])


def paired(before: Sequence[float], after: Sequence[float]) -> str:
    """The mean change within pairs, with its 95% interval."""
    changes = [100 * (b / a - 1) for a, b in zip(before, after, strict=True)]
    return f"{fmean(changes):+.1f}%" + (f" ± {margin(changes):.1f}" if len(changes) > 1 else "")


def saving(rounds: list[Round], variant: str) -> float:
    """The share of the default's time that it saves, less what it saves on small pages too."""
    default, small = mean(rounds, "default"), f"{variant}-small"
    base = min(default, mean(rounds, small)) if small in rounds[0] else default
    return (base - mean(rounds, variant)) / default


def best_peer(rounds: list[Round]) -> str:
    return max((p for p in PEERS if p in rounds[0]), key=lambda peer: saving(rounds, peer))


def interval(programs: list[list[Round]], figure: Overall) -> tuple[float, float, float]:
    """A figure between the ends of its 95% interval, which resamples each program's rounds."""
    draw = random.Random(1)
    values = sorted(figure([draw.choices(r, k=len(r)) for r in programs]) for _ in range(1000))
    return values[25], figure(programs), values[-25]


def over_programs(programs: list[list[Round]], figure: Overall) -> str:
    low, middle, high = (100 * value for value in interval(programs, figure))
    return f"{middle:.1f}% ({low:.1f} to {high:.1f})"


def time_ratio(programs: list[list[Round]], variant: str, other: str = "default") -> float:
    return geometric_mean(mean(rounds, variant) / mean(rounds, other) for rounds in programs)


def time_change(programs: list[list[Round]], variant: str, other: str) -> str:
    return over_programs(programs, lambda drawn: time_ratio(drawn, variant, other) - 1)


def share(programs: list[list[Round]], variant: str) -> str:
    """Of the best peers' saving. The geometric means are of times, since a saving can be a loss."""

    def figure(drawn: list[list[Round]]) -> float:
        best = geometric_mean(1 - saving(rounds, best_peer(rounds)) for rounds in drawn)
        return (1 - time_ratio(drawn, variant)) / (1 - best)

    return over_programs(programs, figure)


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*names: str) -> None:
    print()
    row(*names)
    row(*["---"] * len(names))


def of_kinds(results: Results, *kinds: str) -> Results:
    return {w.name: results[w.name] for w in WORKLOADS if w.kind in kinds and w.name in results}


def print_means(results: Results) -> None:
    real = list(of_kinds(results, "tuning", "held-out").values())
    ours = [variant for variant in PAGEFIT if variant in real[0][0]]
    header("", *ours)
    for kinds in (["tuning", "held-out"], ["tuning"], ["held-out"]):
        programs = of_kinds(results, *kinds).values()
        if judged := [r for r in programs if saving(r, best_peer(r)) >= HEAD_ROOM]:
            title = f"share of the best peer's saving, {len(judged)} {' and '.join(kinds)} programs"
            row(title, *(share(judged, variant) for variant in ours))
    for other in (other for other in ("default", *PEERS) if other in real[0][0]):
        row(f"time against {other}", *(time_change(real, variant, other) for variant in ours))


def print_programs(results: Results) -> None:
    shown = [v for v in ("default-again", *PEERS, *PAGEFIT) if v in next(iter(results.values()))[0]]
    header("time", "rounds", "default", *shown)
    for name, rounds in results.items():
        times = (change(rounds, variant) for variant in shown)
        row(name, len(rounds), f"{mean(rounds, 'default'):.3g} s", *times)


def print_peaks(results: Results) -> None:
    header("program", "best peer", "its saving", "first's share", "peak", "best peer", "pagefit")
    for name, rounds in results.items():
        best, peak = best_peer(rounds), mean(rounds, "default", "peak_kib")
        saved = saving(rounds, best)
        part = f"{saving(rounds, 'first') / saved:.0%}" if saved >= HEAD_ROOM else ""
        ours = fmean(mean(rounds, v, "peak_kib") for v in ("first", "later") if v in rounds[0])
        peaks = (f"{kib / peak - 1:+.1%}" for kib in (mean(rounds, best, "peak_kib"), ours))
        row(name, best, f"{saved:.0%}", part, f"{peak / 1024:.0f} MiB", *peaks)


def read(log: Path) -> Results:
    results: Results = {}
    for entry in map(json.loads, log.read_text().splitlines()):
        results.setdefault(entry["workload"], []).append(entry["trials"])
    return results


def main(log: Path) -> None:
    results = read(log)
    if of_kinds(results, "tuning", "held-out"):
        print_means(results)
    for kinds in (["tuning", "held-out"], ["sparse"], ["control"]):
        if chosen := of_kinds(results, *kinds):
            print_programs(chosen)
    print_peaks(of_kinds(results, "tuning", "held-out", "sparse"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
