"""`pagefit attach`, as root and by default, on servers that hold over 8 GiB of hot memory.

Only one such server fits, so each round compares it with itself before and after. What is left
at the deadline is then tuned under a wider stall limit, which shows the whole gain.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import fmean, geometric_mean

from daemon import mib
from report import header, margin, row
from run import staged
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


def attached(server: Server, flags: str, spans: list[int]) -> tuple[float, float]:
    """Loads it under a new attach. Gives that one's share of a core in the last span, and peak."""
    tuner = server.spawn(f"env PAGEFIT_JOURNALS=journals ./pagefit attach {server.pid} {flags}", "")
    proc, share = Path(f"/proc/{tuner.pid}"), 0.0
    for seconds in spans:
        began, spent = time.monotonic(), cpu_seconds(proc)
        while time.monotonic() < began + seconds:
            server.take_turn()
        share = (cpu_seconds(proc) - spent) / (time.monotonic() - began)
    peak = mib(proc, "VmHWM")
    tuner.send_signal(signal.SIGINT)
    tuner.wait()
    return 100 * share, peak


def settled(name: str, server: Server, count: int) -> None:
    """What pagefit takes on a tuned server, once it has had two minutes to calm."""
    server.start()
    base = huge_mib()
    attached(server, "--stall-limit 250ms", [75])
    header(f"{name}, {server.resident_mib()} MiB, settled", "of a core", "peak", "huge")
    shares = []
    for number in range(count):
        share, peak = attached(server, "", [120, 60])
        shares.append(share)
        row(f"round {number + 1}", f"{share:.3f}%", f"{peak:.0f} MiB", f"{huge_mib() - base} MiB")
    if count > 1:
        row("all", f"{fmean(shares):.3f}% ± {margin(shares):.3f}")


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


def tuning(name: str, server: Server, count: int) -> None:
    rounds = []
    for _ in range(count):
        server.stop()
        server.start()
        rounds.append(Round(server))
        print([describe(rounds[-1:], limit) for limit in LIMITS], file=sys.stderr)
    header(f"{name}, {server.resident_mib()} MiB", *LIMITS)
    columns = [describe(rounds, limit) for limit in LIMITS]
    for title in columns[0]:
        row(title, *(column[title] for column in columns))


def main() -> None:
    kinds: dict[str, type[Server]] = {"redis": LargeRedis, "postgres": LargePostgres}
    parts = {"tuning": tuning, "settled": settled}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--server", choices=kinds)
    parser.add_argument("--part", choices=parts)
    options = parser.parse_args()
    if os.geteuid():
        sys.exit("bench/large.py needs root, so that no thread is paused")
    names = [options.server] if options.server else kinds
    for name, part in product(names, [options.part] if options.part else parts):
        with staged() as folder, ExitStack() as stack:
            server = kinds[name](folder, "attach")
            stack.callback(server.stop)
            parts[part](name, server, options.rounds)


if __name__ == "__main__":
    main()
