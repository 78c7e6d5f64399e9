#!/usr/bin/python3
"""file-tests collapses|cannot-collapse

Changes mapped files while pagefit tunes them, and then cuts the power. It formats the swap disk.
"""

import ctypes
import fcntl
import itertools
import mmap
import os
import random
import re
import struct
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

DISK, SIZE, BLOCK = "/dev/vdc", 32 << 20, 2 << 20
GET_FLAGS, SET_FLAGS, IMMUTABLE = 0x80086601, 0x40086602, 0x10
# This stops a file system at once, and writes neither its data nor its journal.
SHUT_DOWN, WITHOUT_FLUSH = 0x8004587D, 2
MAP_FIXED, PUNCH_HOLE = 0x10, 3
LIBC = ctypes.CDLL(None)
LIBC.mmap.restype = ctypes.c_void_p
CONTENT = random.Random(1).randbytes(SIZE)
# Changes a file and its expected content alike.
Change = Callable[[int, bytearray], None]


def shell(script: str) -> None:
    subprocess.run(["sh", "-ec", script], check=True, stdout=subprocess.DEVNULL)


def truncate(file: int, content: bytearray) -> None:
    del content[len(content) - 3 * BLOCK - 100 :]
    os.ftruncate(file, len(content))


def rewrite(file: int, content: bytearray) -> None:
    at, data = random.randrange(SIZE - BLOCK), random.randbytes(BLOCK)
    content[at : at + BLOCK] = data
    os.pwrite(file, data, at)


def punch(file: int, content: bytearray) -> None:
    at = random.randrange(SIZE - BLOCK)
    content[at : at + BLOCK] = bytes(BLOCK)
    assert LIBC.fallocate(file, PUNCH_HOLE, ctypes.c_long(at), ctypes.c_long(BLOCK)) == 0


def set_immutable(path: Path, is_on: bool) -> None:
    with path.open("rb") as file:
        (flags,) = struct.unpack("i", fcntl.ioctl(file, GET_FLAGS, bytes(4)))
        fcntl.ioctl(file, SET_FLAGS, struct.pack("i", flags & ~IMMUTABLE | IMMUTABLE * is_on))


def huge(at: int) -> int:
    sizes = Path("/proc/self/smaps").read_text().partition(f"\n{at:x}-")[2]
    return int(re.findall(r"FilePmdMapped: +(\d+)", sizes)[0])


def map_aligned(path: Path) -> int:
    """overlayfs aligns nothing by itself."""
    room = LIBC.mmap(None, SIZE + BLOCK, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    at = int(room + BLOCK - 1) // BLOCK * BLOCK
    with path.open("rb") as file:
        flags = mmap.MAP_SHARED | MAP_FIXED | mmap.MAP_POPULATE
        assert LIBC.mmap(ctypes.c_void_p(at), SIZE, mmap.PROT_READ, flags, file.fileno(), 0) == at
    Path("/tmp/hot").write_text(f"{at:#x}-{at + SIZE:#x}\n")
    return at


def tune() -> "subprocess.Popen[str]":
    apply = ["pagefit", "apply", "/tmp/hot", "--pid", str(os.getpid())]
    return subprocess.Popen(apply, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def change_while_tuned(path: Path, change: Change, collapses: bool) -> bytearray:
    content = bytearray(CONTENT)
    path.write_bytes(content)
    os.utime(path, (time.time() - 3600,) * 2)
    at = map_aligned(path)
    said = tune().communicate()[0]
    reason = "could lose a later write" if collapses else "cannot collapse files"
    assert reason in said and not huge(at), said

    set_immutable(path, True)
    with tune() as tuner:
        while not huge(at) and tuner.poll() is None:
            time.sleep(0.01)
        assert bool(huge(at)) == collapses, tuner.communicate()[0]
        set_immutable(path, False)
        # Each `open` would drop what the one before left dirty, had a collapse come in between.
        for _ in range(4):
            with path.open("r+b") as file:
                change(file.fileno(), content)
            time.sleep(0.1)
        tuner.communicate()
    assert path.read_bytes() == ctypes.string_at(at, len(content)) == content
    with path.open("rb") as synced:
        os.fsync(synced.fileno())
    LIBC.munmap(ctypes.c_void_p(at), SIZE)
    return content


def main() -> None:
    shell(f"swapoff {DISK}; busybox mke2fs -b 4096 {DISK}; mkdir /disk /overlay")
    shell(f"mount -t ext4 {DISK} /disk; cd /disk; mkdir lower upper work; sync")
    folders = {Path("/disk"): Path("/disk")}
    if "overlay" in Path("/proc/filesystems").read_text():
        shell("cd /disk; mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work x /overlay")
        folders[Path("/overlay")] = Path("/disk/upper")
    expected = {}
    for folder, change in itertools.product(folders, (truncate, rewrite, punch)):
        path = folder / change.__name__
        path.touch()
        os.sync()
        content = change_while_tuned(path, change, sys.argv[1] == "collapses")
        expected[folders[folder] / path.name] = content
    disk = os.open("/disk", os.O_RDONLY)
    fcntl.ioctl(disk, SHUT_DOWN, struct.pack("I", WITHOUT_FLUSH))
    os.close(disk)
    shell(f"umount /overlay 2>&1 || true; umount /disk; mount -t ext4 -o ro {DISK} /disk")
    for path, content in expected.items():
        assert path.read_bytes() == content, path
        print(f"ok      {os.uname().release}: {path} is right after a power cut")


main()
