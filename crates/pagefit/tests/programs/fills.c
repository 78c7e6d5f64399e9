/* Programs that fill memory in order, and check that huge pages met them. */
#include "memory.h"

/* Fills in order, slowly enough for a tuner on a busy machine. */
static void fill_slowly(char *p, size_t size)
{
	for (size_t at = 0; at < size; at += BLOCK / 2) {
		memset(p + at, 1, BLOCK / 2);
		compute(getenv("SLOW") ? 0.02 : 0.002);
	}
}

/* Never reads its memory, so only filling ahead can make it huge. */
static void fill(char **unused)
{
	char *p = reserve(4 * SIZE);

	settle();
	fill_slowly(p, 4 * SIZE);
	expect(huge(p, 4 * SIZE) >= SIZE);
}

/* The same in a program too small for 2% to pay for one block, which stops in the middle of an arena. */
static void small_fill(char **unused)
{
	char *p = reserve(16 * SIZE);
	size_t before;

	settle();
	before = peak();
	fill_slowly(p, SIZE);
	usleep(100000);
	expect(huge(p, SIZE) >= SIZE / 2);
	expect(peak() - before <= SIZE + 6.5 * MIB);
}

/* Dense runs between holes, which tempt a tuner to fill ahead into them. */
static void runs(char **unused)
{
	char *p = reserve(16 * SIZE);
	size_t before;

	settle();
	before = peak();
	for (size_t at = 0; at < 16 * SIZE; at += SIZE / 2)
		fill_slowly(p + at, SIZE / 4 - at % (5 * BLOCK));
	expect(huge(p, 16 * SIZE));
	/* The runs average 12 MiB. */
	expect(peak() - before < 32 * 12.2 * MIB * 1.02);
}

/*
 * For THP "always": the kernel alone would make all of this resident.
 * An argument says that the kernel cannot give memory back.
 */
static void bloat(char **kept)
{
	char *p = reserve(8 * SIZE), *dense = reserve(SIZE);

	settle();
	fill_slowly(dense, SIZE);
	for (size_t at = 0; at < 8 * SIZE; at += 64 * PAGE) {
		p[at] = 1;
		compute(getenv("SLOW") ? 0.005 : 0.002);
	}
	expect(peak() < 4 * SIZE && huge(dense, SIZE) == SIZE);
	if (kept[0])
		return;
	for (double end = seconds() + DEADLINE; smaps(p, 8 * SIZE, "Rss:") > SIZE / 4; compute(0.05))
		expect(seconds() < end);
}

/* For kernels with only an mTHP size enabled: advice must cut the faults. */
static void mthp(char **unused)
{
	char *p = reserve(2 * SIZE);
	struct rusage before, after;

	settle();
	getrusage(RUSAGE_SELF, &before);
	fill_slowly(p, 2 * SIZE);
	getrusage(RUSAGE_SELF, &after);
	expect(after.ru_minflt - before.ru_minflt < SIZE / PAGE && !huge(p, 2 * SIZE));
}

int main(int argc, char **argv)
{
	static const struct scenario scenarios[] = {
		{ "fill", fill }, { "small-fill", small_fill }, { "runs", runs }, { "bloat", bloat },
		{ "mthp", mthp },
		{ NULL },
	};

	return run_scenario(scenarios, argv);
}
