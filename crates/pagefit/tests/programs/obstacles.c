/* Programs whose mappings, threads or settings are in the way. Each checks what was tuned and what was left. */
#include "memory.h"
#include <sys/prctl.h>
#include <sys/ptrace.h>

static void *hot_thread(void *unused)
{
	hot(NULL);
	exit(0);
}

static void main_exits(char **unused)
{
	pthread_t thread;

	prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
	expect(!pthread_create(&thread, NULL, hot_thread, NULL));
	pthread_exit(NULL);
}

/* Puts a guard under a buffer, as under a stack. */
static char *above_a_guard(size_t size)
{
	char *p = reserve(size + 2 * BLOCK) + BLOCK;

	/* glibc's arenas are told by this alignment. */
	p += (uintptr_t)p % (64 * MIB) ? 0 : BLOCK;
	expect(!mprotect(p - PAGE, PAGE, PROT_NONE));
	return p;
}

static void guarded(char **unused)
{
	char *p = link_pages(above_a_guard(SIZE), SIZE);

	read_until_huge(p, SIZE, SIZE);
}

static void read_only(char **unused)
{
	char *p = scattered(SIZE), *probe = scattered(BLOCK);

	expect(!mprotect(p, SIZE, PROT_READ) && !mprotect(probe, BLOCK, PROT_READ));
	if (madvise(probe, BLOCK, COLLAPSE))
		exit(UNSUPPORTED);
	read_until_huge(p, SIZE, SIZE);
}

/* A child borrows its address space for a while. */
static void vforks(char **unused)
{
	char *p = scattered(SIZE);

	if (!vfork())
		_exit(usleep(400000));
	read_until_huge(p, SIZE, SIZE);
}

static void shared(char **unused)
{
	char *p = scattered(SIZE);
	pid_t child = fork();

	if (!child)
		pause();
	read_for(p, SIZE, 1.5);
	expect(!huge(p, SIZE));
	kill(child, SIGKILL);
	wait(NULL);
	read_until_huge(p, SIZE, SIZE);
}

/* It has not written its table since a fork, whose child has ended. */
static void after_fork(char **unused)
{
	char *p;

	/* Nothing can be collapsed until then. */
	expect(!prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0));
	p = scattered(SIZE);
	if (!fork())
		_exit(0);
	wait(NULL);
	expect(!prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0));
	read_until_huge(p, SIZE, SIZE);
}

static void *idle(void *unused)
{
	pause();
	return NULL;
}

static void *use_stack(void *unused)
{
	char *p = scattered(SIZE), array[24 * MIB];

	memset(array, 1, sizeof(array));
	read_for(array, sizeof(array), 1);
	read_until_huge(p, SIZE, SIZE);
	expect(!huge(array, sizeof(array)));
	return NULL;
}

static void add_idle_threads(int count)
{
	for (pthread_t thread; count--;)
		expect(!pthread_create(&thread, NULL, idle, NULL));
}

static void threads(char **unused)
{
	char *stack = reserve(32 * MIB + BLOCK) + BLOCK;
	pthread_attr_t attributes;
	pthread_t thread;

	add_idle_threads(1000);
	pthread_attr_init(&attributes);
	/* Since Linux 6.7 the kernel itself would refuse huge pages to a stack that libc had made. */
	expect(!mprotect(stack - PAGE, PAGE, PROT_NONE));
	pthread_attr_setstack(&attributes, stack, 32 * MIB);
	expect(!pthread_create(&thread, &attributes, use_stack, NULL));
	add_idle_threads(1000);
	pthread_join(thread, NULL);
}

static void opt_out_range(char **unused)
{
	char *declined = scattered(SIZE);

	madvise(declined, SIZE, MADV_NOHUGEPAGE);
	read_until_judged(declined);
	expect(!huge(declined, SIZE) && smaps(declined, SIZE, " nh"));
}

static void opt_out(char **unused)
{
	prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
	untouched(unused);
}

static void undumpable(char **unused)
{
	char *p;

	prctl(PR_SET_DUMPABLE, 0, 0, 0, 0);
	p = scattered(SIZE);
	read_for(p, SIZE, 0.5);
}

static void debugged(char **unused)
{
	int status;

	if (!fork()) {
		expect(!ptrace(PTRACE_TRACEME, 0, 0, 0));
		untouched(unused);
		exit(0);
	}
	expect(wait(&status) > 0 && status == 0);
}

/* Half of one mapping is hot, among 60,000 others and four terabytes of address space. */
static void vast(char **unused)
{
	char *many = reserve(60000 * PAGE), *p = scattered(2 * SIZE);

	reserve_plain(4UL << 40)[0] = 1;
	for (size_t i = 0; i < 60000; i += 2)
		expect(!mprotect(many + i * PAGE, PAGE, PROT_READ));
	read_until_huge(p, SIZE, SIZE);
	/* This fails if the mapping has been split. */
	expect(mremap(p, 2 * SIZE, 4 * SIZE, MREMAP_MAYMOVE) != MAP_FAILED);
}

int main(int argc, char **argv)
{
	static const struct scenario scenarios[] = {
		{ "main-exits", main_exits }, { "guarded", guarded }, { "read-only", read_only },
		{ "vforks", vforks }, { "shared", shared }, { "after-fork", after_fork },
		{ "threads", threads }, { "opt-out-range", opt_out_range }, { "opt-out", opt_out },
		{ "undumpable", undumpable }, { "debugged", debugged }, { "vast", vast },
		{ NULL },
	};

	return run_scenario(scenarios, argv);
}
