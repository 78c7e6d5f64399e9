// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * vmm SCENARIO FILE
 * Maps a memory file of 64 MiB as QEMU does, and uses 600 pages of it: it writes 200 single ones
 * from the top down, and then reads 400 from page 96 on, which are whole windows of fault-around.
 */
#include "common.h"
#include <fcntl.h>
#include <sys/prctl.h>

#define SIZE (64 * MIB)

static volatile char *map(const char *name, int kind)
{
	void *memory = mmap(reserve(SIZE), SIZE, PROT_READ | PROT_WRITE, kind | MAP_FIXED,
			    open(name, kind == MAP_SHARED ? O_RDWR : O_RDONLY), 0);

	expect(memory != MAP_FAILED);
	madvise(memory, SIZE, MADV_HUGEPAGE);
	return memory;
}

static void call(volatile char *memory)
{
	long sum = 0;

	for (size_t i = 0; i < 200; i++) {
		memory[(16000 - 70 * i) * PAGE] = 1;
		/* Pages that arrive between two looks come in the file's order. */
		if (i == 0 || i == 199)
			usleep(300000);
	}
	for (size_t page = 96; page < 496; page++)
		sum += memory[page * PAGE];
	printf("sum %ld\n", sum);
	fflush(stdout);
}

static void recorded(char **file)
{
	call(map(*file, MAP_PRIVATE));
}

/* Does what khugepaged does every ten seconds. Prints whether the kernel agreed. */
static void collapsing(char **file)
{
	volatile char *memory = map(*file, MAP_PRIVATE);

	puts(madvise((void *)memory, BLOCK, COLLAPSE) ? "refused" : "collapsed");
	call(memory);
}

/* Only root can see its page tables. */
static void hidden(char **file)
{
	expect(!prctl(PR_SET_DUMPABLE, 0));
	recorded(file);
}

/* Reads a page in each `step` of the first 32 MiB, and ends before anyone can look. */
static void read_at_once(const char *name, size_t step)
{
	volatile char *memory = map(name, MAP_PRIVATE);

	for (size_t at = 0; at < 32 * MIB; at += step)
		memory[at];
}

static void hasty(char **file)
{
	read_at_once(*file, PAGE);
}

static void sparse(char **file)
{
	read_at_once(*file, MIB);
}

/* Is loaded first, is called at a line of input, and runs on until its input ends. */
static void lasting(char **file)
{
	volatile char *memory = map(*file, MAP_PRIVATE);

	getchar();
	call(memory);
	expect(getchar() == EOF);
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
		{ "hidden", hidden }, { "shared", shared }, { "cached", cached },
		{ "scattered", sparse }, { "prefetched", prefetched },
		{ "collapsing", collapsing }, { NULL },
	};

	return run_scenario(scenarios, argv);
}
