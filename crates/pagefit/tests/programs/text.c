// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * 5 MiB of code that runs from end to end. It prints its backtrace's names, and then its maps.
 * With a scenario, that comes first.
 */
#include "common.h"
#include <execinfo.h>
#include <linux/perf_event.h>
#include <sys/syscall.h>

#ifdef __aarch64__
#define NOPS "0xd503201f"
#define NOP 0xd503201f
#define RETURN 0xd65f03c0
#else
#define NOPS "0x90909090"
#define NOP 0x90909090
#define RETURN 0xc3c3c3c3
#endif

static const char constants[3 << 20] = { [2 << 20] = 40 };
static __thread volatile int place = 2 << 20;
int variable = 2;

__attribute__((noinline)) int far_end(int tells)
{
	void *frames[2];

	__asm__ volatile(".fill 5 << 18, 4, " NOPS ::: "memory");
	if (tells)
		backtrace_symbols_fd(frames, backtrace(frames, 2), 1);
	return constants[place] + variable;
}

static size_t huge_code(void)
{
	return smaps(far_end, 5 * MIB, "FilePmdMapped:");
}

/* Runs until so many MiB of the code are huge. The memory makes the process worth watching. */
static void until_huge(char **mib)
{
	scattered(16 * MIB);
	for (double end = seconds() + DEADLINE; huge_code() < atoi(*mib) * MIB;) {
		expect(seconds() < end);
		for (int i = 0; i < 10; i++)
			far_end(0);
	}
}

/* Touches the code once, and then draws no sample there. */
static void idle_until_huge(char **mib)
{
	scattered(16 * MIB);
	far_end(0);
	for (double end = seconds() + DEADLINE; huge_code() < atoi(*mib) * MIB; usleep(10000))
		expect(seconds() < end);
}

static void stays_small(char **unused)
{
	scattered(16 * MIB);
	/* On a busy machine, time by the clock may be too short to draw a sample. */
	while (clock() < 1.5 * CLOCKS_PER_SEC)
		for (int i = 0; i < 10; i++)
			far_end(0);
	expect(!huge_code());
}

/* The same, after a start-up that sleeps as often as a server does. */
static void starts_in_fits(char **unused)
{
	for (clock_t step = CLOCKS_PER_SEC / 10000; clock() < CLOCKS_PER_SEC / 10; usleep(1))
		for (clock_t end = clock() + step; clock() < end;)
			;
	stays_small(NULL);
}

static void brief(char **unused)
{
	scattered(16 * MIB);
	usleep(250000);
}

static void is_huge_at_once(char **mib)
{
	far_end(0);
	expect(huge_code() >= atoi(*mib) * MIB);
}

static void runs_huge(char **mib)
{
	is_huge_at_once(mib);
	for (double end = seconds() + 0.3; seconds() < end;)
		far_end(0);
}

/* Puts a uprobe on an instruction in the middle of its own huge code, and counts three hits. */
static void is_probed(char **mib)
{
	uintptr_t at = ((uintptr_t)far_end + 5 * MIB / 2) & -PAGE, start, end, offset;
	FILE *type = fopen("/sys/bus/event_source/devices/uprobe/type", "r");
	FILE *maps = fopen("/proc/self/maps", "r");
	struct perf_event_attr probe = { .size = sizeof(probe), .config1 = (uintptr_t)"/proc/self/exe" };
	uint64_t hits;
	int event;

	is_huge_at_once(mib);
	expect(fscanf(type, "%u", &probe.type) == 1);
	do
		expect(fscanf(maps, "%lx-%lx %*s %lx%*[^\n]", &start, &end, &offset) == 3);
	while (end <= at);
	probe.config2 = offset + at - start;
	event = syscall(SYS_perf_event_open, &probe, 0, -1, -1, 0);
	expect(event >= 0);
	for (int i = 0; i < 3; i++)
		expect(far_end(0) == 42);
	expect(read(event, &hits, sizeof(hits)) == sizeof(hits) && hits == 3);
}

/* Fails where the kernel or the file system cannot collapse code. */
static void collapse_itself(char **unused)
{
	far_end(0);
	expect(!madvise((void *)(((uintptr_t)far_end + BLOCK) & -BLOCK), BLOCK, 25));
}

/* As a compiler does at run time. The second half never runs. */
static void generated(char **unused)
{
	uint32_t *code = (uint32_t *)scattered(16 * MIB);

	expect(!mprotect(code, 16 * MIB, PROT_READ | PROT_WRITE | PROT_EXEC));
	for (size_t i = 0; i < 2 * BLOCK / sizeof(*code); i++)
		code[i] = NOP;
	code[2 * BLOCK / sizeof(*code) - 1] = RETURN;
	__builtin___clear_cache((char *)code, (char *)code + 2 * BLOCK);
	for (double end = seconds() + DEADLINE; huge(code, 16 * MIB) < 2 * BLOCK;) {
		expect(seconds() < end);
		for (int i = 0; i < 10; i++)
			((void (*)(void))code)();
	}
	expect(huge(code, 16 * MIB) == 2 * BLOCK);
}

int main(int argc, char **argv)
{
	static const struct scenario scenarios[] = {
		{ "until-huge", until_huge }, { "idle-until-huge", idle_until_huge },
		{ "stays-small", stays_small }, { "starts-in-fits", starts_in_fits },
		{ "is-huge-at-once", is_huge_at_once },
		{ "runs-huge", runs_huge }, { "is-probed", is_probed },
		{ "collapse-itself", collapse_itself }, { "generated", generated },
		{ "brief", brief }, { NULL },
	};
	FILE *maps = fopen("/proc/self/maps", "r");

	if (argv[1] && run_scenario(scenarios, argv))
		return 2;
	printf("answer %d\n", far_end(1));
	for (int letter; (letter = fgetc(maps)) != EOF;)
		putchar(letter);
	return 0;
}
