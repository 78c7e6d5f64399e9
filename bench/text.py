"""Times programs with much code: by default, copied and remapped, and with pagefit's huge code."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from report import Round, change, header, mean, row
from run import NOBODY, run_round, shell, staged

JDK = max(Path("/usr/lib/jvm").glob("java-17-*"))
JVM = "lib/server/libjvm.so"
# Each program's large files. `build` is many short runs, and `ceiling` is the most to gain.
FILES = {
    "ceiling": [],
    "cc1plus": ["lib/gcc/*/*/cc1plus"],
    "clang": ["lib/*/libLLVM-14.so.1", "lib/*/libclang-cpp.so.14"],
    "postgres": ["lib/postgresql/*/bin/postgres"],
    "pgbench": ["lib/postgresql/*/bin/postgres"],
    "mariadb": ["sbin/mariadbd"],
    "node": ["bin/node", "lib/*/libnode.so.*"],
    "javac": [f"lib/jvm/{JDK.name}/{JVM}"],
    "build": ["lib/gcc/*/*/cc1plus"],
}
RUN = "../pagefit run --quiet --code-threshold 8"
# `after` runs without pagefit, on files that it has tuned once: that is the code's gain alone.
VARIANTS = {
    "default": "",
    "remap": "env LD_PRELOAD=$PWD/remap.so:{jvm}",
    "pagefit": RUN,
    "after": "",
}
# So many times the work makes a long run.
LONG = 4
ITLB_MISSES = "iTLB-load-misses:u"
KINDS = {"disk": "short, from disk", "fresh": "short, fresh", "long": "long, fresh"}


def make_home(name: str, home: Path, scale: int) -> None:
    """A variant's own folder. A JVM finds its libraries from where its launcher really is."""
    (home / "copy").mkdir(parents=True)
    home.chmod(0o777)
    if name == "javac":
        subprocess.run(["cp", "-rs", f"{JDK}/.", home / "copy"], check=True)
        for file in ("bin/javac", "lib/libjli.so"):
            (home / "copy" / file).unlink()
            shutil.copy(JDK / file, home / "copy" / file)
    shell(f"env SCALE={scale} ../code/load.sh {name} prepare", home)


def copy_files(name: str, home: Path, aligned: bool, from_disk: bool) -> None:
    """Each variant has its own, since huge pages in the page cache would serve them all."""
    own = [path for pattern in FILES[name] for path in Path("/usr").glob(pattern)]
    own = own or [home.parent / name]
    for path in (path for path in own if "aarch64" not in str(path) or os.uname()[4] == "aarch64"):
        copy, source = home / "copy" / (JVM if name == "javac" else path.name), path
        if aligned and path.stat().st_size > 2 << 20:
            source = home / "aligned"
            shell(f"../pagefit align {path} -o {source}", home)
        copy.unlink(missing_ok=True)
        subprocess.run(["cp", source, copy], check=True)
        with copy.open("rb") as file:
            os.fsync(file.fileno())
            if from_disk:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def command(name: str, home: Path, prefix: str, scale: int) -> str:
    jvm = home / "copy" / JVM if name == "javac" else ""
    settings = f"env -C {home} COPY={home}/copy SCALE={scale} JVM={jvm}"
    return f"{settings} {prefix.format(jvm=jvm)} ../code/load.sh {name}"


def has_itlb_events() -> bool:
    counted = subprocess.run(
        f"{NOBODY} perf stat -x, -e {ITLB_MISSES} true",
        shell=True,
        capture_output=True,
        check=False,
    )
    return counted.stderr[:1].isdigit()


def measure(name: str, scale: int, from_disk: bool, folder: Path, rounds: int) -> list[Round]:
    """Each round has new copies, since equal files differ in speed by up to 7%. Before a short run,
    an untimed one reads them in. For `after` that is pagefit's, with room."""
    variants = [variant for variant in VARIANTS if scale == 1 or variant != "after"]
    homes = {variant: folder / f"{name}-{scale}-{variant}" for variant in variants}
    results: list[Round] = []
    for _ in range(rounds):
        for variant, home in homes.items():
            if not home.exists():
                make_home(name, home, scale)
            copy_files(name, home, variant in ("pagefit", "after"), from_disk)
            if scale == 1:
                prefix = f"{RUN} --budget 64M" if variant == "after" else VARIANTS[variant]
                shell(command(name, home, prefix, scale), folder)
        commands = {v: command(name, home, VARIANTS[v], scale) for v, home in homes.items()}
        results.append(run_round(commands, folder))
    for variant, own in commands.items() if has_itlb_events() else ():
        # These runs are not timed.
        shell(f"perf stat -x, -o counts -e {ITLB_MISSES} {own}", folder)
        count = (folder / "counts").read_text().splitlines()[-1].split(",")[0]
        print(f"{name}, {variant}: {count} instruction-TLB misses", file=sys.stderr)
    return results


def cell(rounds: list[Round], variant: str) -> str:
    return f"{mean(rounds, variant):.2f} s" if variant == "default" else change(rounds, variant)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--kind", dest="kinds", action="append", choices=KINDS)
    parser.add_argument("names", nargs="*", default=list(FILES))
    options = parser.parse_args()
    # Not in /tmp, which may be a tmpfs.
    with staged(within="/var/tmp") as folder:
        header("program", "run", *VARIANTS)
        for name in options.names:
            for kind in options.kinds or KINDS:
                scale = LONG if kind == "long" else 1
                rounds = measure(name, scale, kind == "disk", folder, options.rounds)
                row(name, KINDS[kind], *(cell(rounds, v) for v in VARIANTS if v in rounds[0]))


if __name__ == "__main__":
    main()
