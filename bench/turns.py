"""Runs commands in turns of a fifth of a second, with all but one of them frozen.

A shared machine's speed drifts by a tenth and more within a minute. Commands that take turns meet
the same drift, so their times compare far better than those of runs made one after another.
"""

import mmap
import os
import select
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

TURN = 0.2
# A program cannot tell that it was frozen here. Without it, job control's signals do.
FREEZER = Path("/sys/fs/cgroup/freezer")
CAN_FREEZE = os.access(FREEZER, os.W_OK)


def ask_freezer(group: Path, frozen: bool) -> bool:
    """Returns whether the group has reached that state."""
    (group / "freezer.state").write_text("FROZEN" if frozen else "THAWED")
    return not frozen or "FROZEN" in (group / "freezer.state").read_text()


def family(root: int) -> list[int]:
    pids = [root]
    for pid in pids:
        with suppress(OSError):
            for children in Path(f"/proc/{pid}/task").glob("*/children"):
                pids += map(int, children.read_text().split())
    return pids


def is_running(pid: int) -> bool:
    with suppress(OSError):
        stats = (path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/stat"))
        return any(stat.rpartition(")")[2].split()[0] in "RS" for stat in stats)
    return False


def stop_group(leader: int) -> None:
    """A thread in a ptrace stop can sit on the signal while the others run, so this checks."""
    while True:
        os.killpg(leader, signal.SIGSTOP)
        for _ in range(50):
            if not any(map(is_running, family(leader))):
                return
            time.sleep(0.0001)
        os.killpg(leader, signal.SIGCONT)
        time.sleep(0.002)


def warm_free_memory(mib: int) -> None:
    """A VM's host takes idle memory back within seconds, and its first touch is then up to a
    hundred times slower. The kernel hands out the memory that was freed last, so this is enough."""
    with mmap.mmap(-1, mib << 20, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[::4096] = bytes(mib << 8)


class Runner:
    """A shell command, which starts at its first turn. `files` is the stem of its own files."""

    def __init__(self, command: str, environment: dict[str, str], files: Path) -> None:
        self.command, self.files = command, files
        self.environment = environment | {"FROZEN_TIME": f"{files}.frozen"}
        self.group = FREEZER / f"pagefit-bench-{os.getpid()}-{files.name}" if CAN_FREEZE else None
        self.process: subprocess.Popen[bytes] | None = None
        self.seconds = 0.0
        self.turns = 0
        self.frozen_at = 0
        # Anonymous memory and its huge part, in KiB, now and then.
        self.memory: list[tuple[int, int]] = []
        with open(f"{files}.frozen", "wb+") as file:
            file.truncate(8)
            self.frozen_time = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")

    def set_frozen(self, frozen: bool) -> None:
        if self.process and not self.group:
            with suppress(ProcessLookupError):
                if frozen:
                    stop_group(self.process.pid)
                else:
                    os.killpg(self.process.pid, signal.SIGCONT)
        # The freezer misses a thread that enters a ptrace stop meanwhile, unless it is asked again.
        while self.group and not ask_freezer(self.group, frozen):
            time.sleep(0.0001)

    def start(self) -> subprocess.Popen[bytes]:
        join = ""
        if self.group:
            self.group.mkdir()
            join = f"echo $$ >{self.group}/cgroup.procs; "
        with open(f"{self.files}.out", "w") as out, open(f"{self.files}.err", "w") as err:
            return subprocess.Popen(
                f"{join}exec {self.command}",
                shell=True,
                cwd=self.files.parent,
                env=self.environment,
                stdout=out,
                stderr=err,
                stdin=subprocess.DEVNULL,
                process_group=0,
            )

    def take_turn(self) -> bool:
        """Returns whether it needs another."""
        warm_free_memory(128)
        began = time.monotonic_ns()
        if self.process:
            self.frozen_time[0] += began - self.frozen_at
            self.set_frozen(False)
        self.process = self.process or self.start()
        exit_event = os.pidfd_open(self.process.pid)
        ended = select.select([exit_event], [], [], TURN)[0]
        os.close(exit_event)
        if not ended:
            self.set_frozen(True)
        self.frozen_at = time.monotonic_ns()
        self.seconds += (self.frozen_at - began) / 1e9
        if not ended:
            self.weigh(self.process.pid)
        return not ended

    def weigh(self, root: int) -> None:
        self.turns += 1
        if self.turns % 3 != 1:
            return
        anonymous, huge = 0, 0
        for pid in family(root):
            with suppress(OSError, KeyError):
                lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
                fields = dict(line.split()[:2] for line in lines)
                anonymous += int(fields["Anonymous:"])
                huge += int(fields["AnonHugePages:"])
        self.memory.append((anonymous, huge))

    def finish(self) -> None:
        """A frozen process cannot even be killed, so this is called whatever happened."""
        if self.process:
            self.set_frozen(False)
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            if self.group:
                with suppress(OSError):
                    self.group.rmdir()

    def huge_share(self) -> float:
        """The median near the peak."""
        most = max((total for total, _ in self.memory), default=0)
        shares = sorted(huge / total for total, huge in self.memory if total > 0.9 * most)
        return shares[len(shares) // 2] if shares else 0.0


def run_in_turns(runners: list[Runner]) -> None:
    # Dying at once would leave the others frozen for good.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    warm_free_memory(min(3000, os.sysconf("SC_AVPHYS_PAGES") * mmap.PAGESIZE >> 21))
    try:
        waiting = runners
        while waiting:
            waiting = [runner for runner in waiting if runner.take_turn()]
    finally:
        for runner in runners:
            runner.finish()
