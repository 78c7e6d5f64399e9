import os
import subprocess
import unittest
from concurrent.futures import ThreadPoolExecutor

from host.cache import ROOT
from host.guest import Machine, boot

CA_PAGING = "echo always >/sys/kernel/mm/coalesce/contiguity"
FULL = bool(os.environ.get("FULL"))
only_in_full = unittest.skipUnless(FULL, "too slow for CI; make test-full runs it")


def debug_guest(script, timeout=900, **settings):
    return boot(Machine(kernel="debug", timeout=timeout, **settings), ["sh", "-ec", script])


def debug_guests(scripts, **settings):
    """A guest for each script, two at a time. It suits short scripts that race against no clock."""
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda script: debug_guest(script, **settings), scripts))


def lab_run(*words):
    return subprocess.run([ROOT / "lab/run", *words], capture_output=True, check=False)


class GuestTest(unittest.TestCase):
    def succeeded(self, outcome):
        """Returns the output."""
        self.assertFalse(outcome.trouble(), outcome.trouble())
        text = outcome.stdout.decode(errors="replace")
        self.assertEqual(outcome.status, 0, text + outcome.stderr.decode(errors="replace"))
        return text
