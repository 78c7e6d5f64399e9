"""`pagefit attach` on servers under load: the gain, the latency while it tunes, and its own CPU.

Three like servers take turns under load: one as it is, one with huge pages everywhere, and one that
pagefit attaches to. pagefit runs all the time, so its clock counts the other servers' turns too.
"""

import argparse
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, geometric_mean

from report import header, row
from run import staged
from servers import Postgres, PostgresLookups, Redis, Server, Turn, cpu_seconds

# A minute of load, since two servers take turns meanwhile.
DEADLINE = 120
# Tuning is over once nothing more has become huge for this many turns.
SETTLED = 12
MEASURED = 40
# One turn of each server, by variant.
Turns = dict[str, Turn]


@dataclass
class Trial:
    tuning: list[Turns]
    tuned: list[Turns]
    seconds: float
    # By the deadline under attach, and with huge pages everywhere.
    huge_mib: tuple[int, int]
    # The tuner's share of one core, once it has settled.
    cpu: float


def tuner_seconds(process: subprocess.Popen[bytes]) -> float:
    if process.poll() is not None:
        sys.exit(f"failed: {process.args!r}")
    return cpu_seconds(Path(f"/proc/{process.pid}"))


def trial(kind: type[Server], folder: Path, flags: str, draw: random.Random) -> Trial:
    with ExitStack() as stack:
        names = draw.sample(["default", "everywhere", "attach"], 3)
        servers = {name: kind(folder, name) for name in names}
        for server in servers.values():
            stack.callback(server.stop)
            server.start()
        tuned = servers["attach"]
        # Root needs to pause no thread.
        attach = f"./pagefit attach {tuned.pid} {flags}" + " --pause-threads" * bool(os.geteuid())
        tuner, began = tuned.spawn(f"env PAGEFIT_JOURNALS=journals {attach}", ""), time.monotonic()

        def take_turns(names: list[str]) -> None:
            for name in draw.sample(names, len(names)):
                servers[name].take_turn()

        sizes, times = [0], [0.0]

        def is_tuning() -> bool:
            sizes.append(tuned.huge_mib())
            times.append(time.monotonic() - began)
            return len(sizes) <= SETTLED or sizes[-SETTLED] < sizes[-1]

        take_turns(["default", "attach"])
        while is_tuning() and times[-1] < DEADLINE:
            take_turns(["default", "attach"])
        busy = next(turn for turn, size in enumerate(sizes) if size >= 0.99 * sizes[-1])
        first, huge = len(sizes) - 1, (sizes[-1], servers["everywhere"].huge_mib())
        for _ in range(MEASURED):
            take_turns(names)
        while is_tuning():
            take_turns(["attach"])
        cpu, seconds = tuner_seconds(tuner), time.monotonic()
        for _ in range(MEASURED):
            take_turns(["attach"])
        cpu = (tuner_seconds(tuner) - cpu) / (time.monotonic() - seconds)
        print(f"{kind.__name__}: MiB huge by turn:", *sizes[::4], file=sys.stderr)
        turns = {name: server.turns() for name, server in servers.items()}
        later = {name: own[0 if name == "everywhere" else first :] for name, own in turns.items()}
        return Trial(
            [{name: turns[name][i] for name in ("default", "attach")} for i in range(busy)],
            [{name: later[name][i] for name in names} for i in range(MEASURED)],
            times[busy],
            huge,
            cpu,
        )


def interval(rounds: list[list[Turns]], figure: Callable[[list[Turns]], float]) -> str:
    """A percentage. Its 95% interval resamples the rounds, and the turns within each."""
    draw = random.Random(1)

    def resampled() -> list[Turns]:
        chosen = draw.choices(rounds, k=len(rounds))
        return [turn for own in chosen for turn in draw.choices(own, k=len(own))]

    if not all(rounds):
        return "nothing was changed"
    values = sorted(100 * figure(resampled()) for _ in range(1000))
    whole = 100 * figure([turn for own in rounds for turn in own])
    return f"{whole:.1f}% ({values[25]:.1f} to {values[-25]:.1f})"


def change(variant: str, field: str) -> Callable[[list[Turns]], float]:
    def ratio(turn: Turns) -> float:
        return float(getattr(turn[variant], field) / getattr(turn["default"], field))

    return lambda turns: geometric_mean(map(ratio, turns)) - 1


def describe(trials: list[Trial]) -> dict[str, str]:
    tuning, tuned = [t.tuning for t in trials], [t.tuned for t in trials]
    head_room, gain = change("everywhere", "rate"), change("attach", "rate")
    return {
        "requests a second": f"{fmean(t['default'].rate for own in tuned for t in own):.0f}",
        "head-room": interval(tuned, head_room),
        "gain": interval(tuned, gain),
        "share of the head-room": interval(tuned, lambda turns: gain(turns) / head_room(turns)),
        "seconds of tuning": ", ".join(f"{t.seconds:.0f}" for t in trials),
        "MiB made huge": ", ".join("{} of {}".format(*t.huge_mib) for t in trials),
        "p99 while tuning": interval(tuning, change("attach", "p99")),
        "slowest request while tuning": interval(tuning, change("attach", "worst")),
        "p99 afterwards": interval(tuned, change("attach", "p99")),
        "p99 with huge pages everywhere": interval(tuned, change("everywhere", "p99")),
        "pagefit's share of a core once settled": ", ".join(f"{t.cpu:.2%}" for t in trials),
    }


def main() -> None:
    kinds: dict[str, type[Server]] = {
        "redis": Redis,
        "postgres": Postgres,
        "lookups": PostgresLookups,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--server", choices=kinds)
    parser.add_argument("--flags", default="", help="for pagefit attach")
    options = parser.parse_args()
    draw = random.Random(1)
    for name in [options.server] if options.server else kinds:
        with staged() as folder:
            rounds = range(options.rounds)
            trials = [trial(kinds[name], folder, options.flags, draw) for _ in rounds]
        header(name, "")
        for cells in describe(trials).items():
            row(*cells)


if __name__ == "__main__":
    main()
