"""pagefit's own packages."""

import shutil
import tempfile
import tomllib
import unittest
from pathlib import Path

from host.arch import ARM64, X86_64
from host.cache import ROOT, install, run
from host.guest import Machine, boot

from .support import GuestTest, only_in_full

VERSION = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
SYSTEMD = ("systemd", "dbus", "init-system-helpers", "perl-base", "procps", "findutils", "gzip")


class MaintainerScripts(unittest.TestCase):
    """dpkg works in a scratch root, on packages that hold only the scripts and the settings."""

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
        place = "etc/pagefit" if as_first_release else "usr/share/pagefit"
        for folder in ("DEBIAN", place):
            (tree / folder).mkdir(parents=True)
        shutil.copy(ROOT / "crates/daemon/src/defaults.toml", tree / place / "daemon.toml")
        fields = f"Package: pagefit\nVersion: {version}\nArchitecture: all\n"
        (tree / "DEBIAN/control").write_text(fields + "Maintainer: none\nDescription: none\n")
        if as_first_release:
            # It shipped the defaults as a conffile, and its scripts left that to dpkg.
            (tree / "DEBIAN/conffiles").write_text("/etc/pagefit/daemon.toml\n")
        else:
            for script in ("postinst", "prerm", "postrm"):
                shutil.copy(ROOT / "packaging/deb" / script, tree / "DEBIAN")
        run("chmod", "-R", "u=rwX,go=rX", tree)
        run("dpkg-deb", "--build", tree, self.folder / "pagefit.deb")
        return self.dpkg("--install", self.folder / "pagefit.deb")

    def values(self):
        return tomllib.loads(self.settings.read_text())

    def assert_purges(self):
        self.dpkg("--purge", "pagefit")
        self.assertEqual(list(self.root.rglob("*pagefit*")), [])

    def test_a_first_installation_observes_until_the_documented_line_is_run(self):
        self.assertIn("only observes", self.install("2"))
        self.assertEqual(self.values(), {"observe_only": True})
        lines = (ROOT / "docs/reference/daemon.md").read_text().splitlines()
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
        for version in (VERSION, f"{VERSION}+1"):
            run(ROOT / "packaging/deb/build", ARM64.cpu, self.folder, f"--deb-version={version}")
        old, new = (self.folder / f"pagefit_{VERSION}{end}_arm64.deb" for end in ("", "+1"))
        machine = Machine(kernel="debian-6.1", packages=SYSTEMD, systemd=True, timeout=900)
        print(self.succeeded(boot(machine, ["package-tests", old.name, new.name], [old, new])))

    def test_the_rpm_observes_at_first_and_keeps_the_settings_when_it_is_installed_again(self):
        run(ROOT / "packaging/rpm/build", ARM64.cpu, self.folder)
        root, package = self.folder / "root", self.folder / f"pagefit-{VERSION}-1.aarch64.rpm"
        # The scratch root has no shell for the scripts.
        rpm = ["unshare", "--map-root-user", "rpm", f"--root={root}", "--noscripts", "--nodeps"]
        settings = root / "etc/pagefit/daemon.toml"
        run(*rpm, "--install", "--ignorearch", package)
        self.assertEqual(tomllib.loads(settings.read_text()), {"observe_only": True})
        settings.write_text("services = 3\n")
        run(*rpm, "--upgrade", "--ignorearch", "--replacepkgs", package)
        self.assertEqual(settings.read_text(), "services = 3\n")
        run(*rpm, "--erase", "pagefit")
        self.assertFalse((root / "usr/bin/pagefit").exists())

    def test_the_binaries_are_static_and_the_image_holds_them(self):
        install("skopeo")
        run(ROOT / "packaging/build", self.folder)
        for arch in (ARM64, X86_64):
            binary, copy = self.folder / f"pagefit-{arch.cpu}", self.folder / arch.debian
            self.assertNotIn("INTERP", run("readelf", "--segments", binary))
            package = self.folder / f"pagefit_{VERSION}_{arch.debian}.deb"
            self.assertIn("pagefit-run.1.gz", run("dpkg-deb", "--contents", package))
            image = f"oci-archive:{self.folder}/pagefit-image.tar"
            run("skopeo", f"--override-arch={arch.debian}", "copy", image, f"dir:{copy}")
            run("tar", "-xf", max(copy.iterdir(), key=lambda p: p.stat().st_size), cwd=copy)
            self.assertEqual((copy / "pagefit").read_bytes(), binary.read_bytes())
