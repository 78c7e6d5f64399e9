// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * vmm SCENARIO FILE
 * Maps a memory file of 64 MiB as QEMU does, and uses 600 pages of it: 200 single ones from the
 * top down, every other one by writing, and then a run of 400 from page 100 on.
 */
#include "common.h"
#include <fcntl.h>

#define SIZE (64 * MIB)

static volatile char *map(const char *name, int kind)
{
	void *memory = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, kind,
			    open(name, kind == MAP_SHARED ? O_RDWR : O_RDONLY), 0);

	expect(memory != MAP_FAILED);
	madvise(memory, SIZE, MADV_HUGEPAGE);
	return memory;
}

static void call(volatile char *memory)
{
	long sum = 0;

	for (size_t i = 0; i < 200; i++) {
		volatile char *at = memory + (16000 - 70 * i) * PAGE;

		sum += i % 2 ? ++*at : *at;
		/* Pages that arrive between two looks come in the file's order. */
		if (i == 0 || i == 199)
			usleep(300000);
	}
	for (size_t page = 100; page < 500; page++)
		sum += memory[page * PAGE];
	printf("sum %ld\n", sum);
	fflush(stdout);
}

static void await_random(volatile char *memory, size_t wanted)
{
	for (double end = seconds() + DEADLINE;; usleep(1000)) {
		if (smaps((void *)memory, SIZE, " rr") == wanted &&
		    smaps((void *)memory, SIZE, " hg") != wanted)
			break;
		expect(seconds() < end);
	}
	/* What was read ahead is dropped after the advice. */
	usleep(300000);
}

static void recorded(char **file)
{
	volatile char *memory = map(*file, MAP_PRIVATE);

	await_random(memory, 1);
	call(memory);
}

/* Its first write, to one more page, is too early for any advice. */
static void hasty(char **file)
{
	volatile char *memory = map(*file, MAP_PRIVATE);

	memory[9000 * PAGE] = 1;
	await_random(memory, 1);
	call(memory);
}

/* Outlives the recording, and gets its own advice back. */
static void lasting(char **file)
{
	volatile char *memory = map(*file, MAP_PRIVATE);

	await_random(memory, 1);
	call(memory);
	await_random(memory, 0);
}

static void plain(char **file)
{
	call(map(*file, MAP_PRIVATE));
}

static void shared(char **file)
{
	call(map(*file, MAP_SHARED));
}

static size_t cached_pages(volatile char *memory)
{
	static unsigned char states[SIZE / PAGE];
	size_t count = 0;

	expect(!mincore((void *)memory, SIZE, states));
	for (size_t i = 0; i < sizeof(states); i++)
		count += states[i] & 1;
	return count;
}

static void cached(char **file)
{
	printf("%zu\n", cached_pages(map(*file, MAP_PRIVATE)));
}

/* Waits for the prefetcher, which is no child of this, and then needs nothing more. */
static void prefetched(char **file)
{
	volatile char *memory = map(*file, MAP_PRIVATE);

	expect(wait(NULL) < 0 && errno == ECHILD);
	for (double end = seconds() + 8; cached_pages(memory) < 600; usleep(1000))
		expect(seconds() < end);
	call(memory);
	expect(cached_pages(memory) == 600);
}

int main(int argc, char **argv)
{
	static const struct scenario scenarios[] = {
		{ "recorded", recorded }, { "hasty", hasty }, { "lasting", lasting },
		{ "plain", plain }, { "shared", shared }, { "cached", cached },
		{ "prefetched", prefetched }, { NULL },
	};

	return run_scenario(scenarios, argv);
}
