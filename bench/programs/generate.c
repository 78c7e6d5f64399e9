/*
 * generate svm|sat|dna|text N
 * Writes a seeded input for one of the workloads to standard output.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static uint64_t state = 0x2545f4914f6cdd1d;

static uint64_t below(uint64_t limit)
{
	state ^= state << 13;
	state ^= state >> 7;
	state ^= state << 17;
	return (unsigned __int128)state * limit >> 64;
}

/* Rows of 30 hashed features, the shape of click logs such as kdd12. */
static void svm(uint64_t rows)
{
	uint64_t field = rows * 3;

	while (rows--) {
		printf("%d", below(2) ? 1 : -1);
		for (int i = 0; i < 30; i++)
			printf(" %lu:1", 1 + i * field + below(field));
		putchar('\n');
	}
}

/* Random 3-SAT at the hard ratio. */
static void sat(uint64_t variables)
{
	uint64_t clauses = variables * 426 / 100;

	printf("p cnf %lu %lu\n", variables, clauses);
	while (clauses--) {
		for (int i = 0; i < 3; i++) {
			uint64_t variable = 1 + below(variables);

			printf("%s%lu ", below(2) ? "-" : "", variable);
		}
		puts("0");
	}
}

static void dna(uint64_t bases)
{
	puts(">generated");
	for (uint64_t i = 1; i <= bases; i++) {
		putchar("ACGT"[below(4)]);
		if (i % 80 == 0)
			putchar('\n');
	}
}

/* Words from a vocabulary of a million, with log-uniform (Zipf) frequencies. */
static void text(int64_t bytes)
{
	while (bytes > 0) {
		uint64_t word = (1 + below(2UL << below(20))) * 0x9e3779b97f4a7c15;
		int length = 3 + (word >> 61);

		bytes -= length + 1;
		for (; length--; word /= 26)
			putchar('a' + word % 26);
		putchar(below(12) ? ' ' : '\n');
	}
}

int main(int argc, char **argv)
{
	const char *kind = argc == 3 ? argv[1] : "";
	uint64_t n = argc == 3 ? strtoul(argv[2], NULL, 10) : 0;

	if (!strcmp(kind, "svm"))
		svm(n);
	else if (!strcmp(kind, "sat"))
		sat(n);
	else if (!strcmp(kind, "dna"))
		dna(n);
	else if (!strcmp(kind, "text"))
		text(n);
	else
		return fputs("usage: generate svm|sat|dna|text N\n", stderr), 2;
	return fflush(stdout) != 0;
}
