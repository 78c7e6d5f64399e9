"""`pagefit report`, as Chromium shows it."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from selenium import webdriver
from selenium.webdriver.chrome.service import Service

TESTS = Path(__file__).resolve().parents[1]
PAGEFIT = TESTS.parents[2] / "target/debug/pagefit"
MARKUP = "<img src=x onerror=\"document.title='run'\">&amp;'<b>"
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync"""
COLOURS = """
    const behind = node => getComputedStyle(node).backgroundColor.includes('0, 0, 0, 0')
        ? behind(node.parentElement) : getComputedStyle(node).backgroundColor;
    return [...document.querySelectorAll('body *')]
        .filter(node => node.tagName != 'title')
        .filter(node => [...node.childNodes].some(n => n.nodeType == 3 && n.data.trim()))
        .map(node => [getComputedStyle(node)[node.tagName == 'text' ? 'fill' : 'color'],
                      behind(node)])"""


def luminance(colour):
    channels = [int(n) / 255 for n in re.findall(r"\d+", colour)[:3]]
    red, green, blue = (c / 12.92 if c < 0.04 else ((c + 0.055) / 1.055) ** 2.4 for c in channels)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def contrast(first, second):
    low, high = sorted(map(luminance, (first, second)))
    return (high + 0.05) / (low + 0.05)


def two_phases():
    """A table whose lower half is hot for 5 s and then its upper half, and a cooler heap."""

    def region(name, start, samples):
        blocks = [[hex(start + (i << 21)), 1 << 21] for i in range(64)]
        bounds = {"start": hex(start), "end": hex(start + (128 << 20))}
        common = {"program": f"/bin/{MARKUP}", "pid": 7, "huge": 0, "blocks": blocks}
        return common | {"name": name, "range": bounds, "samples": samples}

    def sample(i, at, function):
        timed = {"time_us": i * 1000, "weight_ns": 500_000}
        return timed | {"address": hex(at), "kind": "miss", "function": function}

    table, heap = 0x7F00_0000_0000, 0x1000_0000
    hot = [sample(i, table + (i // 5000 << 26) + (i * 7919 % 16384 << 12), 0) for i in range(10000)]
    cool = [sample(i, heap + (i * 7919 % 32768 << 12), 1) for i in range(0, 10000, 4)]
    return {
        "format": "pagefit-profile",
        "version": 1,
        "source": MARKUP,
        "command": ["server", "</pre></style>", MARKUP],
        "pages": {"base": 4096, "huge": 1 << 21},
        "seconds": 10,
        "cpu_seconds": 10,
        "peak_resident": 256 << 20,
        "regions": [
            region({"kind": "heap"}, heap, cool),
            region({"kind": "shared", "name": f"/memfd:{MARKUP}"}, table, hot),
        ],
        "functions": [
            {"name": "Table<int>::find" + "x" * 300, "file": f"/lib/{MARKUP}.so"},
            {"name": "grow\x1b[2J\u202e", "file": "/bin/server"},
        ],
    }


class Report(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        options = webdriver.ChromeOptions()
        options.binary_location = shutil.which("chromium")
        for flag in FLAGS.split() + ["--no-sandbox"] * (os.geteuid() == 0):
            options.add_argument(flag)
        service = Service(shutil.which("chromedriver"))
        cls.browser = cls.enterClassContext(webdriver.Chrome(service=service, options=options))

    def pagefit(self, *words):
        subprocess.run([PAGEFIT, *words], cwd=self.folder, check=True, capture_output=True)

    def show(self, content, *options, scheme="light", width=1100):
        (self.folder / MARKUP).write_text(content or json.dumps(two_phases()))
        self.pagefit("report", MARKUP, "-o", "page.html", *options)
        media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        self.browser.get((self.folder / "page.html").as_uri())

    def each(self, selector, expression="node.textContent"):
        script = f"return [...document.querySelectorAll(arguments[0])].map(node => {expression})"
        return self.browser.execute_script(script, selector)

    def test_names_stay_text_and_nothing_is_fetched(self):
        self.show("")
        self.assertEqual(self.browser.title, f"pagefit: {MARKUP}")
        self.assertEqual(self.each("img, b, script, link, iframe, [src], [href]"), [])
        for place in ("h1", "header p", "pre", "figcaption", "#allocations", "#functions", "#plan"):
            self.assertIn(MARKUP, self.each(place)[0], place)
        self.assertEqual(self.each("#functions code")[1], r"grow\u{1b}[2J\u{202e}")

    def test_the_heat_map_shows_the_phases_where_they_were(self):
        self.show("")
        middle = """{
            const [cell, band] = [node, node.parentNode].map(n => n.getBoundingClientRect());
            return [(cell.x + cell.width / 2 - band.x) / band.width,
                    (cell.y + cell.height / 2 - band.y) / band.height] }"""
        cells = self.each(".band:first-of-type rect", middle)
        quarters = {(x > 0.5, y > 0.5) for x, y in cells if abs(y - 0.5) > 0.01}
        self.assertEqual(quarters, {(False, False), (True, True)})
        counts = [int(title.split()[0]) for title in self.each(".band title")]
        self.assertEqual(sum(counts), 12500)

    def test_the_tables_and_the_curve_agree_with_the_samples(self):
        # This TLB has entries to spare, which the plan gives to base pages.
        self.show("", "--huge-budget", "64M", "--tlb", "zen3")
        for table in ("#allocations", "#mappings", "#functions"):
            self.assertEqual(self.each(f"{table} .share"), ["80.0%", "20.0%"])
        self.assertRegex(self.each("#curve circle")[0], r"^the plan: 64 MiB, 40\.\d%$")
        on_curve = """document.querySelector('path.best')
            .isPointInStroke(new DOMPoint(node.cx.baseVal.value, node.cy.baseVal.value))"""
        self.assertEqual(self.each("#curve circle", on_curve), [True])

    def test_it_is_legible_in_light_and_dark_and_on_a_phone(self):
        for scheme, width in (("light", 1100), ("dark", 1100), ("dark", 380)):
            self.show("", scheme=scheme, width=width)
            page = self.each("body", "getComputedStyle(node).backgroundColor")[0]
            self.assertEqual(luminance(page) > 0.5, scheme == "light")
            colours = self.browser.execute_script(COLOURS)
            self.assertGreater(min(contrast(*pair) for pair in colours), 4.5)
            scale = self.each("#heat .swatch", "getComputedStyle(node).backgroundColor")
            steps = [contrast(colour, page) for colour in scale]
            self.assertEqual(steps, sorted(set(steps)))
            self.assertLessEqual(self.each("html", "node.scrollWidth")[0], width)
            sizes = self.each("#allocations td:nth-child(4)", "node.getBoundingClientRect().right")
            self.assertLessEqual(max(sizes), width)

    def test_a_miss_list_is_drawn_without_times_or_functions(self):
        self.show("".join(f"{0x7F00_0000_0000 + (i << 14):x}\n" for i in range(9000)))
        self.assertIn("no times", self.each("#heat")[0])
        self.assertIn("do not say which code", self.each("#functions")[0])
        self.assertEqual(self.each("#mappings .share"), ["100.0%"])

    def test_a_real_run_shows_its_function_and_its_outcome(self):
        doctor = subprocess.run([PAGEFIT, "doctor", "--json"], capture_output=True, check=True)
        if not json.loads(doctor.stdout)["ready"]:
            self.skipTest("pagefit cannot tune programs here")
        self.enterContext(mock.patch.dict(os.environ, SMALL_PAGES="1"))
        program = self.folder / f"{MARKUP}.bin"
        compiler = ["cc", "-O2", "-fno-inline", "-o", program, TESTS / "programs/memory.c"]
        subprocess.run(compiler + ["-DEMULATED"] * ("SLOW" in os.environ), check=True)
        # Where perf events are denied, samples take pauses.
        flag = "--pause-threads"
        self.pagefit("record", flag, "-o", "profile", "--", program, "planned", "64", "hot")
        self.pagefit("run", flag, "--summary", "summary", "--", program, "hot")
        self.show((self.folder / "profile").read_text(), "--summary", "summary")
        self.assertTrue(self.each("#functions code")[0].startswith("read_randomly"))
        self.assertIn(MARKUP, self.each("#outcome td")[1])
        self.assertIn("64 MiB", self.each("#outcome td:nth-child(5)"))
