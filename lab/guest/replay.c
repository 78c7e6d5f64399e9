// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * replay RUNS
 * Maps the file `memory` as QEMU does, reads a word from each page of a list of runs, and prints
 * their sum. So it is a restored VM that does nothing but wait for its pages.
 */
#include "lib/lab.h"

int main(int argc, char **argv)
{
	FILE *list = argc == 2 ? fopen(argv[1], "r") : NULL;
	int file = open("memory", O_RDONLY);
	size_t size = lseek(file, 0, SEEK_END);
	uint64_t *memory = mmap(NULL, size, RW, MAP_PRIVATE, file, 0), run[2], sum = 0;

	if (!list || memory == MAP_FAILED) {
		perror("replay");
		return 1;
	}
	madvise(memory, size, MADV_HUGEPAGE);
	while (fread(run, sizeof(run), 1, list))
		for (uint64_t page = run[0]; page < run[0] + run[1]; page++)
			sum += memory[page * PAGE / sizeof(*memory)];
	printf("%lx\n", sum);
	return 0;
}
