/* What the test programs share. Each exits 0 if it saw what it should, and else says why not. */
#define _GNU_SOURCE
#include "small_pages.h"
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MIB (1UL << 20)
#define BLOCK (2 * MIB)
#define PAGE 4096UL
/* Only a failing test waits this long. */
#define DEADLINE 40
/* The status for a kernel that lacks what a scenario needs. */
#define UNSUPPORTED 77
#define COLLAPSE 25

#define expect(condition) ((condition) ? (void)0 : fail(#condition, __LINE__))

struct scenario {
	const char *name;
	void (*run)(char **arguments);
};

static inline void fail(const char *condition, int line)
{
	fprintf(stderr, "line %d: expected %s (errno %d)\n", line, condition, errno);
	exit(1);
}

static inline double seconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec + now.tv_nsec * 1e-9;
}

/* A mapping of its own, which starts on a block and merges with no neighbour. */
static inline char *reserve_plain(size_t size)
{
	char *p = mmap(NULL, size + 3 * BLOCK, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	expect(p != MAP_FAILED);
	p = (char *)(((uintptr_t)p + 2 * BLOCK) & -BLOCK);
	expect(!mprotect(p, size, PROT_READ | PROT_WRITE));
	return p;
}

/* The same, but its faults bring small pages if SMALL_PAGES is set. */
static inline char *reserve(size_t size)
{
	char *p = reserve_plain(size);

	expect(!start_small(p, size));
	return p;
}

/* Fills in an order that no frontier follows, so that only samples can lead to huge pages. */
static inline char *scattered(size_t size)
{
	char *p = reserve(size);

	for (size_t i = 0; i < size / PAGE; i++)
		p[i * 7919 % (size / PAGE) * PAGE] = 1;
	return p;
}

static inline size_t peak(void)
{
	struct rusage usage;

	getrusage(RUSAGE_SELF, &usage);
	return usage.ru_maxrss << 10;
}

/* Lets the tuner find the process. */
static inline void settle(void)
{
	scattered(10 * MIB);
	usleep(getenv("SLOW") ? 1500000 : 150000);
}

/* Follows a hot access. A core is interrupted just after its stall, but QEMU only after a branch. */
static inline __attribute__((always_inline)) void after_access(void)
{
#if defined(EMULATED) && defined(__x86_64__)
	__asm__ volatile("jz 1f; 1:" ::: "memory");
#elif defined(EMULATED)
	__asm__ volatile("b.eq 1f; 1:" ::: "memory");
#endif
}

static inline __attribute__((always_inline)) char read_byte(const char *at)
{
	char byte = *(volatile char *)at;

	after_access();
	return byte;
}

static inline void read_randomly(const char *p, size_t size, long reads)
{
	static __thread uint64_t state = 1;
	uint64_t x = state;

	while (reads--) {
		x = x * 6364136223846793005 + 1 + read_byte(p + (x >> 32) % size);
		state = x;
	}
}

/* Links the pages into one ring, in a scattered order. */
static inline char *link_pages(char *p, size_t size)
{
	for (size_t i = 0, pages = size / PAGE; i < pages; i++)
		*(char **)(p + i * 7919 % pages * PAGE) = p + (i + 1) * 7919 % pages * PAGE;
	return p;
}

/* QEMU takes interrupts only at a loop's head, so for guests this loop begins with its load. */
static inline char *follow_links(char *at, long steps)
{
	while (steps--)
		at = *(char *volatile *)at;
	return at;
}

/* Sums a field of smaps over the mappings that overlap a range. "hg" and "nh" count flags. */
static inline size_t smaps(const void *p, size_t size, const char *field)
{
	FILE *file = fopen("/proc/thread-self/smaps", "r");
	unsigned long start, end, sum = 0;
	char line[512];
	int inside = 0;

	while (fgets(line, sizeof(line), file)) {
		if (sscanf(line, "%lx-%lx ", &start, &end) == 2)
			inside = start < (uintptr_t)p + size && end > (uintptr_t)p;
		else if (inside && !strncmp(line, "VmFlags", 7))
			sum += !!strstr(line, field);
		else if (inside && !strncmp(line, field, strlen(field)))
			sum += strtoul(line + strlen(field), NULL, 10) << 10;
	}
	fclose(file);
	return sum;
}

static inline size_t huge(const void *p, size_t size)
{
	return smaps(p, size, "AnonHugePages:");
}

static inline void read_until_huge(const char *p, size_t size, size_t wanted)
{
	for (double end = seconds() + DEADLINE; huge(p, size) < wanted;) {
		expect(seconds() < end);
		read_randomly(p, size, 500000);
	}
}

static inline void read_for(const char *p, size_t size, double duration)
{
	for (double end = seconds() + duration; seconds() < end;)
		read_randomly(p, size, 100000);
}

static inline int run_scenario(const struct scenario *scenarios, char **argv)
{
	for (; argv[1] && scenarios->name; scenarios++) {
		if (!strcmp(scenarios->name, argv[1])) {
			scenarios->run(argv + 2);
			return 0;
		}
	}
	fputs("no such scenario\n", stderr);
	return 2;
}
