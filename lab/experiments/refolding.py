"""How soon groups that came apart fold again, with the kernel's default settings.

A figure is the seconds until 95% has folded, with the background worker at its idlest.
"""

from host.guest import Machine, boot

from . import header, output_of, row


def main() -> None:
    header(["memory", "event", "seconds until 95% has refolded", "pages copied"])
    for title, mib in (("64 MiB of 64 KiB groups", 64), ("1 GiB of 32 MiB groups", 1024)):
        output = output_of(boot(Machine(timeout=600), ["refold", str(mib)]))
        for event, seconds, copied in map(str.split, output.splitlines()):
            row(title, event.replace("_", " "), seconds, copied)
