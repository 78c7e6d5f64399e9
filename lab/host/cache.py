"""Where the lab keeps what it builds, and how it runs the tools that build it."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(
    os.environ.get("PAGEFIT_CACHE")
    or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pagefit"
).absolute()
os.environ["PATH"] += f":/usr/sbin:/sbin:{Path.home()}/.cargo/bin"


class LabError(Exception):
    """A failure of the lab itself, worded for its user."""


def say(message: str) -> None:
    print(f"lab: {message}", file=sys.stderr, flush=True)


def run(*command: str | Path, cwd: Path | None = None, env: dict[str, str] | None = None) -> str:
    """Returns the command's output, which is shown only if it fails."""
    done = subprocess.run(
        command,
        cwd=cwd,
        env=os.environ | (env or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode:
        tail = "\n".join(done.stdout.splitlines()[-40:])
        raise LabError(f"{' '.join(map(str, command))[:300]} failed:\n{tail}")
    return done.stdout


def install(*packages: str) -> None:
    if subprocess.run([ROOT / "tools/install", *packages], check=False).returncode:
        raise LabError(f"cannot install {' '.join(packages)}\n  fix: install them with apt")


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def digest(inputs: Iterable[str | Path]) -> str:
    """A path stands for its name and content."""
    state = hashlib.sha256()
    for item in inputs:
        data = item.name.encode() + item.read_bytes() if isinstance(item, Path) else item.encode()
        state.update(len(data).to_bytes(8) + data)
    return state.hexdigest()[:16]


@contextmanager
def locked(name: str) -> Iterator[None]:
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def cached(name: str, inputs: Iterable[str | Path], build: Callable[[Path], None]) -> Path:
    """The folder that `build` fills for these inputs. It appears whole or not at all."""
    folder = CACHE / f"{name}-{digest(inputs)}"
    if not folder.exists():
        with locked(name):
            if not folder.exists():
                partial = CACHE / f"{name}.partial"
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                build(partial)
                partial.rename(folder)
    return folder


def as_command(action: Callable[[Path], None], usage: str) -> None:
    """Runs a script whose one argument is the folder for its results."""
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        print(usage, file=sys.stderr)
        sys.exit(0 if sys.argv[1:] in (["-h"], ["--help"]) else 2)
    try:
        folder = Path(sys.argv[1]).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        action(folder)
    except (LabError, OSError) as error:
        say(f"error: {error}")
        sys.exit(1)
