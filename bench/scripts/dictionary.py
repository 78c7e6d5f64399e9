"""dictionary.py KEYS LOOKUPS: counts random keys in a large CPython dict."""

import sys


def main(keys: int, lookups: int) -> None:
    names = [f"user{i * 2654435761 % 2**32}" for i in range(keys)]
    table = dict(zip(names, range(keys), strict=True))
    total, at = 0, 1
    for _ in range(lookups):
        at = (at * 48271 + 11) % keys
        total += table[names[at]]
    print(total)


main(int(sys.argv[1]), int(sys.argv[2]))
