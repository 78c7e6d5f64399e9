#!/usr/bin/python3
"""Serves calls such as `graph 7` on the console, as a serverless platform's guest does."""

import json
import random
import sys
import zlib
from collections.abc import Callable

NODES = 100_000
draw = random.Random(1)
EDGES = [(draw.randrange(NODES), draw.randrange(NODES)) for _ in range(NODES)]


def graph(seed: int) -> object:
    """Reads much of what the snapshot holds."""
    reached = [seed]
    seen = set(reached)
    for node in reached:
        fresh = set(EDGES[node]) - seen
        seen |= fresh
        reached += sorted(fresh)
    return reached[-100:]


def documents(seed: int) -> object:
    text = json.dumps([{"id": i * seed, "tags": [str(i)] * 3} for i in range(5000)])
    return json.loads(zlib.decompress(zlib.compress(text.encode())))


FUNCTIONS: dict[str, Callable[[int], object]] = {"graph": graph, "documents": documents}

print("ready", flush=True)
for calls, line in enumerate(sys.stdin, 1):
    name, seed = line.split()
    print("answer", calls, zlib.crc32(repr(FUNCTIONS[name](int(seed))).encode()), flush=True)
