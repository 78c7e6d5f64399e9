"""Debian's large programs on the series: what of their code is huge, and what that is worth.

For coverage, each unmodified program starts from a cold cache on the debug kernel, with `text` on
`always` and no tuner. It is sampled for 12 s after its first 8 s. A cell gives the share of samples
on huge pages among those in whole 2 MiB regions, those in the busiest file, and all. The study of
thresholds takes 30M events of each program in five windows, on x86-64. The workloads are in
bench/code, and the databases run without a client.

The kernel collapses regions in the order of their faults, at about one a second under QEMU. So a
program with much start-up code, such as Clang, has little hot code on huge pages at first.
"""

import json
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from host.arch import ARM64, X86_64, Arch
from host.cache import ROOT
from host.guest import Machine, boot
from host.layouts import HUGE_PAGE, sections
from host.tracing import Tracer, pagefit

from . import COALESCE, THP, header, output_of, row

# Nothing is timed here, so real programs may as well meet its checks.
KERNEL = "debug"
JDK = "openjdk-17-jdk-headless"
PACKAGES = ("g++", "clang", "postgresql-15", "mariadb-server-core", "nodejs", JDK)
# Each workload of load.sh, and the name of its main process.
PROGRAMS = {
    "cc1plus": "cc1plus",
    "clang": "clang++",
    "postgres": "postgres",
    "mariadb": "mariadbd",
    "node": "node",
    "javac": "javac",
}
PRELUDE = f"""
    echo madvise >{THP}/enabled
    as_user() {{ busybox su user -c "PATH=$PATH; $*"; }}
    prepare() {{ mkdir -m 777 /work/$1; cd /work/$1; as_user ../code/load.sh $1 prepare; }}
    finish() {{ killall -9 $1 || true; wait; rm -f data/postmaster.pid; }}
"""
COVERAGE = f"""
    echo always >{COALESCE}/text
    measure() {{
        as_user "$4 ../code/load.sh $2" >/dev/null 2>log &
        ${{5:-sleep 8}}; pid=$(pidof $3) || {{ cat log >&2; exit 1; }}
        pagefit record -o profile --pid $pid --for 12s >/dev/null
        echo "== $1 profile"; cat profile; echo; echo "== $1 maps"; cat /proc/$pid/smaps
        finish $3
    }}
"""
# From a cold cache, the worker takes longer over Clang's 150 MiB than the others' samples wait.
RESTED = """
    await_rest() {
        before=; while now=$(grep text_promoted /proc/vmstat); [ "$now" != "$before" ]; do
            before=$now; sleep 8
        done
    }
    cd /work/clang; measure "clang, once the worker rests" clang clang++ "" await_rest
"""
PADDED = f"""
    cd /work/postgres; mkdir copy
    pagefit align --over-data /usr/lib/postgresql/15/bin/postgres -o copy/postgres >&2
    measure "postgres, aligned over data" postgres postgres COPY=copy
    echo data >{COALESCE}/text_padding
    measure "postgres, padded over data" postgres postgres
"""
WINDOWS, WINDOW_EVENTS, GAP_SECONDS = 5, 6_000_000, 6
THRESHOLDS = ("off", "32", "28", "24", "16", "8", "4", "1")


def run_script(machine: Machine, script: str, **more: Any) -> dict[str, str]:
    outcome = boot(machine, ["sh", "-ec", PRELUDE + script], [ROOT / "bench/code"], **more)
    return sections(output_of(outcome))


def count_samples(profile: dict[str, Any]) -> Counter[str]:
    counts: Counter[str] = Counter()
    largest = max((m for m in profile["code"] if m["path"]), key=lambda m: len(m["samples"]))
    for mapping in profile["code"]:
        start, end = (int(mapping["range"][edge], 16) for edge in ("start", "end"))
        huge = {int(at, 16) for at, seen in mapping["regions"].items() if seen["huge"]}
        for sample in mapping["samples"]:
            region = int(sample["address"], 16) // HUGE_PAGE * HUGE_PAGE
            kinds = ["all"] + ["main"] * (mapping is largest)
            kinds += ["whole"] * bool(mapping["path"] and start <= region <= end - HUGE_PAGE)
            counts.update(kinds + [f"huge {kind}" for kind in kinds if region in huge])
    return counts


def folded_share(maps: str) -> float:
    """Of the resident code in files that is not on huge pages."""
    code = "".join(part for part in re.split(r"(?m)^\w+-\w+ ", maps) if part.startswith("r-xp"))
    resident, huge, folded = (
        sum(map(int, re.findall(rf"(?m)^{field}: +(\d+)", code)))
        for field in ("Rss", "FilePmdMapped", "PteCoalesced")
    )
    return folded / (resident - huge)


def coverage_on(arch: Arch) -> None:
    script = "".join(f"prepare {n}; measure {n} {n} {own}\n" for n, own in PROGRAMS.items())
    machine = Machine(arch, KERNEL, packages=PACKAGES, timeout=3000)
    seen = run_script(machine, COVERAGE + script + RESTED + (PADDED if arch is X86_64 else ""))
    for name in (key.removesuffix(" maps") for key in seen if key.endswith(" maps")):
        counts = count_samples(json.loads(seen[f"{name} profile"]))
        shares = (
            counts[f"huge {kind}"] / max(counts[kind], 1) for kind in ("whole", "main", "all")
        )
        folded = f"{folded_share(seen[f'{name} maps']):.0%}" if arch is ARM64 else ""
        row(arch.name, name, counts["all"], *(f"{share:.1%}" for share in shares), folded)


def coverage() -> None:
    header(
        ["", "program", "samples", "huge: of those in whole regions", "of its busiest file's"]
        + ["of all", "other code in 64 KiB"]
    )
    for arch in (X86_64, ARM64):
        coverage_on(arch)


def record(folder: Path) -> None:
    """Leaves each program's trace, and the ranges of its code that could hold a huge page."""
    tracer = Tracer(folder, WINDOW_EVENTS)
    windows: list[Path] = []
    script = f"taskset -p 1 $$ >&2; echo always >{COALESCE}/align\n"
    for name, process in PROGRAMS.items():
        script += f"""prepare {name}
            as_user taskset 2 ../code/load.sh {name} >/dev/null 2>log &
            sleep {3 * GAP_SECONDS}
            for _ in $(seq {WINDOWS}); do sleep {GAP_SECONDS}; lab-ask window >&2; done
            echo == {name}; cat /proc/$(pidof {process})/maps; finish {process}
        """

    def take_window(_: bytes) -> None:
        windows.append(folder / f"window{len(windows)}")
        windows[-1].write_bytes(tracer.take_window())

    traced = tracer.arguments
    machine = Machine(X86_64, KERNEL, packages=PACKAGES, qemu_arguments=traced, timeout=6000)
    for name, maps in run_script(machine, script, sinks={"window": take_window}).items():
        tracer.save(b"".join(windows.pop(0).read_bytes() for _ in range(WINDOWS)))
        tracer.trace.rename(folder / name)
        ranges = re.findall(r"(?m)^(\w+)-(\w+) ..x", maps)
        large = [(a, b) for a, b in ranges if int(b, 16) - int(a, 16) >= HUGE_PAGE]
        (folder / f"{name}.code").write_text("".join(f"0x{a}-0x{b}\n" for a, b in large))


def sweep(folder: Path, name: str, tlb: str) -> None:
    def cell(threshold: str, *more: str) -> str:
        code = ("--code", f"{folder / name}.code", "--code-threshold", threshold, *more)
        words = (str(folder / name), "--page-size", "4K", "--tlb", tlb, "--json", *code)
        report = json.loads(pagefit("sim", *words))
        counts = ("code_first_level_misses", "code_misses", "misses")
        rates = " / ".join(f"{1e6 * report[c] / report['instructions']:.0f}" for c in counts)
        return f"{rates} ({len(report['promoted']['regions'])})"

    row(name, tlb, *map(cell, THRESHOLDS), cell("1", "--pad"))


def study() -> None:
    """Cells: first-level and last-level code misses, and data misses, in a million instructions."""
    with tempfile.TemporaryDirectory() as name:
        record(Path(name))
        header(["code L1 / code walks / data walks (huge pages)", "", *THRESHOLDS, "1, padded"])
        for tlb in ("skylake", "zen3"):
            for program in PROGRAMS:
                sweep(Path(name), program, tlb)
