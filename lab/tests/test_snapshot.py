"""Working sets: recorded with BPF in a guest, and of a real snapshot under this machine's QEMU."""

import json
import os
import tempfile
import zlib
from pathlib import Path

from host import snapshots
from host.cache import run
from host.layouts import sections
from host.tracing import host_build

from .support import GuestTest, debug_guest, only_in_full

WITH_BPF = """
    thp=/sys/kernel/mm/transparent_hugepage
    echo always >$thp/enabled; echo 20 >$thp/khugepaged/scan_sleep_millisecs
    head -c 64M /dev/zero >memory
    record() { pagefit snapshot record --json memory -o set -- sh -c 'vmm recorded memory >&2'; }
    echo == answer; record
    echo == set; cat set
    echo never >$thp/enabled
    dd if=memory iflag=nocache count=0 status=none
    pagefit snapshot prefetch memory set -- vmm prefetched memory >&2
"""
# BPF would see every file's pages, and so is kept to guests.
WITHOUT_BPF = ["setpriv", "--bounding-set=-bpf,-perfmon,-sys_admin"] if os.geteuid() == 0 else []


class Snapshots(GuestTest):
    def test_bpf_gives_each_page_in_its_exact_order(self):
        seen = sections(self.succeeded(debug_guest(WITH_BPF)))
        answer = json.loads(seen["answer"])
        self.assertEqual((answer["method"], answer["warnings"]), ("bpf", []))
        singles = [[16000 - 70 * i, 1] for i in range(200)]
        self.assertEqual(json.loads(seen["set"])["runs"], [*singles, [100, 156], [256, 244]])

    @only_in_full
    def test_qemus_guests_answer_the_same_with_fewer_reads(self):
        with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
            folder, memory = Path(name), Path(name, "memory")
            snapshots.take(folder, "stock")
            before = zlib.crc32(memory.read_bytes())
            command = [*WITHOUT_BPF, host_build(), "snapshot"]
            record = [*command, "record", "memory", "-o", "set", "--"]
            prefetch = [*command, "prefetch", "memory", "set", "--"]

            def cold_call(label, prefix, request):
                snapshots.evict(memory)
                with snapshots.restored(folder, "stock", prefix) as vm:
                    answer, waits = vm.call(request), vm.blocking_reads()
                cached = int(run("fincore", "-bno", "RES", memory))
                if prefix is not record:
                    print(f"{request}, {label}: {cached / 2**20:.1f} MiB read, {waits} waits")
                return answer, cached

            for request in ("documents 3", "graph 3"):
                answer, on_demand = cold_call("on demand", (), request)
                self.assertEqual(cold_call("recorded", record, request)[0], answer)
                prefetched = cold_call("prefetched", prefetch, request)
                self.assertEqual(prefetched[0], answer)
                self.assertLess(prefetched[1], on_demand)
            with (
                snapshots.restored(folder, "stock", prefetch) as first,
                snapshots.restored(folder, "stock", prefetch) as second,
            ):
                # Each answer counts its guest's calls.
                self.assertEqual([first.call("graph 3"), second.call("graph 3")], [answer] * 2)
                self.assertNotEqual(first.call("graph 3"), answer)
            self.assertEqual(zlib.crc32(memory.read_bytes()), before)
