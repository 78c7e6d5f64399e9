/* Spends its time in the C library: formats numbers, sorts them as text, and parses them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT 500000
#define WIDTH 32

int main(void)
{
	char (*texts)[WIDTH] = malloc(COUNT * WIDTH);
	double sum = 0;

	for (int round = 0; round < 4; round++) {
		for (int i = 0; i < COUNT; i++)
			snprintf(texts[i], WIDTH, "%.9g", (double)rand() / (i + 1));
		qsort(texts, COUNT, WIDTH, (int (*)(const void *, const void *))strcmp);
		for (int i = 0; i < COUNT; i++)
			sum += strtod(texts[i], NULL);
	}
	printf("%g\n", sum);
	return 0;
}
