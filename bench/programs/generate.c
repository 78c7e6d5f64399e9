/*
 * generate svm|sat|dna|reads|text|names|js N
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

/* Pieces of what dna() writes for this size, with one base in 16 changed. They cover it twice. */
static void reads(uint64_t bases)
{
	enum { LENGTH = 2000 };
	char *genome = malloc(bases);

	for (uint64_t i = 0; i < bases; i++)
		genome[i] = below(4);
	for (uint64_t read = 0; read < 2 * bases / LENGTH; read++) {
		uint64_t start = below(bases - LENGTH);

		printf(">read%lu\n", read);
		for (int i = 0; i < LENGTH; i++)
			putchar("ACGT"[below(16) ? genome[start + i] : below(4)]);
		putchar('\n');
	}
}

/* Writes a word of the vocabulary, and returns its length. */
static int word(uint64_t number)
{
	uint64_t letters = number * 0x9e3779b97f4a7c15;
	int length = 3 + (letters >> 61);

	for (int i = 0; i < length; i++, letters /= 26)
		putchar('a' + letters % 26);
	return length;
}

/* Words from a vocabulary of a million, with log-uniform (Zipf) frequencies. */
static void text(int64_t bytes)
{
	while (bytes > 0) {
		bytes -= word(1 + below(2UL << below(20))) + 1;
		putchar(below(12) ? ' ' : '\n');
	}
}

/* Pairs of words, one on each line, of which such a text holds few. */
static void names(uint64_t count)
{
	while (count--) {
		word(1 + below(1 << 20));
		putchar(' ');
		word(1 + below(1 << 20));
		putchar('\n');
	}
}

/* JavaScript functions that call earlier ones. */
static void js(uint64_t functions)
{
	for (uint64_t i = 1; i <= functions; i++) {
		printf("function f%lu(list, options) {\n  let total = %lu;\n", i, below(100));
		for (int statement = 0; statement < 3; statement++) {
			printf("  if (options.key%lu > total) ", below(1000));
			printf("total += f%lu(list.map(x => x * 2), {depth: total});\n", 1 + below(i));
		}
		puts("  return total;\n}");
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
	else if (!strcmp(kind, "reads"))
		reads(n);
	else if (!strcmp(kind, "names"))
		names(n);
	else if (!strcmp(kind, "js"))
		js(n);
	else
		return fputs("usage: generate svm|sat|dna|reads|text|names|js N\n", stderr), 2;
	return fflush(stdout) != 0;
}
