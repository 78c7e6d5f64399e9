/* Programs that write zeros in order, so that only the bounds of their loops can justify a prefault. */
#include "common.h"

#define SIZE (256 * MIB)

static void by_memset(char *p, size_t size)
{
	memset(p, 0, size);
}

static void upwards(char *p, size_t size)
{
	for (size_t i = 0; i < size / sizeof(long); i++)
		((volatile long *)p)[i] = 0;
}

static void downwards(char *p, size_t size)
{
	for (size_t i = size / PAGE; i--;)
		*(volatile char *)(p + i * PAGE) = 0;
}

static void every_other_page(char *p, size_t size)
{
	for (size_t at = 0; at < size; at += 2 * PAGE)
		*(volatile char *)(p + at) = 0;
}

/* Its counter promises twice what it writes. */
static void until_half(char *p, size_t size)
{
	volatile size_t half = size / 2;

	for (size_t at = 0; at < size && at != half; at += PAGE)
		*(volatile char *)(p + at) = 0;
}

/* A busy machine may keep the tuner from one of the tables. */
static void cleared(char **unused)
{
	void (*volatile ways[])(char *, size_t) = { by_memset, upwards, downwards };
	double end = seconds() + DEADLINE;

	settle();
	for (int way = 0; way < 3;) {
		char *p = reserve(SIZE);

		expect(seconds() < end);
		ways[way](p, SIZE);
		way += huge(p, SIZE) >= SIZE / 8;
		munmap(p, SIZE);
	}
}

/* Each way uses half of its table. */
static void partly_cleared(char **unused)
{
	void (*volatile ways[])(char *, size_t) = { by_memset, every_other_page, until_half };
	char *p = reserve(4 * SIZE);
	size_t before;

	settle();
	before = peak();
	for (size_t at = 0; at < 2 * SIZE; at += SIZE / 4)
		ways[0](p + at, SIZE / 8);
	ways[1](p + 2 * SIZE, SIZE);
	ways[2](p + 3 * SIZE, SIZE);
	usleep(100000);
	expect(peak() - before <= 2 * SIZE * 1.02);
}

int main(int argc, char **argv)
{
	static const struct scenario scenarios[] = {
		{ "cleared", cleared }, { "partly-cleared", partly_cleared }, { NULL },
	};

	return run_scenario(scenarios, argv);
}
