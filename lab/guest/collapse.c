// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * collapse PID <HINTS
 * Collapses the huge pages of a hints file in its order, at full speed, and then waits to be
 * killed, so that its CPU time can be read.
 */
#include "lib/lab.h"

#include <sys/syscall.h>
#include <sys/uio.h>

#define COLLAPSE 25

int main(int argc, char **argv)
{
	int pidfd = argc == 2 ? syscall(SYS_pidfd_open, atoi(argv[1]), 0) : -1;
	char line[128];

	if (pidfd < 0)
		fail("usage: collapse PID <HINTS");
	while (fgets(line, sizeof(line), stdin)) {
		char *rest;
		size_t at = strtoul(line, &rest, 16), end = strtoul(rest + 1, NULL, 16);

		for (; at + HUGE_PAGE <= end; at += HUGE_PAGE) {
			struct iovec block = { (void *)at, HUGE_PAGE };

			syscall(SYS_process_madvise, pidfd, &block, 1, COLLAPSE, 0);
		}
	}
	pause();
}
