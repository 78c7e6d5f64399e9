/* Programs that check that pagefit adds no more than its budget, and that freed memory stays free. */
#include "memory.h"
#include <fcntl.h>
#include <sys/prctl.h>

#define KPF_THP 22

static void sparse(char **unused)
{
	char *p = reserve(8 * SIZE), *dense = scattered(SIZE);
	uint64_t x = 1;
	double alone = getenv("SLOW") ? 10 : 2;

	/* The arena stays hot to the end, so that only the budget keeps it small. */
	for (double start = seconds(); seconds() < start + alone || huge(dense, SIZE) < SIZE;) {
		expect(seconds() < start + DEADLINE);
		for (int i = 0; i < 500000; i++, x = x * 6364136223846793005 + 1)
			p[(x >> 32) % (8 * SIZE / (16 * PAGE)) * 16 * PAGE]++, after_access();
		if (seconds() > start + alone)
			read_randomly(dense, SIZE, 1000000);
	}
	expect(smaps(p, 8 * SIZE, "Rss:") <= SIZE / 2 + (SIZE + SIZE / 2) / 50);
}

static void freed(char **unused)
{
	char *p = scattered(SIZE);
	uint64_t x = 1;

	read_until_huge(p, SIZE, SIZE);
	for (size_t at = 0; at < SIZE; at += 2 * PAGE)
		madvise(p + at, PAGE, MADV_DONTNEED);
	for (double end = seconds() + 2; seconds() < end;)
		for (int i = 0; i < 100000; i++, x = x * 6364136223846793005 + 1)
			p[(x >> 32) % SIZE | PAGE]++, after_access();
	expect(smaps(p, SIZE, "Rss:") <= SIZE / 2 * 1.02 && !smaps(p, SIZE, " hg"));
}

/* Only root may ask. */
static int is_in_a_huge_page(const char *p)
{
	int map = open("/proc/self/pagemap", O_RDONLY), frames = open("/proc/kpageflags", O_RDONLY);
	uint64_t entry, flags = 1UL << KPF_THP;

	expect(pread(map, &entry, 8, (uintptr_t)p / PAGE * 8) == 8);
	/* It is absent for a moment while it is being split. */
	expect(!(entry >> 63) || pread(frames, &flags, 8, (entry & ((1UL << 55) - 1)) * 8) == 8);
	close(map);
	close(frames);
	return flags >> KPF_THP & 1;
}

/* Once it is huge and has read a line, it frees or unmaps 15 of each 16 pages. The kernel must get them. */
static void pieces(char **unmaps)
{
	char *p = scattered(SIZE);
	double end;

	read_until_huge(p, SIZE, SIZE);
	expect(is_in_a_huge_page(p) && write(1, "huge\n", 5) == 5);
	getchar();
	for (size_t at = 0; at < SIZE; at += 16 * PAGE)
		expect(unmaps[0] ? !munmap(p + at, 15 * PAGE) : !madvise(p + at, 15 * PAGE, MADV_DONTNEED));
	expect(write(1, "freed\n", 6) == 6);
	end = seconds() + DEADLINE;
	for (size_t at = 15 * PAGE; at < SIZE; at += BLOCK)
		while (is_in_a_huge_page(p + at))
			expect(seconds() < end && !usleep(10000));
}

/* Run with --budget 16M: no event may let the tuner forget what it has added, and add more. */
static void forgetful(char **unused)
{
	char *p = reserve(2 * SIZE);
	uint64_t x = 1;

	for (size_t at = 0; at < 2 * SIZE; at += 2 * PAGE)
		p[at + PAGE] = 1;
	for (int event = 0; event < 4; event++) {
		for (double end = seconds() + 1.2; seconds() < end;)
			for (int i = 0; i < 100000; i++, x = x * 6364136223846793005 + 1)
				p[(x >> 32) % (2 * SIZE) | PAGE] |= 1, after_access();
		expect(smaps(p, 2 * SIZE, "Rss:") <= SIZE + 16 * MIB && (event || huge(p, 2 * SIZE)));
		if (event == 0) {
			p = mremap(p, 2 * SIZE, 2 * SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, reserve(2 * SIZE));
		} else if (event == 1) {
			if (!fork())
				_exit(usleep(1500000));
			wait(NULL);
		} else {
			for (size_t at = 0; at < 2 * SIZE; at += BLOCK)
				madvise(p + at, 32 * PAGE, MADV_DONTNEED);
		}
	}
}

/* Run with --budget 8M: half-empty tables, each of which loses its permissions after use. */
static void sealed(char **unused)
{
	char *tables[3];
	uint64_t x = 1;

	for (int table = 0; table < 3; table++) {
		char *p = tables[table] = reserve(SIZE / 2);
		size_t added = 0;

		for (double start = seconds(); seconds() < start + 1 || (!table && !huge(p, SIZE / 2));) {
			expect(seconds() < start + DEADLINE);
			for (int i = 0; i < 100000; i++, x = x * 6364136223846793005 + 1)
				p[(x >> 32) % (SIZE / 2) | PAGE] |= 1, after_access();
		}
		expect(!mprotect(p, SIZE / 2, table % 2 ? PROT_READ : PROT_NONE));
		/* An earlier table may have given its huge pages to a later one. */
		for (int earlier = table; earlier >= 0; earlier--)
			added += huge(tables[earlier], SIZE / 2) / 2;
		expect(added <= 8 * MIB);
	}
}

/* Idle children share the parent's memory, and must not multiply its budget. */
static void family(char **unused)
{
	char *dense = scattered(SIZE), *p, *witness;
	uint64_t x = 1;

	for (int i = 0; i < 20; i++)
		if (!fork())
			_exit(prctl(PR_SET_PDEATHSIG, SIGKILL) + sleep(DEADLINE) + dense[0]);
	p = reserve(SIZE);
	witness = scattered(SIZE / 4);
	for (double start = seconds(); seconds() < start + 1.5 || huge(witness, SIZE / 4) < SIZE / 4;) {
		expect(seconds() < start + DEADLINE);
		for (int i = 0; i < 400000; i++, x = x * 6364136223846793005 + 1)
			p[(x >> 32) % SIZE | PAGE] = 1, after_access();
		read_randomly(witness, SIZE / 4, 100000);
	}
	expect(smaps(p, SIZE, "Rss:") <= SIZE / 2 + 2 * MIB);
}

static void lazy(char **unused)
{
	char *p = scattered(SIZE);

	madvise(p + SIZE / 2, SIZE / 2, MADV_FREE);
	read_until_judged(p);
	expect(smaps(p, SIZE, "LazyFree:") > SIZE / 2 - MIB);
}

int main(int argc, char **argv)
{
	static const struct scenario scenarios[] = {
		{ "sparse", sparse }, { "freed", freed }, { "pieces", pieces },
		{ "forgetful", forgetful }, { "sealed", sealed }, { "family", family },
		{ "lazy", lazy },
		{ NULL },
	};

	return run_scenario(scenarios, argv);
}
