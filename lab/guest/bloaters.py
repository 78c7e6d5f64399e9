#!/usr/bin/python3
"""Starts five real services in each way, and prints their anonymous memory as JSON."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

THP, CGROUPS = Path("/sys/kernel/mm/transparent_hugepage"), Path("/sys/fs/cgroup")
JAVA = "/usr/lib/jvm/default-java/bin/java -Xms256m -XX:+UseParallelGC -XX:ParallelGCThreads=200"
H2 = "-cp /usr/share/java/h2.jar org.h2.tools.Shell -url jdbc:h2:mem:a"
FILL = """for i = 1, 20000 do
    redis.call('set', i, string.rep('x', 8000), 'ex', i % 10 > 0 and 1 or 9999) end"""
CACHE = """
import sys
items = [bytes([i % 255 + 1]) * 20000 for i in range(8000)]
items = items[::10]
print('ready', flush=True)
sys.stdin.read()"""
# Each service's command, the script that gives it its input, and what it prints when that is done.
SERVICES = {
    "Prometheus (Go)": (
        "prometheus --config.file=/dev/null --storage.tsdb.path=$(mktemp -d)",
        "true",
        "ready to receive",
    ),
    "H2 (JVM, 200 threads)": (
        f"{JAVA} {H2}",
        "echo 'create table t as select x from system_range(1, 5000);'; echo 'select 6 * 7007;'",
        "42042",
    ),
    "Redis, expiring keys": (
        "redis-server --save '' --disable-thp no",
        f"""until redis-cli ping; do sleep 0.2; done >&2; redis-cli eval "{FILL}" 0 >&2; sleep 2
        redis-cli keys '*' >/dev/null; redis-cli memory purge >&2; echo purged >&2""",
        "purged",
    ),
    "Python with jemalloc": (
        f'env LD_PRELOAD=libjemalloc.so.2 MALLOC_CONF=dirty_decay_ms:0 python3 -c "{CACHE}"',
        "true",
        "ready",
    ),
    "xz with mimalloc": (
        "env LD_PRELOAD=libmimalloc.so.2 xz -T1 --lzma2=preset=9,dict=192MiB >/dev/null",
        "generate text 150000; echo written >&2",
        "written",
    ),
}
Sizes = dict[str, int]


def cgroup(name: str) -> Path:
    return CGROUPS / name.split()[0].rstrip(",")


def held() -> Sizes:
    """Unlike resident memory, this counts what is left of a partly freed huge page."""

    def size(name: str) -> int:
        lines = (line.split() for line in (cgroup(name) / "memory.stat").read_text().splitlines())
        return sum(int(value) for key, value in lines if key.endswith("active_anon"))

    return {name: size(name) for name in SERVICES}


@contextmanager
def services(setting: str, wrapper: str = "") -> Iterator[Sizes]:
    """Yields the peaks, once all have been ready for ten seconds."""
    (THP / "enabled").write_text(setting)
    logs = {name: Path(f"/tmp/{cgroup(name).name}.log") for name in SERVICES}
    for name, (command, feed, _) in SERVICES.items():
        cgroup(name).mkdir(exist_ok=True)
        join = f"read -r own _ </proc/self/stat; echo $own >{cgroup(name)}/cgroup.procs"
        script = f"{{ {feed}; exec sleep infinity; }} | {{ {join}; exec {wrapper} {command}; }}"
        with logs[name].open("w") as log:
            subprocess.Popen(script, shell=True, stdout=log, stderr=log)
    peaks, began, busy = held(), time.monotonic(), time.monotonic()
    while time.monotonic() < busy + 10:
        time.sleep(0.1)
        peaks = {name: max(peaks[name], size) for name, size in held().items()}
        for name in (
            name for name, log in logs.items() if SERVICES[name][2] not in log.read_text()
        ):
            busy = time.monotonic()
            if busy > began + 400:
                sys.exit(f"{name} did not start:\n{logs[name].read_text()}")
    yield peaks
    for name in SERVICES:
        (cgroup(name) / "cgroup.kill").write_text("1")
    while any(held().values()) and time.monotonic() < busy + 120:
        time.sleep(0.2)


def wasted() -> Sizes:
    top = subprocess.run(["pagefit", "top", "--json"], capture_output=True, check=True)
    found = {entry["path"]: entry["wasted"] for entry in json.loads(top.stdout)["cgroups"]}
    return {name: found.get(f"/{cgroup(name).name}", 0) for name in SERVICES}


def main() -> None:
    found = {}
    with services("never") as found["peak, never"]:
        found["never"] = held()
    with services("always", "pagefit run --no-history --") as found["peak, run"]:
        time.sleep(50)
        found["run"] = held()
    limit = THP / "khugepaged/max_ptes_none"
    usual = limit.read_text()
    limit.write_text("0")
    with services("always"):
        time.sleep(50)
        found["max_ptes_none=0"] = held()
    limit.write_text(usual)
    with services("always") as found["peak, always"]:
        found["wasted"], found["always"] = wasted(), held()
        with subprocess.Popen(["pagefit", "daemon"]) as daemon:
            for name, seconds in (("a minute", 60), ("an hour", 3540)):
                time.sleep(seconds)
                found[f"daemon, after {name}"] = held()
            daemon.terminate()
    print(json.dumps(found))


if __name__ == "__main__":
    main()
