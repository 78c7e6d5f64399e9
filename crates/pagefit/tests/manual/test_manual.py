"""The manual's links, its tables of settings and metrics, and the commands of its guide."""

import json
import os
import re
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[4]
PAGEFIT = ROOT / "target/debug/pagefit"
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
NEXT = "=== the next command"


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def session(page):
    """Each command of the page's `console` blocks, with the first line of its output."""
    blocks = re.findall(r"^```console\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    found = re.findall(r"^\$ (.*(?:\n> .*)*)\n(?!\$ )?((?!\$ ).*)?", "".join(blocks), re.MULTILINE)
    return [(command.replace("\n> ", "\n"), shown) for command, shown in found]


def pattern(shown):
    """Its first few words, with any figures in place of its own."""
    words = re.sub(r"\d[\d.]*( ?[KMG]?i?B\b)?", "0", shown).split(",")[0].split()[:8]
    return r"\s+".join(re.escape(word).replace("0", r"[\d.]+( ?[KMG]?i?B)?") for word in words)


class Manual(unittest.TestCase):
    def test_each_link_leads_somewhere(self):
        for page in PAGES:
            for link in re.findall(r"\]\(([^)]+)\)", prose(page)):
                path, _, anchor = link.partition("#")
                target = page.parent / path if path else page
                with self.subTest(f"{page.name}: {link}"):
                    self.assertTrue(target.exists() and (not anchor or anchor in anchors(target)))

    def test_the_readme_leads_to_each_page(self):
        links = re.findall(r"\]\(([^)#]+)", (ROOT / "README.md").read_text())
        unlisted = set(PAGES) - {ROOT / link for link in links} - {ROOT / "README.md"}
        self.assertEqual(unlisted, set())

    def test_the_guides_commands_work_and_print_what_it_shows(self):
        doctor = subprocess.run([PAGEFIT, "doctor", "--json"], capture_output=True, check=True)
        found = json.loads(doctor.stdout)["capabilities"]
        if os.geteuid() or not found["perf"] or found["thp"]["huge"] != "madvise":
            self.skipTest("the guide's output is that of root, with THP on madvise")
        commands = session(ROOT / "docs/guide.md")
        self.assertGreater(len(commands), 10)
        script = "".join(f"echo '{NEXT}'\n{command}\n" for command, _ in commands)
        with tempfile.TemporaryDirectory() as folder:
            path = f"{PAGEFIT.parent}:/usr/bin:/usr/sbin"
            env = {"PATH": path, "HOME": folder, "PAGEFIT_JOURNALS": f"{folder}/journals"}
            shell = [ROOT / "tools/isolated", "bash", "-ec", script.replace("sudo ", "")]
            done = subprocess.run(
                shell, cwd=folder, env=env, text=True, timeout=600, check=False,
                stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
            )  # fmt: skip
        print(done.stdout)
        self.assertEqual(done.returncode, 0)
        for (command, shown), printed in zip(commands, done.stdout.split(NEXT)[1:], strict=True):
            self.assertRegex(printed, pattern(shown) or "^", command)
