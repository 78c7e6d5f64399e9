/*
 * Servers for attach to find running. Each prints its pid when it is ready, checks its memory all
 * the while, and ends with 0 at SIGTERM.
 */
#include "common.h"
#include <fcntl.h>
#include <poll.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <sys/prctl.h>

#define SIZE (64 * MIB)
#define STRIDE 7919

static volatile sig_atomic_t ending, forking;

static void take(int signal)
{
	ending |= signal == SIGTERM;
	forking ^= signal == SIGUSR1;
}

static void ready(void)
{
	printf("%d\n", getpid());
	fclose(stdout);
}

/* Links every page of a range into one ring, in an order that no sweep has. */
static char *linked(char *p, size_t size)
{
	for (size_t i = 0, pages = size / PAGE; i < pages; i++)
		*(char **)(p + i * STRIDE % pages * PAGE) = p + (i + 1) * STRIDE % pages * PAGE;
	return p;
}

/* Goes round the ring. QEMU takes interrupts only at a loop's head, so that is where the load is. */
__attribute__((noinline)) void follow_ring(char *p, size_t size)
{
	char *at = p;

	for (size_t left = 16 * size / PAGE; left; left--) {
		at = *(char *volatile *)at;
		/* This keeps the count behind the load. */
		__asm__ volatile("" : "+r"(left) : "r"(at));
	}
	expect(at == p);
}

static pid_t start(void (*work)(char *), char *p)
{
	pid_t child = fork();

	if (!child) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
		close(1);
		work(p);
		_exit(0);
	}
	return child;
}

static void finish(pid_t child)
{
	int status;

	expect(!kill(child, SIGTERM) && waitpid(child, &status, 0) == child && !status);
}

static void rest(char *unused)
{
	while (!ending)
		usleep(10000);
}

/* Each SIGUSR1 starts or ends a child that only shares the memory. */
static void serve(char *p)
{
	pid_t child = 0;

	while (!ending) {
		follow_ring(p, SIZE);
		if (forking && !child) {
			child = start(rest, p);
		} else if (!forking && child) {
			finish(child);
			child = 0;
		}
	}
}

static void save_range(const char *file, char *p)
{
	FILE *out = fopen(file, "w");

	expect(out && fprintf(out, "%p-%p\n", p, p + SIZE) && !fclose(out));
}

/* Half of its memory is hot. It prints that half's range to the file that is named, if any. */
static void private(char **file)
{
	char *cold = scattered(SIZE), *p = linked(reserve(SIZE), SIZE);

	if (file[0])
		save_range(file[0], p);
	ready();
	serve(p);
	expect(!huge(cold, SIZE));
}

/* For THP "always": one page in each 64 of its arena is used. */
static void sparse(char **unused)
{
	char *p = reserve(SIZE);
	sem_t never;

	for (size_t at = 0; at < SIZE; at += 64 * PAGE)
		p[at] = 1;
	ready();
	/* On arm64, a thread that waits in any other way is never paused. */
	sem_init(&never, 0, 0);
	sem_wait(&never);
}

/* At SIGUSR1 it gives back all but a page of each block, and goes on reading those. */
static void shrinking(char **unused)
{
	char *p = linked(reserve(SIZE), SIZE), *bait = reserve_plain(BLOCK);

	/* khugepaged passes over a process that has never touched a mapping for it. */
	expect(!madvise(bait, BLOCK, MADV_HUGEPAGE));
	*(volatile char *)bait = 1;
	expect(!madvise(bait, BLOCK, MADV_DONTNEED));
	ready();
	while (!forking)
		follow_ring(p, SIZE);
	forking = 0;
	for (size_t at = 0; at < SIZE; at += BLOCK) {
		expect(!madvise(p + at + PAGE, BLOCK - PAGE, MADV_DONTNEED));
		*(char **)(p + at) = p + (at + 7 * BLOCK) % SIZE;
	}
	serve(p);
}

/* The last 64 KiB of each block is never touched. The memory is its own, or the file that is named. */
static void gappy(char **file)
{
	char *p = reserve(SIZE);
	int fd = file[0] ? open(file[0], O_RDWR | O_CREAT | O_EXCL, 0600) : -1;

	if (file[0]) {
		expect(fd >= 0 && !unlink(file[0]) && !ftruncate(fd, SIZE));
		expect(mmap(p, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == p);
	}
	for (size_t at = 0; at < SIZE; at += BLOCK)
		memset(p + at, 1, BLOCK - 16 * PAGE);
	save_range("hints", p);
	ready();
	while (!ending) {
		expect(!forking || !madvise(p, SIZE, MADV_HUGEPAGE));
		usleep(10000);
	}
}

static void serve_own_memory(char *unused)
{
	serve(linked(reserve(SIZE), SIZE));
}

/* The work is done by a child, which starts only at SIGUSR1. */
static void parent(char **unused)
{
	pid_t child;

	ready();
	while (!forking)
		usleep(10000);
	forking = 0;
	child = start(serve_own_memory, NULL);
	rest(NULL);
	finish(child);
}

static void serve_as_another(char *unused)
{
	expect(!setuid(1001) && !prctl(PR_SET_PDEATHSIG, SIGKILL));
	serve_own_memory(NULL);
}

static void serve_until_told(void)
{
	char *p = linked(reserve(SIZE), SIZE);

	ready();
	while (!forking)
		follow_ring(p, SIZE);
	forking = 0;
}

/* At SIGUSR1 it leaves the work to a child of another user. */
static void switching(char **unused)
{
	serve_until_told();
	start(serve_as_another, NULL);
	rest(NULL);
}

/* At SIGUSR1 it becomes the copy of itself that is named. */
static void becoming(char **copy)
{
	serve_until_told();
	execl(copy[0], copy[0], "private", NULL);
}

/* At SIGUSR1 it goes on as another user, in new memory. */
static void dropping(char **unused)
{
	serve_until_told();
	serve_as_another(NULL);
}

static void idle_for(double time)
{
	for (double end = seconds() + time; seconds() < end;)
		for (int i = 0; i < 1000; i++)
			__asm__ volatile("");
}

/* Its load rises once most of its pages are huge: it waits for memory half of its time, not a quarter. */
static void busier(char **unused)
{
	char *p = linked(reserve(SIZE), SIZE);

	ready();
	while (!ending) {
		double began = seconds();

		follow_ring(p, SIZE);
		idle_for((seconds() - began) * (huge(p, SIZE) > SIZE / 2 ? 1 : 3));
	}
}

/* Enough hot memory that an eighth of it is beyond the reach of any TLB. */
static void large(char **unused)
{
	size_t pages = 8 * SIZE / PAGE;
	char *p = reserve(8 * SIZE), *at = p;

	/* The links lie in all the cache's sets. */
	for (size_t i = 0; i < pages; i++)
		*(char **)(p + i * STRIDE % pages * PAGE + i % 64 * 64) =
			p + (i + 1) * STRIDE % pages * PAGE + (i + 1) % 64 * 64;
	ready();
	while (!ending)
		at = follow_links(at, 100000);
}

static void reader(char **unused)
{
	char *p = reserve(SIZE);

	expect(mmap(p, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == p);
	expect(!mprotect(linked(p, SIZE), SIZE, PROT_READ));
	ready();
	serve(p);
}

static void shared_file(char **file)
{
	char *p = reserve(SIZE);
	int fd = open(file[0], O_RDWR | O_CREAT | O_EXCL, 0600);

	expect(fd >= 0 && !ftruncate(fd, SIZE));
	expect(mmap(p, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == p);
	linked(p, SIZE);
	ready();
	serve(p);
}

/* As PostgreSQL: an idle parent, and workers in its shared memory. An argument misaligns that. */
static void shared(char **misaligned)
{
	char *p = reserve(SIZE + BLOCK) + (misaligned[0] ? PAGE : 0);
	pid_t workers[2];

	expect(mmap(p, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == p);
	linked(p, SIZE);
	expect(!madvise(p, SIZE, MADV_DONTNEED));
	for (int i = 0; i < 2; i++)
		workers[i] = start(serve, p);
	ready();
	rest(NULL);
	for (int i = 0; i < 2; i++)
		finish(workers[i]);
}

/*
 * Saves as Redis does: forks, and writes meanwhile. Only the written pages may be copied. It then
 * stops reading, and its torn huge pages must still be made whole, or the kernel would keep both.
 */
static void saver(char **unused)
{
	char *p = linked(reserve(SIZE), SIZE);
	pid_t child;

	ready();
	for (double end = seconds() + DEADLINE; huge(p, SIZE) < SIZE; follow_ring(p, SIZE))
		expect(seconds() < end);
	child = start(rest, p);
	for (size_t at = 0; at < SIZE; at += BLOCK)
		p[at + 64] = 1;
	for (double end = seconds() + 1.5; seconds() < end;)
		follow_ring(p, SIZE);
	expect(!huge(p, SIZE) && smaps(p, SIZE, "Private_Dirty:") <= SIZE / 64);
	for (double end = seconds() + 8; seconds() < end;)
		usleep(10000);
	finish(child);
	for (double end = seconds() + DEADLINE; huge(p, SIZE) < SIZE; usleep(10000))
		expect(seconds() < end);
	follow_ring(p, SIZE);
}

/* Saves at each SIGUSR1, until the next, and writes to every block meanwhile. */
static void writer(char **unused)
{
	char *p = linked(reserve(SIZE), SIZE);

	ready();
	for (; !ending; follow_ring(p, SIZE)) {
		if (forking) {
			pid_t child = start(rest, p);

			for (size_t at = 0; at < SIZE; at += BLOCK)
				p[at + 64]++;
			while (forking && !ending)
				usleep(10000);
			finish(child);
		}
	}
}

#define POOL 200

/* Each worker takes a turn at its own memory now and then. */
static void work_in_turns(char *unused)
{
	char *p = linked(reserve(SIZE / 4), SIZE / 4);

	for (; !ending; usleep(200000))
		follow_ring(p, SIZE / 4);
}

static void pool(char **unused)
{
	pid_t workers[POOL];

	for (int i = 0; i < POOL; i++)
		workers[i] = start(work_in_turns, NULL);
	ready();
	rest(NULL);
	for (int i = 0; i < POOL; i++)
		finish(workers[i]);
}

static sem_t asked, answered;

static void *ask(void *unused)
{
	for (;;) {
		sem_post(&asked);
		while (sem_wait(&answered))
			;
	}
	return NULL;
}

/* As a database's worker does, it sleeps between short requests. Half of its memory is hot. */
static void requests(char **file)
{
	char *cold = scattered(SIZE), *p = linked(reserve(SIZE), SIZE);
	pthread_t client;

	save_range(file[0], p);
	expect(cold && !sem_init(&asked, 0, 0) && !sem_init(&answered, 0, 0));
	expect(!pthread_create(&client, NULL, ask, NULL));
	ready();
	while (!ending) {
		if (sem_wait(&asked))
			continue;
		for (int i = 0; i < 400; i++)
			p = *(char *volatile *)p;
		sem_post(&answered);
	}
}

#define WORKERS 3
#define SHARE (8 * MIB)

static atomic_long caught;
static atomic_bool quitting;

static void count(int signal)
{
	caught++;
}

/* Rewrites its memory from a seed and checks it, freeing some so that there is always work. */
static void *work(void *unused)
{
	uint64_t *p = (uint64_t *)reserve(SHARE), words = SHARE / 8;
	struct timespec brief = { .tv_nsec = 100000 }, left;

	for (uint64_t seed = 1; !quitting; seed++) {
		double sum = 0;

		expect(!madvise(p + seed % 4 * BLOCK / 8, PAGE, MADV_DONTNEED));
		for (uint64_t i = 0; i < words; i += 64)
			p[i * STRIDE % words] = i * seed;
		for (uint64_t i = 0; i < words; i += 64, sum += 0.5)
			expect(p[i * STRIDE % words] == i * seed);
		expect(sum == words / 128);
		for (left = brief; nanosleep(&left, &left);)
			expect(errno == EINTR);
	}
	return NULL;
}

/* Threads that check themselves under a rain of signals, none of which may be lost. */
static void busy(char **unused)
{
	pthread_t threads[WORKERS];
	sigset_t rain;
	long sent = 0;

	signal(SIGRTMIN, count);
	for (int i = 0; i < WORKERS; i++)
		expect(!pthread_create(&threads[i], NULL, work, NULL));
	sigemptyset(&rain);
	sigaddset(&rain, SIGRTMIN);
	pthread_sigmask(SIG_BLOCK, &rain, NULL);
	ready();
	while (!ending) {
		sent += !pthread_kill(threads[sent % WORKERS], SIGRTMIN);
		sent += !sigqueue(getpid(), SIGRTMIN, (union sigval){});
		/* Only SIGTERM may end this early. */
		expect(!poll(NULL, 0, 1) || ending);
	}
	for (double end = seconds() + DEADLINE; caught != sent; usleep(1000))
		expect(seconds() < end);
	quitting = 1;
	for (int i = 0; i < WORKERS; i++)
		pthread_join(threads[i], NULL);
}

int main(int argc, char **argv)
{
	static const struct scenario scenarios[] = {
		{ "private", private }, { "parent", parent }, { "shared", shared },
		{ "saver", saver }, { "busy", busy }, { "sparse", sparse },
		{ "shrinking", shrinking }, { "gappy", gappy }, { "requests", requests },
		{ "switching", switching }, { "becoming", becoming }, { "reader", reader },
		{ "dropping", dropping }, { "busier", busier }, { "large", large },
		{ "writer", writer }, { "pool", pool }, { "shared-file", shared_file },
		{ NULL },
	};

	/* It must not outlive a test that fails. */
	alarm(900);
	prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
	signal(SIGTERM, take);
	signal(SIGUSR1, take);
	return run_scenario(scenarios, argv);
}
