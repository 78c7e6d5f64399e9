"""Sets what `pagefit trial` finds in one Redis beside the difference between two separate ones."""

import argparse
import json
import random
import tempfile
from contextlib import ExitStack
from pathlib import Path

from report import header, row
from run import stage
from servers import Redis
from services import change, interval

TURNS = 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flags", default="", help="for pagefit trial")
    flags, draw = parser.parse_args().flags, random.Random(1)
    with tempfile.TemporaryDirectory(prefix="pagefit-bench") as name, ExitStack() as stack:
        stage(Path(name))
        servers = [Redis(Path(name), variant) for variant in ("default", "everywhere")]
        for server in servers:
            stack.callback(server.stop)
            server.start()
        for _ in range(TURNS):
            for server in draw.sample(servers, 2):
                server.take_turn()
        turns = [{server.variant: server.turns()[i] for server in servers} for i in range(TURNS)]

        tried = servers[0]
        load = tried.spawn(
            f"redis-benchmark {tried.socket} -t get -r {tried.KEYS} -P 16 -n 2000000000 --csv"
        )
        stack.callback(load.kill)
        probe = f"redis-cli {tried.socket} info stats | sed -n s/total_commands_processed://p"
        trial = f"./pagefit trial {tried.pid} --pause-threads --json --total --probe '{probe}'"
        found = json.loads(tried.shell(f"env PAGEFIT_JOURNALS=journals {trial} {flags}"))
    header("Redis", "requests a second")
    row("two servers", interval([turns], change("everywhere", "rate")))
    title = (
        f"trial: {found['hot'] >> 20} MiB, {len(found['pairs'])} pairs, {found['seconds']:.0f} s"
    )
    row(
        f"{title}, {found['verdict']}",
        "{mean:.1f}% ({low:.1f} to {high:.1f})".format(**found["change"]),
    )


if __name__ == "__main__":
    main()
