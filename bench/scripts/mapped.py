"""mapped.py KIND write|read FILE

Writes a store, or queries it through a mapping. A read prints the seconds of its second pass, and
the MiB of files that it then has in huge pages.
"""

import random
import re
import sqlite3
import sys
import time
from collections.abc import Callable
from pathlib import Path

import faiss
import lmdb
import numpy

ROWS, VECTORS, WIDTH = 4_000_000, 1_000_000, 128
Queries = Callable[[], object]


def in_lmdb(path: str, writes: bool) -> Queries:
    store = lmdb.open(path, map_size=1 << 30, subdir=False, readonly=not writes, lock=False)
    if writes:
        with store.begin(write=True) as change:
            rows = ((row.to_bytes(8), bytes(100)) for row in range(ROWS))
            change.cursor().putmulti(rows, append=True)
    keys = [random.randrange(ROWS).to_bytes(8) for _ in range(500_000)]
    return lambda: store.begin().cursor().getmulti(keys)


def in_sqlite(path: str, writes: bool) -> Queries:
    store = sqlite3.connect(path)
    count = "with recursive n(i) as (select 1 union all select i + 1 from n where i < {})"
    if writes:
        store.execute("create table t(k integer primary key, v, rest)")
        store.execute(f"{count.format(ROWS)} insert into t select i, i, zeroblob(100) from n")
        store.commit()
    store.execute("pragma mmap_size = 1000000000")
    query = f"{count.format(500_000)} select sum(v) from n left join t on k = i * 2654435761 % ?"
    return lambda: store.execute(query, [ROWS]).fetchall()


def in_faiss(path: str, writes: bool) -> Queries:
    draw = numpy.random.default_rng(1)
    faiss.omp_set_num_threads(1)
    if writes:
        vectors = draw.random((VECTORS, WIDTH), dtype="float32")
        made = faiss.index_factory(WIDTH, "IVF4096,Flat")
        made.quantizer.add(vectors[:4096])
        made.is_trained = True
        # Any lists will do for a search's accesses, and the nearest would take minutes to find.
        lists = draw.integers(4096, size=VECTORS)
        made.add_core(VECTORS, faiss.swig_ptr(vectors), None, faiss.swig_ptr(lists))
        faiss.write_index(made, path)
    index = faiss.read_index(path, faiss.IO_FLAG_MMAP | faiss.IO_FLAG_READ_ONLY)
    index.nprobe, queries = 32, draw.random((1000, WIDTH), dtype="float32")
    return lambda: index.search(queries, 10)


KINDS = {"LMDB": in_lmdb, "SQLite": in_sqlite, "FAISS": in_faiss}
random.seed(1)
ask = KINDS[sys.argv[1]](sys.argv[3], sys.argv[2] == "write")
if sys.argv[2] == "read":
    ask()
    began = time.monotonic()
    ask()
    seconds, sizes = time.monotonic() - began, Path("/proc/self/smaps_rollup").read_text()
    print(seconds, int(re.findall(r"FilePmdMapped: +(\d+)", sizes)[0]) >> 10)
