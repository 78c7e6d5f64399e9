/*
 * Preloaded library that gives one process what THP "always" gives a machine, with a
 * khugepaged that never lags. It shares no code with pagefit, whose yardstick it is.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif
#define HUGE (2UL << 20)

void *mmap(void *at, size_t len, int prot, int flags, int fd, off_t off)
{
	void *p = (void *)syscall(SYS_mmap, at, len, prot, flags, fd, off);

	if (p != MAP_FAILED && (flags & MAP_ANONYMOUS) && !(flags & MAP_STACK))
		madvise(p, len, MADV_HUGEPAGE);
	return p;
}

void *mmap64(void *at, size_t len, int prot, int flags, int fd, off64_t off)
	__attribute__((alias("mmap")));

/* Catches what the hook cannot: .bss, brk, and blocks first touched while half mapped. */
static void sweep(void)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	char line[512];

	while (maps && fgets(line, sizeof(line), maps)) {
		unsigned long start, end, inode;
		char perms[5];

		if (sscanf(line, "%lx-%lx %4s %*x %*s %lu", &start, &end, perms, &inode) != 4 ||
		    inode || strcmp(perms, "rw-p") || end - start < HUGE || strstr(line, "[stack]"))
			continue;
		madvise((void *)start, end - start, MADV_HUGEPAGE);
		for (start = (start + HUGE - 1) & -HUGE; start + HUGE <= end; start += HUGE)
			madvise((void *)start, HUGE, MADV_COLLAPSE);
	}
	if (maps)
		fclose(maps);
}

static void *sweeper(void *unused)
{
	for (;;) {
		sweep();
		usleep(100000);
	}
	return unused;
}

__attribute__((constructor)) static void start(void)
{
	sigset_t all, old;
	pthread_t thread;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &old);
	pthread_create(&thread, NULL, sweeper, NULL);
	pthread_sigmask(SIG_SETMASK, &old, NULL);
}
