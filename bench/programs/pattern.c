/*
 * pattern SHAPE MIB MILLIONS
 * Access patterns whose hot ranges are known. Prints a checksum; with PATTERN_RANGES set, it
 * first writes the hot ranges to that file, as hints.
 *
 *   uniform     random reads over MIB of dense memory
 *   chase       the same, as a linked list
 *   stream      random reads over a quarter of MIB, between sequential passes over the rest
 *   skewed      dense; 95% of reads go to a scattered fifth of the 2 MiB blocks
 *   hot-sparse  an eighth of MIB is dense and hot; the rest has one page in 64 touched
 *   sparse      random reads over one page in 16; half of them are then given back
 *   phases      like uniform, on one half of MIB and then on the other
 */
#define _GNU_SOURCE
#include "../../crates/pagefit/tests/programs/small_pages.h"
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define BLOCK (2UL << 20)
#define PAGE 4096UL
#define WORDS(bytes) ((bytes) / sizeof(uint64_t))

static uint64_t state = 0x9e3779b97f4a7c15;
static FILE *ranges;

static inline uint64_t below(uint64_t limit)
{
	state ^= state << 13;
	state ^= state >> 7;
	state ^= state << 17;
	return (unsigned __int128)state * limit >> 64;
}

static uint64_t *reserve(size_t bytes)
{
	/* Not a multiple of the block, so that it is aligned here and not by a kernel. */
	char *p = mmap(NULL, bytes + BLOCK + PAGE, PROT_READ | PROT_WRITE,
		       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	if (p == MAP_FAILED) {
		perror("mmap");
		exit(1);
	}
	p = (char *)(((uintptr_t)p + BLOCK - 1) & -BLOCK);
	if (start_small(p, bytes)) {
		perror("mprotect");
		exit(1);
	}
	return (uint64_t *)p;
}

static void fill(uint64_t *p, size_t bytes, size_t stride)
{
	for (size_t i = 0; i < WORDS(bytes); i += WORDS(stride))
		p[i] = i * 0x2545f4914f6cdd1d + 1;
}

static void hot(const uint64_t *p, size_t bytes)
{
	if (ranges) {
		fprintf(ranges, "%p-%p\n", (void *)p, (void *)(p + WORDS(bytes)));
		fflush(ranges);
	}
}

static uint64_t read_randomly(const uint64_t *p, size_t bytes, size_t stride, uint64_t reads)
{
	uint64_t sum = 0, slots = bytes / stride;

	while (reads--)
		sum += p[below(slots) * WORDS(stride)];
	return sum;
}

static uint64_t chase(uint64_t *p, size_t bytes, uint64_t reads)
{
	size_t nodes = bytes / 512;
	uint64_t *at = p;

	for (size_t i = 0; i < nodes; i++)
		p[i * 64] = (uintptr_t)(p + i * 64);
	for (size_t i = nodes - 1; i; i--) {
		uint64_t *other = p + below(i) * 64, next = *other;

		*other = p[i * 64];
		p[i * 64] = next;
	}
	while (reads--)
		at = (uint64_t *)*at;
	return at - p;
}

static uint64_t stream(uint64_t *p, size_t bytes, uint64_t reads)
{
	uint64_t sum = 0;

	for (uint64_t done = 0; done < reads; done += 4000000) {
		sum += read_randomly(p, bytes / 4, 8, 4000000);
		for (size_t i = WORDS(bytes / 4); i < WORDS(bytes); i++)
			sum += p[i];
	}
	return sum;
}

static uint64_t skewed(uint64_t *p, size_t bytes, uint64_t reads)
{
	size_t blocks = bytes / BLOCK, hot_blocks = blocks / 5;
	uint32_t *order = malloc(blocks * sizeof(*order));
	uint64_t sum = 0;

	for (size_t i = 0; i < blocks; i++) {
		size_t j = below(i + 1);

		order[i] = j == i ? 0 : order[j];
		order[j] = i;
	}
	for (size_t i = 0; i < hot_blocks; i++)
		hot(p + order[i] * WORDS(BLOCK), BLOCK);
	for (uint64_t i = 0; i < reads; i++) {
		size_t block = order[below(i % 20 ? hot_blocks : blocks)];

		sum += p[block * WORDS(BLOCK) + below(WORDS(BLOCK))];
	}
	return sum;
}

static uint64_t hot_sparse(uint64_t *p, size_t bytes, uint64_t reads)
{
	uint64_t *dense = p + WORDS(bytes / 2), sum = 0;

	fill(p, bytes, 64 * PAGE);
	fill(dense, bytes / 8, 8);
	hot(dense, bytes / 8);
	for (uint64_t done = 0; done < reads; done += 1000)
		sum += read_randomly(dense, bytes / 8, 8, 999) + read_randomly(p, bytes, 64 * PAGE, 1);
	return sum;
}

static uint64_t sparse(uint64_t *p, size_t bytes, uint64_t reads)
{
	uint64_t sum;

	fill(p, bytes, 16 * PAGE);
	sum = read_randomly(p, bytes, 16 * PAGE, reads / 2);
	for (size_t at = 16 * PAGE; at < bytes; at += 32 * PAGE)
		madvise(p + WORDS(at), PAGE, MADV_DONTNEED);
	return sum + read_randomly(p, bytes, 32 * PAGE, reads / 2);
}

static uint64_t run(const char *shape, uint64_t *p, size_t bytes, uint64_t reads)
{
	uint64_t sum;

	if (!strcmp(shape, "hot-sparse"))
		return hot_sparse(p, bytes, reads);
	if (!strcmp(shape, "sparse"))
		return sparse(p, bytes, reads);
	fill(p, bytes, 8);
	if (!strcmp(shape, "skewed"))
		return skewed(p, bytes, reads);
	if (!strcmp(shape, "stream")) {
		hot(p, bytes / 4);
		return stream(p, bytes, reads);
	}
	if (!strcmp(shape, "chase")) {
		hot(p, bytes / 2);
		return chase(p, bytes / 2, reads);
	}
	hot(p, bytes);
	if (!strcmp(shape, "uniform"))
		return read_randomly(p, bytes, 8, reads);
	if (strcmp(shape, "phases")) {
		fprintf(stderr, "no such shape: %s\n", shape);
		exit(2);
	}
	sum = read_randomly(p, bytes / 2, 8, reads / 2);
	return sum + read_randomly(p + WORDS(bytes / 2), bytes / 2, 8, reads / 2);
}

int main(int argc, char **argv)
{
	size_t bytes;

	if (argc != 4) {
		fputs("usage: pattern SHAPE MIB MILLIONS\n", stderr);
		return 2;
	}
	if (getenv("PATTERN_RANGES"))
		ranges = fopen(getenv("PATTERN_RANGES"), "w");
	bytes = strtoul(argv[2], NULL, 10) << 20;
	printf("%lx\n", run(argv[1], reserve(bytes), bytes, strtoul(argv[3], NULL, 10) * 1000000));
	return 0;
}
