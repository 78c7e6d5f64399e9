"""Sets the verdict of `pagefit record` on each workload beside the gain in a log of trials."""

import json
import sys
import tempfile
from pathlib import Path

from report import header, read, row, saved
from run import shell, stage
from workloads import INPUTS, WORKLOADS

WORTHWHILE = 0.05


def main(log: Path) -> None:
    results, right = read(log), []
    header("workload", "head-room", "`online` saves", "waiting", "verdict", "right")
    with tempfile.TemporaryDirectory(prefix="pagefit-bench") as name:
        stage(Path(name), INPUTS)
        for workload in (w for w in WORKLOADS if w.name in results):
            gains = {
                variant: saved(rounds, variant)
                for variant in ("everywhere", "online")
                if (rounds := [r for r in results[workload.name] if variant in r])
            }
            quiet = "sh -c 'exec \"$@\" >/dev/null' sh"
            command = f"./pagefit record --json -o profile -- {quiet} {workload.command}"
            answer = json.loads(shell(command, Path(name)))
            # The controls are not run with huge pages everywhere.
            gain = gains.get("everywhere", gains.get("online", 0))
            right.append(answer["would_help"] == (gain >= WORTHWHILE))
            row(
                workload.name,
                *(f"{gains[v]:.1%}" if v in gains else "" for v in ("everywhere", "online")),
                f"{answer['stalled']:.0f}%",
                "helps" if answer["would_help"] else "does not",
                "yes" if right[-1] else "**no**",
            )
    print(f"\n{sum(right)} of {len(right)} verdicts are right.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
