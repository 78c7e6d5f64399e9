"""pagefit's hints, on the debug kernel."""

import json

from host import bpf
from host.guest import Machine, boot
from host.layouts import (
    HUGE_GROUP,
    HUGE_PAGE,
    KIB,
    MIB,
    SMALL_GROUP,
    addresses,
    bytes_by_size,
    sections,
)

from .support import GuestTest, only_in_full

# As on a machine that has only booted the kernel, but with a quick worker.
PRELUDE = """
    cd /sys/kernel/mm
    echo prctl | tee coalesce/fold coalesce/place >/dev/null
    echo 50 >coalesce/sleep_ms; echo 100 >coalesce/cpu_percent
    echo madvise >transparent_hugepage/enabled
    cd /work
    begin() { read -r pid start end <"$1"; }
    sweeps() { awk '/^coalesce_sweep/ { print $2 }' /proc/vmstat; }
    settle() { n=$(($(sweeps) + 3)); until [ "$(sweeps)" -ge $n ]; do usleep 100000; done; }
    look() { echo "== $1"; echo $pid $start $end; lab-ask pages process $pid; }
    span() { printf '0x%x-0x%x\n' $((start + ($1 << 20))) $((start + ($2 << 20))); }
    # A plan for 128 MiB: a 32 MiB, two 2 MiB and two 64 KiB translations.
    make_plan() {
        { span 64 96; span 2 6; printf '0x%x-0x%x\n' $start $((start + 131072)); } >hints
        pagefit plan hints --entries 5 --coverage 100 -o plan "$@" >/dev/null
    }
"""
PLANNED = {HUGE_GROUP: 32 * MIB, HUGE_PAGE: 4 * MIB, SMALL_GROUP: 92 * MIB}


def sizes(look):
    return bytes_by_size(look, *addresses(look))


class Hints(GuestTest):
    def output(self, script, copies=(), **settings):
        machine = Machine(kernel="debug", memory=1 << 30, timeout=300, **settings)
        return sections(self.succeeded(boot(machine, ["sh", "-ec", PRELUDE + script], copies)))

    def test_apply_gives_a_plans_sizes_and_undo_takes_them_back(self):
        seen = self.output("""
            as_user() { busybox su user -c "PATH=$PATH; $*"; }
            echo 0 >/proc/sys/kernel/yama/ptrace_scope
            as_user workload uniform 128 w &
            await-file w >/dev/null; begin w; make_plan
            echo == report; as_user pagefit apply plan --pid $pid --json
            settle; look applied
            as_user pagefit attach $pid --undo --stall-limit 250ms --pause-threads >&2
            settle; look undone
            echo == again; as_user pagefit apply hints --pid $pid --huge-budget 0 --json
        """)
        self.assertEqual(sizes(seen["applied"]), PLANNED)
        hinted = json.loads(seen["report"])["hinted"]
        self.assertEqual({int(size): n for size, n in hinted.items()}, PLANNED)
        self.assertLessEqual(max(sizes(seen["undone"])), SMALL_GROUP)
        self.assertEqual(json.loads(seen["again"])["hinted"], {"65536": 36 * MIB + 128 * KIB})
        self.assertEqual(json.loads(seen["again"])["left_small"], {"huge-budget": 36 * MIB})

    def test_a_hint_keeps_to_its_range_and_is_undone_where_no_thread_can_be_paused(self):
        seen = self.output("""
            as_user() { busybox su user -c "PATH=$PATH; $*"; }
            echo 0 >/proc/sys/kernel/yama/ptrace_scope
            as_user workload uniform 16 w &
            await-file w >/dev/null; begin w; kill -STOP $pid; span 2 5 >hints
            as_user pagefit apply hints --pid $pid >&2; settle; look applied
            as_user pagefit attach $pid --undo --stall-limit 250ms >&2; look undone
        """)
        self.assertEqual(sizes(seen["applied"])[HUGE_PAGE], HUGE_PAGE)
        self.assertLessEqual(max(sizes(seen["undone"])), SMALL_GROUP)

    @only_in_full
    def test_the_daemon_gives_hints_and_takes_them_back(self):
        seen = self.output("""
            workload uniform 128 w &
            await-file w >/dev/null; begin w
            has() { lab-ask pages process $pid | grep -qE " ($1)( |$)"; }
            printf 'interval = "1s"\\nstall_limit = "250ms"\\nlisten = "off"\\n' >settings
            mkdir -m 700 state
            pagefit daemon -v --config settings --state state >log 2>&1 &
            for _ in $(seq 60); do has 33554432 && break || sleep 1; done; look tuned
            echo 'others = "ignore"' >>settings; kill -HUP $!
            for _ in $(seq 60); do grep -q left log && break || sleep 1; done
            sleep 1; look left; echo == log; cat log
        """)
        self.assertIn(HUGE_GROUP, sizes(seen["tuned"]), seen["log"])
        self.assertIn("left, since its settings have changed", seen["log"])
        self.assertLessEqual(max(sizes(seen["left"])), SMALL_GROUP, seen["log"])

    @only_in_full
    def test_run_hints_what_is_hot_and_then_by_its_plan(self):
        seen = self.output("""
            pagefit run --summary summary -- workload join 128 w &
            await-file w >/dev/null; begin w
            for _ in $(seq 60); do
                lab-ask pages process $pid | grep -q "$end 33554432" && break || sleep 1
            done
            kill $pid; wait; echo == summary; cat summary

            workload join 256 x &
            await-file x >/dev/null; begin x
            pagefit record -o profile --pid $pid --for 3s >&2; kill $pid; wait
            pagefit plan profile --tlb n1 --entries 64 -o plan >&2
            echo always >/sys/kernel/mm/transparent_hugepage/enabled
            pagefit run --plan plan -- workload join 256 y &
            await-file y >/dev/null; begin y; settle; look planned
        """)
        (process,) = json.loads(seen["summary"])["processes"]
        self.assertGreaterEqual(process["hinted"][str(HUGE_GROUP)], 32 * MIB)
        start, end = addresses(seen["planned"])
        self.assertEqual(
            bytes_by_size(seen["planned"], end - 32 * MIB, end), {HUGE_GROUP: 32 * MIB}
        )
        # The first faults come before pagefit has seen the mapping.
        cold = bytes_by_size(seen["planned"], start + 128 * MIB, start + 160 * MIB)
        self.assertEqual(cold, {SMALL_GROUP: 32 * MIB})

    @only_in_full
    def test_the_bpf_policy_gives_the_sizes_of_the_hints_and_demotes_when_memory_is_short(self):
        seen = self.output(
            """
            mount -t bpf none /sys/fs/bpf
            bpftool prog load cost_benefit.o /sys/fs/bpf/policy pinmaps /sys/fs/bpf
            hand_over() { pagefit apply plan --pid $pid --bpf /sys/fs/bpf >&2; }
            workload uniform 128 w &
            await-file w >/dev/null; begin w; make_plan
            if pagefit apply plan --pid $pid --bpf /tmp; then exit 1; fi
            hand_over; settle; look promoted
            pagefit attach $pid --undo --stall-limit 250ms >&2; look undone; kill $pid; wait

            echo always >/sys/kernel/mm/transparent_hugepage/enabled
            echo 600000 >/sys/kernel/mm/coalesce/sleep_ms
            GATE=gate workload uniform 128 x &
            await-file gate >/dev/null; begin gate; make_plan; hand_over; sleep 1; rm gate
            await-file x >/dev/null; look faulted; kill $pid; wait

            echo 50 >/sys/kernel/mm/coalesce/sleep_ms
            fragment -u -r 70 workload uniform 128 y &
            await-file y >/dev/null; begin y; make_plan; hand_over; settle; look ample
            echo 999 >/proc/sys/vm/nr_hugepages; settle; look short
            """,
            [bpf.policy()],
            tools=True,
        )
        self.assertEqual(sizes(seen["promoted"]), PLANNED)
        self.assertLessEqual(max(sizes(seen["undone"])), SMALL_GROUP)
        self.assertEqual(sizes(seen["faulted"]), PLANNED)
        huge = {
            name: sum(n for size, n in sizes(seen[name]).items() if size >= HUGE_PAGE)
            for name in ("ample", "short")
        }
        self.assertEqual(huge["ample"], 128 * MIB)
        self.assertLess(huge["short"], 128 * MIB)
        self.assertGreaterEqual(sizes(seen["short"])[HUGE_GROUP], 32 * MIB)
