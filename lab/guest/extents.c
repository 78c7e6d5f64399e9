// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * extents [ascending|random MIB]
 * Alone, it lists the free physical ranges that are made of whole 4 MiB blocks. Otherwise it fills
 * a mapping, and prints how many contiguous pieces hold 99% of it and how few could have.
 */
#include "lib/lab.h"

#include <linux/kernel-page-flags.h>

#define BLOCK		(4 * MIB)
#define MOST_EXTENTS	8192

static size_t starts[MOST_EXTENTS], lengths[MOST_EXTENTS], count;

static void find_extents(void)
{
	int file = open("/proc/kpageflags", O_RDONLY);
	uint64_t flags[BLOCK / PAGE];

	expect(file >= 0);
	for (size_t at = 0; read(file, flags, sizeof(flags)) == sizeof(flags); at += BLOCK) {
		uint64_t free = 1 << KPF_BUDDY;

		for (size_t i = 0; i < COUNT(flags); i++)
			free &= flags[i];
		if (!free)
			continue;
		if (!count || starts[count - 1] + lengths[count - 1] != at) {
			expect(count < MOST_EXTENTS);
			starts[count++] = at;
		}
		lengths[count - 1] += BLOCK;
	}
}

int main(int argc, char **argv)
{
	size_t size = argc == 3 ? atol(argv[2]) * MIB : 0, blocks = size / HUGE_PAGE, *order;
	char *memory;

	if (argc > 1 && (!blocks || (strcmp(argv[1], "ascending") && strcmp(argv[1], "random"))))
		fail("usage: extents [ascending|random MIB]");
	find_extents();
	for (size_t i = 0; !size && i < count; i++)
		printf("0x%zx-0x%zx\n", starts[i], starts[i] + lengths[i]);
	if (!size)
		return 0;

	order = calloc(blocks, sizeof(*order));
	shuffle(order, blocks, getpid());
	memory = map_aligned(size, HUGE_PAGE);
	for (size_t i = 0; i < blocks; i++)
		fill(memory + (*argv[1] == 'r' ? order[i] : i) * HUGE_PAGE, HUGE_PAGE, 1);
	printf("%zu %zu\n", pieces(memory, size), fewest_for(lengths, count, size / 100 * 99));
	return 0;
}
