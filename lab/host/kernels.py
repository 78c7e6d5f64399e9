"""Builds the lab's kernels."""

import json
import os
import re
import shutil
from pathlib import Path

from . import source
from .arch import ARM64, Arch
from .cache import CACHE, ROOT, LabError, cached, install, locked, run, say

FLAVOURS = ("pagefit", "debug", "stock")
BUILD_PACKAGES = ("flex", "bison", "bc", "libelf-dev", "patch", "dwarves")
OFFSETS = ROOT / "lab/host/offsets.c"


def fragments(arch: Arch, flavour: str) -> list[Path]:
    names = ["common", arch.name]
    if flavour != "stock":
        names += [f"{arch.name}-series"]
    names += [flavour, f"{arch.name}-{flavour}"]
    paths = (ROOT / f"kernel/configs/{name}.config" for name in names)
    return [path for path in paths if path.exists()]


def make(arch: Arch, tree: Path, objects: Path, *targets: str) -> str:
    return run(
        *("make", "-s", f"-j{len(os.sched_getaffinity(0))}", "-C", tree, f"O={objects}"),
        *(f"ARCH={arch.name}", f"CROSS_COMPILE={arch.prefix}", *targets),
        env={"KBUILD_BUILD_USER": "pagefit", "KBUILD_BUILD_HOST": "lab"},
    )


def extend_config(arch: Arch, tree: Path, objects: Path, wishes: str) -> None:
    """Kconfig drops an option whose dependencies are unmet without a word, so this checks."""
    config = objects / ".config"
    config.write_text(config.read_text() + wishes)
    make(arch, tree, objects, "olddefconfig")
    got = config.read_text().splitlines()
    lost = [line for line in wishes.splitlines() if line.startswith("CONFIG_") and line not in got]
    if lost:
        raise LabError(f"the kernel did not take {', '.join(lost)}\n  fix: edit kernel/configs")


def prepare(arch: Arch, flavour: str) -> tuple[Path, Path]:
    """The source tree and its configured folder of objects. The caller holds the lock "build"."""
    install(*BUILD_PACKAGES, *arch.packages)
    tree = source.pristine() if flavour == "stock" else source.patched()
    objects = CACHE / "objects" / f"{tree.name}-{arch.name}-{flavour}"
    objects.mkdir(parents=True, exist_ok=True)
    make(arch, tree, objects, "tinyconfig")
    extend_config(arch, tree, objects, "".join(p.read_text() for p in fragments(arch, flavour)))
    return tree, objects


def layout(tree: Path, objects: Path) -> dict[str, int]:
    """The addresses and offsets by which the page-table checker finds every process and VM."""
    shutil.copy(OFFSETS, objects / "kernel/lab_offsets.c")
    make(ARM64, tree, objects, "kernel/lab_offsets.s")
    assembly = (objects / "kernel/lab_offsets.s").read_text()
    found = {name: int(value) for name, value in re.findall(r'"->(\w+) (\d+)', assembly)}
    for address, _, name in map(str.split, (objects / "System.map").read_text().splitlines()):
        if name in ("_text", "swapper_pg_dir", "init_task", "vm_list"):
            found[name] = int(address, 16)
    return found


def kernel(arch: Arch, flavour: str) -> Path:
    """A folder with `image`, `System.map` and, on arm64, `layout.json`."""

    def build(folder: Path) -> None:
        say(f"building the {flavour} kernel for {arch.name}; the first time takes minutes")
        with locked("build"):
            tree, objects = prepare(arch, flavour)
            if warnings := make(arch, tree, objects, Path(arch.image).name):
                say(warnings.rstrip())
            shutil.copy(objects / arch.image, folder / "image")
            shutil.copy(objects / "System.map", folder)
            if arch is ARM64:
                (folder / "layout.json").write_text(json.dumps(layout(tree, objects)))

    inputs: list[str | Path] = [source.pristine().name, OFFSETS, *fragments(arch, flavour)]
    if flavour != "stock":
        inputs += source.series_inputs()
    return cached(f"kernel-{arch.name}-{flavour}", inputs, build)
