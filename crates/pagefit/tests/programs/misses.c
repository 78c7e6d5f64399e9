/* Programs that wait for a table of 256 MiB, in ways that a sampler could overlook. */
#include "common.h"
#include <fcntl.h>

#define SIZE (256 * MIB)

static char *table;
static double end;

static void *request(void *reads)
{
	static uint64_t seed;
	uint64_t x = seed;

	for (long i = (long)reads; i--;)
		x = x * 6364136223846793005 + 1 + read_byte(table + (x >> 32) % SIZE);
	seed = x;
	return NULL;
}

/* requests READS: one thread after another, each of which makes that many reads. */
static void requests(char **reads)
{
	pthread_t thread;

	table = scattered(SIZE);
	for (end = seconds() + 2.5; seconds() < end; pthread_join(thread, NULL))
		expect(!pthread_create(&thread, NULL, request, (void *)atol(reads[0])));
}

static void *work(void *unused)
{
	while (seconds() < end)
		request((void *)10000);
	return NULL;
}

/* crowd THREADS: they all read at once. */
static void crowd(char **threads)
{
	pthread_t thread;

	table = scattered(SIZE);
	end = seconds() + 3;
	for (int i = atoi(threads[0]); i--;)
		expect(!pthread_create(&thread, NULL, work, NULL));
	pthread_join(thread, NULL);
}

/* The load overwrites its own address, which was computed before a jump. An argument says to wait for huge pages. */
static void overwritten(char **waits)
{
	uint64_t x = 1, value;
	char *base = scattered(SIZE);

	for (end = seconds() + (waits[0] ? DEADLINE : 2); waits[0] ? huge(base, SIZE) < SIZE : seconds() < end;) {
		expect(!waits[0] || seconds() < end);
		for (int i = 0; i < 100000; i++) {
			value = (uintptr_t)base + (x >> 32 & (SIZE - 8));
#ifdef __x86_64__
			__asm__ volatile("jmp 1f; 1: mov (%0), %0" : "+r"(value));
#else
			__asm__ volatile("b 1f; 1: ldr %0, [%0]" : "+r"(value));
#endif
			x = x * 6364136223846793005 + 1 + value;
		}
	}
}

/* file NAME: the table is a file. */
static void file(char **name)
{
	int fd = open(name[0], O_RDWR | O_CREAT, 0600);
	static char page[PAGE] = { 1 };

	for (size_t at = 0; at < SIZE; at += PAGE)
		expect(write(fd, page, PAGE) == PAGE);
	table = mmap(NULL, SIZE, PROT_READ, MAP_SHARED | MAP_POPULATE, fd, 0);
	end = seconds() + 2;
	work(NULL);
}

int main(int argc, char **argv)
{
	static const struct scenario scenarios[] = {
		{ "requests", requests }, { "crowd", crowd }, { "overwritten", overwritten },
		{ "file", file }, { NULL },
	};

	return run_scenario(scenarios, argv);
}
