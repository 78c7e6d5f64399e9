"""A service with hot memory and nothing to gain: the load sets its work, and the load drifts.

Its running total is in the file that is named.
"""

import random
import sys
import time
from pathlib import Path

table = list(range(2_000_000))
random.shuffle(table)
path, load, done, last = Path(sys.argv[1]), 1000.0, 0.0, time.monotonic()
while True:
    sum(random.choices(table, k=20_000))
    took = time.monotonic() - last
    # It rises by 2% in each second, and wanders by 10%.
    load *= 1 + random.gauss(0.02 * took, 0.1 * took**0.5)
    done, last = done + load * took, last + took
    path.with_suffix(".new").write_text(f"{done}\n")
    path.with_suffix(".new").replace(path)
