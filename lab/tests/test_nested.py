"""Virtual machines on the series: Debian's QEMU, and KVM's selftests."""

import json
import os
from collections import Counter
from contextlib import suppress

from host import kvm_selftests
from host.arch import ARM64
from host.cache import LabError
from host.guest import Machine, boot
from host.kernels import kernel
from host.layouts import HUGE_GROUP, MIB, sections
from host.nesting import NestedTables

from .support import GuestTest, only_in_full


@only_in_full
class Nested(GuestTest):
    def output(self, flavour, script, **settings):
        """Also what each `lab-ask experiment PID` saw of that nested process."""
        looks, violations = [], []

        def look(checker, pid):
            # Stage 2 may not map the nested kernel's own tables just then.
            with checker.monitor.paused(), suppress(LabError, StopIteration):
                tables = NestedTables(checker.tables)
                violations.extend(tables.violations())
                looks.append(tables.sizes_in_both_stages(pid))

        machine = Machine(kernel=flavour, tools=True, **settings)
        image = kernel(ARM64, flavour) / "image"
        text = self.succeeded(boot(machine, ["sh", "-ec", script], [image], experiment=look))
        self.assertEqual(violations, [])
        return text, [look for look in looks if look]

    def test_a_program_has_32_mib_in_both_stages_and_the_host_finds_its_hot_part(self):
        text, (sizes,) = self.output(
            "pagefit",
            """nested image join 512 'lab-ask experiment $WORKLOAD >&2
                pagefit record --source access --pid $VMM --for 20s -o profile >&2'
            echo == profile; cat profile""",
            timeout=600,
        )
        print(f"32 MiB in both stages: {sizes[HUGE_GROUP] / sizes.total():.1%}")
        self.assertGreaterEqual(sizes[HUGE_GROUP], 0.95 * sizes.total())
        regions = json.loads(sections(text)["profile"])["regions"]
        samples = (int(s["address"], 16) for region in regions for s in region["samples"])
        groups = Counter(address // HUGE_GROUP for address in samples)
        hot = sum(count for _, count in groups.most_common(128 * MIB // HUGE_GROUP))
        print(f"access samples in the hottest 128 MiB: {hot / groups.total():.1%}")
        self.assertGreaterEqual(hot, 0.75 * groups.total())

    def test_stress_with_promotion_demotion_and_live_migration(self):
        seconds = int(os.environ.get("STRESS_SECONDS", "1800"))
        text, looks = self.output(
            "debug",
            f"""echo always >/sys/kernel/mm/coalesce/promote
            nested --migrate {seconds} image writes 128 'lab-ask experiment $WORKLOAD >&2' &
            stress {seconds} 1
            wait $!
            grep -E 'stage2|demote|promote_pmd' /proc/vmstat""",
            nodes=2,
            swap=1 << 30,
            timeout=seconds + 900,
        )
        print(text, f"{len(looks)} looks at the nested stage 1")
        counts = dict(line.split() for line in text.splitlines())
        for event in ("migrations", "coalesce_demote", "coalesce_unfold_stage2"):
            self.assertGreater(int(counts[event]), 0, event)
        self.assertTrue(looks)

    def test_kvms_selftests_end_as_on_the_stock_kernel(self):
        failures = {}
        for flavour in ("stock", "debug"):
            outcome, statuses, folds = kvm_selftests.run_all(flavour)
            self.succeeded(outcome)
            print(flavour, f"{folds} folds", statuses)
            self.assertEqual(list(statuses), kvm_selftests.COMMANDS)
            failures[flavour] = {command for command, status in statuses.items() if status}
            errors = outcome.stderr.decode()[-4000:]
            self.assertLessEqual(failures[flavour], {kvm_selftests.FAILS_ANYWAY}, errors)
            self.assertEqual(folds > 0, flavour != "stock")
        self.assertEqual(failures["debug"], failures["stock"])
