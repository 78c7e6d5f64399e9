"""Boots a guest, runs one command in it, and judges the kernel's conduct."""

import json
import mmap
import os
import re
import selectors
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from machines.qmp import Monitor

from . import packaged, payload
from .arch import ARM64, Arch
from .cache import LabError, install
from .checker import Checker
from .kernels import FLAVOURS, kernel
from .pagetables import PageTables
from .rootfs import rootfs

PORTS = ("stdout", "stderr", "control")
ALARM = re.compile(
    r"WARNING:|BUG:|Oops|Kernel panic|Internal error|Call [Tt]race|Bad page|Bad rss|bad pmd"
    r"|INFO: (task|rcu)"
)
BOOT_SECONDS = 120
Sink = Callable[[bytes], object]
# Called with the number of a `lab-ask experiment NUMBER`, while that waits.
Experiment = Callable[[Checker, int], object]


@dataclass(frozen=True)
class Machine:
    arch: Arch = ARM64
    # One of the lab's flavours, a name like debian-6.1, or the path of a package.
    kernel: str = "pagefit"
    memory: int = 2 << 30
    cpus: int = 2
    nodes: int = 1
    swap: int = 0
    # Whether the series is switched on, where the kernel has it.
    policy: bool = True
    # Whether it has QEMU and bpftool, which few tests need.
    tools: bool = False
    # More of Debian's, for its root file system.
    packages: tuple[str, ...] = ()
    # Whether systemd is the first process, and the command one of its services.
    systemd: bool = False
    # The checker pauses the guest, which spoils times.
    checked: bool = True
    timeout: float = float("inf")
    qemu_arguments: tuple[str, ...] = ()
    # A binary that is built already, in place of a static release build.
    pagefit: Path | None = None


@dataclass
class Outcome:
    # None if the guest never said.
    status: int | None = None
    stdout: bytes = b""
    stderr: bytes = b""
    console: str = ""
    violations: list[str] = field(default_factory=list)
    marked_groups: int = 0
    timed_out: bool = False

    def trouble(self) -> str:
        """What went wrong apart from the command's own status, if anything."""
        if self.violations:
            return "the page tables break the contiguous bit's rules:\n" + "\n".join(
                self.violations[:5]
            )
        if alarm := ALARM.search(self.console):
            lines = self.console[self.console.rfind("\n", 0, alarm.start()) + 1 :].splitlines()
            return "the kernel warned:\n" + "\n".join(lines[:60])
        if self.status is None:
            why = "ran out of time" if self.timed_out else "stopped before the command ended"
            return f"the guest {why}; its console ends:\n" + self.console[-2000:]
        return ""


def kernel_of(machine: Machine) -> Path:
    if machine.kernel in FLAVOURS:
        return kernel(machine.arch, machine.kernel)
    if match := packaged.DEBIAN.fullmatch(machine.kernel):
        return packaged.from_debian(machine.arch, match[1])
    return packaged.from_file(machine.arch, Path(machine.kernel).absolute())


def command_line(
    machine: Machine, built: Path, folder: Path, banks: list[int], channels: dict[str, int]
) -> list[str]:
    arch = machine.arch
    first = "lab-systemd" if machine.systemd else "lab-init"
    init = f'init=/bin/sh -- -c "tar -xmf /dev/vdb && exec /usr/local/bin/{first}"'
    words = [f"qemu-system-{arch.cpu}", *arch.machine, *machine.qemu_arguments]
    words += ["-nodefaults", "-display", "none", "-no-reboot", "-smp", str(machine.cpus)]
    # x86 warns of a socket that spans nodes.
    words[-1] += f",sockets={machine.cpus}" if machine.nodes > 1 and arch is not ARM64 else ""
    if (built / "initrd").exists():
        words += ["-initrd", str(built / "initrd")]
    words += ["-m", f"{machine.memory >> 20}M", "-kernel", str(built / "image"), "-append"]
    policy = "lab_policy=on" if machine.policy else ""
    # With two sockets, x86 would give up the TSC for a clock that is slow to emulate.
    clock = "" if arch is ARM64 else "tsc=reliable"
    options = f"console={arch.console} loglevel=7 panic=-1 root=/dev/vda rw {clock} {policy}"
    words += [f"{options} {init}"]
    for node, bank in enumerate(banks):
        backend = f"size={machine.memory // len(banks)},mem-path=/proc/self/fd/{bank},share=on"
        cpus = "".join(f",cpus={cpu}" for cpu in range(node, machine.cpus, len(banks)))
        words += ["-object", f"memory-backend-file,id=bank{node},{backend}"]
        words += ["-numa", f"node,memdev=bank{node}{cpus}"]
    root = rootfs(arch, machine.tools, machine.packages) / "disk"
    disks = [(root, "on"), (folder / "payload", "off"), (folder / "swap", "off")]
    # On arm64's bus, the device that is added last is found first.
    for number, (disk, snapshot) in enumerate(reversed(disks) if arch is ARM64 else disks):
        options = f"file={str(disk).replace(',', ',,')},format=raw,cache=unsafe,snapshot={snapshot}"
        words += ["-drive", f"if=none,id=disk{number},{options}"]
        words += ["-device", f"virtio-blk-{arch.bus},drive=disk{number}"]
    for name, descriptor in channels.items():
        words += ["-chardev", f"socket,id={name},fd={descriptor}"]
    words += ["-serial", "chardev:console", "-mon", "chardev=monitor,mode=control"]
    words += ["-device", f"virtio-serial-{arch.bus}"]
    for name in PORTS:
        words += ["-device", f"virtserialport,chardev={name},name={name}"]
    return words


class Session:
    """Serves a running guest's channels until QEMU closes them."""

    def __init__(
        self,
        ends: dict[str, socket.socket],
        sinks: dict[str, Sink],
        make_checker: Callable[[], Checker | None],
        experiment: Experiment | None,
    ) -> None:
        self.experiment = experiment
        self.ends, self.sinks, self.make_checker = ends, sinks, make_checker
        self.checker: Checker | None = None
        self.booted = False
        self.outcome = Outcome()
        self.received = {name: bytearray() for name in (*PORTS, "console")}

    def answer(self, request: str) -> str:
        if request == "booted":
            self.booted, self.checker = True, self.make_checker()
        elif request.startswith("status "):
            self.outcome.status = int(request.split()[1])
        elif request == "window" and request in self.sinks:
            self.sinks[request](b"")
        elif self.checker and self.experiment and request.startswith("experiment "):
            self.experiment(self.checker, int(request.split()[1]))
        elif self.checker:
            return self.checker.answer(request)
        else:
            return "unchecked"
        return "ok"

    def receive(self, name: str) -> bool:
        data = self.ends[name].recv(1 << 16)
        self.sinks.get(name, self.received[name].extend)(data)
        while b"\n" in (pending := self.received["control"]):
            request, _, self.received["control"] = pending.partition(b"\n")
            self.ends["control"].sendall(self.answer(request.decode()).encode() + b"\n")
        return bool(data)

    def serve(self, timeout: float) -> Outcome:
        began, outcome = time.monotonic(), self.outcome
        with selectors.DefaultSelector() as selector:
            for name in self.received:
                selector.register(self.ends[name], selectors.EVENT_READ, name)
            while selector.get_map() and not outcome.timed_out:
                for key, _ in selector.select(0.1):
                    if not self.receive(key.data):
                        selector.unregister(key.fileobj)
                if self.checker and outcome.status is None and time.monotonic() > self.checker.due:
                    with suppress(ConnectionError):
                        self.checker.check()
                limit = timeout if self.booted else BOOT_SECONDS
                outcome.timed_out = time.monotonic() > began + limit
        outcome.stdout, outcome.stderr = (bytes(self.received[n]) for n in ("stdout", "stderr"))
        outcome.console = self.received["console"].decode(errors="replace").replace("\r", "")
        if self.checker:
            outcome.violations = sorted(self.checker.violations)
            outcome.marked_groups = self.checker.marked_groups
        return outcome


def boot(
    machine: Machine,
    command: Sequence[str],
    copies: Sequence[Path] = (),
    sinks: dict[str, Sink] | None = None,
    experiment: Experiment | None = None,
) -> Outcome:
    """Output goes to the sinks named `stdout` and `stderr`, or else into the outcome.

    A `lab-ask window` waits for the sink of that name.
    """
    install(*machine.arch.packages)
    built = kernel_of(machine)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pagefit-lab")))
        payload.pack(folder / "payload", machine.arch, machine.pagefit, copies, command)
        with (folder / "swap").open("wb") as swap:
            swap.truncate(max(machine.swap, 4096))
        banks = [os.memfd_create("guest") for _ in range(machine.nodes)]
        for bank in banks:
            stack.callback(os.close, bank)
            os.ftruncate(bank, machine.memory // machine.nodes)
        pairs = {name: socket.socketpair() for name in (*PORTS, "console", "monitor")}
        ends = {name: stack.enter_context(pair[0]) for name, pair in pairs.items()}
        channels = {name: pair[1].fileno() for name, pair in pairs.items()}
        errors = stack.enter_context((folder / "errors").open("w+"))
        words = command_line(machine, built, folder, banks, channels)
        qemu = subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", *words],
            stdin=subprocess.DEVNULL,
            stdout=errors,
            stderr=errors,
            pass_fds=[*banks, *channels.values()],
        )
        stack.callback(qemu.wait)
        stack.callback(qemu.kill)
        for pair in pairs.values():
            pair[1].close()

        def make_checker() -> Checker | None:
            if not (machine.checked and (built / "layout.json").exists()):
                return None
            memory = [stack.enter_context(mmap.mmap(bank, 0)) for bank in banks]
            layout = json.loads((built / "layout.json").read_text())
            return Checker(Monitor(ends["monitor"]), PageTables(memory, layout))

        outcome = Session(ends, sinks or {}, make_checker, experiment).serve(machine.timeout)
        if not outcome.timed_out and qemu.wait():
            raise LabError(f"QEMU failed:\n{(folder / 'errors').read_text()}")
        return outcome
