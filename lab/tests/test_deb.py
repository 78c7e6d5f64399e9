"""pagefit's own packages."""

import shutil
import tempfile
import tomllib
import unittest
from pathlib import Path

from host.arch import ARM64, X86_64
from host.cache import install, run
from host.guest import Machine, boot
from packages import build_all, deb

from .support import GuestTest, only_in_full

SYSTEMD = ("systemd", "dbus", "init-system-helpers", "perl-base", "procps", "findutils", "gzip")


class MaintainerScripts(unittest.TestCase):
    """dpkg works in a scratch root, on packages that hold a stand-in for the binary."""

    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.root = self.folder / "root"
        (self.root / "var/lib/dpkg").mkdir(parents=True)
        self.settings = self.root / "etc/pagefit/daemon.toml"

    def dpkg(self, *words):
        forced = "--force-depends,not-root,script-chrootless"
        return run("dpkg", f"--root={self.root}", f"--log={self.folder}/log", forced, *words)

    def install(self, version, as_first_release=False):
        tree = Path(tempfile.mkdtemp(dir=self.folder))
        deb.lay_out(tree, Path("/bin/true"))
        if as_first_release:
            # It shipped the defaults as a conffile, and its scripts left that to dpkg.
            shutil.move(tree / "usr/share/pagefit/daemon.toml", tree / "etc/pagefit")
            (tree / "DEBIAN/conffiles").write_text("/etc/pagefit/daemon.toml\n")
            for script in deb.SCRIPTS:
                (tree / script).unlink()
        return self.dpkg("--install", deb.pack(tree, "all", version, self.folder))

    def values(self):
        return tomllib.loads(self.settings.read_text())

    def assert_purges(self):
        self.dpkg("--purge", "pagefit")
        self.assertEqual(list(self.root.rglob("*pagefit*")), [])

    def test_a_first_installation_observes_until_the_documented_line_is_run(self):
        self.assertIn("only observes", self.install("2"))
        self.assertEqual(self.values(), {"observe_only": True})
        lines = (deb.ROOT / "docs/daemon.md").read_text().splitlines()
        (line,) = (line for line in lines if line.startswith("sudo sed"))
        edit = line.removeprefix("sudo ").split("&&")[0].replace("/etc/", "etc/")
        run("sh", "-c", edit, cwd=self.root)
        self.assertEqual(self.values(), {"observe_only": False})
        self.install("3")
        self.dpkg("--remove", "pagefit")
        self.install("3")
        self.assertEqual(self.values(), {"observe_only": False})
        self.assert_purges()

    def test_an_upgrade_from_the_first_release_keeps_the_settings(self):
        for edit in ("", 'budget = "1G"\n'):
            self.install("1", as_first_release=True)
            before = edit + self.settings.read_text()
            self.settings.write_text(before)
            for version in ("2", "3"):
                self.assertNotIn("only observes", self.install(version))
                self.assertEqual(self.settings.read_text(), before)
            self.assert_purges()

    def test_an_upgrade_leaves_deleted_settings_deleted(self):
        self.install("1", as_first_release=True)
        self.settings.unlink()
        self.install("2")
        self.assertFalse(self.settings.exists())

    def test_settings_that_were_there_first_are_kept(self):
        self.settings.parent.mkdir(parents=True)
        self.settings.write_text("services = 3\n")
        self.install("2")
        self.assertEqual(self.values(), {"services": 3})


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
