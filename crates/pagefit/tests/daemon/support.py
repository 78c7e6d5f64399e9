"""The tests here start a daemon, so they run under tools/isolated."""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
import unittest
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parents[4]
PAGEFIT = ROOT / "target/debug/pagefit"
ADDRESS = "127.0.0.1:9477"
# The machine's own pressure must not decide a test.
QUICK = {"interval": '"300ms"', "stall_limit": '"50ms"', "pressure": '"100%"'}
HARNESS = '[[rule]]\ncommand = "python*"\nmode = "ignore"\n'
IS_EMULATED = "SLOW" in os.environ
IS_ROOT = Path("/proc/self/uid_map").read_text().split()[2] != "1"
THP = Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()

if "[always]" in THP:
    os.environ["SMALL_PAGES"] = "1"
if not os.environ.get("PAGEFIT_ISOLATED"):
    raise SystemExit("these would tune every process here; run them under tools/isolated")


def get(url):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{url}", timeout=10) as answer:
        return answer.read().decode()


def huge(process):
    """In MiB, by the kernel's own count."""
    text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    return sum(map(int, re.findall(r"(?:AnonHugePages|ShmemPmdMapped): +(\d+)", text))) >> 10


@unittest.skipIf("[never]" in THP, "THP is set to never")
class DaemonTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        doctor = subprocess.run([PAGEFIT, "doctor", "--json"], capture_output=True, check=True)
        if not json.loads(doctor.stdout)["capabilities"]["perf"]:
            raise unittest.SkipTest("perf events are denied, so the daemon cannot sample")
        cls.service = Path(cls.enterClassContext(tempfile.TemporaryDirectory()), "service")
        source = ROOT / "crates/pagefit/tests/programs/service.c"
        compiler = ["cc", "-O2", "-pthread", "-Wl,--build-id", "-o", cls.service, source]
        subprocess.run(compiler, check=True)

    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.folder.chmod(0o755)
        self.state, self.log = self.folder / "state", self.folder / "log"
        self.log.touch()
        shutil.copy(self.service, self.folder)

    def check(self, *words):
        done = subprocess.run(words, cwd=self.folder, capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        return done.stdout

    def spawn(self, *words, **options):
        process = self.enterContext(subprocess.Popen(words, cwd=self.folder, **options))
        self.addCleanup(process.kill)
        return process

    def serve(self, name, *scenario, user=None):
        """A copy of service.c under that name, once it is ready."""
        if not (self.folder / name).exists():
            shutil.copy(self.folder / "service", self.folder / name)
        words = [f"./{name}", *(scenario or ["private"])]
        process = self.spawn(*words, user=user, stdout=subprocess.PIPE)
        process.stdout.readline()
        return process

    def end(self, process):
        """A service has checked its own memory by then."""
        process.send_signal(signal.SIGCONT)
        process.terminate()
        self.assertEqual(process.wait(), 0, self.log.read_text())

    def configure(self, rules="", **settings):
        lines = (f"{key} = {value}\n" for key, value in (QUICK | settings).items())
        (self.folder / "config").write_text("".join(lines) + HARNESS + rules)

    def daemon(self, rules="", *flags, env=None, under=(), **settings):
        self.configure(rules, **settings)
        words = [*under, PAGEFIT, "daemon", "--config", "config", "--state", "state", *flags]
        env = {"PAGEFIT_JOURNALS": "journals"} | (env or {})
        with self.log.open("w") as log:
            daemon = self.spawn(*words, env=env, stderr=log)
        self.logs("serving")
        return daemon

    def reload(self, daemon, rules="", **settings):
        self.configure(rules, **settings)
        daemon.send_signal(signal.SIGHUP)

    def metric(self, name, service=None):
        labels = rf'\{{name="{re.escape(service)}".*\}}' if service else ""
        found = re.findall(rf"(?m)^pagefit_{name}{labels} (.*)", get(f"{ADDRESS}/metrics"))
        return sum(map(float, found))

    def eventually(self, look, wanted=True, seconds=90):
        deadline = time.monotonic() + seconds * (3 if IS_EMULATED else 1)
        while (found := look()) != wanted:
            self.assertLess(time.monotonic(), deadline, f"{found}\n{self.log.read_text()}")
            time.sleep(0.02)

    def stays(self, look, wanted, seconds=3):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.assertEqual(look(), wanted, self.log.read_text())
            time.sleep(0.02)

    def logs(self, words):
        self.eventually(lambda: words in self.log.read_text())

    def plans(self):
        return sorted(self.state.glob("*.plan"))

    def cover(self, path, text):
        """Puts a file over one of the kernel's, in this mount namespace. Returns that file."""
        file = self.folder / f"cover{path.replace('/', '-')}"
        file.write_text(text)
        self.check("mount", "--no-canonicalize", "--bind", file, path)
        self.addCleanup(subprocess.run, ["umount", "-l", path], capture_output=True, check=False)
        return file
