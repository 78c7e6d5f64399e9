"""The names that a program gives its mappings, which Debian's kernels and most hosts refuse."""

import json

from host.layouts import MIB

from .support import GuestTest, debug_guest


class Names(GuestTest):
    def test_record_names_a_mapping_as_the_program_did(self):
        script = "pagefit record --json -o profile -- tables named 2"
        rows = json.loads(self.succeeded(debug_guest(script)))["allocations"]
        for name in ("hot table", "=warm table", "cold table"):
            (row,) = (row for row in rows if row["name"].startswith(name))
            self.assertAlmostEqual(row["size"], 96 * MIB, delta=4 * MIB)
        self.assertTrue(rows[0]["name"].startswith("hot table"), rows)
