"""`pagefit daemon`: its cost among idle processes and under churn, and its gain. It needs root."""

import argparse
import os
import random
import re
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean, geometric_mean

from report import change, header, mean, row
from run import run_round, shell, stage, staged
from servers import TURN, Dictionary, PostgresLookups, Redis, Server, cpu_seconds
from services import Turns, interval
from services import change as throughput

VARIANTS = ("default", "everywhere", "daemon")
# About what the three services hold. Each has huge pages for all of its own under `everywhere`.
HUGE_BUDGET_MIB = 800
MEASURED = 16


class SmallRedis(Redis):
    KEYS = 1_500_000


class SmallPostgres(PostgresLookups):
    SCALE = 20


@contextmanager
def daemon(folder: Path, config: str) -> Iterator[Path]:
    """Gives its folder in /proc."""
    (folder / "config").write_text(config)
    words = ["./pagefit", "daemon", "--config", "config", "--state", "state"]
    with (folder / "daemon.log").open("w") as log:
        process = subprocess.Popen(words, cwd=folder, env={"PAGEFIT_JOURNALS": "j"}, stderr=log)
    try:
        yield Path(f"/proc/{process.pid}")
    finally:
        process.terminate()
        if process.wait():
            raise SystemExit((folder / "daemon.log").read_text())


def mib(proc: Path, field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", (proc / "status").read_text())[0]) / 1024


def idle(folder: Path, _: int) -> None:
    """It has a plan, so it also looks out for new processes."""
    (folder / "state").mkdir(0o700)
    (folder / "state/0-0-0-0.plan").touch()
    header("idle processes", "share of a core", "peak MiB")
    sleepers: list[int] = []
    for count in (1000, 10_000):
        words = ["/bin/sleep", "9999"]
        sleepers += (os.posix_spawn(words[0], words, {}) for _ in range(count - len(sleepers)))
        with daemon(folder, "") as proc:
            time.sleep(6)
            before = cpu_seconds(proc)
            time.sleep(30)
            row(count, f"{(cpu_seconds(proc) - before) / 30:.3%}", f"{mib(proc, 'VmHWM'):.1f}")
    for pid in sleepers:
        os.kill(pid, 9)
    for pid in sleepers:
        os.waitpid(pid, 0)


def churn(folder: Path, _: int) -> None:
    """Each job is a new program that is busy for a second or so, among many that end at once."""
    header("minute", "jobs", "tuned", "least MiB", "fewest descriptors")
    jobs, draw = 0, random.Random(1)
    with daemon(folder, 'interval = "200ms"\npressure = "100%"') as proc:
        for minute in range(5, 35, 5):
            end, looks = time.monotonic() + 300, []
            while time.monotonic() < end:
                (folder / "job").unlink(missing_ok=True)
                shutil.copy(folder / "pattern", folder / "job")
                with (folder / "job").open("ab") as job:
                    job.write(bytes(jobs))
                script = f"timeout {draw.uniform(0.2, 1.5):.1f} ./job chase 96 999"
                script += "; for i in $(seq 50); do /bin/true; done; sleep 2"
                subprocess.run(script, shell=True, cwd=folder, check=True)
                looks.append((mib(proc, "RssAnon"), len(os.listdir(proc / "fd"))))
                jobs += 1
            tuned = (folder / "daemon.log").read_text().count("tuning process")
            row(minute, jobs, tuned, f"{min(looks)[0]:.2f}", min(look[1] for look in looks))


def one_round(home: Path, draw: random.Random, loading: int) -> tuple[dict[str, list[Turns]], int]:
    """Each service's turns, and the most that the daemon's three had in huge pages."""
    kinds: dict[str, type[Server]] = {
        "Redis": SmallRedis,
        "PostgreSQL": SmallPostgres,
        "Python": Dictionary,
    }
    servers: dict[tuple[str, str], Server] = {}
    with ExitStack() as stack:
        for name, kind in kinds.items():
            (home / name).mkdir()
            stage(home / name)
            for variant in draw.sample(VARIANTS, 3):
                server = servers[name, variant] = kind(home / name, variant)
                stack.callback(server.stop)
                server.start()
        config = f'huge_budget = "{HUGE_BUDGET_MIB}M"\nothers = "ignore"\n[[rule]]\nuid = 1\n'
        stack.enter_context(daemon(home, config))
        tuned, most = [servers[name, "daemon"] for name in kinds], 0

        def load(server: Server) -> None:
            for _ in range(int(loading / TURN)):
                server.take_turn()

        # They are busy at once while it tunes, as on a real machine.
        threads = [threading.Thread(target=load, args=[server]) for server in tuned]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            most = max(most, sum(server.huge_mib() for server in tuned))
            time.sleep(1)
        print("MiB huge as the turns begin:", [s.huge_mib() for s in tuned], file=sys.stderr)
        for _ in range(MEASURED):
            for server in draw.sample(list(servers.values()), len(servers)):
                server.take_turn()
            most = max(most, sum(server.huge_mib() for server in tuned))
        sizes = {v: [servers[name, v].huge_mib() for name in kinds] for v in VARIANTS[1:]}
        print("MiB in huge pages:", sizes, (home / "daemon.log").read_text(), file=sys.stderr)
        turns = {key: server.turns()[-MEASURED:] for key, server in servers.items()}
    by_turn = range(MEASURED)
    return {n: [{v: turns[n, v][i] for v in VARIANTS} for i in by_turn] for n in kinds}, most


def services(folder: Path, rounds: int, loading: int = 45) -> None:
    """They are loaded for `loading` seconds before the turns."""
    draw, results = random.Random(1), []
    for number in range(rounds):
        (home := folder / str(number)).mkdir()
        stage(home)
        results.append(one_round(home, draw, loading))
        shutil.rmtree(home)
    names = list(results[0][0])
    # One turn of all nine servers.
    joined = [
        [{f"{n} {v}": own[n][i][v] for n in names for v in VARIANTS} for i in range(MEASURED)]
        for own, _ in results
    ]

    def gain(variant: str, of: list[str]) -> Callable[[list[Turns]], float]:
        return lambda turns: fmean(
            geometric_mean(t[f"{n} {variant}"].rate / t[f"{n} default"].rate for t in turns) - 1
            for n in of
        )

    header("throughput", "huge pages everywhere", "daemon")
    for label, of in [*((name, [name]) for name in names), ("mean", names)]:
        row(label, *(interval(joined, gain(variant, of)) for variant in VARIANTS[1:]))
    own, best = gain("daemon", names), gain("everywhere", names)
    print("share of the total gain:", interval(joined, lambda turns: own(turns) / best(turns)))
    print(f"most in huge pages: {max(most for _, most in results)} of {HUGE_BUDGET_MIB} MiB")


def settled(folder: Path, rounds: int) -> None:
    services(folder, rounds, loading=90)


def restart(folder: Path, rounds: int) -> None:
    """The time from the start of a job that fills 1 GiB and reads it, until its end."""
    settings = (
        'stall_limit = "100ms"\ninterval = "1s"\nothers = "ignore"\n[[rule]]\ncommand = "pattern"'
    )
    shutil.copy(folder / "pattern", folder / "untuned")
    commands = {"default": "./untuned", "daemon": "./pattern"}
    commands["everywhere"] = "env LD_PRELOAD=$PWD/everywhere.so ./untuned"
    commands = {variant: f"{command} uniform 1024 100" for variant, command in commands.items()}
    with daemon(folder, settings):
        shell("timeout 15 ./pattern uniform 1024 99999 || true", folder)
        results = [run_round(commands, folder) for _ in range(2 * rounds)]
    header("restart", *VARIANTS)
    row("time", f"{mean(results, 'default'):.2f} s", *(change(results, v) for v in VARIANTS[1:]))


def restarted(folder: Path, rounds: int) -> None:
    """Redis's first turns after it has loaded its data again, under the default settings."""
    draw, results = random.Random(1), []
    servers = {variant: Redis(folder, variant) for variant in VARIANTS}
    with ExitStack() as stack, daemon(folder, 'others = "ignore"\n[[rule]]\nuid = 1\n'):
        for server in servers.values():
            stack.callback(server.stop)
        (tuned := servers["daemon"]).start()
        for _ in range(int(60 / TURN)):
            tuned.take_turn()
        for _ in range(rounds):
            # The daemon's starts last, so that it has no time to catch up.
            for server in servers.values():
                server.stop()
                server.start()
            print("MiB huge once it answers:", tuned.huge_mib(), file=sys.stderr)
            for _ in range(MEASURED):
                for server in draw.sample(list(servers.values()), len(servers)):
                    server.take_turn()
            results.append([{v: servers[v].turns()[i] for v in VARIANTS} for i in range(MEASURED)])
    best, own = (throughput(variant, "rate") for variant in VARIANTS[1:])
    header("restarted Redis", "huge pages everywhere", "daemon", "its share")
    figures = (best, own, lambda turns: own(turns) / best(turns))
    row("requests a second", *(interval(results, figure) for figure in figures))


def main() -> None:
    parts: dict[str, Callable[[Path, int], None]] = {
        part.__name__: part for part in (idle, services, settled, restart, restarted, churn)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("parts", nargs="+", choices=parts)
    options = parser.parse_args()
    if not os.environ.get("PAGEFIT_ISOLATED"):
        parser.error("it would tune every process here; run it under tools/isolated")
    for name in options.parts:
        with staged() as folder:
            parts[name](folder, options.rounds)


if __name__ == "__main__":
    main()
