"""How much of a program's memory each translation size maps, read from the guest's page tables.

Each program runs once, and is read at its peak. The peers run on the stock kernel. "Folded" is the
share of fully resident groups that became one translation. `fragmented` maps 512 MiB among
unmovable fragments, and its index is the share of free memory in blocks under 2 MiB.
"""

import json
import statistics
from collections import Counter

from host.guest import Machine, boot

from . import THP, header, output_of, row
from .page import headline

SMALL_GROUP, HUGE_PAGE, HUGE_GROUP = str(64 << 10), str(2 << 20), str(32 << 20)
# The kernel, and the shell commands that set it up.
SYSTEMS = {
    "4 KiB": ("stock", f"echo never >{THP}/enabled"),
    "THP": ("stock", ""),
    "mTHP": ("stock", f"echo always >{THP}/hugepages-64kB/enabled"),
    "HugeTLB": (
        "stock",
        f"echo never >{THP}/enabled; export GLIBC_TUNABLES=glibc.malloc.hugetlb={HUGE_GROUP}\n"
        "echo 120 >/sys/kernel/mm/hugepages/hugepages-32768kB/nr_hugepages",
    ),
    "pagefit": ("pagefit", ""),
}


def redis(populate: str) -> str:
    server = "redis-server --port 0 --unixsocket s --save '' --enable-debug-command yes"
    return (
        f"census {server} --disable-thp no & until [ -e s ]; do sleep 1; done\n"
        f"redis-cli -s s debug populate {populate} >&2; sleep 1; redis-cli -s s shutdown; wait"
    )


def python(program: str) -> str:
    return f"census python3 -c 'import time; {program}; time.sleep(1)'"


def collapsed(shape: str) -> str:
    return f"footprint -c 'await-khugepaged; lab-ask process $PPID' {shape}"


LARGE = {
    "one mapping": "census footprint ascending 1024",
    "random first touches": "census footprint random 1024",
    "two programs at once": "footprint random 1024 & census footprint random 1024; wait",
    "buffer grown by realloc": "census footprint realloc 1024",
    "heap grown by brk": "census footprint heap 256",
    "threaded arenas": "census footprint arenas 256",
    "the buffer, after khugepaged": collapsed("realloc 1024"),
    "the heap, after khugepaged": collapsed("heap 256"),
    "jellyfish": "generate dna 400000 >d; census jellyfish count -m 25 -s 100M -o /dev/null d",
    "zstd": "generate text 100000 | census zstd -q --ultra -22",
    "redis (jemalloc)": redis("2000 key 400000"),
    "python": python("a = [0] * 60_000_000; b = [1] * 60_000_000"),
}
SMALL = {
    "random first touches": "census footprint random 64",
    "two programs at once": "footprint random 64 & census footprint random 64; wait",
    "buffer grown by realloc": "census footprint realloc 64",
    "heap grown by brk": "census footprint heap 64",
    "threaded arenas": "census footprint arenas 64",
    "liblinear": "generate svm 12000 >s.svm; census liblinear-train -s 1 -e 1e-9 -c 10 s.svm",
    "sqlite": "census sqlite3 :memory: 'create table t as select zeroblob(900) || value from "
    "generate_series(1, 40000)' '.system sleep 1'",
    "redis (jemalloc)": redis("100000 key 300"),
    "python": python("d = {i: str(i) for i in range(300_000)}"),
}


def peak(system: str, script: str, prefix: str = "") -> Counter[str]:
    """The census at the program's largest, in a fresh guest."""
    kernel, setting = SYSTEMS[system]
    command = ["sh", "-ec", f'{setting}\n{prefix} sh -ec "$0"', script]
    # HugeTLB's pool holds two programs, and leaves room for one that does not use it.
    memory = (6 if system == "HugeTLB" else 4) << 30
    output = output_of(boot(Machine(kernel=kernel, memory=memory, timeout=600), command))
    counts = [Counter[str](json.loads(line)) for line in output.splitlines()]
    return max(reversed(counts), key=lambda count: count["resident"])


def share(count: Counter[str], part: str, whole: str = "resident") -> str:
    return f"{100 * count[part] / count[whole]:.1f}%" if count[whole] else "-"


def sizes(count: Counter[str]) -> str:
    names = {HUGE_GROUP: "32M", HUGE_PAGE: "2M", SMALL_GROUP: "64K"}
    parts = [
        f"{count[size] / count['resident']:.0%} {name}"
        for size, name in names.items()
        if count[size] * 200 > count["resident"]
    ]
    return ", ".join([f"{count['resident'] / (1 << 20):.1f} MiB", *parts])


def compare(
    workloads: dict[str, str], size: str, full: str, systems: list[str], peer: str
) -> float:
    """Returns the median percentage that pagefit maps with that size."""
    shares = []
    header(["workload", *systems, "of full groups", "of all", f"memory against {peer}"])
    for name, script in workloads.items():
        counts = {system: peak(system, script) for system in systems}
        own = counts["pagefit"]
        growth = f"{100 * (own['resident'] / counts[peer]['resident'] - 1):+.2f}%"
        row(name, *map(sizes, counts.values()), share(own, size, full), share(own, size), growth)
        shares.append(100 * own[size] / own["resident"])
    return statistics.median(shares)


def large() -> None:
    headline("coverage", compare(LARGE, HUGE_GROUP, "full_huge_groups", list(SYSTEMS), "THP"))


def small() -> None:
    systems = [system for system in SYSTEMS if system != "HugeTLB"]
    compare(SMALL, SMALL_GROUP, "full_small_groups", systems, "4 KiB")


def fragmented() -> None:
    systems = ["THP", "mTHP", "pagefit"]
    header(["fragmentation", *systems])
    for title, options in (("50%", "50"), ("99%", "99"), ("99%, a page in 64 KiB", "-k 64 99")):
        prefix = f"fragment -u -n 1024 {options}"
        row(title, *(sizes(peak(s, "census footprint ascending 512", prefix)) for s in systems))
