"""The experiments behind docs/kernel-results.md. Each prints Markdown tables."""

from collections.abc import Iterable

from host.cache import LabError
from host.guest import Outcome

THP = "/sys/kernel/mm/transparent_hugepage"


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(names: Iterable[str]) -> None:
    cells = list(names)
    print()
    row(*cells)
    row(*["---"] * len(cells))


def output_of(outcome: Outcome) -> str:
    if outcome.trouble() or outcome.status:
        raise LabError(outcome.trouble() or outcome.stderr.decode(errors="replace"))
    return outcome.stdout.decode()
