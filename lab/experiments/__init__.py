"""The experiments behind docs/research/results.md. Each prints Markdown tables."""

from collections.abc import Iterable

from host.cache import LabError
from host.guest import Outcome

THP = "/sys/kernel/mm/transparent_hugepage"
COALESCE = "/sys/kernel/mm/coalesce"
CA_PAGING = f"echo always >{COALESCE}/contiguity"
# All that has been printed, for the page.
TABLES: list[list[list[str]]] = []


def row(*cells: object) -> None:
    TABLES[-1].append([str(cell) for cell in cells])
    print("| " + " | ".join(TABLES[-1][-1]) + " |", flush=True)


def header(names: Iterable[str]) -> None:
    TABLES.append([])
    print()
    row(*names)
    print("| --- " * len(TABLES[-1][0]) + "|")


def output_of(outcome: Outcome) -> str:
    if outcome.trouble() or outcome.status:
        raise LabError(outcome.trouble() or outcome.stderr.decode(errors="replace"))
    return outcome.stdout.decode()
