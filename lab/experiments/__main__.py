"""Runs the named experiments, or all of them."""

import sys

from host.cache import LabError

from . import coverage, faults, joins, promotion, refolding

EXPERIMENTS = {
    "large": coverage.large,
    "small": coverage.small,
    "fragmented": coverage.fragmented,
    "faults": faults.main,
    "promotion": promotion.main,
    "refolding": refolding.main,
    "joins": joins.main,
}

if not set(sys.argv[1:]) <= set(EXPERIMENTS):
    sys.exit(f"the experiments are {', '.join(EXPERIMENTS)}")
try:
    for name in sys.argv[1:] or EXPERIMENTS:
        EXPERIMENTS[name]()
except LabError as error:
    sys.exit(f"error: {error}")
