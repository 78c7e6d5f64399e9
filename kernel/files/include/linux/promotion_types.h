/* SPDX-License-Identifier: GPL-2.0 */
#ifndef _LINUX_PROMOTION_TYPES_H
#define _LINUX_PROMOTION_TYPES_H

#include <linux/types.h>

/* Part of struct mm_struct. */
struct promotion_mm {
	/* Set once, by the first hint. */
	struct hint_set *hints;
	/* Names the process to a BPF program. With 0, none is asked. */
	u32 cookie;
	/* Guarded by the worker's queue lock. A sweep holds a count of the mm. */
	struct list_head queue;
	bool sweeping;
	bool rehinted;
	/* The rest is the worker's own. */
	bool fruitful;
	u8 idle_sweeps;
	unsigned long due;
	/* The ranges of this sweep, in order, and how far it has come. */
	struct sweep_range *ranges;
	unsigned int next, count;
};

#endif /* _LINUX_PROMOTION_TYPES_H */
