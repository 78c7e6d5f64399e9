/* SPDX-License-Identifier: GPL-2.0 WITH Linux-syscall-note */
/* What a BPF program on the writable tracepoint coalesce_size is asked. */
#ifndef _UAPI_LINUX_COALESCE_BPF_H
#define _UAPI_LINUX_COALESCE_BPF_H

#include <linux/types.h>

enum coalesce_event {
	COALESCE_AT_FAULT,
	COALESCE_AT_PROMOTION,
	COALESCE_AT_DEMOTION,
};

/* As an answer, it leaves the memory to the kernel's own policy. */
#define COALESCE_NO_ANSWER	(-1)

struct coalesce_query {
	/* The start of the aligned extent that might be one translation. */
	__u64 address;
	/* The machine's free memory in blocks that could be huge pages, in bytes. */
	__u64 free_huge;
	/* What MADV_HINT_BPF gave the process. */
	__u32 cookie;
	__u32 event;
	/* The extent is PAGE_SIZE << order. */
	__u32 order;
	/* The order that the extent should have. Only this field is read back. */
	__s32 answer;
};

#endif /* _UAPI_LINUX_COALESCE_BPF_H */
