"""The programs that the benchmark runs, and the ways of running them."""

from dataclasses import dataclass

PYTHON = "/usr/bin/python3"
TUNABLE = "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"
PAGEFIT = "env LD_PRELOAD=$PWD/own_time.so ./pagefit run --quiet --summary $VARIANT.json"

# What goes before a workload's command.
VARIANTS = {
    "default": "",
    "everywhere": f"env LD_PRELOAD=$PWD/everywhere.so {TUNABLE}",
    "glibc": f"env {TUNABLE}",
    "jemalloc": "env LD_PRELOAD=libjemalloc.so.2 MALLOC_CONF=thp:always,metadata_thp:always",
    "online": f"{PAGEFIT} --",
    "plan": f"{PAGEFIT} --plan $WORKLOAD.plan --",
    "no-perf": f"./deny perf_event_open errno {PAGEFIT} --",
    "quarter": f"{PAGEFIT} --huge-budget 25% --",
    "by-address": "env LD_PRELOAD=$PWD/partial.so PARTIAL_BY=address",
    "by-density": "env LD_PRELOAD=$PWD/partial.so PARTIAL_BY=density",
    "oracle": "env LD_PRELOAD=$PWD/partial.so PARTIAL_BY=oracle PATTERN_RANGES=hot.txt",
}
BASELINES = ("default", "everywhere")
PEERS = (*BASELINES, "glibc", "jemalloc")
FULL = (*PEERS, "online", "plan", "no-perf")
BRIEF = (*PEERS, "online")

# File name: the arguments of `generate`.
INPUTS = {
    "large.svm": "svm 460000",
    "small.svm": "svm 100000",
    "large.dna": "dna 42000000",
    "small.dna": "dna 6000000",
    "large.txt": "text 24000000",
    "small.txt": "text 5000000",
    "problem.cnf": "sat 200000",
}


@dataclass(frozen=True)
class Workload:
    name: str
    # real, bloat, hot-sparse, skewed or control
    kind: str
    command: str
    variants: tuple[str, ...] = BRIEF
    # The same program on a smaller input, from which its plan is made.
    training: str = ""
    # Controls are short and their target is narrow, so they run more often.
    repeats: int = 1
    # How many of its variants fit in 3 GiB, and so can take turns. One that sleeps takes none.
    together: int = 5


def scaled(name: str, template: str, large: str, small: str, together: int) -> Workload:
    command, training = template.format(large), template.format(small)
    return Workload(name, "real", command, FULL, training, together=together)


H2_QUERY = """
    create table t(k bigint primary key, v bigint) as select x, x * 3 from system_range(1, 700000);
    select sum(t.v) from system_range(1, 1000000) r
        left join t on t.k = mod(r.x * 2654435761, 700000)"""
H2 = "java -Xmx2g -XX:+UseSerialGC -cp /usr/share/java/h2.jar org.h2.tools.Shell -url jdbc:h2:mem:b"
SQLITE_QUERY = """
    with recursive n(i) as (select 1 union all select i + 1 from n where i < 2000000)
    select sum(i * i % 7) from n"""

# The scaled ones are sized for the online target, which is for runs of 20 s or more.
WORKLOADS = [
    scaled(
        "liblinear", "liblinear-train -s 1 -e 0.00001 -c 10 -v 6 {}", "large.svm", "small.svm", 5
    ),
    scaled(
        "jellyfish",
        "jellyfish count -m 25 -t 1 -L 2 -o /dev/null {}",
        "-s 100M large.dna",
        "-s 25M small.dna",
        4,
    ),
    scaled("redis", "./redis.sh read {}", "5000000 13000000", "1200000 2000000", 3),
    scaled("zstd", "zstd -q -c --ultra -22 --single-thread {}", "large.txt", "small.txt", 7),
    scaled("cpython", PYTHON + " dictionary.py {}", "5000000 18000000", "1200000 3000000", 4),
    Workload("cadical", "real", "cadical -q -n -c 1000 problem.cnf"),
    Workload("duckdb", "real", f"{PYTHON} join.py 8000000 20000000"),
    Workload("h2", "real", f"{H2} -sql '{H2_QUERY}'"),
    Workload("xz", "bloat", "xz -T1 -c --lzma2=preset=9,dict=192MiB small.txt"),
    Workload("redis-churn", "bloat", "./redis.sh churn 10000 3", together=1),
    Workload("sparse", "bloat", "./pattern sparse 1024 60"),
    Workload("hot-sparse", "hot-sparse", "./pattern hot-sparse 2048 200", together=4),
    Workload(
        "skewed",
        "skewed",
        "./pattern skewed 750 300",
        ("default", "everywhere", "quarter", "by-address", "by-density", "oracle"),
        together=4,
    ),
    Workload("gzip", "control", "gzip -nc large.txt", ("default", "online"), repeats=5),
    Workload(
        "sqlite", "control", f"sqlite3 :memory: '{SQLITE_QUERY}'", ("default", "online"), repeats=5
    ),
]
