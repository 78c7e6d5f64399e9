// SPDX-License-Identifier: MIT OR Apache-2.0
/* 5 MiB of code that runs from end to end. It prints its backtrace's names, and then its maps. */
#include <execinfo.h>
#include <stdio.h>

#ifdef __aarch64__
#define NOPS "0xd503201f"
#else
#define NOPS "0x90909090"
#endif

static const char constants[3 << 20] = { [2 << 20] = 40 };
static __thread volatile int place = 2 << 20;
int variable = 2;

__attribute__((noinline)) int far_end(void)
{
	void *frames[2];

	__asm__ volatile(".fill 5 << 18, 4, " NOPS ::: "memory");
	backtrace_symbols_fd(frames, backtrace(frames, 2), 1);
	return constants[place] + variable;
}

int main(void)
{
	FILE *maps = fopen("/proc/self/maps", "r");

	printf("answer %d\n", far_end());
	for (int letter; (letter = fgetc(maps)) != EOF;)
		putchar(letter);
	return 0;
}
