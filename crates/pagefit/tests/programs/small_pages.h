/*
 * Under THP "always" the kernel would make a test's memory huge, and leave pagefit nothing to show.
 * The tests then set SMALL_PAGES, and their programs start from small pages all the same.
 *
 * An opt-out, even a passing one, would not do, since pagefit respects it. Instead each block gets
 * an empty page table: the kernel takes a huge fault only where there is none. That also keeps
 * khugepaged away, which learns of a process at its first attempt at such a fault.
 */
#include <stdlib.h>
#include <sys/mman.h>

/* For fresh memory that starts on a block. It is left readable and writable. Returns 0 or -1. */
static inline int start_small(char *p, size_t size)
{
	const size_t page = 4096, block = 2 << 20;
	const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;

	for (size_t at = 0; getenv("SMALL_PAGES") && at < size; at += block) {
		/*
		 * For the moment this page is a mapping of its own, too small for a huge page. It is
		 * then replaced, and not advised away, because some tests forbid madvise().
		 */
		if (mprotect(p + at, page, PROT_READ) || *(volatile char *)(p + at) ||
		    mmap(p + at, page, PROT_NONE, flags, -1, 0) == MAP_FAILED)
			return -1;
	}
	return mprotect(p, size, PROT_READ | PROT_WRITE);
}
