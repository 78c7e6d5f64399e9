"""join.py ROWS PROBES: a DuckDB hash join of generated tables."""

import sys

import duckdb


def main(rows: int, probes: int) -> None:
    db = duckdb.connect(config={"threads": 2})
    db.execute("SET enable_progress_bar = false")
    query = f"""
        SELECT count(*), sum(b.v)
        FROM (SELECT hash(hash(range) % {rows}) AS k FROM range({probes})) p
        JOIN (SELECT hash(range) AS k, range AS v FROM range({rows})) b USING (k)"""
    print(db.execute(query).fetchall())


main(int(sys.argv[1]), int(sys.argv[2]))
