/* What memory.c, fills.c, budgets.c and obstacles.c share. */
#include "common.h"

#define SIZE (64 * MIB)

/* A core marks the samples of a page fault. QEMU does not, so there the kernel makes the first touches. */
static inline char *never_missed(size_t size)
{
#ifdef EMULATED
	char *p = reserve(size);

	for (size_t i = 0; i < size / PAGE; i++)
		expect(getcwd(p + i * 7919 % (size / PAGE) * PAGE, PAGE));
	return p;
#else
	return scattered(size);
#endif
}

static inline void compute(double duration)
{
	for (double end = seconds() + duration; seconds() < end;)
		continue;
}

/*
 * For memory that must be refused. A fixed time may be too short for the tuner to reach it, so it
 * is read until a witness that is half as hot has been tuned.
 */
static inline void read_until_judged(const char *p)
{
	char *witness = scattered(SIZE / 2);

	read_for(p, SIZE, 1);
	for (double end = seconds() + DEADLINE; huge(witness, SIZE / 2) < SIZE / 2;) {
		expect(seconds() < end);
		read_randomly(p, SIZE, 400000);
		read_randomly(witness, SIZE / 2, 100000);
	}
}

static inline void hot(char **unused)
{
	char *cold = never_missed(SIZE), *p = scattered(SIZE);

	read_until_huge(p, SIZE, SIZE);
	expect(!huge(cold, SIZE));
}

/* For runs that cannot be tuned, or must not be. */
static inline void untouched(char **unused)
{
	char *p = scattered(SIZE);

	read_for(p, SIZE, 1.5);
	expect(!huge(p, SIZE));
}
