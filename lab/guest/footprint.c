// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * footprint [-c COMMAND] SHAPE MIB
 * Builds MIB of touched memory, and then runs COMMAND or waits a second.
 *
 *   ascending, random   one mapping, first touched in that order
 *   heap                small blocks from malloc, which grows its heap by small brk steps
 *   arenas              the same from four threads, each with an arena of its own
 *   realloc             one buffer that grows by half whenever it is full
 */
#include "lib/lab.h"

#include <pthread.h>

#define THREADS 4

static void *allocate_blocks(void *total)
{
	uint64_t random = 1;

	for (size_t size, done = 0; done < (size_t)total; done += size) {
		char *volatile block;

		size = 64 + draw(&random, 4000);
		block = malloc(size);
		block[0] = 1;
		block[size - 1] = 1;
	}
	return NULL;
}

static void touch_mapping(size_t size, bool at_random)
{
	char *memory = mmap(NULL, size, RW, ANONYMOUS, -1, 0);
	size_t pages = size / PAGE;

	if (getenv("GLIBC_TUNABLES"))
		memory = malloc(size);
	if (!memory || memory == MAP_FAILED)
		fail("cannot map that much; give the guest more --memory");
	/* A large odd multiplier visits each page once, if their number is a power of two. */
	if (at_random && pages & (pages - 1))
		fail("for random, MIB must be a power of two");
	for (size_t i = 0; i < pages; i++) {
		size_t page = at_random ? i * 0x9e3779b1 % pages : i;

		((volatile char *)memory)[(at_random ? page ^ page >> 7 : page) * PAGE] = 1;
	}
}

static void grow_buffer(size_t total)
{
	char *buffer = NULL;

	for (size_t size = 0, more = 16 * PAGE; size < total; more = size / 2 & -PAGE) {
		more = more < total - size ? more : total - size;
		buffer = realloc(buffer, size + more);
		expect(buffer);
		fill(buffer + size, more, size);
		size += more;
	}
	expect(holds(buffer, total, 0));
}

int main(int argc, char **argv)
{
	const char *command = getopt(argc, argv, "c:") == 'c' ? optarg : NULL, *shape;
	pthread_t threads[THREADS];
	size_t size;

	if (argc != optind + 2 || argv[optind + 1][strspn(argv[optind + 1], "0123456789")])
		fail("usage: footprint [-c COMMAND] ascending|random|heap|arenas|realloc MIB");
	shape = argv[optind];
	size = atol(argv[optind + 1]) * MIB;

	if (!strcmp(shape, "ascending") || !strcmp(shape, "random")) {
		touch_mapping(size, !strcmp(shape, "random"));
	} else if (!strcmp(shape, "heap")) {
		allocate_blocks((void *)size);
	} else if (!strcmp(shape, "realloc")) {
		grow_buffer(size);
	} else if (!strcmp(shape, "arenas")) {
		for (size_t i = 0; i < THREADS; i++)
			expect(!pthread_create(&threads[i], NULL, allocate_blocks, (void *)(size / THREADS)));
		for (size_t i = 0; i < THREADS; i++)
			pthread_join(threads[i], NULL);
	} else {
		fail("no such shape: %s", shape);
	}
	/* glibc's system() shares this memory until the exec, so it unfolds nothing. */
	return command ? !!system(command) : sleep(1);
}
