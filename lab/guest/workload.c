// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * workload SHAPE MIB NAME
 * Fills MIB of memory, writes its pid and addresses to the file NAME, and then reads it until it
 * is killed. It fails on a wrong word. With GATE set, it first writes the same to that file, and
 * leaves the memory untouched until the file is removed.
 *
 *   join      a hash join: the front is read once, and the table in the last quarter is probed
 *   skewed    a fifth of the 2 MiB blocks take 95% of the reads
 *   uniform   every word is as likely as any other
 *   writes    passes over the blocks in a scattered order, and counts up a word in each page
 */
#include "lib/lab.h"

#define WORD	sizeof(uint64_t)
#define BLOCK	(HUGE_PAGE / WORD)

static uint64_t *memory, random_state = 1;

static void announce(const char *name, size_t size)
{
	FILE *file = fopen("announcement", "w");

	expect(file);
	fprintf(file, "%d %p %p\n", getpid(), memory, (char *)memory + size);
	expect(!fclose(file) && !rename("announcement", name));
}

static void check(size_t slot)
{
	const uint64_t *word = memory + slot;

	/* An indexed load may overwrite its index, and hide the address from the timer sampler. */
	asm("" : "+r"(word));
	if (*word != ~slot)
		fail("the word at %p is wrong", word);
}

static void count_up(const size_t *order, size_t blocks, uint64_t pass)
{
	for (size_t i = 0; i < blocks; i++) {
		for (size_t slot = 0; slot < BLOCK; slot += PAGE / WORD) {
			size_t at = order[i] * BLOCK + slot;

			expect(memory[at]++ == ~at + pass);
		}
		usleep(20000);
	}
	dprintf(STDOUT_FILENO, "pass\n");
}

int main(int argc, char **argv)
{
	const char *shape = argc == 4 ? argv[1] : "", *gate = getenv("GATE");
	size_t size, slots, blocks, *order;

	if (strcmp(shape, "join") && strcmp(shape, "skewed") && strcmp(shape, "uniform") &&
	    strcmp(shape, "writes"))
		fail("usage: workload join|skewed|uniform|writes MIB NAME");
	size = atol(argv[2]) * MIB;
	slots = size / WORD;
	blocks = size / HUGE_PAGE;
	order = calloc(blocks, sizeof(*order));
	shuffle(order, blocks, 1);
	/* glibc can be told to take this from HugeTLB. */
	memory = getenv("GLIBC_TUNABLES") ? malloc(size) : (void *)map_aligned(size, GROUP * HUGE_PAGE);
	expect(memory && blocks >= 5);
	if (gate)
		announce(gate, size);
	while (gate && !access(gate, F_OK))
		usleep(10000);

	for (size_t slot = 0; slot < slots; slot++)
		memory[slot] = ~slot;
	announce(argv[3], size);

	for (uint64_t pass = 0; *shape == 'w'; pass++)
		count_up(order, blocks, pass);
	while (*shape == 'j')
		check(slots - 1 - draw(&random_state, slots / 4));
	while (*shape == 'u')
		check(draw(&random_state, slots));
	for (uint64_t i = 0;; i++) {
		size_t block = order[draw(&random_state, i % 20 ? blocks / 5 : blocks)];

		check(block * BLOCK + draw(&random_state, BLOCK));
	}
}
