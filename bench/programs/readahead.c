/* Preloaded library that has the kernel read each large mapped file in huge pages. */
#define _GNU_SOURCE
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

void *mmap(void *at, size_t len, int prot, int flags, int fd, off_t off)
{
	void *p = (void *)syscall(SYS_mmap, at, len, prot, flags, fd, off);

	if (p != MAP_FAILED && fd >= 0 && prot == PROT_READ && len >= 32 << 20)
		madvise(p, len, MADV_HUGEPAGE);
	return p;
}

void *mmap64(void *at, size_t len, int prot, int flags, int fd, off64_t off)
	__attribute__((alias("mmap")));
