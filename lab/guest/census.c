// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * census CMD...
 * Runs CMD without its output, and prints the host's census of it each time that it has grown.
 */
#include "lib/lab.h"

int main(int argc, char **argv)
{
	char path[64], request[64];
	long most = 0;
	pid_t child;
	int status;

	if (argc < 2 || argv[1][0] == '-')
		fail("usage: census CMD...");
	child = fork();
	if (!child) {
		dup2(open("/dev/null", O_WRONLY), 1);
		execvp(argv[1], argv + 1);
		fail("cannot run %s: %m", argv[1]);
	}
	/* The helpers must not take from a pool of HugeTLB pages that is meant for CMD. */
	unsetenv("GLIBC_TUNABLES");
	snprintf(path, sizeof(path), "/proc/%d/status", child);
	snprintf(request, sizeof(request), "lab-ask process %d", child);
	while (!waitpid(child, &status, WNOHANG)) {
		const char *text = read_file(path);
		const char *anonymous = strstr(text, "RssAnon:"), *hugetlb = strstr(text, "HugetlbPages:");
		long size = anonymous && hugetlb ? atol(anonymous + 8) + atol(hugetlb + 13) : 0;

		if (size > most)
			expect(!system(request));
		most = size > most ? size : most;
		usleep(200000);
	}
	return exit_code(status);
}
