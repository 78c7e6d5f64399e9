// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * fragment [-u] [-s SEED] [-k KIB] [-n MIB] [-r] [-h] PERCENT CMD...
 * Runs CMD while PERCENT of the free memory lies in blocks smaller than 2 MiB.
 *
 * It takes all free memory as huge pages, keeps a page in each KIB (2048) of some, and frees the
 * rest. -u pins the kept pages, so that compaction cannot move them. -n fails unless MIB stay
 * free. -r spares or breaks whole aligned runs of 32 MiB. -h is a hog: it keeps PERCENT of the
 * free memory, in scattered blocks of 4 MiB.
 * The seed and the frame numbers decide the choices, so a fresh guest repeats them.
 */
#include "lib/lab.h"

#define VM "/proc/sys/vm/"

static uint64_t seed = 1;
static size_t stride = HUGE_PAGE;
static size_t together = PAGE;
static bool unmovable, hog;

static struct block {
	char *start;
	uint64_t rank;
} *blocks;

static int by_rank(const void *a, const void *b)
{
	const struct block *x = a, *y = b;

	return (x->rank > y->rank) - (x->rank < y->rank);
}

/* Takes huge pages until the kernel has none, which shows as a small fault. */
static size_t take_all(void)
{
	size_t most = (number_in("/proc/meminfo", "MemTotal:") << 10) / HUGE_PAGE, count = 0;
	char *room = mmap(NULL, (most + 1) * HUGE_PAGE, RW, ANONYMOUS | MAP_NORESERVE, -1, 0);
	char *start = (char *)(((uintptr_t)room + HUGE_PAGE - 1) & -HUGE_PAGE);

	expect(room != MAP_FAILED && !madvise(start, most * HUGE_PAGE, MADV_HUGEPAGE));
	expect(!madvise(start, most * HUGE_PAGE, MADV_DONTFORK));
	blocks = calloc(most, sizeof(*blocks));
	for (char *at = start; count < most; at += HUGE_PAGE) {
		*at = 1;
		if (!(pagemap(at + PAGE) >> 63))
			break;
		blocks[count++] = (struct block){ at, mix(frame(at) / (together / PAGE) + mix(seed)) };
	}
	/* Or khugepaged would put the broken ones together again. */
	expect(!madvise(start, most * HUGE_PAGE, MADV_NOHUGEPAGE));
	qsort(blocks, count, sizeof(*blocks), by_rank);
	return count;
}

static void break_up(struct block *block)
{
	char *from = block->start, *end = from + HUGE_PAGE, *kept[HUGE_PAGE / PAGE];
	size_t count = HUGE_PAGE / stride;

	/* A split frees pages of zeros, so the kept ones must hold something. */
	for (size_t i = 0; i < count; i++) {
		kept[i] = from + i * stride + draw(&block->rank, stride / PAGE) * PAGE;
		*kept[i] = 1;
	}
	expect(!madvise(from, PAGE, MADV_COLD));
	for (size_t i = 0; i < count; i++) {
		expect(!madvise(from, kept[i] - from, MADV_DONTNEED));
		from = kept[i] + PAGE;
		if (unmovable)
			pin_with_pipe(kept[i]);
	}
	expect(!madvise(from, end - from, MADV_DONTNEED));
}

static void fragment(double wanted)
{
	size_t count = take_all(), free, broken = 0;
	double small = fragmentation(&free) * free, all = free + count * HUGE_PAGE;
	size_t kept = HUGE_PAGE / stride * PAGE;

	if (hog)
		broken = count * wanted;
	for (; !hog && broken < count && small < wanted * all; broken++) {
		break_up(&blocks[broken]);
		small += HUGE_PAGE - kept;
		all -= kept;
	}
	for (size_t i = broken; i < count; i++)
		expect(!madvise(blocks[i].start, HUGE_PAGE, MADV_DONTNEED));
}

/* Changes a setting, and returns its old value. */
static char *change(const char *path, const char *value)
{
	char *old = strdup(read_file(path));

	write_file(path, value);
	return old;
}

static __attribute__((noreturn)) void usage(void)
{
	fputs("usage: fragment [-u] [-s SEED] [-k KIB] [-n MIB] [-r] [-h] PERCENT CMD...\n"
	      "  PERCENT is 0 to 99, and KIB a power of two from 8 to 2048\n", stderr);
	exit(2);
}

static unsigned long number(const char *text, unsigned long most)
{
	char *end;
	unsigned long value = strtoul(text, &end, 10);

	if (*end || end == text || value > most)
		usage();
	return value;
}

int main(int argc, char **argv)
{
	size_t need = 0, free;
	char *least_free, *reserves;
	double wanted, reached;
	int option, status;

	while ((option = getopt(argc, argv, "+uhrs:k:n:")) != -1) {
		if (option == 'u')
			unmovable = true;
		else if (option == 'h')
			hog = true;
		else if (option == 'r')
			together = GROUP * HUGE_PAGE;
		else if (option == 's')
			seed = number(optarg, UINT32_MAX);
		else if (option == 'k')
			stride = number(optarg, 2048) << 10;
		else if (option == 'n')
			need = number(optarg, UINT32_MAX) * MIB;
		else
			usage();
	}
	if (argc - optind < 2 || stride < 2 * PAGE || stride & (stride - 1))
		usage();
	if (hog && together == PAGE)
		together = 2 * HUGE_PAGE;
	wanted = number(argv[optind++], 99) / 100.0;

	/* The watermarks would keep whole blocks out of reach, and per-CPU lists would hide some. */
	write_file(VM "compaction_proactiveness", "0");
	write_file(VM "percpu_pagelist_high_fraction", "1000000");
	least_free = change(VM "min_free_kbytes", "512");
	reserves = change(VM "lowmem_reserve_ratio", "0 0 0");
	fragment(wanted);
	write_file(VM "min_free_kbytes", least_free);
	write_file(VM "lowmem_reserve_ratio", reserves);
	write_file(VM "percpu_pagelist_high_fraction", "0");

	reached = fragmentation(&free);
	fprintf(stderr, "fragment: index %.1f%%, %zu MiB free\n", 100 * reached, free / MIB);
	if (!hog && (reached < wanted - 0.01 || reached > wanted + 0.01))
		fail("that is over a point from the index asked for; use a fresh, larger guest");
	if (free < need)
		fail("that is under the %zu MiB needed; give the guest more --memory", need / MIB);

	if (!fork()) {
		execvp(argv[optind], argv + optind);
		perror(argv[optind]);
		_exit(127);
	}
	wait(&status);
	return exit_code(status);
}
