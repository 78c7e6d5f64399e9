/*
 * transfers COUNT
 * Makes COUNT blocking calls of the kinds that a ptrace stop cuts short, while it keeps mapping
 * memory for pagefit to tune. Each must end as it would alone, and the memory must become huge.
 */
#include "common.h"
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/uio.h>

#define SIZE (16 * MIB)
/* More than any of the channels holds, so that each transfer has to wait part-way. */
#define MESSAGE (3 * PAGE)

static int pipes[2], sockets[2], spliced[2];
static atomic_long calls;
static char message[MESSAGE];

static void *drain(void *unused)
{
	int poller = epoll_create1(0), ends[] = { pipes[0], sockets[0] };
	static char buffer[MESSAGE];
	struct epoll_event event;

	for (int i = 0; i < 2; i++) {
		event = (struct epoll_event){ .events = EPOLLIN, .data.fd = ends[i] };
		expect(!epoll_ctl(poller, EPOLL_CTL_ADD, ends[i], &event));
	}
	for (;; calls++) {
		expect(epoll_wait(poller, &event, 1, DEADLINE * 1000) == 1);
		expect(read(event.data.fd, buffer, sizeof(buffer)) > 0);
	}
	return NULL;
}

static void transfer(void)
{
	struct iovec parts[] = { { message, PAGE }, { message + PAGE, MESSAGE - PAGE } };
	struct msghdr header = { .msg_iov = parts, .msg_iovlen = 2 };

	expect(writev(pipes[1], parts, 2) == MESSAGE);
	expect(sendmsg(sockets[1], &header, 0) == MESSAGE);
	expect(write(spliced[1], message, MESSAGE) == MESSAGE);
	expect(splice(spliced[0], NULL, sockets[1], NULL, MESSAGE, 0) == MESSAGE);
	calls += 3;
}

int main(int argc, char **argv)
{
	int small = PAGE, tuned = 0;
	double end = seconds() + DEADLINE;
	pthread_t thread;

	expect(argc == 2 && !pipe(pipes) && !pipe(spliced));
	expect(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
	expect(fcntl(pipes[1], F_SETPIPE_SZ, 2 * PAGE) > 0);
	expect(!setsockopt(sockets[1], SOL_SOCKET, SO_SNDBUF, &small, sizeof(small)));
	expect(!pthread_create(&thread, NULL, drain, NULL));
	while (calls < atol(argv[1]) || !tuned) {
		char *p = link_pages(reserve(SIZE), SIZE), *at = p;

		do {
			expect(tuned || seconds() < end);
			for (int i = 0; i < 200; i++) {
				transfer();
				/* The calls alone would leave the sampler too little else to see. */
				at = follow_links(at, tuned ? 200 : 20000);
			}
		} while (huge(p, SIZE) < SIZE && (calls < atol(argv[1]) || !tuned));
		tuned += huge(p, SIZE) == SIZE;
		munmap(p, SIZE);
	}
	printf("%ld calls, while %d tables became huge\n", (long)calls, tuned);
}
