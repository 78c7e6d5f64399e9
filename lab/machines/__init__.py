"""Drives QEMU and restores snapshots. Guests have this package too."""
