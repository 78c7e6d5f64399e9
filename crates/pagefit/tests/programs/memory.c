/* Programs with plain tables, hot or cold, that check which of them became huge. */
#include "memory.h"
#include <sys/prctl.h>

/* gaps PAGES MIB: a cold table, and a hot one with so many pages in each block. It waits for so much to be huge. */
static void gaps(char **arguments)
{
	size_t used = atol(arguments[0]) * PAGE;
	char *p = reserve(SIZE);

	/* A block that is collapsed just before it is full stays charged a little, unlike in the model. */
	expect(!prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0));
	scattered(SIZE);
	for (size_t i = 0; i < SIZE / PAGE; i++)
		if (i * 7919 % (SIZE / PAGE) * PAGE % BLOCK < used)
			p[i * 7919 % (SIZE / PAGE) * PAGE] = 1;
	expect(!prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0));
	read_until_huge(p, SIZE, atol(arguments[1]) * MIB);
	read_for(p, SIZE, 1);
}

static void phases(char **unused)
{
	char *first = scattered(SIZE), *second = scattered(SIZE);

	read_until_huge(first, SIZE, SIZE);
	read_for(first, SIZE, 3);
	expect(!huge(second, SIZE));
	read_until_huge(second, SIZE, SIZE);
}

/* Run with --huge-budget 32M: the pages must go to the hot half, and then move with it. */
static void scarce(char **unused)
{
	char *first = scattered(SIZE / 2), *second = scattered(SIZE / 2);

	read_until_huge(second, SIZE / 2, SIZE / 2);
	expect(!huge(first, SIZE / 2));
	read_until_huge(first, SIZE / 2, SIZE / 2 - BLOCK);
	expect(huge(first, SIZE / 2) + huge(second, SIZE / 2) <= SIZE / 2);
}

/* Run with --huge-budget 48M, of which the program takes 32 MiB by itself. */
static void crowded(char **unused)
{
	char *own = scattered(SIZE / 2), *p;

	/* MADV_HUGEPAGE would bring khugepaged, which under THP "always" collapses the rest too. */
	expect(!madvise(own, SIZE / 2, COLLAPSE));
	settle();
	p = scattered(SIZE);
	settle();
	read_until_huge(p, SIZE, SIZE / 8);
	read_for(p, SIZE, 1.5);
	expect(huge(own, SIZE / 2) + huge(p, SIZE) <= 48 * MIB);
}

/* Holds dense memory that it never reads. */
static void unread(char **unused)
{
	scattered(SIZE);
	compute(getenv("SLOW") ? 3.5 : 0.7);
}

/* Four workers share 16 MiB with their parent, and each then fills 16 MiB of its own. */
static void workers(char **unused)
{
	scattered(SIZE / 4);
	for (int i = 0; i < 4; i++) {
		if (!fork()) {
			prctl(PR_SET_PDEATHSIG, SIGKILL);
			scattered(SIZE / 4);
			expect(write(1, "filled\n", 7) == 7);
			break;
		}
	}
	sleep(DEADLINE);
}

/* Run with --huge-budget 16M. It says when it is tuned, and reads on once its input has ended. */
static void capped(char **unused)
{
	char *p = scattered(SIZE);

	prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
	read_until_huge(p, SIZE, SIZE / 4);
	printf("%d\n", getpid());
	fflush(stdout);
	getchar();
	read_for(p, SIZE, 1.5);
	expect(huge(p, SIZE) == SIZE / 4);
}

static size_t chase_until_huge(size_t size, double patience)
{
	char *p = link_pages(reserve(size), size), *at = p;

	for (double end = seconds() + patience; huge(p, size) < size && seconds() < end;)
		at = follow_links(at, 1000000);
	return huge(p, size);
}

/* An argument says that it must stay in small pages. */
static void chase(char **small)
{
	expect(chase_until_huge(SIZE, small[0] ? 6 : DEADLINE) == (small[0] ? 0 : SIZE));
}

/*
 * For a fragmented guest: it is hot, and larger than the huge pages that are free or that the pagefit
 * kernel can make by moving the guest's 128 MiB of other pages.
 */
static void starved(char **unused)
{
	expect(chase_until_huge(4 * SIZE, 10) < 3 * SIZE);
}

/* Holds memory for `apply` and `show`, and prints where, until its input closes. */
static void hold(char **unused)
{
	char *p = scattered(SIZE), byte;

	prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
	printf("%p-%p\n", p, p + SIZE);
	fflush(stdout);
	expect(read(0, &byte, 1) == 0);
	for (size_t at = 0; at < SIZE; at += PAGE)
		expect(p[at] == 1);
}

/* Run with a plan which says that it fills: it stops at an eighth, and the budget must hold throughout. */
static void misplanned(char **unused)
{
	char *p = reserve(2 * SIZE);
	size_t pages = 2 * SIZE / PAGE;
	char *witness = scattered(SIZE / 4);
	size_t before;

	settle();
	before = peak();
	for (size_t i = 0; i < pages / 8; i++, compute(0.0002))
		p[i * 7919 % pages * PAGE] = 1;
	for (double end = seconds() + DEADLINE; !huge(witness, SIZE / 4); usleep(10000))
		expect(seconds() < end);
	expect(peak() - before < SIZE / 4 + BLOCK);
}

/* A table that is hot if asked, and that waits for huge pages without reading it if not. */
static void planned(char **arguments)
{
	size_t size = atoi(arguments[0]) * MIB;
	char *p = scattered(size);

	if (arguments[1])
		return read_for(p, size, 1.5);
	for (double end = seconds() + DEADLINE; huge(p, size) < size; usleep(10000))
		expect(seconds() < end);
}

/* Takes 300,000 page faults in one mapping. */
static void faulting(char **unused)
{
	char *p = scattered(SIZE);

	for (size_t i = 0; i < 300000; i++) {
		if (i % 1000 == 0)
			madvise(p, SIZE / 2, MADV_DONTNEED);
		p[i * 7919 % (SIZE / 2 / PAGE) * PAGE] = 1;
	}
}

/* Spends its time on first touches, `stride` bytes apart, and waits for no scattered memory. */
static void touch_fresh(size_t size, size_t stride)
{
	char *p = reserve(size);

	settle();
	for (size_t at = 0; at < size; at += stride)
		p[at] = 1;
	usleep(100000);
}

static void fresh_dense(char **unused)
{
	touch_fresh(8 * SIZE, PAGE);
}

static void fresh_sparse(char **unused)
{
	touch_fresh(16 * SIZE, 2 * PAGE);
}

int main(int argc, char **argv)
{
	static const struct scenario scenarios[] = {
		{ "hot", hot }, { "untouched", untouched }, { "gaps", gaps }, { "phases", phases },
		{ "scarce", scarce }, { "crowded", crowded }, { "unread", unread },
		{ "workers", workers }, { "capped", capped }, { "chase", chase },
		{ "starved", starved }, { "hold", hold }, { "misplanned", misplanned },
		{ "planned", planned }, { "faulting", faulting }, { "fresh-dense", fresh_dense },
		{ "fresh-sparse", fresh_sparse },
		{ NULL },
	};

	return run_scenario(scenarios, argv);
}
