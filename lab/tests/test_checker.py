"""The outside walker and the kernel's own checks notice each broken rule."""

import json
import unittest

from host.pagetables import ACCESSED, CONTIGUOUS, READ_ONLY, WRITABLE, Group, judge

from .support import GuestTest, debug_guest, debug_guests


def group(level=3, change=lambda i, entry: entry):
    size, kind = (4096, 3) if level == 3 else (2 << 20, 1)
    base = 0x4200_0000 | CONTIGUOUS | WRITABLE | ACCESSED | kind
    return Group("test", 0, level, tuple(change(i, base + i * size) for i in range(16)))


def flipped(level, bits):
    return group(level, lambda i, entry: entry ^ bits if i == 7 else entry)


class Judging(unittest.TestCase):
    def test_state_that_hardware_manages_may_differ(self):
        for level in (2, 3):
            for bits in (0, ACCESSED, READ_ONLY, 1 << 55):
                self.assertIsNone(judge(flipped(level, bits)))

    def test_any_other_bit_may_not(self):
        for level in (2, 3):
            for bit in set(range(64)) - {7, 10, 55, 56, 57, 58}:
                _, may_pass = judge(flipped(level, 1 << bit))
                self.assertEqual(may_pass, 1 << bit in (1, WRITABLE), bit)

    def test_a_run_must_be_aligned(self):
        self.assertIn("aligned", judge(group(3, lambda _, entry: entry + 4096))[0])
        self.assertIn("aligned", judge(group(2, lambda _, entry: entry + (2 << 20)))[0])


class Mutations(GuestTest):
    def check(self, mutation, warning, walker_sees_it):
        scripts = [f"mutate {mutation} {size}" for size in ("mthp", "64K", "32M")]
        for script, outcome in zip(scripts, debug_guests(scripts, timeout=120), strict=True):
            with self.subTest(script):
                self.assertIn(f"contig check: {warning}", outcome.console)
                self.assertEqual(bool(outcome.violations), walker_sees_it)
                self.assertTrue(outcome.trouble())

    def test_a_dropped_unfold_is_caught(self):
        self.check("unfold", "part of a live group changed", True)

    def test_a_dropped_flush_is_caught(self):
        self.check("flush", "size changed without a TLB flush", False)

    def test_a_misaligned_group_is_caught(self):
        self.check("misalign", "misaligned group", True)

    def test_a_dropped_unfold_in_stage_2_is_caught(self):
        outcome = debug_guest("vm-tests mutate", timeout=60)
        self.assertIn("kvm/hyp/pgtable.c", outcome.console)
        self.assertTrue(any(found.startswith("vm 0") for found in outcome.violations))

    def test_the_same_steps_pass_without_a_mutation(self):
        outcome = debug_guest("for size in 64K 32M mthp; do mutate none $size; done")
        self.succeeded(outcome)
        self.assertGreater(outcome.marked_groups, 0)


class Walking(GuestTest):
    def test_the_census_agrees_with_smaps(self):
        ask = "lab-ask process $PPID; grep Coalesced /proc/$PPID/smaps_rollup"
        text = self.succeeded(debug_guest(f"footprint -c '{ask}' ascending 128"))
        census, _, huge = text.splitlines()
        self.assertEqual(json.loads(census)[str(32 << 20)], 128 << 20)
        self.assertEqual(huge.split(), ["PmdCoalesced:", str(128 << 10), "kB"])
