"""What `pagefit show` tells root of contiguity, beside the host's own walk of the page tables."""

import json
import re

from host.arch import ARM64
from host.guest import Machine, boot
from host.kernels import kernel
from host.layouts import MIB, addresses, sections
from host.pagetables import listing

from .support import CA_PAGING, GuestTest, only_in_full


def frames(page_map, start=0, end=1 << 64):
    """By page: the frame, and whether it is part of a huge page."""
    lines = re.findall(r"(0x\w+)-(0x\w+) (\w+) (0x\w+)", page_map)
    return {
        at: (int(frame, 16) + at - int(first, 16), size not in ("4K", "4096", "65536"))
        for first, last, size, frame in lines
        for at in range(max(start, int(first, 16)), min(end, int(last, 16)), 4096)
    }


def run_sizes(pages):
    """Largest first."""
    sizes = []
    for at, frame in sorted(pages.items()):
        if pages.get(at - 4096) != frame - 4096:
            sizes.append(0)
        sizes[-1] += 4096
    return sorted(sizes, reverse=True)


class Show(GuestTest):
    def test_its_page_map_and_its_runs_are_the_real_ones(self):
        script = f"""{CA_PAGING}; workload uniform 65 w & echo == range; await-file w
            kill -STOP $!; lab-ask experiment $! >&2
            echo == report; pagefit show $! --pages map --json; echo == map; cat map"""
        walks = []

        def walk(checker, pid):
            with checker.monitor.paused():
                walks.extend(listing(checker.tables.all_groups(f"process {pid}"), True))

        machine = Machine(kernel="debug", policy=False)
        found = sections(self.succeeded(boot(machine, ["sh", "-ec", script], experiment=walk)))
        start, end = addresses(found["range"])
        real = frames("\n".join(walks), start, end)
        self.assertEqual(len(real) * 4096, 65 * MIB)
        self.assertEqual({huge for _, huge in real.values()}, {False, True})
        self.assertTrue(frames(found["map"], start, end) == real)
        rows = json.loads(found["report"])["mappings"]
        (shown,) = (row["contiguity"] for row in rows if int(row["start"], 16) == start)
        sizes = run_sizes({at: frame for at, (frame, _) in real.items()})
        self.assertEqual((shown["runs"], shown["largest"]), (len(sizes), sizes[0]))

    @only_in_full
    def test_a_guests_process_is_followed_through_both_stages(self):
        """The inner page map comes out over the console."""
        script = f"""{CA_PAGING}
            echo '{CA_PAGING}; workload uniform 128 w & await-file w; kill -STOP $!
                pagefit show $! --pages map >/dev/null; cat map; trace $!' >script
            nested --script script image - 256 'grep ^0x nested-console >inner
                lab-ask experiment $WORKLOAD >&2; echo == inner; cat inner
                echo == report; pagefit show $VMM --guest-pages inner --json'"""
        walks = []

        def walk(checker, _):
            with checker.monitor.paused():
                walks.extend(listing(checker.tables.all_groups("vm 0"), True))

        machine = Machine(policy=False, tools=True, timeout=600)
        image = kernel(ARM64, "pagefit") / "image"
        outcome = boot(machine, ["sh", "-ec", script], [image], experiment=walk)
        found = sections(self.succeeded(outcome))
        outer, inner = frames("\n".join(walks)), frames(found["inner"])
        both = {at: outer[frame][0] for at, (frame, _) in inner.items() if frame in outer}
        shown = json.loads(found["report"])["guest"]
        print(shown)
        self.assertEqual(shown["largest"], run_sizes(both)[0])
        self.assertLessEqual(shown["for_99"], 90)
