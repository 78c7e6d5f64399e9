// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * collapse PID <HINTS
 * Collapses the huge pages of a hints file in its order, at full speed, and then waits to be
 * killed, so that its CPU time can be read.
 */
#include "lib/lab.h"

int main(int argc, char **argv)
{
	pid_t pid = argc == 2 ? atoi(argv[1]) : 0;
	char line[128];

	if (pid <= 0)
		fail("usage: collapse PID <HINTS");
	while (fgets(line, sizeof(line), stdin)) {
		char *rest;
		size_t at = strtoul(line, &rest, 16), end = strtoul(rest + 1, NULL, 16);

		for (; at + HUGE_PAGE <= end; at += HUGE_PAGE) {
			struct iovec block = { (void *)at, HUGE_PAGE };

			hint_all(pid, &block, 1, MADV_COLLAPSE, 0);
		}
	}
	pause();
}
