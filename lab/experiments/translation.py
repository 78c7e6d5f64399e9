"""The papers' workloads through `pagefit sim`, with real page tables, natively and in a VM.

Each trace has 20M events. Footprints of 512 MiB stand for 32 GiB, so the TLBs and caches are scaled
down by 64. SVM is liblinear, and the others are the lab's own loops. Elastic Translations is
modelled on a Neoverse N1, and the rest on a Broadwell.
"""

import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from host.arch import ARM64
from host.checker import Checker
from host.guest import Machine, boot
from host.kernels import kernel
from host.tracing import Tracer

from . import CA_PAGING, COALESCE, header, output_of, row
from .page import headline

EVENTS = 20_000_000
# The footprints are 512 MiB, which stands for 32 GiB.
SCALE = 64
SYSTEMS = {
    "THP": "",
    "CA paging": CA_PAGING,
    "ET": f"""echo always | tee {COALESCE}/fold {COALESCE}/place >/dev/null
        echo {1280 // SCALE} >{COALESCE}/tlb_entries""",
}
ALONE = {
    **{kind: f"paper-load {kind} 512" for kind in ("graph", "join", "btree", "xs", "gups")},
    "svm": "liblinear-train -s 7 -e 1e-30 /work/clicks /dev/null",
}
MIXED = {"btree, mixed": "paper-load btree 256", "xs, mixed": "paper-load xs 256"}
NAMES = [*ALONE, *MIXED]
Report = dict[str, Any]
# By workload: the reports for the SpOT paper's core, and for the Elastic Translations paper's.
Reports = dict[str, tuple[Report, Report]]


def write_clicks(path: Path) -> None:
    """Rows of 30 hashed features out of 60 million, as in kdd12. Their weights take 458 MiB."""
    draw, field = random.Random(1), 2_000_000
    with path.open("w") as file:
        for _ in range(20_000):
            features = (f"{1 + i * field + draw.randrange(field)}:1" for i in range(30))
            print(draw.choice((1, -1)), *features, file=file)


def script(setting: str) -> str:
    """Each program prints a dot when it is at work. They follow each other in one boot."""
    lines = [setting, "started() { until grep -qsF . $1; do sleep 0.2; done; }"]
    for group in [*([command] for command in ALONE.values()), list(MIXED.values())]:
        places = range(len(group))
        lines += [f"{command} >out{i} & pid{i}=$!" for i, command in enumerate(group)]
        lines += [f"started out{i}; kill -STOP $pid{i}" for i in places]
        lines += [f"kill -CONT $pid{i}; trace $pid{i}; kill -STOP $pid{i}" for i in places]
        lines += [f"kill -KILL $pid{i}; wait $pid{i} || rm out{i}" for i in places]
    return "\n".join(lines) + "\n"


def measure(folder: Path, setting: str, nested: bool, speeds: list[float]) -> Reports:
    tracer, reports = Tracer(folder, EVENTS), []

    def look(checker: Checker, pid: int) -> None:
        tracer.record(checker, pid, nested)
        with checker.monitor.paused():
            x86, arm = (
                tracer.model("--tlb", core, "--scale", str(SCALE)) for core in ("broadwell", "n1")
            )
            began = time.monotonic()
            tracer.model()
            speeds.append(EVENTS / (time.monotonic() - began))
        reports.append((x86, arm))

    (folder / "script").write_text(script(setting))
    command = "trace() { lab-trace $1; }; . ./script"
    if nested:
        command = f"{setting}\nnested --script script image - 864 'lab-trace $VMM $WORKLOAD'"
    machine = Machine(policy=False, tools=nested, timeout=3600, qemu_arguments=tracer.arguments)
    copies = [folder / "script", folder / "clicks", kernel(ARM64, "pagefit") / "image"]
    output_of(boot(machine, ["sh", "-ec", command], copies, experiment=look))
    return dict(zip(NAMES, reports, strict=True))


def overhead(report: Report, scheme: str = "paging") -> float:
    return float(next(found for found in report["schemes"] if found["name"] == scheme)["overhead"])


def spot_table(place: str, thp: Reports, ca: Reports) -> None:
    schemes = ["SpOT", "RMM", "Direct Segments", "hybrid coalescing"]
    header(
        [place, "runs for 99%, THP", "CA paging", "overhead, THP", *schemes]
        + ["removed by SpOT", "right", "wrong", "withheld", "unsafe loads"]
    )
    before, after = ({name: pair[0] for name, pair in system.items()} for system in (thp, ca))
    for name, report in after.items():
        row(
            name,
            *(found["contiguity"]["for_99"] for found in (before[name], report)),
            f"{overhead(before[name]):.1f}%",
            *(f"{overhead(report, scheme):.2f}%" for scheme in schemes),
            f"{1 - overhead(report, 'SpOT') / overhead(before[name]):.1%}",
            *(f"{count / report['misses']:.1%}" for count in report["predictions"].values()),
            f"{report['unsafe_loads']:.1f}%",
        )
    headline(f"{place} runs", statistics.mean(after[n]["contiguity"]["for_99"] for n in ALONE))
    if place == "nested":
        removed = (1 - overhead(after[n], "SpOT") / overhead(before[n]) for n in ALONE)
        headline("nested overhead", statistics.mean(overhead(before[name]) for name in ALONE))
        headline("removed", 100 * statistics.mean(removed))
        headline("unsafe", statistics.geometric_mean(after[name]["unsafe_loads"] for name in ALONE))


def elastic_table(place: str, thp: Reports, elastic: Reports) -> None:
    header([place, "misses in 1000, THP", "Elastic Translations", "speed-up"])
    gains = {}
    for name in NAMES:
        pair = thp[name][1], elastic[name][1]
        gains[name] = (100 + overhead(pair[0])) / (100 + overhead(pair[1]))
        rates = (f"{1000 * report['misses'] / report['accesses']:.1f}" for report in pair)
        row(name, *rates, f"{gains[name] - 1:+.1%}")
    headline(f"{place} gain", 100 * (statistics.geometric_mean(gains[name] for name in ALONE) - 1))


def main() -> None:
    speeds: list[float] = []
    with tempfile.TemporaryDirectory() as name:
        write_clicks(Path(name, "clicks"))
        for place in ("native", "nested"):
            thp, ca, elastic = (
                measure(Path(name), setting, place == "nested", speeds)
                for setting in SYSTEMS.values()
            )
            spot_table(place, thp, ca)
            elastic_table(place, thp, elastic)
    header(["the simulator's events a second (measured)", "slowest", "median", "fastest"])
    row(
        f"{len(speeds)} traces",
        *(f"{pick(speeds) / 1e6:.0f}M" for pick in (min, statistics.median, max)),
    )
