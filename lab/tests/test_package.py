"""The package that kernel/package builds. `make test-package` names it in PACKAGE."""

import os
import unittest
from pathlib import Path

from host.guest import Machine, boot

from .support import GuestTest

PACKAGE = os.environ.get("PACKAGE")


@unittest.skipUnless(PACKAGE, "the package takes long to build; make test-package runs this")
class Package(GuestTest):
    def test_it_boots_with_the_series_off_until_asked_for(self):
        script = """
            uname -r; cat /sys/kernel/mm/coalesce/fold
            grep -q '^coalesce_fold_pte 0' /proc/vmstat
            settings-tests series"""
        machine = Machine(kernel=PACKAGE, policy=False, timeout=900)
        text = self.succeeded(boot(machine, ["sh", "-ec", script]))
        for words in ("-pagefit\n", "[prctl]", "32 MiB pages"):
            self.assertIn(words, text)

    def test_dpkg_installs_and_purges_it_and_calls_the_boot_loaders_hooks(self):
        script = """
            for hooks in /etc/kernel/postinst.d /etc/kernel/postrm.d; do
                mkdir -p $hooks
                printf '#!/bin/sh\\necho "%s $2"\\n' $hooks >$hooks/show
                chmod +x $hooks/show
            done
            # Debian's base packages own the link /lib; without an owner, the purge would take it.
            mkdir -p /var/lib/dpkg/info
            printf '/.\\n/lib\\n/etc/passwd\\n' >/var/lib/dpkg/info/base.list
            printf '%s\\n' 'Package: base' 'Status: install ok installed' 'Version: 1' \\
                'Architecture: all' >>/var/lib/dpkg/status
            dpkg --install *.deb
            test -s /boot/vmlinuz-*-pagefit
            dpkg --purge "$(dpkg-deb --field *.deb Package)"
            ! ls /boot/*pagefit* /lib/modules/*pagefit*/kernel 2>/dev/null | grep ."""
        machine = Machine(kernel=PACKAGE, timeout=900)
        text = self.succeeded(boot(machine, ["sh", "-ec", script], [Path(PACKAGE)]))
        for hooks in ("postinst.d", "postrm.d"):
            self.assertRegex(text, f"{hooks} /boot/vmlinuz-.*-pagefit")
