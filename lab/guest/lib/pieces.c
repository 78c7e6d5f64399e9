// SPDX-License-Identifier: MIT OR Apache-2.0
#include "lab.h"

static int longest_first(const void *a, const void *b)
{
	const size_t *x = a, *y = b;

	return (*x < *y) - (*x > *y);
}

size_t fewest_for(size_t *lengths, size_t count, size_t total)
{
	size_t used = 0;

	qsort(lengths, count, sizeof(*lengths), longest_first);
	for (size_t sum = 0; used < count && sum < total; used++)
		sum += lengths[used];
	return used;
}

size_t pieces(const char *start, size_t size)
{
	size_t pages = size / PAGE, bytes = pages * sizeof(uint64_t), count = 0, resident = 0;
	uint64_t *entries = malloc(bytes);
	size_t *lengths = calloc(pages, sizeof(*lengths));
	int file = open("/proc/self/pagemap", O_RDONLY);

	expect(pread(file, entries, bytes, (uintptr_t)start / PAGE * sizeof(uint64_t)) == bytes);
	for (size_t i = 0; i < pages; i++) {
		if (!(entries[i] >> 63))
			continue;
		count += !count || FRAME(entries[i]) != FRAME(entries[i - 1]) + 1;
		lengths[count - 1]++;
		resident++;
	}
	expect(resident);
	count = fewest_for(lengths, count, (resident * 99 + 99) / 100);
	close(file);
	free(entries);
	free(lengths);
	return count;
}
