"""Sets the gain that `pagefit record` predicts beside the one that huge pages everywhere gave."""

import json
import sys
from pathlib import Path

from report import change, header, of_kinds, read, row, saving
from run import shell, staged
from workloads import WORKLOADS

RECORD = "./pagefit record --json -o profile --"
QUIET = "sh -c 'exec \"$@\" >/dev/null' sh"


def is_close(predicted: float, measured: float) -> bool:
    return abs(predicted - measured) <= 3 or measured / 1.5 <= predicted <= measured * 1.5


def main(log: Path) -> None:
    results = of_kinds(read(log), "tuning", "held-out")
    chosen = [workload for workload in WORKLOADS if workload.name in results]
    header("program", "measured", "predicted", "waiting", "faulting", "converting", "close")
    with staged(chosen) as folder:
        for workload in chosen:
            rounds = results[workload.name]
            measured = 100 * saving(rounds, "everywhere")
            verdict = json.loads(shell(f"{RECORD} {QUIET} {workload.command}", folder))
            row(
                workload.name,
                change(rounds, "everywhere"),
                f"{-verdict['gain']:+.1f}%",
                *(f"{verdict[key]:.1f}%" for key in ("stalled", "faulting", "converting")),
                "yes" if is_close(verdict["gain"], measured) else "**no**",
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
