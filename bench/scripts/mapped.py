"""mapped.py KIND FOLDER write | read PASSES | update

Writes a store, queries it through a mapping, or commits random changes to it. A read prints the
seconds of each pass, and opens the store read-only. Each kind imports its own library, since their
NumPy versions differ.
"""

import os
import random
import sqlite3
import sys
import time
from collections.abc import Callable
from pathlib import Path

ROWS, LOOKUPS, COMMITS, VECTORS, WIDTH = 4_000_000, 500_000, 3000, 1_000_000, 128
Queries = Callable[[], object]


def in_lmdb(path: str, action: str) -> Queries:
    import lmdb

    store = lmdb.open(path, map_size=1 << 30, subdir=False, lock=False, readonly=action == "read")
    if action == "write":
        with store.begin(write=True) as change:
            rows = ((row.to_bytes(8), bytes(100)) for row in range(ROWS))
            change.cursor().putmulti(rows, append=True)
    for _ in range(COMMITS * (action == "update")):
        with store.begin(write=True) as change:
            change.put(random.randrange(ROWS).to_bytes(8), os.urandom(100))
    keys = [random.randrange(ROWS).to_bytes(8) for _ in range(LOOKUPS)]
    return lambda: store.begin().cursor().getmulti(keys)


def in_sqlite(path: str, action: str) -> Queries:
    store = sqlite3.connect(f"file:{path}?mode={'ro' if action == 'read' else 'rwc'}", uri=True)
    store.execute("pragma mmap_size = 1000000000")
    count = "with recursive n(i) as (select 1 union all select i + 1 from n where i < {})"
    if action == "write":
        store.execute("create table t(k integer primary key, v, rest)")
        store.execute(f"{count.format(ROWS)} insert into t select i, i, zeroblob(100) from n")
        store.commit()
    for _ in range(COMMITS * (action == "update")):
        store.execute("update t set rest = randomblob(100) where k = ?", [random.randrange(ROWS)])
        store.commit()
    query = f"{count.format(LOOKUPS)} select sum(v) from n left join t on k = i * 2654435761 % ?"
    return lambda: store.execute(query, [ROWS]).fetchall()


def in_faiss(path: str, action: str) -> Queries:
    import faiss
    import numpy

    draw = numpy.random.default_rng(1)
    faiss.omp_set_num_threads(1)
    if action == "write":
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


def in_usearch(path: str, action: str) -> Queries:
    sys.path.insert(0, "stores")
    import numpy
    from usearch.index import Index

    draw, count = numpy.random.default_rng(1), VECTORS // 2
    if action == "write":
        # A short search for neighbours builds it in seconds.
        made = Index(ndim=WIDTH, metric="l2sq", dtype="f32", expansion_add=16)
        made.add(numpy.arange(count), draw.random((count, WIDTH), dtype="float32"))
        made.save(path)
    index, queries = Index.restore(path, view=True), draw.random((2500, WIDTH), dtype="float32")
    return lambda: index.search(queries, 10, threads=1)


def main(kind: str, folder: str, action: str, passes: str = "0") -> None:
    random.seed(1)
    Path(folder).mkdir(exist_ok=True)
    stores = {"LMDB": in_lmdb, "SQLite": in_sqlite, "FAISS": in_faiss, "usearch": in_usearch}
    ask = stores[kind](f"{folder}/store", action)
    for _ in range(int(passes)):
        began = time.monotonic()
        ask()
        print(time.monotonic() - began)


main(*sys.argv[1:])
