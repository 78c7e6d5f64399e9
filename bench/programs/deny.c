/*
 * deny CALL[,CALL...] errno|kill CMD...
 * Runs CMD under a seccomp filter that fails or punishes the named calls, as containers do.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static const struct {
	const char *name;
	unsigned int number;
} calls[] = {
	{ "perf_event_open", SYS_perf_event_open },
	{ "ptrace", SYS_ptrace },
	{ "madvise", SYS_madvise },
	{ "process_madvise", SYS_process_madvise },
	{ "process_vm_readv", SYS_process_vm_readv },
	{ "process_vm_writev", SYS_process_vm_writev },
	{ "move_pages", SYS_move_pages },
	{ "kcmp", SYS_kcmp },
	{ "sched_setaffinity", SYS_sched_setaffinity },
	{ "get_robust_list", SYS_get_robust_list },
	{ "close_range", SYS_close_range },
	{ "restart_syscall", SYS_restart_syscall },
};

int main(int argc, char **argv)
{
	struct sock_filter code[32] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
	};
	struct sock_fprog filter = { .len = 1, .filter = code };
	unsigned int action;

	if (argc < 4) {
		fputs("usage: deny CALL[,CALL...] errno|kill CMD...\n", stderr);
		return 2;
	}
	action = strcmp(argv[2], "kill") ? SECCOMP_RET_ERRNO | EPERM : SECCOMP_RET_KILL_PROCESS;
	for (size_t i = 0; i < sizeof(calls) / sizeof(*calls); i++) {
		if (!strstr(argv[1], calls[i].name))
			continue;
		/* "madvise" is also the tail of another name. */
		if (calls[i].number == SYS_madvise && strncmp(argv[1], "madvise", 7) &&
		    !strstr(argv[1], ",madvise"))
			continue;
		code[filter.len++] = (struct sock_filter)
			BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, calls[i].number, 0, 1);
		code[filter.len++] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, action);
	}
	code[filter.len++] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
	if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
	    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)) {
		perror("seccomp");
		return 2;
	}
	execvp(argv[3], argv + 3);
	perror(argv[3]);
	return 127;
}
