"""Mapped data files that are changed while pagefit tunes them, and a power cut afterwards."""

from host.arch import X86_64
from host.guest import Machine, boot

from .support import GuestTest, only_in_full

DISK = 512 << 20


class Files(GuestTest):
    def test_with_read_only_thp_only_an_immutable_file_is_collapsed(self):
        machine = Machine(kernel="debug", swap=DISK, timeout=600)
        text = self.succeeded(boot(machine, ["file-tests", "collapses"]))
        self.assertEqual(text.count("is right after a power cut"), 3)

    @only_in_full
    def test_debians_kernels_collapse_no_file(self):
        for kernel in ("debian-6.1", "debian-6.12"):
            machine = Machine(X86_64, kernel, swap=DISK, timeout=600)
            text = self.succeeded(boot(machine, ["file-tests", "cannot-collapse"]))
            self.assertEqual(text.count("is right after a power cut"), 6)
