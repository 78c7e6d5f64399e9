/*
 * Preloaded library that spends a quarter of the footprint on huge pages without knowing where
 * the misses are. PARTIAL_BY=address takes the lowest blocks, and PARTIAL_BY=density the fullest,
 * in arbitrary order among equals. It acts once, when the process stops growing.
 * PARTIAL_BY=oracle is the ceiling for any choice: it is told the hot blocks, in PATTERN_RANGES.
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
#define PAGES (HUGE / 4096)
#define MAX_BLOCKS 8192

static struct block {
	unsigned long start, rank;
} blocks[MAX_BLOCKS];

static int by_rank(const void *a, const void *b)
{
	const struct block *x = a, *y = b;

	return (x->rank > y->rank) - (x->rank < y->rank);
}

static unsigned long absent_pages(unsigned long start)
{
	unsigned char resident[PAGES] = { 0 };
	unsigned long absent = 0;

	mincore((void *)start, HUGE, resident);
	for (size_t i = 0; i < PAGES; i++)
		absent += !(resident[i] & 1);
	return absent;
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

static unsigned long rank(const char *order, unsigned long start, unsigned long absent)
{
	if (!strcmp(order, "oracle"))
		return !is_hot(start);
	return strcmp(order, "address") ? absent << 32 | random() : start;
}

static void *choose(void *order)
{
	struct rusage usage = { 0 };
	size_t count = 0;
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
		unsigned long at, end, absent;

		if (sscanf(line, "%lx-%lx", &at, &end) != 2 || !strstr(line, " rw-p "))
			continue;
		for (at = (at + HUGE - 1) & -HUGE; at + HUGE <= end; at += HUGE) {
			absent = absent_pages(at);
			if (absent == PAGES || count == MAX_BLOCKS)
				continue;
			blocks[count].start = at;
			blocks[count++].rank = rank(order, at, absent);
		}
	}
	qsort(blocks, count, sizeof(*blocks), by_rank);
	for (size_t i = 0; i < count / 4; i++)
		madvise((void *)blocks[i].start, HUGE, MADV_COLLAPSE);
	return NULL;
}

__attribute__((constructor)) static void start(void)
{
	pthread_t thread;

	if (getenv("PARTIAL_BY"))
		pthread_create(&thread, NULL, choose, getenv("PARTIAL_BY"));
}
