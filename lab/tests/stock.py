"""The one guest of `make test`: Debian's own kernel, under the settings that a host may not change.

It has this machine's architecture and libraries, so it runs the binary that the other tests built.
Run as a program, this file only fetches what the guest needs.
"""

import platform
from contextlib import suppress

from host import payload
from host.arch import ARCHES
from host.cache import ROOT, install
from host.guest import Machine, boot, kernel_of
from host.packaged import NotInDebianError
from host.rootfs import rootfs

from .support import GuestTest

(ARCH,) = (arch for arch in ARCHES.values() if arch.cpu == platform.machine())
MACHINE = Machine(ARCH, "debian-6.12", nodes=2, timeout=900, pagefit=ROOT / "target/debug/pagefit")


class Stock(GuestTest):
    def test_each_setting_on_two_nodes(self):
        try:
            outcome = boot(MACHINE, ["settings-tests"])
        except NotInDebianError as error:
            self.skipTest(str(error).splitlines()[0])
        text = self.succeeded(outcome)
        print(text)
        self.assertIn("THP never is respected", text)


if __name__ == "__main__":
    install(*ARCH.packages)
    rootfs(ARCH)
    payload.programs(ARCH)
    with suppress(NotInDebianError):
        kernel_of(MACHINE)
