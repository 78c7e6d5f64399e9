"""pool.py KEYS LOOKUPS: loads a large dict, and then forks two workers that look keys up in it."""

import multiprocessing
import sys

KEYS, LOOKUPS = map(int, sys.argv[1:])
NAMES = [f"user{i * 2654435761 % 2**32}" for i in range(KEYS)]
TABLE = dict(zip(NAMES, range(KEYS), strict=True))


def look_up(at: int) -> int:
    total = 0
    for _ in range(LOOKUPS):
        at = (at * 48271 + 11) % KEYS
        total += TABLE[NAMES[at]]
    return total


with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map(look_up, [1, 2], chunksize=1))
