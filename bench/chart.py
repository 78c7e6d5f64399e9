"""Draws a log of runs as an SVG chart: each way's change in time, and its worst peak of memory."""

import sys
from functools import partial
from pathlib import Path

from report import interval, mean, of_kinds, read, time_ratio

WAYS = {
    "first": "pagefit run",
    "later": "pagefit run, a later run",
    "glibc": "glibc's tunable",
    "everywhere": "huge pages everywhere",
    "jemalloc": "jemalloc with huge pages",
    "mimalloc": "mimalloc with huge pages",
}
# In pixels: where the bars begin, a point of saving, a row, and where the last column begins.
ZERO, POINT, ROW, MEMORY = 230, 14, 28, 560


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{words}</text>'


def main(log: Path) -> None:
    results = read(log)
    real = list(of_kinds(results, "tuning", "held-out").values())
    everything = of_kinds(results, "tuning", "held-out", "sparse").values()
    bold = 'font-weight="bold"'
    parts = [
        text(ZERO, 24, f"time saved on {len(real)} programs", bold),
        text(MEMORY, 24, "worst peak of memory", bold),
    ]
    for number, (way, title) in enumerate(WAYS.items()):
        y = 56 + number * ROW
        saved = [1 - ratio for ratio in reversed(interval(real, partial(time_ratio, variant=way)))]
        low, middle, high = (ZERO + 100 * POINT * share for share in saved)
        peaks = (
            mean(rounds, way, "peak_kib") / mean(rounds, "default", "peak_kib")
            for rounds in everything
            if way in rounds[0]
        )
        colour = "#1f6feb" if title.startswith("pagefit") else "#8c959f"
        parts += [
            text(12, y, title),
            f'<path d="M{ZERO} {y - 5}H{middle:.0f}" stroke="{colour}" stroke-width="18"/>',
            f'<path d="M{low:.0f} {y - 5}H{high:.0f}" stroke="#000" stroke-width="1.5"/>',
            text(max(high, ZERO) + 8, y, f"{saved[1]:.1%}"),
            text(MEMORY, y, f"{max(peaks):.2f} times that of small pages"),
        ]
    size = f'width="800" height="{48 + len(WAYS) * ROW}"'
    print(
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14">'
    )
    print(f'<rect {size} fill="#fff"/>', *parts, "</svg>", sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
