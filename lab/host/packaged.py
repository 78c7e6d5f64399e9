"""Kernels that come in Debian packages: Debian's own, and the one that kernel/package builds."""

import lzma
import re
import shutil
from pathlib import Path

from .arch import Arch
from .cache import ROOT, LabError, cached, install, run, say
from .rootfs import Apt, rootfs, unpack

# Debian's cloud kernel of a series, such as debian-6.1.
DEBIAN = re.compile(r"debian-(\d+\.\d+)")
# What a guest needs to reach its disks and its ports.
DRIVERS = ("crc32c", "ext4", "virtio_blk", "virtio_console")
FOR_CONTAINERS = ("virtio_net", "overlay", "veth")
BUSES = {"device": "virtio_mmio", "pci": "virtio_pci"}
INIT = ROOT / "lab/guest/initrd-init.sh"


class NotInDebianError(LabError):
    """This release of Debian has no kernel of that series."""


def modules_in_order(arch: Arch, tree: Path, release: str) -> list[Path]:
    run("depmod", "--basedir", tree, release)
    modprobe = ("modprobe", "--config=/dev/null", "--dirname", tree, "--set-version", release)
    # A package may have been built with few modules.
    present = (n for n in FOR_CONTAINERS if any(tree.rglob(f"{n}.ko*")))
    listing = run(*modprobe, "--show-depends", "--all", BUSES[arch.bus], *DRIVERS, *present)
    return list(dict.fromkeys(map(Path, re.findall(r"^insmod (.*?) *$", listing, re.MULTILINE))))


def make_bootable(arch: Arch, package: Path, folder: Path) -> None:
    """Leaves `image` and `initrd` in the folder."""
    install("kmod", "cpio")
    tree, initrd = folder / "tree", folder / "initrd-tree"
    (tree / "usr/lib").mkdir(parents=True)
    (tree / "lib").symlink_to("usr/lib")
    unpack(package, tree)
    images = list(tree.glob("boot/vmlinuz-*"))
    if len(images) != 1:
        raise LabError(f"{package} holds no kernel\n  fix: name a linux-image package")
    release = images[0].name.removeprefix("vmlinuz-")
    images[0].rename(folder / "image")

    (initrd / "modules").mkdir(parents=True)
    for number, module in enumerate(modules_in_order(arch, tree, release)):
        content = module.read_bytes()
        unpacked = lzma.decompress(content) if module.suffix == ".xz" else content
        (initrd / f"modules/{number:02}.ko").write_bytes(unpacked)
    (initrd / "bin").mkdir()
    shutil.copy(rootfs(arch) / "tree/usr/bin/busybox", initrd / "bin")
    shutil.copy(INIT, initrd / "init")
    run("sh", "-ec", "find . | cpio --quiet -o -H newc -R 0:0 >../initrd", cwd=initrd)
    shutil.rmtree(tree)
    shutil.rmtree(initrd)


def from_file(arch: Arch, package: Path) -> Path:
    built_for = run("dpkg-deb", "--field", package, "Architecture").strip()
    if built_for != arch.debian:
        raise LabError(f"{package} is for {built_for}, not {arch.debian}\n  fix: set --arch")
    return cached(
        f"packaged-{arch.name}", [package, INIT], lambda f: make_bootable(arch, package, f)
    )


def from_debian(arch: Arch, series: str) -> Path:
    def build(folder: Path) -> None:
        say(f"fetching Debian's Linux {series} for {arch.name}")
        apt = Apt(arch, folder / "apt")
        names = [
            n for n in apt.names(f"linux-image-{series}.") if n.endswith(f"-cloud-{arch.debian}")
        ]
        if not names:
            fix = "see `apt-cache pkgnames linux-image-` for the series that it has"
            raise NotInDebianError(f"this release of Debian has no Linux {series}\n  fix: {fix}")
        newest = max(names, key=lambda name: [int(n) for n in re.findall(r"\d+", name)])
        make_bootable(arch, apt.download([newest])[0], folder)
        shutil.rmtree(apt.folder)

    return cached(f"debian-{arch.name}", [series, INIT, *FOR_CONTAINERS], build)
