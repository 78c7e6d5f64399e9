/*
 * A preloaded library that gives one process what THP "always" gives a machine, with a khugepaged
 * that never lags. It shares no code with pagefit's tuner, whose yardstick it is.
 *
 * It is linked against no C library, and calls only functions that glibc and musl have always
 * had under these names. So one build loads into any dynamic program.
 */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif
/* Before glibc 2.34, only a program with threads has it. */
#pragma weak pthread_create

/* A page table of 8-byte entries fills one page. */
#define HUGE ((unsigned long)getpagesize() * (getpagesize() / 8))

void *mmap(void *at, size_t len, int prot, int flags, int fd, off_t off)
{
	void *p = (void *)syscall(SYS_mmap, at, len, prot, flags, fd, off);

	if (p != MAP_FAILED && (flags & MAP_ANONYMOUS) && !(flags & MAP_STACK))
		madvise(p, len, MADV_HUGEPAGE);
	return p;
}

void *mmap64(void *at, size_t len, int prot, int flags, int fd, off_t off)
{
	return mmap(at, len, prot, flags, fd, off);
}

/* Catches what the hook cannot: .bss, brk, and blocks that were first touched while half mapped. */
static void sweep(void)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	char line[4352], *rest;

	while (maps && fgets(line, sizeof(line), maps)) {
		unsigned long start = strtoul(line, &rest, 16), end = strtoul(rest + 1, &rest, 16);

		if (end - start < HUGE || !strstr(rest, " rw-p 00000000 00:00 0") ||
		    strstr(rest, "[stack]"))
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
	sigprocmask(SIG_SETMASK, &all, &old);
	if (pthread_create)
		pthread_create(&thread, NULL, sweeper, NULL);
	sigprocmask(SIG_SETMASK, &old, NULL);
}
