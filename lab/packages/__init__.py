"""Builds what packaging/ describes."""

import shutil
from pathlib import Path

from host.arch import ARCHES
from host.payload import pagefit

from . import deb, image


def build_all(folder: Path) -> None:
    binaries = {arch.debian: pagefit(arch) for arch in ARCHES.values()}
    for arch in ARCHES.values():
        print(shutil.copy(binaries[arch.debian], folder / f"pagefit-{arch.cpu}"))
        print(deb.build(arch, folder))
    print(image.build(binaries, f"pagefit:{deb.VERSION}", folder / "pagefit-image.tar"))
