/* Programs that check what became of their memory under pagefit. */
#include "common.h"
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>

#define SIZE (64 * MIB)
#define KPF_THP 22

/* A core marks the samples of a page fault. QEMU does not, so there the kernel makes the first touches. */
static char *never_missed(size_t size)
{
#ifdef EMULATED
	char *p = reserve(size);

	for (size_t i = 0; i < size / PAGE; i++)
		expect(getcwd(p + i * 7919 % (size / PAGE) * PAGE, PAGE));
	return p;
#else
	return scattered(size);
#endif
}

static void compute(double duration)
{
	for (double end = seconds() + duration; seconds() < end;)
		continue;
}

/* Fills in order, slowly enough for a tuner on a busy machine. */
static void fill_slowly(char *p, size_t size)
{
	for (size_t at = 0; at < size; at += BLOCK / 2) {
		memset(p + at, 1, BLOCK / 2);
		compute(getenv("SLOW") ? 0.02 : 0.002);
	}
}

/*
 * For memory that must be refused. A fixed time may be too short for the tuner to reach it, so it
 * is read until a witness that is half as hot has been tuned.
 */
static void read_until_judged(const char *p)
{
	char *witness = scattered(SIZE / 2);

	read_for(p, SIZE, 1);
	for (double end = seconds() + DEADLINE; huge(witness, SIZE / 2) < SIZE / 2;) {
		expect(seconds() < end);
		read_randomly(p, SIZE, 400000);
		read_randomly(witness, SIZE / 2, 100000);
	}
}

static void hot(char **unused)
{
	char *cold = never_missed(SIZE), *p = scattered(SIZE);

	read_until_huge(p, SIZE, SIZE);
	expect(!huge(cold, SIZE));
}

/* gaps PAGES MIB: a cold table, and a hot one with so many pages in each block. It waits for so much to be huge. */
static void gaps(char **arguments)
{
	size_t used = atol(arguments[0]) * PAGE;
	char *p = reserve(SIZE);

	/* A block that is collapsed just before it is full stays charged a little, unlike in the model. */
	expect(!prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0));
	scattered(SIZE);
	for (size_t i = 0; i < SIZE / PAGE; i++)
		if (i * 7919 % (SIZE / PAGE) * PAGE % BLOCK < used)
			p[i * 7919 % (SIZE / PAGE) * PAGE] = 1;
	expect(!prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0));
	read_until_huge(p, SIZE, atol(arguments[1]) * MIB);
	read_for(p, SIZE, 1);
}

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

/* For runs that cannot be tuned, or must not be. */
static void untouched(char **unused)
{
	char *p = scattered(SIZE);

	read_for(p, SIZE, 1.5);
	expect(!huge(p, SIZE));
}

static void phases(char **unused)
{
	char *first = scattered(SIZE), *second = scattered(SIZE);

	read_until_huge(first, SIZE, SIZE);
	read_for(first, SIZE, 3);
	expect(!huge(second, SIZE));
	read_until_huge(second, SIZE, SIZE);
}

/* Run with --huge-budget 32M: the pages must go to the hot half, and then move with it. */
static void scarce(char **unused)
{
	char *first = scattered(SIZE / 2), *second = scattered(SIZE / 2);

	read_until_huge(second, SIZE / 2, SIZE / 2);
	expect(!huge(first, SIZE / 2));
	read_until_huge(first, SIZE / 2, SIZE / 2 - BLOCK);
	expect(huge(first, SIZE / 2) + huge(second, SIZE / 2) <= SIZE / 2);
}

/* Run with --huge-budget 48M, of which the program takes 32 MiB by itself. */
static void crowded(char **unused)
{
	char *own = scattered(SIZE / 2), *p;

	/* MADV_HUGEPAGE would bring khugepaged, which under THP "always" collapses the rest too. */
	expect(!madvise(own, SIZE / 2, COLLAPSE));
	settle();
	p = scattered(SIZE);
	settle();
	read_until_huge(p, SIZE, SIZE / 8);
	read_for(p, SIZE, 1.5);
	expect(huge(own, SIZE / 2) + huge(p, SIZE) <= 48 * MIB);
}

/* Never reads its memory, so only filling ahead can make it huge. */
static void fill(char **unused)
{
	char *p = reserve(4 * SIZE);

	settle();
	fill_slowly(p, 4 * SIZE);
	expect(huge(p, 4 * SIZE) >= SIZE);
}

/* The same in a program too small for 2% to pay for one block, which stops in the middle of an arena. */
static void small_fill(char **unused)
{
	char *p = reserve(16 * SIZE);
	size_t before;

	settle();
	before = peak();
	fill_slowly(p, SIZE);
	usleep(100000);
	expect(huge(p, SIZE) >= SIZE / 2);
	expect(peak() - before <= SIZE + 6.5 * MIB);
}

/* Holds dense memory that it never reads. */
static void unread(char **unused)
{
	scattered(SIZE);
	compute(getenv("SLOW") ? 3.5 : 0.7);
}

/* Dense runs between holes, which tempt a tuner to fill ahead into them. */
static void runs(char **unused)
{
	char *p = reserve(16 * SIZE);
	size_t before;

	settle();
	before = peak();
	for (size_t at = 0; at < 16 * SIZE; at += SIZE / 2)
		fill_slowly(p + at, SIZE / 4 - at % (5 * BLOCK));
	expect(huge(p, 16 * SIZE));
	/* The runs average 12 MiB. */
	expect(peak() - before < 32 * 12.2 * MIB * 1.02);
}

static void sparse(char **unused)
{
	char *p = reserve(8 * SIZE), *dense = scattered(SIZE);
	uint64_t x = 1;
	double alone = getenv("SLOW") ? 10 : 2;

	/* The arena stays hot to the end, so that only the budget keeps it small. */
	for (double start = seconds(); seconds() < start + alone || huge(dense, SIZE) < SIZE;) {
		expect(seconds() < start + DEADLINE);
		for (int i = 0; i < 500000; i++, x = x * 6364136223846793005 + 1)
			p[(x >> 32) % (8 * SIZE / (16 * PAGE)) * 16 * PAGE]++, after_access();
		if (seconds() > start + alone)
			read_randomly(dense, SIZE, 1000000);
	}
	expect(smaps(p, 8 * SIZE, "Rss:") <= SIZE / 2 + (SIZE + SIZE / 2) / 50);
}

static void freed(char **unused)
{
	char *p = scattered(SIZE);
	uint64_t x = 1;

	read_until_huge(p, SIZE, SIZE);
	for (size_t at = 0; at < SIZE; at += 2 * PAGE)
		madvise(p + at, PAGE, MADV_DONTNEED);
	for (double end = seconds() + 2; seconds() < end;)
		for (int i = 0; i < 100000; i++, x = x * 6364136223846793005 + 1)
			p[(x >> 32) % SIZE | PAGE]++, after_access();
	expect(smaps(p, SIZE, "Rss:") <= SIZE / 2 * 1.02 && !smaps(p, SIZE, " hg"));
}

/* Only root may ask. */
static int is_in_a_huge_page(const char *p)
{
	int map = open("/proc/self/pagemap", O_RDONLY), frames = open("/proc/kpageflags", O_RDONLY);
	uint64_t entry, flags = 1UL << KPF_THP;

	expect(pread(map, &entry, 8, (uintptr_t)p / PAGE * 8) == 8);
	/* It is absent for a moment while it is being split. */
	expect(!(entry >> 63) || pread(frames, &flags, 8, (entry & ((1UL << 55) - 1)) * 8) == 8);
	close(map);
	close(frames);
	return flags >> KPF_THP & 1;
}

/* Once it is huge and has read a line, it frees or unmaps 15 of each 16 pages. The kernel must get them. */
static void pieces(char **unmaps)
{
	char *p = scattered(SIZE);
	double end;

	read_until_huge(p, SIZE, SIZE);
	expect(is_in_a_huge_page(p) && write(1, "huge\n", 5) == 5);
	getchar();
	for (size_t at = 0; at < SIZE; at += 16 * PAGE)
		expect(unmaps[0] ? !munmap(p + at, 15 * PAGE) : !madvise(p + at, 15 * PAGE, MADV_DONTNEED));
	expect(write(1, "freed\n", 6) == 6);
	end = seconds() + DEADLINE;
	for (size_t at = 15 * PAGE; at < SIZE; at += BLOCK)
		while (is_in_a_huge_page(p + at))
			expect(seconds() < end && !usleep(10000));
}

/* Run with --budget 16M: no event may let the tuner forget what it has added, and add more. */
static void forgetful(char **unused)
{
	char *p = reserve(2 * SIZE);
	uint64_t x = 1;

	for (size_t at = 0; at < 2 * SIZE; at += 2 * PAGE)
		p[at + PAGE] = 1;
	for (int event = 0; event < 4; event++) {
		for (double end = seconds() + 1.2; seconds() < end;)
			for (int i = 0; i < 100000; i++, x = x * 6364136223846793005 + 1)
				p[(x >> 32) % (2 * SIZE) | PAGE] |= 1, after_access();
		expect(smaps(p, 2 * SIZE, "Rss:") <= SIZE + 16 * MIB && (event || huge(p, 2 * SIZE)));
		if (event == 0) {
			p = mremap(p, 2 * SIZE, 2 * SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, reserve(2 * SIZE));
		} else if (event == 1) {
			if (!fork())
				_exit(usleep(1500000));
			wait(NULL);
		} else {
			for (size_t at = 0; at < 2 * SIZE; at += BLOCK)
				madvise(p + at, 32 * PAGE, MADV_DONTNEED);
		}
	}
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

/* Run with --budget 8M: half-empty tables, each of which loses its permissions after use. */
static void sealed(char **unused)
{
	char *tables[3];
	uint64_t x = 1;

	for (int table = 0; table < 3; table++) {
		char *p = tables[table] = reserve(SIZE / 2);
		size_t added = 0;

		for (double start = seconds(); seconds() < start + 1 || (!table && !huge(p, SIZE / 2));) {
			expect(seconds() < start + DEADLINE);
			for (int i = 0; i < 100000; i++, x = x * 6364136223846793005 + 1)
				p[(x >> 32) % (SIZE / 2) | PAGE] |= 1, after_access();
		}
		expect(!mprotect(p, SIZE / 2, table % 2 ? PROT_READ : PROT_NONE));
		/* An earlier table may have given its huge pages to a later one. */
		for (int earlier = table; earlier >= 0; earlier--)
			added += huge(tables[earlier], SIZE / 2) / 2;
		expect(added <= 8 * MIB);
	}
}

/* Idle children share the parent's memory, and must not multiply its budget. */
static void family(char **unused)
{
	char *dense = scattered(SIZE), *p, *witness;
	uint64_t x = 1;

	for (int i = 0; i < 20; i++)
		if (!fork())
			_exit(prctl(PR_SET_PDEATHSIG, SIGKILL) + sleep(DEADLINE) + dense[0]);
	p = reserve(SIZE);
	witness = scattered(SIZE / 4);
	for (double start = seconds(); seconds() < start + 1.5 || huge(witness, SIZE / 4) < SIZE / 4;) {
		expect(seconds() < start + DEADLINE);
		for (int i = 0; i < 400000; i++, x = x * 6364136223846793005 + 1)
			p[(x >> 32) % SIZE | PAGE] = 1, after_access();
		read_randomly(witness, SIZE / 4, 100000);
	}
	expect(smaps(p, SIZE, "Rss:") <= SIZE / 2 + 2 * MIB);
}

/* Four workers share 16 MiB with their parent, and each then fills 16 MiB of its own. */
static void workers(char **unused)
{
	scattered(SIZE / 4);
	for (int i = 0; i < 4; i++) {
		if (!fork()) {
			prctl(PR_SET_PDEATHSIG, SIGKILL);
			scattered(SIZE / 4);
			expect(write(1, "filled\n", 7) == 7);
			break;
		}
	}
	sleep(DEADLINE);
}

/* A child borrows its address space for a while. */
static void vforks(char **unused)
{
	char *p = scattered(SIZE);

	if (!vfork())
		_exit(usleep(400000));
	read_until_huge(p, SIZE, SIZE);
}

/* Run with --huge-budget 16M. It says when it is tuned, and reads on once its input has ended. */
static void capped(char **unused)
{
	char *p = scattered(SIZE);

	prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
	read_until_huge(p, SIZE, SIZE / 4);
	printf("%d\n", getpid());
	fflush(stdout);
	getchar();
	read_for(p, SIZE, 1.5);
	expect(huge(p, SIZE) == SIZE / 4);
}

static void lazy(char **unused)
{
	char *p = scattered(SIZE);

	madvise(p + SIZE / 2, SIZE / 2, MADV_FREE);
	read_until_judged(p);
	expect(smaps(p, SIZE, "LazyFree:") > SIZE / 2 - MIB);
}

static size_t chase_until_huge(size_t size, double patience)
{
	char *p = link_pages(reserve(size), size), *at = p;

	for (double end = seconds() + patience; huge(p, size) < size && seconds() < end;)
		at = follow_links(at, 1000000);
	return huge(p, size);
}

/* An argument says that it must stay in small pages. */
static void chase(char **small)
{
	expect(chase_until_huge(SIZE, small[0] ? 6 : DEADLINE) == (small[0] ? 0 : SIZE));
}

/*
 * For a fragmented guest: it is hot, and larger than the huge pages that are free or that the pagefit
 * kernel can make by moving the guest's 128 MiB of other pages.
 */
static void starved(char **unused)
{
	expect(chase_until_huge(4 * SIZE, 10) < 3 * SIZE);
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

/* Holds memory for `apply` and `show`, and prints where, until its input closes. */
static void hold(char **unused)
{
	char *p = scattered(SIZE), byte;

	prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
	printf("%p-%p\n", p, p + SIZE);
	fflush(stdout);
	expect(read(0, &byte, 1) == 0);
	for (size_t at = 0; at < SIZE; at += PAGE)
		expect(p[at] == 1);
}

/* Run with a plan which says that it fills: it stops at an eighth, and the budget must hold throughout. */
static void misplanned(char **unused)
{
	char *p = reserve(2 * SIZE);
	size_t pages = 2 * SIZE / PAGE;
	char *witness = scattered(SIZE / 4);
	size_t before;

	settle();
	before = peak();
	for (size_t i = 0; i < pages / 8; i++, compute(0.0002))
		p[i * 7919 % pages * PAGE] = 1;
	for (double end = seconds() + DEADLINE; !huge(witness, SIZE / 4); usleep(10000))
		expect(seconds() < end);
	expect(peak() - before < SIZE / 4 + BLOCK);
}

/* A table that is hot if asked, and that waits for huge pages without reading it if not. */
static void planned(char **arguments)
{
	size_t size = atoi(arguments[0]) * MIB;
	char *p = scattered(size);

	if (arguments[1])
		return read_for(p, size, 1.5);
	for (double end = seconds() + DEADLINE; huge(p, size) < size; usleep(10000))
		expect(seconds() < end);
}

/*
 * For THP "always": the kernel alone would make all of this resident.
 * An argument says that the kernel cannot give memory back.
 */
static void bloat(char **kept)
{
	char *p = reserve(8 * SIZE), *dense = reserve(SIZE);

	settle();
	fill_slowly(dense, SIZE);
	for (size_t at = 0; at < 8 * SIZE; at += 64 * PAGE) {
		p[at] = 1;
		compute(getenv("SLOW") ? 0.005 : 0.002);
	}
	expect(peak() < 4 * SIZE && huge(dense, SIZE) == SIZE);
	if (kept[0])
		return;
	for (double end = seconds() + DEADLINE; smaps(p, 8 * SIZE, "Rss:") > SIZE / 4; compute(0.05))
		expect(seconds() < end);
}

/* For kernels with only an mTHP size enabled: advice must cut the faults. */
static void mthp(char **unused)
{
	char *p = reserve(2 * SIZE);
	struct rusage before, after;

	settle();
	getrusage(RUSAGE_SELF, &before);
	fill_slowly(p, 2 * SIZE);
	getrusage(RUSAGE_SELF, &after);
	expect(after.ru_minflt - before.ru_minflt < SIZE / PAGE && !huge(p, 2 * SIZE));
}

/* Takes 300,000 page faults in one mapping. */
static void faulting(char **unused)
{
	char *p = scattered(SIZE);

	for (size_t i = 0; i < 300000; i++) {
		if (i % 1000 == 0)
			madvise(p, SIZE / 2, MADV_DONTNEED);
		p[i * 7919 % (SIZE / 2 / PAGE) * PAGE] = 1;
	}
}

/* Spends its time on first touches, `stride` bytes apart, and waits for no scattered memory. */
static void touch_fresh(size_t size, size_t stride)
{
	char *p = reserve(size);

	settle();
	for (size_t at = 0; at < size; at += stride)
		p[at] = 1;
	usleep(100000);
}

static void fresh_dense(char **unused)
{
	touch_fresh(8 * SIZE, PAGE);
}

static void fresh_sparse(char **unused)
{
	touch_fresh(16 * SIZE, 2 * PAGE);
}

int main(int argc, char **argv)
{
	static const struct scenario scenarios[] = {
		{ "hot", hot }, { "untouched", untouched }, { "phases", phases },
		{ "scarce", scarce }, { "fill", fill }, { "runs", runs }, { "sparse", sparse },
		{ "freed", freed }, { "shared", shared }, { "threads", threads },
		{ "opt-out-range", opt_out_range }, { "opt-out", opt_out },
		{ "undumpable", undumpable }, { "debugged", debugged }, { "vast", vast },
		{ "hold", hold }, { "planned", planned }, { "bloat", bloat }, { "mthp", mthp },
		{ "forgetful", forgetful }, { "family", family }, { "lazy", lazy },
		{ "chase", chase }, { "misplanned", misplanned }, { "starved", starved },
		{ "faulting", faulting }, { "fresh-dense", fresh_dense },
		{ "fresh-sparse", fresh_sparse }, { "crowded", crowded },
		{ "main-exits", main_exits }, { "guarded", guarded }, { "read-only", read_only },
		{ "sealed", sealed }, { "workers", workers }, { "vforks", vforks }, { "capped", capped },
		{ "pieces", pieces }, { "after-fork", after_fork }, { "gaps", gaps },
		{ "small-fill", small_fill }, { "unread", unread },
		{ NULL },
	};

	return run_scenario(scenarios, argv);
}
