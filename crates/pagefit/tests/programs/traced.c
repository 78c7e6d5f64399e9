/* For `sim`: it leaves a sleeper behind, and reads four blocks that it makes huge only after their first touch. */
#include "common.h"

int main(void)
{
	volatile char *p = reserve(4 * BLOCK);

	expect(!system("sleep 600 >/dev/null 2>&1 & echo $! >sleeper"));
	for (size_t at = 0; at < 4 * BLOCK; at += PAGE)
		p[at] = 1;
	expect(!madvise((void *)p, 4 * BLOCK, COLLAPSE));
	for (size_t i = 0; i < 50000; i++)
		p[i * 7 * PAGE % (4 * BLOCK)];
	return 0;
}
