/*
 * Preloaded library that puts PARTIAL_PERCENT of the footprint on huge pages, and the hot blocks
 * first. It is told those, in the file PATTERN_RANGES, so no choice of blocks could do better.
 * It acts once, when the process stops growing.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif
#define HUGE (2UL << 20)
#define MAX_BLOCKS 8192

static unsigned long blocks[MAX_BLOCKS];

static int is_resident(unsigned long start)
{
	unsigned char resident = 0;

	mincore((void *)start, 1, &resident);
	return resident & 1;
}

static int is_hot(unsigned long start)
{
	FILE *ranges = fopen(getenv("PATTERN_RANGES"), "re");
	unsigned long from, to;
	int hot = 0;

	while (fscanf(ranges, "%lx-%lx", &from, &to) == 2)
		hot |= from <= start && start < to;
	fclose(ranges);
	return hot;
}

/* A VM's host may be slow to back a new page, and the program would wait for that in a collapse. */
static void free_a_backed_page(void)
{
	char *map = mmap(NULL, 2 * HUGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (map == MAP_FAILED)
		return;
	madvise(map, 2 * HUGE, MADV_HUGEPAGE);
	((volatile char *)map)[HUGE - 1] = 1;
	munmap(map, 2 * HUGE);
}

static void *choose(void *percent)
{
	struct rusage usage = { 0 };
	size_t count = 0, left;
	char line[512];
	FILE *maps;
	long last;

	do {
		last = usage.ru_maxrss;
		usleep(50000);
		getrusage(RUSAGE_SELF, &usage);
	} while (usage.ru_maxrss != last);

	maps = fopen("/proc/self/maps", "re");
	while (fgets(line, sizeof(line), maps)) {
		unsigned long at, end;

		if (sscanf(line, "%lx-%lx", &at, &end) != 2 || !strstr(line, " rw-p "))
			continue;
		for (at = (at + HUGE - 1) & -HUGE; at + HUGE <= end; at += HUGE)
			if (is_resident(at) && count < MAX_BLOCKS)
				blocks[count++] = at;
	}
	left = count * atoi(percent) / 100;
	for (int hot = 1; hot >= 0; hot--) {
		for (size_t i = 0; i < count && left; i++) {
			if (is_hot(blocks[i]) == hot) {
				free_a_backed_page();
				madvise((void *)blocks[i], HUGE, MADV_COLLAPSE);
				left--;
			}
		}
	}
	return NULL;
}

__attribute__((constructor)) static void start(void)
{
	pthread_t thread;

	if (getenv("PARTIAL_PERCENT"))
		pthread_create(&thread, NULL, choose, getenv("PARTIAL_PERCENT"));
}
