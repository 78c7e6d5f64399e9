/* Preloaded library that replaces each large read-only mapping of a file with a copy in anonymous huge pages. */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define HUGE (2UL << 20)

void *mmap(void *at, size_t len, int prot, int flags, int fd, off_t off)
{
	struct stat file;
	ssize_t count = 0;
	char *p;

	if (at || fd < 0 || prot != PROT_READ || len < 16 * HUGE || fstat(fd, &file))
		return (void *)syscall(SYS_mmap, at, len, prot, flags, fd, off);
	p = (void *)syscall(SYS_mmap, NULL, len + HUGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (p == MAP_FAILED)
		abort();
	p = (char *)(((uintptr_t)p + HUGE - 1) & -HUGE);
	madvise(p, len, MADV_HUGEPAGE);
	for (size_t done = 0; done < len && off + (off_t)done < file.st_size; done += count)
		if ((count = pread(fd, p + done, len - done, off + done)) <= 0)
			abort();
	return p;
}

void *mmap64(void *at, size_t len, int prot, int flags, int fd, off64_t off)
	__attribute__((alias("mmap")));
