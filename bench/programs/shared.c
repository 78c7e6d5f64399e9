/*
 * Preloaded library that puts one process's shared memory on a huge page's boundary, as
 * shmem_enabled=advise does for a whole machine. With SHARED_HUGE set, it is all huge as well.
 */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif
#define HUGE (2UL << 20)
#define SHARED (MAP_SHARED | MAP_ANONYMOUS)

void *mmap(void *at, size_t len, int prot, int flags, int fd, off_t off)
{
	char *p;

	if (at || (flags & (SHARED | MAP_HUGETLB)) != SHARED)
		return (void *)syscall(SYS_mmap, at, len, prot, flags, fd, off);
	p = (void *)syscall(SYS_mmap, NULL, len + HUGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	p = (void *)syscall(SYS_mmap, ((uintptr_t)p + HUGE - 1) & -HUGE, len, prot, flags | MAP_FIXED, fd, off);
	for (size_t i = 0; getenv("SHARED_HUGE") && i + HUGE <= len; i += HUGE) {
		p[i] = 0;
		madvise(p + i, HUGE, MADV_COLLAPSE);
	}
	return p;
}

void *mmap64(void *at, size_t len, int prot, int flags, int fd, off64_t off)
	__attribute__((alias("mmap")));
