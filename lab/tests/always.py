"""The suites of `make test` on Debian's own kernel, with THP on `always`.

The guest has this machine's architecture and libraries, so it runs the tests that were built here.
A release build stands in for their pagefit, which would be too slow there.
The first argument is `cli`, `unit`, `daemon` or `browser`, and the rest go to the tests' runner.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

from host.cache import ROOT, run
from host.cli import writer
from host.guest import Machine, boot

from .stock import ARCH

PACKAGES = (
    "gcc g++ libc6-dev binutils musl-tools lld golang-go linux-perf gdb valgrind strace iproute2 "
    "procps findutils gzip make bsdutils time"
)
LEFT_OUT = (
    # These only read and write files.
    "align::",
    "perf_file::",
    "sim::",
    # It needs a newer compiler than Debian's.
    "tables_in_rust",
    # Each look at its 60,000 mappings takes seconds under QEMU.
    "in_a_vast_process",
)
SCRIPT = """
root=$1 && shift
grep -qF '[always]' /sys/kernel/mm/transparent_hugepage/enabled
echo 2 >/proc/sys/kernel/perf_event_paranoid
echo nobody:x:65534:65534::/:/bin/sh >>/etc/passwd
echo 127.0.0.1 localhost >>/etc/hosts
ln -s gcc /usr/bin/cc
ldconfig
mkdir -p /dev/pts "$root/crates/pagefit" "$root/bench" "$root/target/debug"
mkdir -p "$root/build/prometheus/usr"
mount -t devpts none /dev/pts
mv tests "$root/crates/pagefit"
mv programs "$root/bench"
mv tools packaging "$root"
mv bin "$root/build/prometheus/usr"
mv /usr/local/bin/pagefit "$root/target/debug"
cd "$root/crates/pagefit"
# The kernel patches its code for the first and the last of these events, which can crash QEMU 7.2
# if the other CPU is busy.
perf stat -e page-faults,minor-faults,major-faults,context-switches,dummy sleep infinity &
sleep 5
SLOW=1 "$@"
"""
FOLDERS = (
    "crates/pagefit/tests",
    "bench/programs",
    "tools",
    "packaging",
    "build/prometheus/usr/bin",
)
# The crates whose own tests ask the kernel.
UNITS = ("pagefit_linux", "pagefit_sample")
EACH = 'for runner; do "$runner" --test-threads=1 || failed=1; done; exit ${failed:-0}'


def runners(*names):
    made = run("cargo", "test", "--locked", "--no-run", "--message-format=json")
    messages = (json.loads(line) for line in made.splitlines() if line.startswith("{"))
    tests = (m for m in messages if m.get("profile", {}).get("test"))
    return [Path(m["executable"]) for m in tests if m["target"]["name"] in names]


def main():
    suite, *arguments = sys.argv[1:]
    built = runners(*UNITS) if suite == "unit" else runners(suite)
    inside = [f"/work/{runner.name}" for runner in built]
    discover = ["../../tools/isolated", "python3", "-m", "unittest", "discover", "-v"]
    command = {
        "cli": [*inside, *(f"--skip={name}" for name in LEFT_OUT)],
        "unit": ["sh", "-c", EACH, "sh", *inside],
        # Those of Kubernetes are for make test-full.
        "daemon": [*discover, "-stests/daemon", "-ptest_[!k]*.py"],
        "browser": [*discover, "-stests/browser"],
    }[suite]
    browser = ["chromium", "chromium-driver", "python3-selenium"] * (suite == "browser")
    # A tuner must run beside its program, so each CPU gets a thread.
    arch = replace(ARCH, machine=tuple(w.replace("=single", "=multi") for w in ARCH.machine))
    machine = Machine(
        arch,
        "debian-6.12",
        memory=8 << 30,
        timeout=2 * 3600,
        packages=(*PACKAGES.split(), *browser),
        pagefit=ROOT / "target/release/pagefit",
    )
    outcome = boot(
        machine,
        ["sh", "-ec", SCRIPT, "sh", str(ROOT), *command, *arguments],
        [*built, *(ROOT / folder for folder in FOLDERS)],
        {"stdout": writer(1), "stderr": writer(2)},
    )
    sys.exit(outcome.trouble() or outcome.status)


main()
