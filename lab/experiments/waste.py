"""The memory of five real services under THP `always`, with pagefit and without."""

import json
from concurrent.futures import ThreadPoolExecutor

from host.arch import ARCHES
from host.cache import ROOT
from host.guest import Machine, boot

from . import header, output_of, row

KERNELS = ("debian-6.12", "debian-6.1")
PACKAGES = ("prometheus", "default-jre-headless", "libh2-java", "libjemalloc2", "libmimalloc2.0")


def measure(kernel: str) -> dict[str, dict[str, int]]:
    """The bytes of each service, by way."""
    binary = ROOT / "target/release/pagefit"
    machine = Machine(
        ARCHES["x86_64"], kernel, 3 << 30, packages=PACKAGES, pagefit=binary, timeout=7200
    )
    return dict(json.loads(output_of(boot(machine, ["bloaters"]))))


if __name__ == "__main__":
    with ThreadPoolExecutor(2) as pool:
        for kernel, found in zip(KERNELS, pool.map(measure, KERNELS), strict=True):
            header([f"{kernel}, in MiB", *found])
            for name in found["never"]:
                row(name, *(f"{way[name] / 2**20:.0f}" for way in found.values()))
