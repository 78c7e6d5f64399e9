"""Sets the verdict of `pagefit record` on each workload beside the gain in a log of trials."""

import json
import sys
import tempfile
from operator import itemgetter
from pathlib import Path

from report import change, header, read, row, saved
from run import shell, stage
from workloads import INPUTS, WORKLOADS

WORTHWHILE = 0.05
VARIANTS = ("everywhere", "online")


def main(log: Path) -> None:
    results, right = read(log), []
    header("workload", *VARIANTS, "waiting", "faulting", "expected gain", "verdict", "right")
    with tempfile.TemporaryDirectory(prefix="pagefit-bench") as name:
        stage(Path(name), INPUTS)
        for workload in (w for w in WORKLOADS if w.name in results):
            runs = {
                v: own for v in VARIANTS if (own := [r for r in results[workload.name] if v in r])
            }
            quiet = "sh -c 'exec \"$@\" >/dev/null' sh"
            command = f"./pagefit record --json -o profile -- {quiet} {workload.command}"
            answer = json.loads(shell(command, Path(name)))
            # The controls are not run with huge pages everywhere.
            truth = "everywhere" if "everywhere" in runs else "online"
            gain = saved(runs[truth], truth)
            right.append(answer["would_help"] == (gain >= WORTHWHILE))
            row(
                workload.name,
                *(change(runs[v], v, itemgetter("seconds")) if v in runs else "" for v in VARIANTS),
                *(f"{answer[key]:.0f}%" for key in ("stalled", "faulting", "gain")),
                "helps" if answer["would_help"] else "does not",
                "yes" if right[-1] else "**no**",
            )
    print(f"\n{sum(right)} of {len(right)} verdicts are right.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
