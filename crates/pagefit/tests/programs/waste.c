/* Programs that ask for huge pages and use little of them. With NO_ADVICE set they do not ask. */
#include "common.h"
#include <sys/prctl.h>

#define SIZE (128 * MIB)

static size_t resident(const char *p)
{
	return smaps(p, SIZE, "Rss:");
}

/* Uses the first so many pages of each block. */
static char *arena(size_t pages)
{
	char *p = reserve_plain(SIZE);

	expect(getenv("NO_ADVICE") || !madvise(p, SIZE, MADV_HUGEPAGE));
	for (size_t at = 0; at < SIZE; at += BLOCK)
		memset(p + at, 1, pages * PAGE);
	return p;
}

static void check_arena(const char *p, size_t pages)
{
	for (size_t at = 0; at < SIZE; at += 64)
		expect(p[at] == (at % BLOCK < pages * PAGE));
}

/* Reads at random, in the first so many pages of each block. */
static void read_pages(const char *p, size_t pages)
{
	static uint64_t x = 1;

	for (int i = 0; i < 200000; i++) {
		size_t block = (x >> 56) % (SIZE / BLOCK), within = (x >> 24 & 0xffffffff) % (pages * PAGE);

		x = x * 6364136223846793005 + 1 + read_byte(p + block * BLOCK + within);
	}
}

/* shrinks PAGES [hot]: it must come to within 5% of what it would hold on small pages. */
static void shrinks(char **arguments)
{
	size_t pages = atol(arguments[0]);
	char *p = arena(pages);

	prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
	puts("ready");
	fflush(stdout);
	for (double end = seconds() + DEADLINE; resident(p) > SIZE / 512 * pages * 1.05;) {
		expect(seconds() < end);
		arguments[1] ? read_pages(p, pages) : (void)usleep(20000);
	}
	check_arena(p, pages);
}

/* The same, but it holds on until its input ends. With `freed` it fills each block and frees the rest. */
static void holds(char **arguments)
{
	size_t pages = atol(arguments[0]);
	char *p = arena(arguments[1] ? 512 : pages);

	/* Every ten seconds khugepaged would turn what was freed of eight blocks into zeros. */
	expect(!arguments[1] || !madvise(p, SIZE, MADV_NOHUGEPAGE));
	for (size_t at = 0; arguments[1] && at < SIZE; at += BLOCK)
		expect(!madvise(p + at + pages * PAGE, BLOCK - pages * PAGE, MADV_DONTNEED));
	prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
	puts("ready");
	fflush(stdout);
	getchar();
	check_arena(p, pages);
}

/* These must keep their huge pages: a table whose zeros are read, and a sparse arena that is locked. */
static void keeps(char **unused)
{
	char *table = arena(256), *locked = reserve_plain(4 * BLOCK), *witness = arena(8);

	expect(!madvise(locked, 4 * BLOCK, MADV_HUGEPAGE));
	for (size_t at = 0; at < 4 * BLOCK; at += BLOCK)
		locked[at] = 1;
	expect(!mlock(locked, 3 * BLOCK));
	for (double start = seconds(); seconds() < start + 4 || resident(witness) > SIZE / 4;) {
		expect(seconds() < start + DEADLINE);
		read_pages(table, 512);
	}
	expect(huge(table, SIZE) == SIZE && huge(locked, 3 * BLOCK) == 3 * BLOCK);
}

/* It is sparse at first, and then fills the rest of its mapping, which must get huge pages again. */
static void turns_dense(char **unused)
{
	char *p = reserve_plain(4 * SIZE);

	expect(!madvise(p, 4 * SIZE, MADV_HUGEPAGE));
	for (size_t at = 0; at < SIZE / 8; at += BLOCK)
		p[at] = 1;
	for (double end = seconds() + DEADLINE; !smaps(p, SIZE, " nh"); usleep(10000))
		expect(seconds() < end);
	for (size_t at = SIZE; at < 4 * SIZE; at += BLOCK / 2) {
		memset(p + at, 1, BLOCK / 2);
		usleep(2000);
	}
	expect(smaps(p, SIZE, " hg") && huge(p, 4 * SIZE) > SIZE);
}

static volatile int is_over;

/* Fills pages of zeros, checks every byte, and clears them again, as they are being split and freed. */
static void *write_and_check(void *half)
{
	for (uint64_t x = (uintptr_t)half; !is_over; x = x * 6364136223846793005 + 1) {
		size_t page = (x >> 56) % (SIZE / 2 / BLOCK) * 512 + 1 + (x >> 32) % 32, words = PAGE / 8;
		volatile uint64_t *at = (uint64_t *)((char *)half + page * PAGE);

		for (size_t i = 0; i < words; i++) {
			expect(!at[i]);
			at[i] = x + i;
		}
		for (size_t i = 0; i < words; i++) {
			expect(at[i] == x + i);
			at[i] = 0;
		}
	}
	return NULL;
}

/* races SECONDS: each round lasts until most of a new arena has been split under two writers. */
static void races(char **arguments)
{
	double end = seconds() + atof(arguments[0]);
	size_t split = 0;

	do {
		char *p = arena(1);
		pthread_t writers[2];

		is_over = 0;
		for (int i = 0; i < 2; i++)
			expect(!pthread_create(&writers[i], NULL, write_and_check, p + i * SIZE / 2));
		for (double late = seconds() + DEADLINE; huge(p, SIZE) > SIZE / 4; usleep(20000))
			expect(seconds() < late);
		is_over = 1;
		for (int i = 0; i < 2; i++)
			pthread_join(writers[i], NULL);
		split += (SIZE - huge(p, SIZE)) / BLOCK;
		check_arena(p, 1);
		munmap(p, SIZE);
	} while (seconds() < end);
	printf("%zu blocks were split\n", split);
}

/* grows MIB: takes that much on small pages, as a service would over some seconds, in 16 times the space. */
static void grows(char **arguments)
{
	size_t size = 16 * MIB * atol(arguments[0]);
	char *p = reserve_plain(size);

	expect(getenv("NO_ADVICE") || !madvise(p, size, MADV_HUGEPAGE));
	for (size_t at = 0; at < size; at += BLOCK, usleep(40000))
		memset(p + at, 1, BLOCK / 16);
	printf("it holds %zu MiB\n", smaps(p, size, "Rss:") / MIB);
}

int main(int argc, char **argv)
{
	static const struct scenario scenarios[] = {
		{ "shrinks", shrinks }, { "holds", holds }, { "keeps", keeps }, { "races", races },
		{ "turns-dense", turns_dense }, { "grows", grows }, { NULL },
	};

	return run_scenario(scenarios, argv);
}
