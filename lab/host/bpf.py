"""Builds the BPF policy."""

from pathlib import Path

from .cache import ROOT, cached, install, run
from .source import FILES

SOURCE = ROOT / "kernel/bpf/cost_benefit.c"
HEADERS = FILES / "include/uapi"


def compile_into(folder: Path) -> None:
    install("clang", "libbpf-dev")
    system = f"/usr/include/{run('cc', '-print-multiarch').strip()}"
    run(
        *(
            "clang",
            "-O2",
            "-g",
            "-Wall",
            "-Werror",
            "-target",
            "bpf",
            f"-I{HEADERS}",
            f"-I{system}",
        ),
        *("-c", SOURCE, "-o", folder / "cost_benefit.o"),
    )


def policy() -> Path:
    return cached("bpf", [SOURCE, *HEADERS.rglob("*.h")], compile_into) / "cost_benefit.o"
