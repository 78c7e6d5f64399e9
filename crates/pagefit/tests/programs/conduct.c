/* Programs that check that pagefit changes nothing they can observe. */
#include "common.h"
#include <fcntl.h>
#include <pty.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/time.h>

#define SIZE (32 * MIB)

static volatile sig_atomic_t caught;

static void count(int signal)
{
	caught++;
}

static void *drain(void *fd)
{
	static char buffer[65536];

	while (read((intptr_t)fd, buffer, sizeof(buffer)) > 0)
		continue;
	return NULL;
}

/* Makes the calls that a stop would end early or cut short, over and over. */
static void calls(char **unused)
{
	int poller = epoll_create1(0), zero = open("/dev/zero", O_RDONLY), pipes[2], sockets[2];
	char *p = scattered(SIZE), *buffer = reserve(MIB);
	struct timespec brief = { .tv_nsec = 20000 };
	struct epoll_event event;
	pthread_t thread;
	sigset_t none;

	expect(!pipe(pipes) && !socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
	pthread_create(&thread, NULL, drain, (void *)(intptr_t)pipes[0]);
	pthread_create(&thread, NULL, drain, (void *)(intptr_t)sockets[0]);
	sigemptyset(&none);
	for (double end = seconds() + 4; seconds() < end;) {
		read_randomly(p, SIZE, 2000);
		expect(write(pipes[1], buffer, MIB) == MIB && send(sockets[1], buffer, MIB, 0) == MIB);
		expect(read(zero, buffer, MIB) == MIB && getrandom(buffer, MIB / 8, 0) == MIB / 8);
		for (int i = 0; i < 10; i++)
			expect(sigtimedwait(&none, NULL, &brief) == -1 && errno == EAGAIN);
		expect(epoll_wait(poller, &event, 1, 1) == 0 && !nanosleep(&brief, NULL));
	}
}

/* Fills in bursts between sleeps, so that the tuner often finds it asleep. */
static void naps(char **unused)
{
	char *p = reserve(16 * SIZE);

	for (size_t at = 0; at < 16 * SIZE; at += 5 * MIB / 4) {
		memset(p + at, 1, at + 2 * MIB < 16 * SIZE ? 5 * MIB / 4 : 1);
		expect(!usleep(3000));
	}
}

static void *sleep_in_read(void *fd)
{
	char byte;

	expect(read((intptr_t)fd, &byte, 1) == 1);
	return NULL;
}

#ifdef __x86_64__
#define PINNED(x86, arm) asm(x86)
#else
#define PINNED(x86, arm) asm(arm)
#endif
#define STRETCH (64 * 1024)

/* Fills memory while every register that a system call takes or spoils holds live state. */
static __attribute__((noinline)) uint64_t mix(uint64_t *p, uint64_t seed, double *drift)
{
	register uint64_t a PINNED("rax", "x0") = seed, b PINNED("rcx", "x1") = 1;
	register uint64_t c PINNED("rdx", "x2") = 2, d PINNED("rsi", "x8") = 3;
	register uint64_t e PINNED("rdi", "x16") = 4, f PINNED("r11", "x17") = 5;
	double sum = *drift;

	for (size_t i = 0; i < STRETCH / 8; i += 16) {
		a += f + i, b ^= a, c += b, d ^= c, e += d, f ^= e;
		asm volatile("" : "+r"(a), "+r"(b), "+r"(c), "+r"(d), "+r"(e), "+r"(f));
		*(volatile uint64_t *)(p + i) = i;
		asm volatile("" : "+r"(a), "+r"(b), "+r"(c), "+r"(d), "+r"(e), "+r"(f));
		sum = sum * 0.999 + (a >> 60);
	}
	*drift = sum;
	return a + b + c + d + e + f;
}

/*
 * Keeps the tuner making calls, with live integer and floating-point state and signals in
 * flight. It prints a checksum, and must end with no advice on its memory.
 */
static void churn(char **arguments)
{
	int rounds = atoi(arguments[0]), threaded = !!arguments[1], pipes[2];
	uint64_t sum = 0, sent = 0;
	pthread_t thread;
	double drift = 0;
	char *p;

	signal(SIGRTMIN, count);
	expect(!pipe(pipes));
	scattered(10 * MIB);
	if (threaded)
		pthread_create(&thread, NULL, sleep_in_read, (void *)(intptr_t)pipes[0]);
	for (int round = 0; round < rounds; round++) {
		p = reserve(SIZE);
		for (size_t at = 0; at < SIZE; at += STRETCH) {
			sum = mix((uint64_t *)(p + at), sum, &drift);
			sent += !raise(SIGRTMIN);
		}
		expect(!smaps(p, SIZE, " hg"));
		madvise(p, SIZE, MADV_DONTNEED);
	}
	expect(write(pipes[1], "", 1) == 1 && (!threaded || !pthread_join(thread, NULL)));
	expect(caught == sent);
	printf("%lx %a\n", sum, drift);
}

static void *exec_again(void *rounds)
{
	char next[16];

	snprintf(next, sizeof(next), "%d", atoi(rounds) - 1);
	read_until_huge(scattered(2 * SIZE), 2 * SIZE, BLOCK);
	execl("/proc/self/exe", "conduct", "execs", next, NULL);
	exit(1);
}

/* Calls exec from a second thread, in the middle of being tuned. */
static void execs(char **arguments)
{
	pthread_t thread;

	if (!atoi(arguments[0]))
		return;
	pthread_create(&thread, NULL, exec_again, arguments[0]);
	pthread_join(thread, NULL);
}

/* Says that it is ready, and then how many of a signal arrived. */
static void listener(char **arguments)
{
	signal(atoi(arguments[0]), count);
	puts("ready");
	fflush(stdout);
	for (double end = seconds() + DEADLINE; !caught && seconds() < end;)
		usleep(1000);
	for (double end = seconds() + 0.3; seconds() < end;)
		usleep(1000);
	printf("caught %d\n", caught);
}

/* Has a child attach to it as a debugger would, over and over, for as long as it is being tuned. */
static void attached(char **unused)
{
	pid_t parent = getpid(), child;
	int status;

	prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
	child = fork();
	while (!child) {
		expect(!ptrace(PTRACE_SEIZE, parent, 0, 0) && !ptrace(PTRACE_INTERRUPT, parent, 0, 0));
		expect(waitpid(parent, NULL, __WALL) == parent && !ptrace(PTRACE_DETACH, parent, 0, 0));
		usleep(100);
	}
	for (int round = 0; round < 4; round++)
		read_until_huge(scattered(SIZE), SIZE, SIZE);
	expect(!waitpid(child, &status, WNOHANG));
	kill(child, SIGKILL);
}

/* Works for ever, and lets anyone trace it. */
static void open_to_all(char **unused)
{
	prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	read_for(scattered(SIZE), SIZE, 10 * DEADLINE);
}

/* Holds its file and a lock through a mapping, and memory that takes a while to free. */
static void mapper(char **arguments)
{
	int file = open(arguments[0], O_RDWR | O_CREAT, 0600);

	expect(!flock(file, LOCK_EX | LOCK_NB));
	expect(mmap(NULL, PAGE, PROT_READ, MAP_SHARED, file, 0) != MAP_FAILED);
	read_until_huge(scattered(SIZE), SIZE, SIZE);
	scattered(8 * SIZE);
}

/* Takes such a lock, starts itself again, and must then get the lock again. */
static void relock(char **arguments)
{
	int file = open("lock", O_RDWR | O_CREAT | O_CLOEXEC, 0600);

	alarm(DEADLINE);
	expect(!flock(file, LOCK_EX));
	if (!atoi(arguments[0]))
		return;
	expect(mmap(NULL, PAGE, PROT_READ, MAP_SHARED, file, 0) != MAP_FAILED);
	read_until_huge(scattered(SIZE), SIZE, BLOCK);
	expect(!execlp("conduct", "conduct", "relock", "0", NULL));
}

/* Once it is tuned, it must still have one thread, no child of any kind, and no signal waiting. */
static void alone(char **unused)
{
	sigset_t signals;

	sigfillset(&signals);
	sigprocmask(SIG_BLOCK, &signals, NULL);
	read_until_huge(scattered(SIZE), SIZE, SIZE);
	expect(waitpid(-1, NULL, __WALL | WNOHANG) < 0 && errno == ECHILD);
	expect(!unshare(CLONE_THREAD));
	expect(!sigpending(&signals) && !sigdelset(&signals, SIGWINCH) && sigisemptyset(&signals));
}

static void await(int terminal, const char *text)
{
	char seen[256] = "";

	for (size_t n = 0; !strstr(seen, text); n++)
		expect(n + 1 < sizeof(seen) && read(terminal, seen + n, 1) == 1);
}

/* Runs a job as a shell would, and types a line, Ctrl-Z, fg, another line and Ctrl-C at it. */
static void terminal(char **command)
{
	int keys, status, gate[2];
	pid_t job, peer = 0;

	alarm(DEADLINE);
	if (forkpty(&keys, NULL, NULL, NULL)) {
		expect(write(keys, "one\n", 4) == 4);
		await(keys, "read one");
		expect(write(keys, "\032", 1) == 1);
		await(keys, "resumed");
		expect(write(keys, "two\n", 4) == 4);
		await(keys, "ready");
		expect(write(keys, "\003", 1) == 1);
		await(keys, "caught 1");
		expect(wait(&status) > 0 && status == 0);
		return;
	}
	expect(!pipe2(gate, O_CLOEXEC));
	job = fork();
	if (!job) {
		expect(read(gate[0], &status, 1) == 1);
		signal(SIGTTOU, SIG_IGN);
		expect(!setpgid(0, 0) && !tcsetpgrp(0, getpid()));
		signal(SIGTTOU, SIG_DFL);
		execvp(command[0], command);
	}
	/* The rest of a pipeline is in the job's group, and must stop with it. */
	setpgid(job, job);
	if (getenv("PIPELINE") && !(peer = fork())) {
		signal(SIGINT, SIG_IGN);
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		setpgid(0, job);
		pause();
	}
	expect((!peer || !setpgid(peer, job)) && write(gate[1], "", 1) == 1);
	expect(!peer || waitpid(peer, &status, WUNTRACED) == peer);
	expect(waitpid(job, &status, WUNTRACED) == job);
	signal(SIGTTOU, SIG_IGN);
	expect(WIFSTOPPED(status) && WSTOPSIG(status) == SIGTSTP && !tcsetpgrp(0, getpgrp()));
	usleep(100000);
	expect(!tcsetpgrp(0, job) && !kill(-job, SIGCONT));
	puts("resumed");
	expect(waitpid(job, &status, WUNTRACED) == job && status == 0);
}

/* The job for that. With an argument it first makes a group of its own, as `timeout` does. */
static void reader(char **leads)
{
	char line[16], *interrupt[] = { "2" };

	expect(!leads[0] || !setpgid(0, 0));
	for (int i = 0; i < 2; i++) {
		expect(fgets(line, sizeof(line), stdin));
		printf("read %s", line);
	}
	listener(interrupt);
}

int main(int argc, char **argv)
{
	static const struct scenario scenarios[] = {
		{ "calls", calls }, { "churn", churn }, { "execs", execs },
		{ "naps", naps }, { "listener", listener }, { "terminal", terminal },
		{ "reader", reader }, { "attached", attached }, { "mapper", mapper },
		{ "alone", alone }, { "open", open_to_all }, { "relock", relock }, { NULL },
	};

	return run_scenario(scenarios, argv);
}
