// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * faults MIB STRIDE_KIB ascending|random
 * Touches fresh memory once in each stride, between two calls of getpgid(), which the lab's
 * instruction counter watches for. Prints the faults and the zone locks that placement took.
 */
#include "lib/lab.h"

static long zone_locks(void)
{
	return access(COALESCE, F_OK) ? 0 : vmstat("coalesce_zone_lock");
}

int main(int argc, char **argv)
{
	size_t size, stride, *order;
	long faults, locks;
	char *memory;

	if (argc != 4)
		fail("usage: faults MIB STRIDE_KIB ascending|random");
	size = atol(argv[1]) * MIB;
	stride = atol(argv[2]) << 10;
	memory = map_aligned(size, GROUP * HUGE_PAGE);
	order = malloc(size / stride * sizeof(*order));
	shuffle(order, size / stride, 1);
	for (size_t i = 0; i < size / stride && strcmp(argv[3], "random"); i++)
		order[i] = i;

	locks = zone_locks();
	faults = vmstat("pgfault");
	syscall(SYS_getpgid, 0);
	for (size_t i = 0; i < size / stride; i++)
		((volatile char *)memory)[order[i] * stride] = 1;
	syscall(SYS_getpgid, 0);
	faults = vmstat("pgfault") - faults;
	printf("%ld %ld\n", faults, zone_locks() - locks);
	return 0;
}
