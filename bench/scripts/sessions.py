"""Holds 1.5M sessions. At each SIGUSR1 it reads some for so many seconds, and prints the rate."""

import signal
import sys
import time

COUNT = 1_500_000
keys = [f"session-{number}" for number in range(COUNT)]
sessions = {key: (number, key) for number, key in enumerate(keys)}
# Python runs no handler of its own during sigwait.
signal.signal(signal.SIGINT, signal.SIG_DFL)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
print("ready")
at = 1
while signal.sigwait([signal.SIGUSR1]):
    began, reads = time.monotonic(), 0
    while (seconds := time.monotonic() - began) < float(sys.argv[1]):
        for step in range(reads, reads + 1000):
            at = (sessions[keys[at]][0] * 7919 + step) % COUNT
        reads += 1000
    print(reads / seconds)
