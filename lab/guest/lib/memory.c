// SPDX-License-Identifier: MIT OR Apache-2.0
/* Seeded choices, and memory whose content can be checked. */
#include "lab.h"

uint64_t mix(uint64_t value)
{
	value = (value ^ value >> 31) * 0x9e3779b97f4a7c15 + 1;
	value = (value ^ value >> 29) * 0x2545f4914f6cdd1d;
	return value ^ value >> 32;
}

uint64_t draw(uint64_t *state, uint64_t limit)
{
	return mix(++*state) % limit;
}

void shuffle(size_t *order, size_t count, uint64_t seed)
{
	for (size_t i = 0; i < count; i++) {
		size_t other = draw(&seed, i + 1);

		order[i] = other == i ? 0 : order[other];
		order[other] = i;
	}
}

char *map_aligned(size_t size, size_t alignment)
{
	char *room = mmap(NULL, size + alignment + 2 * PAGE, PROT_NONE, ANONYMOUS, -1, 0);
	char *start = (char *)(((uintptr_t)room + PAGE + alignment - 1) & -alignment);

	expect(room != MAP_FAILED && !mprotect(start, size, RW));
	return start;
}

void fill(char *start, size_t size, uint64_t seed)
{
	for (size_t at = 0; at < size; at += PAGE)
		*(volatile uint64_t *)(start + at) = seed + at;
}

bool holds(const char *start, size_t size, uint64_t seed)
{
	for (size_t at = 0; at < size; at += PAGE) {
		if (*(const volatile uint64_t *)(start + at) != seed + at)
			return false;
	}
	return true;
}
