"""Fails if the modules of a crate import each other in a circle."""

import re
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

CRATES = Path(__file__).resolve().parents[2]
ITEM = r"\b(?:struct|enum|fn|const|type|trait|static) {}\b"


def modules(source):
    """The text of each module but its tests, by its path."""
    found = {}
    for file in source.rglob("*.rs"):
        path = file.relative_to(source).with_suffix("").parts
        text = file.read_text().partition("\n#[cfg(test)]")[0]
        found[path[:-1] if path[-1] in ("mod", "lib", "main") else path] = text
    return found


def imported(text):
    for use in re.findall(r"^use ([^;]*);", text, re.MULTILINE):
        prefix, _, names = re.sub(r"\s+as\s+\w+|\s", "", use).partition("{")
        yield from ((prefix + name).split("::") for name in re.findall(r"[\w:*]+", names) or [""])


def definer(all_modules, module, path):
    """The module that has the item, which a parent may only export. None for another crate's."""
    at = {"crate": (), "super": module[:-1]}.get(path[0], (*module, path[0]))
    if at not in all_modules:
        return None
    for name in path[1:]:
        if (*at, name) in all_modules:
            at = (*at, name)
        elif name not in ("self", "*"):
            candidates = [at, *(child for child in all_modules if child[:-1] == at)]
            return next((m for m in candidates if re.search(ITEM.format(name), all_modules[m])), at)
    return at


for source in sorted(CRATES.glob("*/src")):
    found = modules(source)
    graph = {
        module: {definer(found, module, path) for path in imported(text)} - {None, module}
        for module, text in found.items()
    }
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        circle = " <- ".join("::".join(module) or "the root" for module in error.args[1])
        sys.exit(f"an import circle in {source.parent.name}: {circle}")
