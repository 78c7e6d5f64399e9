// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * refold MIB
 * Unfolds MIB of memory in three ways while it goes on reading it. For each, it prints the seconds
 * until 95% has folded again and the pages copied. The worker has slowed to its idlest before each.
 */
#include "lib/lab.h"

#include <time.h>

static char *memory;
static size_t size;

static void age(void)
{
	mark_idle(memory, size);
}

static void nothing(void)
{
}

static void fork_a_child(void)
{
	in_child(nothing);
}

static void protect_and_restore(void)
{
	expect(!mprotect(memory, size, PROT_READ) && !mprotect(memory, size, RW));
}

static double seconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec + now.tv_nsec * 1e-9;
}

static double folded(void)
{
	return (double)(smaps(memory, size, "PteCoalesced:") + smaps(memory, size, "PmdCoalesced:")) / size;
}

int main(int argc, char **argv)
{
	static const struct test events[] = { TEST(age), TEST(fork_a_child), TEST(protect_and_restore) };

	if (argc != 2)
		fail("usage: refold MIB");
	size = atol(argv[1]) * MIB;
	memory = map_aligned(size, GROUP * HUGE_PAGE);
	fill(memory, size, 1);
	expect(!prctl(PR_SET_COALESCE, PROMOTE, ON, 0, 0));
	for (size_t i = 0; i < COUNT(events); i++) {
		long copied;
		double began;

		sleep(17);
		copied = vmstat("coalesce_copied");
		began = seconds();
		events[i].run();
		while (expect(holds(memory, size, 1)), folded() < 0.95) {
			expect(seconds() < began + 120);
			usleep(100000);
		}
		printf("%s %.1f %ld\n", events[i].name, seconds() - began, vmstat("coalesce_copied") - copied);
	}
	return 0;
}
