"""What the model expects of 2 MiB pages, for four real programs."""

import tempfile
from collections import Counter
from pathlib import Path

from host.cache import ROOT, run
from host.checker import Checker
from host.guest import Machine, boot
from host.tracing import Tracer

from . import header, output_of, row

EVENTS, WINDOWS = 10_000_000, 3
REDIS_LOOP = """while true do local keys = {}
    for i = 1, 50 do keys[i] = string.format("key:%d", math.random(5000000) - 1) end
    redis.call("exists", unpack(keys)) end"""
# The arguments of `generate`, and a script that sets `pid` and returns when the main loop runs.
# The inputs come from bench/programs/generate.c.
PROGRAMS = {
    "liblinear": (
        "svm 460000",
        """liblinear-train -s 1 -e 0.00001 -c 10 -v 6 input >out & pid=$!
        until [ -s out ]; do sleep 1; done""",
    ),
    "jellyfish": (
        "dna 42000000",
        "jellyfish count -m 25 -t 1 -L 2 -o /dev/null -s 100M input & pid=$!; sleep 20",
    ),
    "Redis": (
        "",
        f"""redis-server --port 0 --unixsocket s --save '' --enable-debug-command yes >&2 & pid=$!
        until [ -e s ]; do sleep 1; done
        redis-cli -s s debug populate 5000000 key 64 >&2
        redis-cli -s s eval '{REDIS_LOOP}' 0 & sleep 1""",
    ),
    "zstd": (
        "text 24000000",
        "zstd -q --ultra -22 --single-thread input -o /dev/null & pid=$!; sleep 90",
    ),
}


def measure(folder: Path, script: str) -> Counter[tuple[str, str]]:
    """Sums each count of the model over the windows, by page size."""
    tracer = Tracer(folder, EVENTS)
    sums: Counter[tuple[str, str]] = Counter()

    def look(checker: Checker, pid: int) -> None:
        tracer.record(checker, pid)
        for size in ("4K", "2M"):
            report = tracer.model_with_one_size(size, "--tlb", "zen4")
            sums.update({(size, n): report[n] for n in ("ideal_cycles", "walk_cycles")})

    script += f"\nfor _ in $(seq {WINDOWS}); do lab-trace $pid; sleep 5; done"
    machine = Machine(kernel="pagefit", timeout=1800, qemu_arguments=tracer.arguments)
    output_of(boot(machine, ["sh", "-ec", script], [folder / "input"], experiment=look))
    return sums


def main() -> None:
    run("make", "build/programs/generate", cwd=ROOT)
    header(["program", "overhead with 4 KiB", "with 2 MiB", "time saved (modelled)"])
    for name, (arguments, script) in PROGRAMS.items():
        with tempfile.TemporaryDirectory() as folder:
            text = run(ROOT / "build/programs/generate", *arguments.split()) if arguments else ""
            Path(folder, "input").write_text(text)
            sums = measure(Path(folder), script)
        small, huge = (sums[n, "walk_cycles"] / sums[n, "ideal_cycles"] for n in ("4K", "2M"))
        row(name, f"{small:.1%}", f"{huge:.1%}", f"{1 - (1 + huge) / (1 + small):.1%}")
