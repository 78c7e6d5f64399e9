"""`pagefit attach`, as root and by default, on servers that hold over 8 GiB of hot memory.

Only one such server fits, so each round compares it with itself before and after. What is left
at the deadline is then tuned under a wider stall limit, which shows the whole gain.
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
from servers import PostgresLookups, Redis, Server, cpu_seconds

# The turns before and after tuning, and the seconds that tuning may take.
MEASURED, DEADLINE = 30, 180
# The share of its memory that counts as tuned, and the turns without a change that end the tuning.
MOST, SETTLED = 0.9, 20
# The default, and the wider one.
LIMITS = ("5ms", "50ms")


class LargeRedis(Redis):
    KEYS, VALUE, IS_RELOADED = 21_000_000, 256, False


class LargePostgres(PostgresLookups):
    SCALE = 550


@dataclass
class Phase:
    """One call of attach."""

    # Its turns, by their places among the server's.
    meanwhile: slice
    after: slice
    seconds: float
    # Of the server's memory, in the end.
    huge: float
    peak_mib: float


class Round:
    def __init__(self, server: Server) -> None:
        self.server, self.count = server, 0
        self.take(MEASURED)
        self.size, self.base = server.resident_mib(), huge_mib()
        self.phases = {limit: self.tune(limit) for limit in LIMITS}
        self.turns = server.turns()

    def take(self, count: int) -> slice:
        for _ in range(count):
            self.server.take_turn()
        self.count += count
        return slice(self.count - count, self.count)

    def tune(self, limit: str) -> Phase:
        attach = ["./pagefit", "attach", str(self.server.pid), "--stall-limit", limit]
        env, first, began = {"PAGEFIT_JOURNALS": "journals"}, self.count, time.monotonic()
        # The seconds, and the share that was huge, after each turn.
        looks: list[tuple[float, float]] = []
        with subprocess.Popen(attach, cwd=self.server.folder, env=env, stdout=sys.stderr) as tuner:
            is_settled = False
            while not is_settled and time.monotonic() - began < DEADLINE:
                self.take(1)
                looks.append((time.monotonic() - began, (huge_mib() - self.base) / self.size))
                is_settled = len(looks) > SETTLED and looks[-SETTLED][1] >= max(MOST, looks[-1][1])
            after = self.take(MEASURED * is_settled)
            peak = mib(Path(f"/proc/{tuner.pid}"), "VmHWM")
            tuner.send_signal(signal.SIGINT)
        after = after if is_settled else self.take(MEASURED)
        busy = max(1, sum(share < MOST for _, share in looks))
        return Phase(slice(first, first + busy), after, looks[busy - 1][0], looks[-1][1], peak)

    def change(self, limit: str, when: str, field: str) -> float:
        def figure(turns: slice) -> float:
            return float(geometric_mean(getattr(turn, field) for turn in self.turns[turns]))

        return 100 * (figure(getattr(self.phases[limit], when)) / figure(slice(MEASURED)) - 1)


def settled_cpu(server: Server) -> float:
    """The share of a core that pagefit takes on a tuned server, once it has had time to calm."""
    tuner = server.spawn(f"env PAGEFIT_JOURNALS=journals ./pagefit attach {server.pid}", "")
    marks = []
    for seconds in (120, 60):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            server.take_turn()
        marks.append(cpu_seconds(Path(f"/proc/{tuner.pid}")))
    return (marks[1] - marks[0]) / 60


def huge_mib() -> int:
    """Of the whole machine, since reading the server's own would hold it up."""
    lines = (line.split() for line in Path("/proc/meminfo").read_text().splitlines())
    return sum(int(w[1]) for w in lines if w[0] in ("AnonHugePages:", "ShmemHugePages:")) >> 10


def describe(rounds: list[Round], limit: str) -> dict[str, str]:
    phases = [r.phases[limit] for r in rounds]
    cells = {
        "seconds of tuning": ", ".join(f"{p.seconds:.0f}" for p in phases),
        "huge in the end": ", ".join(f"{p.huge:.0%}" for p in phases),
    }
    for when in ("meanwhile", "after"):
        for title, field in (("requests a second", "rate"), ("p99", "p99")):
            changes = [r.change(limit, when, field) for r in rounds]
            spread = f" ± {margin(changes):.1f}" if len(rounds) > 1 else ""
            cells[f"{title}, {when}"] = f"{fmean(changes):+.1f}%{spread}"
    return cells | {"pagefit's peak": f"{max(p.peak_mib for p in phases):.0f} MiB"}


def main() -> None:
    kinds: dict[str, type[Server]] = {"redis": LargeRedis, "postgres": LargePostgres}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--server", choices=kinds)
    options = parser.parse_args()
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
                rounds.append(Round(server))
                print([describe(rounds[-1:], limit) for limit in LIMITS], file=sys.stderr)
            print(f"once settled, pagefit takes {settled_cpu(server):.2%} of a core")
            header(f"{name}, {server.resident_mib()} MiB", *LIMITS)
        columns = [describe(rounds, limit) for limit in LIMITS]
        for title in columns[0]:
            row(title, *(column[title] for column in columns))


if __name__ == "__main__":
    main()
