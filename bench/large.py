"""`pagefit attach`, as root and by default, on servers that hold over 8 GiB of hot memory.

Only one such server fits, so each round compares it with itself before and after.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, geometric_mean

from daemon import mib
from report import header, margin, row
from run import stage
from servers import PostgresLookups, Redis, Server, Turn, cpu_seconds

# The turns before and after tuning, and the seconds that tuning may take.
MEASURED, DEADLINE = 30, 180
# The share of its memory that counts as tuned, and the turns without a change that end the tuning.
MOST, SETTLED = 0.9, 30


class LargeRedis(Redis):
    KEYS, VALUE, IS_RELOADED = 21_000_000, 256, False


class LargePostgres(PostgresLookups):
    SCALE = 550


@dataclass
class Round:
    before: list[Turn]
    meanwhile: list[Turn]
    after: list[Turn]
    # Until nine tenths of its memory were huge, and the share that was in the end.
    seconds: float
    share: float
    # The tuner's share of a core, if it had settled by the deadline, and its peak.
    cpu: float | None
    peak_mib: float


def one_round(server: Server, flags: str, cores: set[int]) -> Round:
    def take(count: int) -> None:
        for _ in range(count):
            server.take_turn()

    attach = ["./pagefit", "attach", str(server.pid), *flags.split()]
    attach = ["taskset", "--cpu-list", ",".join(map(str, cores)), *attach]
    env = {"PAGEFIT_JOURNALS": "journals", "PATH": os.defpath}
    take(MEASURED)
    size, base, began = server.resident_mib(), huge_mib(), time.monotonic()
    # The seconds, and the share that was huge, after each turn.
    looks: list[tuple[float, float]] = []
    with subprocess.Popen(attach, cwd=server.folder, env=env, stdout=sys.stderr) as tuner:
        proc, is_settled, cpu = Path(f"/proc/{tuner.pid}"), False, None
        while not is_settled and time.monotonic() - began < DEADLINE:
            take(1)
            looks.append((time.monotonic() - began, (huge_mib() - base) / size))
            is_settled = len(looks) > SETTLED and looks[-SETTLED][1] >= max(MOST, looks[-1][1])
        if is_settled:
            spent, since = cpu_seconds(proc), time.monotonic()
            take(MEASURED)
            cpu = (cpu_seconds(proc) - spent) / (time.monotonic() - since)
        peak = mib(proc, "VmHWM")
        tuner.send_signal(signal.SIGINT)
    take(0 if is_settled else MEASURED)
    turns, tuning = server.turns(), sum(share < MOST for _, share in looks)
    before, meanwhile = turns[:MEASURED], turns[MEASURED : MEASURED + tuning]
    seconds = min((seconds for seconds, share in looks if share >= MOST), default=float("inf"))
    return Round(before, meanwhile, turns[-MEASURED:], seconds, looks[-1][1], cpu, peak)


def huge_mib() -> int:
    """Of the whole machine, since reading the server's own would hold it up."""
    lines = (line.split() for line in Path("/proc/meminfo").read_text().splitlines())
    return sum(int(w[1]) for w in lines if w[0] in ("AnonHugePages:", "ShmemHugePages:")) >> 10


def change(rounds: list[Round], phase: str, field: str) -> str:
    def figure(turns: list[Turn]) -> float:
        return float(geometric_mean(getattr(turn, field) for turn in turns))

    changes = [100 * (figure(getattr(r, phase)) / figure(r.before) - 1) for r in rounds]
    return f"{fmean(changes):+.1f}%" + (f" ± {margin(changes):.1f}" if len(rounds) > 1 else "")


def main() -> None:
    kinds: dict[str, type[Server]] = {"redis": LargeRedis, "postgres": LargePostgres}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--server", choices=kinds)
    parser.add_argument("--flags", default="", help="for pagefit attach")
    parser.add_argument("--one-core", action="store_true", help="for the server and its client")
    options, cores = parser.parse_args(), os.sched_getaffinity(0)
    if options.one_core:
        os.sched_setaffinity(0, {min(cores)})
    if os.geteuid():
        sys.exit("bench/large.py needs root, so that no thread is paused")
    for name in [options.server] if options.server else kinds:
        with tempfile.TemporaryDirectory(prefix="pagefit-bench") as folder, ExitStack() as stack:
            stage(Path(folder))
            server, rounds = kinds[name](Path(folder), "attach"), []
            stack.callback(server.stop)
            for _ in range(options.rounds):
                server.stop()
                server.start()
                rounds.append(one_round(server, options.flags, cores))
            header(f"{name}, {server.resident_mib()} MiB", "")
        row("seconds until nine tenths are huge", ", ".join(f"{r.seconds:.0f}" for r in rounds))
        row("huge in the end", ", ".join(f"{r.share:.0%}" for r in rounds))
        for phase in ("meanwhile", "after"):
            for title, field in (("requests a second", "rate"), ("p99", "p99")):
                row(f"{title}, {phase}", change(rounds, phase, field))
        shares = (f"{r.cpu:.2%}" if r.cpu else "not settled" for r in rounds)
        row("pagefit's share of a core once settled", ", ".join(shares))
        row("pagefit's peak", f"{max(r.peak_mib for r in rounds):.0f} MiB")


if __name__ == "__main__":
    main()
