"""The command line of lab/run."""

import argparse
import os
import re
import signal
import sys
from pathlib import Path

from .arch import ARCHES
from .cache import LabError, say
from .guest import Machine, Sink, boot
from .kernels import FLAVOURS
from .packaged import DEBIAN

LAB_FAILED = 125
KERNELS = f"{', '.join(FLAVOURS)}, one of Debian's like debian-6.1, or a .deb file"
LEAST_MEMORY, MOST_MEMORY = 256 << 20, 64 << 30


def size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([MG])(?:i?B)?", text.strip(), re.IGNORECASE)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is no size; write one like 512M or 4G")
    return int(float(match[1]) * (1024 if match[2] in "Gg" else 1)) << 20


def kernel(text: str) -> str:
    if (
        text in FLAVOURS
        or DEBIAN.fullmatch(text)
        or (text.endswith(".deb") and Path(text).is_file())
    ):
        return text
    raise argparse.ArgumentTypeError(f"there is no {text!r}; choose {KERNELS}")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="lab/run",
        usage="%(prog)s [OPTIONS] -- CMD...",
        description="Runs CMD as root in a guest, and builds whatever that needs.",
        epilog="The exit status is CMD's, or 125 if the kernel warned or the lab failed.",
    )
    add = parser.add_argument
    add("--arch", choices=ARCHES, default="arm64", help="default: arm64")
    add("--kernel", type=kernel, default="pagefit", help=f"{KERNELS}; default: pagefit")
    add("--memory", type=size, default="2G", metavar="SIZE", help="256M to 64G; default: 2G")
    add("--copy", type=Path, action="append", default=[], metavar="PATH", help="copy it to /work")
    add("--pagefit", type=Path, metavar="FILE", help="use this binary; default: a release build")
    add("--nodes", type=int, choices=(1, 2), default=1, help="NUMA nodes; default: 1")
    add("--swap", type=size, default=0, metavar="SIZE", help="default: none")
    add("--timeout", type=float, default="inf", metavar="SECONDS", help="default: none")
    add("--console", type=Path, metavar="FILE", help="save the kernel's messages")
    add("command", nargs="+", metavar="CMD")
    options = parser.parse_args()
    if not LEAST_MEMORY <= options.memory <= MOST_MEMORY:
        parser.error("--memory must be from 256M to 64G")
    if not options.timeout > 0:
        parser.error("--timeout must be above 0")
    if options.console and not options.console.parent.is_dir():
        parser.error(f"--console: there is no folder {str(options.console.parent)!r}")
    if options.console and options.console.is_dir():
        parser.error(f"--console: {str(options.console)!r} is a folder; name a file")
    if options.pagefit and not options.pagefit.is_file():
        parser.error(f"--pagefit: there is no file {str(options.pagefit)!r}")
    options.copy = [Path(os.path.abspath(path)) for path in options.copy]
    for path in options.copy:
        if not path.exists():
            parser.error(f"--copy: there is no {str(path)!r}")
        if any(other != path and other.name == path.name for other in options.copy):
            parser.error(f"--copy: two paths are named {path.name!r}; copy a folder with both")
    return options


def writer(descriptor: int) -> Sink:
    def write(data: bytes) -> None:
        while data:
            data = data[os.write(descriptor, data) :]

    return write


def main() -> None:
    options = parse()
    machine = Machine(
        ARCHES[options.arch],
        options.kernel,
        options.memory & -(4 << 20),
        nodes=options.nodes,
        swap=options.swap,
        timeout=options.timeout,
        pagefit=options.pagefit,
    )
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        sinks = {"stdout": writer(1), "stderr": writer(2)}
        outcome = boot(machine, options.command, options.copy, sinks)
        if options.console:
            options.console.write_text(outcome.console)
        if trouble := outcome.trouble():
            raise LabError(trouble)
    except BrokenPipeError:
        sys.exit(128 + signal.SIGPIPE)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (LabError, OSError) as error:
        say(f"error: {error}")
        sys.exit(LAB_FAILED)
    sys.exit(outcome.status)
