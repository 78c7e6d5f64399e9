"""Redis's peak memory through background saves, with and without `pagefit attach`.

A huge page that a write has torn is in no process's resident size, so a memory cgroup does the
counting. That takes root.
"""

import argparse
import os
import re
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

from report import header, row
from run import staged
from servers import Redis

CGROUPS = Path("/sys/fs/cgroup")
SAVES = 3
# About a quarter of the pages are written in each save, and as many again before the next.
WRITES = 30_000
SECONDS_BETWEEN = 8


class Meter(threading.Thread):
    """Finds the peak of a cgroup's memory, apart from the files that it has written."""

    def __init__(self) -> None:
        super().__init__()
        is_v1 = (CGROUPS / "memory").is_dir()
        self.group = CGROUPS / ("memory" if is_v1 else "") / f"pagefit-bench-{os.getpid()}"
        self.usage = self.group / ("memory.usage_in_bytes" if is_v1 else "memory.current")
        self.group.mkdir()
        self.peak, self.ending = 0, threading.Event()

    def files(self) -> int:
        stat = (self.group / "memory.stat").read_text()
        return int(re.findall(r"^(?:cache|file) (\d+)", stat, re.MULTILINE)[0])

    def run(self) -> None:
        while not self.ending.wait(0.02):
            before, usage = self.files(), int(self.usage.read_text())
            self.peak = max(self.peak, usage - max(before, self.files()))


class Confined(Redis):
    group: Path

    def until(self, command: str) -> None:
        (self.group / "cgroup.procs").write_text(str(self.pid))
        super().until(command)


def peak_mib(folder: Path, variant: str) -> float:
    with ExitStack() as stack:
        server, meter = Confined(folder, variant), Meter()
        server.group = meter.group
        stack.callback(meter.group.rmdir)
        stack.callback(server.stop)
        server.start()
        server.cli("config set dbfilename saved.rdb")
        if variant == "attach":
            attach = f"./pagefit attach {server.pid} --stall-limit 50ms"
            server.spawn(f"env PAGEFIT_JOURNALS=journals {attach}", "")
            deadline = time.monotonic() + 120
            while server.huge_mib() < 700:
                server.take_turn()
                if time.monotonic() > deadline:
                    sys.exit(f"pagefit did not tune Redis\n{(folder / 'attach.log').read_text()}")
        meter.start()
        stack.callback(meter.join)
        stack.callback(meter.ending.set)
        for _ in range(SAVES):
            server.cli("bgsave")
            server.load("set", WRITES)
            while "rdb_bgsave_in_progress:1" in server.cli("info persistence"):
                server.take_turn()
            for _ in range(SECONDS_BETWEEN):
                server.load("set", WRITES // SECONDS_BETWEEN)
                end = time.monotonic() + 1
                while time.monotonic() < end:
                    server.take_turn()
        return meter.peak / (1 << 20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if os.geteuid():
        sys.exit("bench/saving.py needs root, to make a memory cgroup")
    header("round", "default", "attach", "change")
    with staged() as folder:
        for number in range(1, options.rounds + 1):
            order = ["default", "attach"][:: 1 if number % 2 else -1]
            peaks = {variant: peak_mib(folder, variant) for variant in order}
            default, attach = peaks["default"], peaks["attach"]
            row(number, f"{default:.0f} MiB", f"{attach:.0f} MiB", f"{attach / default - 1:+.1%}")


if __name__ == "__main__":
    main()
