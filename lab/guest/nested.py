#!/usr/bin/python3
"""nested [--migrate SECONDS | --script FILE] IMAGE SHAPE MIB COMMAND

Boots IMAGE under Debian's QEMU and KVM, with folding and placement on, and runs `workload SHAPE
MIB` there. Once that has filled its memory, COMMAND runs here with VMM and WORKLOAD set to their
pids. With --migrate, that is repeated for so long, and between times the VM has parts demoted and
is migrated live to a new QEMU. It fails if the workload or its kernel does.

With --script, the VM runs that instead, with nothing switched on and room for MIB. COMMAND runs
each time that the script calls `trace PID`.
"""

import argparse
import ctypes
import itertools
import os
import random
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

from machines.qmp import Monitor

INIT = """busybox mount -t sysfs none /sys
busybox mount -t proc none /proc
busybox mount -t tmpfs none /tmp
cd /sys/kernel/mm
echo always >transparent_hugepage/enabled
cd /tmp
"""
SCRIPT = """trace() {{ echo "ready $1 to trace"; read -r _; }}
(set -e; . {path})
[ $? = 0 ] && echo finished || echo "BUG: the script has failed"
sleep 9999
"""
WORKLOAD = """echo always | tee /sys/kernel/mm/coalesce/fold >/sys/kernel/mm/coalesce/place
workload {shape} {mib} ready &
echo "ready $(await-file ready)"
wait
echo "BUG: the workload has ended"
"""
CONSOLE = Path("nested-console")
PROCESS_MADVISE, HINT_CLEAR, DEMOTE = 440, 0x434F4804, 0x434F4805
BLOCK = 2 << 20


def console() -> str:
    text = CONSOLE.read_text(errors="replace")
    if re.search("BUG:|WARNING:|Oops|panic", text):
        sys.exit(f"the nested guest failed:\n{text[-3000:]}")
    return text


class Vmm:
    """The nested guest's root is this guest's disk, read-only."""

    def __init__(self, image: str, mib: int, incoming: bool) -> None:
        self.size, (own, its) = mib << 20, socket.socketpair()
        init = f"PATH=/usr/local/bin:/usr/bin init=/bin/sh -- {Path.cwd()}/nested-init"
        words = f"""qemu-system-aarch64 -M virt,gic-version=3 -cpu host -enable-kvm -m {mib}
            -nodefaults -display none -no-reboot -kernel {image} -serial chardev:console
            -chardev stdio,id=console,signal=off -mon chardev=monitor,mode=control
            -chardev socket,id=monitor,fd={its.fileno()} -device virtio-blk-device,drive=root
            -drive if=none,id=root,file=/dev/vda,format=raw,readonly=on""".split()
        words += ["-append", f"console=ttyAMA0 quiet panic=-1 root=/dev/vda ro {init}"]
        words += ["-incoming", "defer"] if incoming else []
        with CONSOLE.open("ab") as log:
            self.process = subprocess.Popen(
                words, stdin=subprocess.PIPE, stdout=log, pass_fds=[its.fileno()]
            )
        its.close()
        self.execute = Monitor(own).execute

    def demote_a_part(self, draw: random.Random) -> None:
        """The hint is cleared again, so that promotion has work."""
        maps = Path(f"/proc/{self.process.pid}/maps").read_text()
        ranges = [(int(a, 16), int(b, 16)) for a, b in re.findall(r"(?m)^(\w+)-(\w+)", maps)]
        start = next(a for a, b in ranges if b - a == self.size)
        part = (ctypes.c_size_t * 2)(
            start + draw.randrange(0, self.size - 4 * BLOCK, BLOCK), 4 * BLOCK
        )
        pidfd = os.pidfd_open(self.process.pid)
        for advice in (DEMOTE, HINT_CLEAR):
            ctypes.CDLL(None).syscall(PROCESS_MADVISE, pidfd, part, 1, advice, 0)
        os.close(pidfd)

    def migrate(self, to: "Vmm", draw: random.Random) -> None:
        """The guest runs on under dirty logging while its memory is first copied."""
        to.execute("migrate-incoming", uri="unix:nested-migration")
        self.execute(
            "migrate-set-parameters", **{"downtime-limit": 60_000, "max-bandwidth": 1 << 40}
        )
        self.execute("migrate", uri="unix:nested-migration")
        while (status := self.execute("query-migrate")["status"]) != "completed":
            if status == "failed":
                sys.exit("the migration failed")
            self.demote_a_part(draw)
            time.sleep(2)
        while not to.execute("query-status")["running"]:
            time.sleep(0.2)
        self.end()

    def end(self) -> None:
        self.process.kill()
        self.process.wait()


def await_line(vmm: Vmm, pattern: str, skip: int = 0) -> str:
    while len(found := re.findall(f"(?m)^{pattern}\n", console())) <= skip:
        vmm.execute("query-status")
        time.sleep(0.5)
    return str(found[skip])


def run(command: str, vmm: Vmm, workload: str) -> None:
    pids = {"VMM": str(vmm.process.pid), "WORKLOAD": workload}
    subprocess.run(["sh", "-ec", command], env=os.environ | pids, check=True)
    console()


def follow_script(vmm: Vmm, command: str) -> None:
    for turn in itertools.count():
        if not (pid := await_line(vmm, r"(?:ready (\d+) .*|finished)", turn)):
            return vmm.end()
        run(command, vmm, pid)
        assert vmm.process.stdin
        os.write(vmm.process.stdin.fileno(), b"\n")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--migrate", type=int, default=0)
    parser.add_argument("--script", type=Path)
    for name, kind in (("image", str), ("shape", str), ("mib", int), ("command", str)):
        parser.add_argument(name, type=kind)
    options, draw = parser.parse_args(), random.Random(1)
    work = WORKLOAD.format(shape=options.shape, mib=options.mib)
    work = SCRIPT.format(path=options.script.absolute()) if options.script else work
    Path("nested-init").write_text(INIT + work)
    CONSOLE.write_text("")
    os.sync()
    vmm, migrations = Vmm(options.image, options.mib + 160, False), 0
    if options.script:
        return follow_script(vmm, options.command)
    workload, end = await_line(vmm, r"ready (\d+) .*"), time.monotonic() + options.migrate
    while True:
        run(options.command, vmm, workload)
        if time.monotonic() >= end:
            break
        vmm.demote_a_part(draw)
        following = Vmm(options.image, options.mib + 160, True)
        vmm.migrate(following, draw)
        vmm, migrations = following, migrations + 1
        # A page that the copy missed shows only when the workload comes round to it.
        passes = console().count("pass")
        while options.shape == "writes" and console().count("pass") < passes + 2:
            vmm.execute("query-status")
            time.sleep(0.5)
    vmm.end()
    print("migrations", migrations)


if __name__ == "__main__":
    try:
        main()
    except ConnectionError as error:
        sys.exit(f"QEMU failed: {error!r}\n{console()[-3000:]}")
