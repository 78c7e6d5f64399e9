/* ceiling SCALE: calls functions at random all over 64 MiB of code, so nearly every call misses the TLB. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

/* One in each page, and each in another set of the caches. A bare return would retire before any timer saw it. */
#define COUNT 16384
#define STRIDE 4160
#define TEXT(number) #number
#define STRING(macro) TEXT(macro)

__asm__(".text; .balign 64; functions: .rept " STRING(COUNT) "; .rept 15; nop; .endr; ret\n"
	".balign 64; .skip " STRING(STRIDE) " - 64; .endr");
extern const char functions[] __attribute__((visibility("hidden")));

int main(int argc, char **argv)
{
	uint64_t x = 1;

	for (long calls = 20000000 * atol(argv[1]); calls > 0; calls--) {
		x = x * 6364136223846793005 + 1;
		((void (*)(void))(functions + (x >> 32) % COUNT * STRIDE))();
	}
	printf("%lu\n", x);
	return 0;
}
