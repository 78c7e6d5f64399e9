/*
 * Preloaded library that hides from pagefit the time that it spent frozen, so that it samples and
 * decides as it would in an unbroken run. FROZEN_TIME names a file with those nanoseconds.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static volatile int64_t *frozen;

int clock_gettime(clockid_t clock, struct timespec *time)
{
	static int (*real)(clockid_t, struct timespec *);
	int64_t before, now;

	if (!real)
		real = dlsym(RTLD_NEXT, "clock_gettime");
	if (!frozen || clock != CLOCK_MONOTONIC)
		return real(clock, time);
	do {
		before = *frozen;
		real(clock, time);
	} while (before != *frozen);
	now = time->tv_sec * 1000000000 + time->tv_nsec - before;
	*time = (struct timespec){ now / 1000000000, now % 1000000000 };
	return 0;
}

__attribute__((constructor)) static void start(void)
{
	int file;

	if (strcmp(program_invocation_short_name, "pagefit"))
		return;
	file = open(getenv("FROZEN_TIME"), O_RDONLY);
	frozen = mmap(NULL, sizeof(*frozen), PROT_READ, MAP_SHARED, file, 0);
	close(file);
}
