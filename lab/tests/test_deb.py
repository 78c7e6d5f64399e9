"""pagefit's own packages."""

import tempfile
from pathlib import Path

from host.arch import ARM64, X86_64
from host.cache import install, run
from host.guest import Machine, boot
from packages import build_all, deb

from .support import GuestTest, only_in_full

SYSTEMD = ("systemd", "dbus", "init-system-helpers", "perl-base", "procps", "findutils", "gzip")


@only_in_full
class Packages(GuestTest):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def test_the_deb_under_systemd(self):
        old, new = (deb.build(ARM64, self.folder, deb.VERSION + end) for end in ("", "+1"))
        machine = Machine(kernel="debian-6.1", packages=SYSTEMD, systemd=True, timeout=900)
        print(self.succeeded(boot(machine, ["package-tests", old.name, new.name], [old, new])))

    def test_the_binaries_are_static_and_the_image_holds_them(self):
        install("skopeo")
        build_all(self.folder)
        for arch in (ARM64, X86_64):
            binary, copy = self.folder / f"pagefit-{arch.cpu}", self.folder / arch.debian
            self.assertNotIn("INTERP", run("readelf", "--segments", binary))
            package = self.folder / f"pagefit_{deb.VERSION}_{arch.debian}.deb"
            self.assertIn("pagefit-run.1.gz", run("dpkg-deb", "--contents", package))
            image = f"oci-archive:{self.folder}/pagefit-image.tar"
            run("skopeo", f"--override-arch={arch.debian}", "copy", image, f"dir:{copy}")
            run("tar", "-xf", max(copy.iterdir(), key=lambda p: p.stat().st_size), cwd=copy)
            self.assertEqual((copy / "pagefit").read_bytes(), binary.read_bytes())
