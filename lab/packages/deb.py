"""The Debian package."""

import gzip
import hashlib
import shutil
import tempfile
import tomllib
from pathlib import Path

from host.arch import Arch
from host.cache import ROOT, files_in, locked, run
from host.payload import pagefit

SOURCE = ROOT / "packaging"
VERSION: str = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
FILES = {
    "lib/systemd/system/pagefit.service": SOURCE / "deb/pagefit.service",
    "usr/share/doc/pagefit/copyright": ROOT / "LICENSE-MIT",
    "usr/share/pagefit/alerts.yaml": SOURCE / "prometheus/alerts.yaml",
    "usr/share/pagefit/daemon.toml": ROOT / "crates/pagefit/src/daemon/defaults.toml",
    "usr/share/pagefit/dashboard.json": SOURCE / "prometheus/dashboard.json",
    **{f"usr/share/doc/pagefit/{page.name}": page for page in ROOT.glob("docs/*.md")},
}
SCRIPTS = {f"DEBIAN/{name}": SOURCE / "deb" / name for name in ("postinst", "prerm", "postrm")}


def add_manuals(share: Path) -> None:
    with locked("cargo"):
        run("cargo", "run", "--locked", "--example", "manuals", "--", share, cwd=ROOT)
    for page in list(share.glob("man/man1/*.1")):
        page.with_suffix(".1.gz").write_bytes(gzip.compress(page.read_bytes(), mtime=0))
        page.unlink()


def lay_out(tree: Path, binary: Path) -> None:
    for place, source in (FILES | SCRIPTS | {"usr/bin/pagefit": binary}).items():
        (tree / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, tree / place)
    # postinst writes the settings there.
    (tree / "etc/pagefit").mkdir(parents=True)


def pack(tree: Path, architecture: str, version: str, folder: Path) -> Path:
    package = folder / f"pagefit_{version}_{architecture}.deb"
    own = [*files_in(tree / "lib"), *files_in(tree / "usr")]
    sums = (f"{hashlib.md5(f.read_bytes()).hexdigest()}  {f.relative_to(tree)}\n" for f in own)
    (tree / "DEBIAN/md5sums").write_text("".join(sums))
    kib, control = sum(f.stat().st_size for f in own) >> 10, SOURCE / "deb/control"
    fields = control.read_text().format(version=version, architecture=architecture, kib=kib)
    (tree / "DEBIAN/control").write_text(fields)
    run("chmod", "-R", "u=rwX,go=rX", tree)
    run("dpkg-deb", "--root-owner-group", "-Zgzip", "--build", tree, package)
    return package


def build(arch: Arch, folder: Path, version: str = VERSION) -> Path:
    with tempfile.TemporaryDirectory() as name:
        tree = Path(name)
        lay_out(tree, pagefit(arch))
        add_manuals(tree / "usr/share")
        return pack(tree, arch.debian, version, folder)
