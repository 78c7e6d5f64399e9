/* Memory that a huge page would harm. Each has other memory beside it that must be tuned. */
#include "common.h"
#include <fcntl.h>
#include <linux/io_uring.h>
#include <linux/userfaultfd.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#define SIZE (32 * MIB)
#define GUARD_INSTALL 102
#define EXCEPT_ADVISED 2

/* In no order that pagefit could follow. */
static void touch(char *p, size_t size)
{
	for (size_t i = 0; i < size / PAGE; i++)
		p[i * 7919 % (size / PAGE) * PAGE] = 1;
}

/* Reads `p` until a table that is made after it, and is less hot, has been tuned. */
static void read_until_judged(const char *p, size_t size)
{
	char *later;

	read_for(p, size, 0.3);
	later = scattered(SIZE);
	for (double end = seconds() + DEADLINE; huge(later, SIZE) < SIZE;) {
		expect(seconds() < end);
		read_randomly(p, size, 400000);
		read_randomly(later, SIZE, 100000);
	}
}

/* Gives a little memory up with MADV_FREE in one table after another, as an allocator would. */
static void lazy(char **unused)
{
	for (int round = 0; round < 4; round++) {
		char *p = reserve(SIZE);

		/* The advice comes while the table is still too small to be of interest. */
		touch(p + SIZE - BLOCK, BLOCK / 2);
		expect(!madvise(p + SIZE - BLOCK, 64 * PAGE, MADV_FREE));
		touch(p + SIZE - BLOCK / 2, BLOCK / 2);
		touch(p, SIZE - BLOCK);
		read_until_judged(p, SIZE);
		expect(smaps(p, SIZE, "LazyFree:") >= 32 * PAGE);
		munmap(p, SIZE);
	}
}

static void *use_stack(void *stack)
{
	touch(stack + PAGE, SIZE - BLOCK);
	read_until_judged(stack + PAGE, SIZE - BLOCK);
	expect(!huge(stack, SIZE));
	return NULL;
}

/* A thread's stack as glibc 2.42 makes it: one mapping, whose lowest page is a guard marker. */
static void guarded(char **unused)
{
	char *p = reserve(SIZE);
	pthread_attr_t attributes;
	pthread_t thread;

	if (madvise(p, PAGE, GUARD_INSTALL))
		exit(UNSUPPORTED);
	pthread_attr_init(&attributes);
	pthread_attr_setstack(&attributes, p, SIZE);
	expect(!pthread_create(&thread, &attributes, use_stack, p));
	pthread_join(thread, NULL);
}

static void exempt(char **unused)
{
	char *p;

	if (prctl(PR_SET_THP_DISABLE, 1, EXCEPT_ADVISED, 0, 0))
		exit(UNSUPPORTED);
	p = reserve(SIZE);
	memset(p, 1, SIZE);
	read_for(p, SIZE, 1.5);
	expect(!huge(p, SIZE));
}

/* Fills its own pages in order, but for one in each block. No fault may ask for another. */
static void userfaultfd(char **unused)
{
	int handler = syscall(SYS_userfaultfd, O_NONBLOCK | UFFD_USER_MODE_ONLY);
	char *p = reserve(2 * SIZE), *source = reserve(BLOCK);
	struct uffdio_api api = { .api = UFFD_API };
	struct uffdio_register range = { { (uintptr_t)p, 2 * SIZE }, UFFDIO_REGISTER_MODE_MISSING };
	struct uffd_msg fault;

	if (handler < 0 || ioctl(handler, UFFDIO_API, &api) || ioctl(handler, UFFDIO_REGISTER, &range))
		exit(UNSUPPORTED);
	for (size_t at = 0; at < 2 * SIZE; at += BLOCK) {
		struct uffdio_copy copy = { (uintptr_t)p + at, (uintptr_t)source, BLOCK - PAGE };

		expect(!ioctl(handler, UFFDIO_COPY, &copy));
	}
	source = scattered(SIZE);
	for (double end = seconds() + DEADLINE, least = seconds() + 1;
	     huge(source, SIZE) < SIZE || seconds() < least;) {
		expect(seconds() < end);
		for (size_t at = 0; at < 2 * SIZE; at += BLOCK)
			read_randomly(p + at * 7 % (2 * SIZE), BLOCK - PAGE, 10000);
		read_randomly(source, SIZE, 100000);
	}
	expect(read(handler, &fault, sizeof(fault)) < 0 && !huge(p, 2 * SIZE));
}

/* Has a thread that polls for io_uring, which always runs and can never be paused. */
static void polling(char **unused)
{
	struct io_uring_params params = { .flags = IORING_SETUP_SQPOLL, .sq_thread_idle = 60000 };
	int ring = syscall(SYS_io_uring_setup, 8, &params);
	char *p = scattered(SIZE);

	if (ring < 0)
		exit(UNSUPPORTED);
	syscall(SYS_io_uring_enter, ring, 0, 0, IORING_ENTER_SQ_WAKEUP, NULL, 0);
	read_until_huge(p, SIZE, SIZE);
}

static void run_on(int cpu)
{
	cpu_set_t set;

	CPU_ZERO(&set);
	CPU_SET(cpu, &set);
	expect(!sched_setaffinity(0, sizeof(set), &set));
}

static size_t on_first_node(const char *mapping)
{
	FILE *file = fopen("/proc/self/numa_maps", "r");
	char line[512], *count;

	while (fgets(line, sizeof(line), file) && strtoul(line, NULL, 16) != (uintptr_t)mapping)
		continue;
	count = strstr(line, " N0=");
	return count ? atol(count + 4) * PAGE : 0;
}

/*
 * nodes STRIDE_KIB HUGE: touches its table in order, from CPUs 0 and 1 by turns, and waits until
 * HUGE percent of it is huge. Prints the percentage that is on node 0, and the percentage that is huge.
 */
static void nodes(char **arguments)
{
	size_t size = 2 * SIZE, stride = atol(arguments[0]) << 10;
	char *p = reserve(size);

	for (size_t at = 0; at < size; at += PAGE) {
		if (at % stride == 0)
			run_on(at / stride % 2);
		if (at % (BLOCK / 4) == 0)
			usleep(5000);
		p[at] = 1;
	}
	for (double end = seconds() + DEADLINE; 100 * huge(p, size) / size < atol(arguments[1]);)
		expect(seconds() < end && !usleep(100000));
	/* Any more would have come by now. */
	usleep(500000);
	printf("%zu %zu\n", 100 * on_first_node(p) / size, 100 * huge(p, size) / size);
}

int main(int argc, char **argv)
{
	static const struct scenario scenarios[] = {
		{ "lazy", lazy }, { "guarded", guarded }, { "exempt", exempt },
		{ "userfaultfd", userfaultfd }, { "polling", polling }, { "nodes", nodes }, { NULL },
	};

	return run_scenario(scenarios, argv);
}
