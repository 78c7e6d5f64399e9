// SPDX-License-Identifier: GPL-2.0
/*
 * Lets a BPF program choose translation sizes, for processes that have a cookie.
 *
 * Its answer stands in for a hint, so it can allow nothing that a hint cannot.
 * Answers need not agree with each other: each decision asks again.
 */

#include <linux/coalesce_bpf.h>
#include <linux/size_hints.h>

#include <trace/events/coalesce.h>

#include "promotion.h"

static bool is_size(int order)
{
	return order == NO_HINT || order == 0 || order == COALESCE_ORDER ||
	       order == HPAGE_PMD_ORDER || order == HUGE_GROUP_ORDER;
}

/* Returns @proposal unless a program gives another order that is a size. */
static int ask(struct mm_struct *mm, unsigned long addr, unsigned int order,
	       enum coalesce_event event, int proposal)
{
	struct coalesce_query query = {
		.address = ALIGN_DOWN(addr, PAGE_SIZE << order),
		.cookie = READ_ONCE(mm->promotion.cookie),
		.event = event,
		.order = order,
		.answer = proposal,
	};
	struct zone *zone;

	BUILD_BUG_ON(COALESCE_NO_ANSWER != NO_HINT);
	if (!query.cookie || !trace_coalesce_size_enabled())
		return proposal;

	for_each_populated_zone(zone)
		query.free_huge += free_huge_blocks(zone) * PMD_SIZE;
	trace_coalesce_size(&query);
	return is_size(query.answer) ? query.answer : proposal;
}

/* The kernel threads that ask are kcoalesced and khugepaged. */
int bpf_chosen_order(struct mm_struct *mm, unsigned long addr,
		     unsigned int order, int hint)
{
	return ask(mm, addr, order,
		   current->flags & PF_KTHREAD ? COALESCE_AT_PROMOTION :
						 COALESCE_AT_FAULT, hint);
}

/* @advised says that MADV_DEMOTE asks for it, and not a sweep that passes by. */
bool bpf_demotes(struct mm_struct *mm, unsigned long addr, bool advised)
{
	int order = ask(mm, addr, HPAGE_PMD_ORDER, COALESCE_AT_DEMOTION,
			advised ? 0 : NO_HINT);

	return order == NO_HINT ? advised : order < HPAGE_PMD_ORDER;
}
