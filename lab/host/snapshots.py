"""Snapshots of a guest that serves functions, made and restored by this machine's own QEMU."""

import os
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from .arch import ARM64
from .cache import ROOT, LabError
from .checker import Monitor
from .kernels import kernel
from .rootfs import rootfs

MEMORY = "256M"
PATIENCE = 300
# The state's file then leaves the memory out.
APART = [{"capability": "x-ignore-shared", "state": True}]


class Vm:
    def __init__(self, folder: Path, flavour: str, prefix: Sequence[str | Path], new: bool) -> None:
        (monitor, its_monitor), (console, its_console) = socket.socketpair(), socket.socketpair()
        share = "on" if new else "off"
        words = f"""qemu-system-aarch64 -M virt,memory-backend=ram -cpu cortex-a72 -m {MEMORY}
            -object memory-backend-file,id=ram,size={MEMORY},mem-path=memory,share={share}
            -nodefaults -display none -no-reboot -serial chardev:console
            -chardev socket,id=console,fd={its_console.fileno()}
            -chardev socket,id=monitor,fd={its_monitor.fileno()} -mon chardev=monitor,mode=control
            """.split()
        for name, disk in (("functions", "functions"), ("root", rootfs(ARM64) / "disk")):
            words += ["-drive", f"if=none,id={name},file={disk},format=raw,readonly=on"]
            words += ["-device", f"virtio-blk-device,drive={name}"]
        init = "init=/usr/bin/python3 -- /dev/vdb"
        words += ["-kernel", str(kernel(ARM64, flavour) / "image")]
        words += ["-append", f"console=ttyAMA0 quiet panic=-1 root=/dev/vda ro {init}"]
        self.process = subprocess.Popen(
            [*prefix, "setpriv", "--pdeathsig", "KILL", *words]
            + ([] if new else ["-incoming", "defer"]),
            cwd=folder,
            stdin=subprocess.DEVNULL,
            pass_fds=[its_monitor.fileno(), its_console.fileno()],
        )
        its_monitor.close()
        its_console.close()
        console.settimeout(PATIENCE)
        self.sockets, self.console = (monitor, console), console.makefile("rw")
        self.monitor = Monitor(monitor)
        self.monitor.execute("migrate-set-capabilities", capabilities=APART)

    def await_line(self, start: str) -> str:
        lines = []
        for line in self.console:
            if line.startswith(start):
                return line.strip()
            lines.append(line)
        raise LabError(f"the guest has ended:\n{''.join(lines)}")

    def migrate(self, command: str, uri: str) -> None:
        self.monitor.execute(command, uri=uri)
        while (status := self.monitor.execute("query-migrate").get("status")) != "completed":
            if status == "failed":
                raise LabError(f"{command} failed")
            time.sleep(0.01)

    def call(self, request: str) -> str:
        print(request, file=self.console, flush=True)
        return self.await_line("answer")

    def blocking_reads(self) -> int:
        """Its major faults."""
        return int(Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()[9])

    def end(self) -> None:
        with suppress(ConnectionError):
            self.monitor.execute("quit")
        self.process.wait()
        for end in (self.console, self.monitor.lines, *self.sockets):
            end.close()


def take(folder: Path, flavour: str) -> None:
    """Leaves `memory` and `state` in the folder."""
    source = (ROOT / "lab/guest/functions.py").read_bytes()
    (folder / "functions").write_bytes(source.ljust(8192, b"\n"))
    vm = Vm(folder, flavour, (), new=True)
    try:
        vm.await_line("ready")
        vm.migrate("migrate", "exec:cat >state")
    finally:
        vm.end()


@contextmanager
def restored(folder: Path, flavour: str, prefix: Sequence[str | Path] = ()) -> Iterator[Vm]:
    vm = Vm(folder, flavour, prefix, new=False)
    try:
        vm.migrate("migrate-incoming", "exec:cat state")
        yield vm
    finally:
        vm.end()


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
