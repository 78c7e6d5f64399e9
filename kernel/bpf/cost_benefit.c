// SPDX-License-Identifier: GPL-2.0
/*
 * A policy for the coalesce_size hook. `pagefit apply --bpf` fills its map from a
 * plan. See docs/research/hints.md.
 *
 * Huge memory costs nothing while the machine has as much free as the plan wants,
 * and then the sizes are the plan's. Its price rises as that runs out, and memory
 * whose misses do not repay it takes groups of small pages.
 */

#include <linux/bpf.h>
#include <linux/coalesce_bpf.h>

#include <bpf/bpf_helpers.h>

#define PAGE_SHIFT	12
#define SMALL_GROUP	4
#define HUGE_PAGE	9
#define HUGE_GROUP	13
/* The price when nothing is free, in thousandths of the plan's mean benefit. */
#define TOP_PRICE	500

/* These two are also in crates/linux/src/bpf.rs. */
struct key {
	__u64 address;
	__u32 cookie;
	__u32 order;
};

struct entry {
	__u64 wanted;
	__u32 benefit;
	__u16 order;
	__u16 is_whole;
};

/* The entries of processes that have ended are the first to be replaced. */
struct {
	__uint(type, BPF_MAP_TYPE_LRU_HASH);
	__uint(max_entries, 65536);
	__uint(key_size, sizeof(struct key));
	__uint(value_size, sizeof(struct entry));
} benefits SEC(".maps");

/* A larger extent speaks for the one asked about only if it is all of one size. */
static __always_inline struct entry *find(const struct coalesce_query *query,
					  __u32 order)
{
	struct key key = {
		.address = query->address & -(1ULL << (PAGE_SHIFT + order)),
		.cookie = query->cookie,
		.order = order,
	};
	struct entry *entry = bpf_map_lookup_elem(&benefits, &key);

	if (entry && (entry->is_whole || order <= query->order || order == SMALL_GROUP))
		return entry;
	return NULL;
}

SEC("raw_tp.w/coalesce_size")
int cost_benefit(struct bpf_raw_tracepoint_args *context)
{
	struct coalesce_query *query = (void *)context->args[0];
	struct entry *entry = find(query, HUGE_GROUP);
	__u64 price = 0;

	entry = entry ?: find(query, HUGE_PAGE);
	if (!entry && query->order < HUGE_PAGE)
		entry = find(query, SMALL_GROUP);
	if (!entry)
		return 0;

	if (query->free_huge < entry->wanted)
		price = TOP_PRICE * (entry->wanted - query->free_huge) / entry->wanted;

	/* Half the price keeps a huge page, so that none comes and goes. */
	if (query->event == COALESCE_AT_DEMOTION) {
		if (entry->order >= HUGE_PAGE && 2 * entry->benefit >= price)
			query->answer = entry->order;
		else if (price)
			query->answer = SMALL_GROUP;
	} else if (entry->order >= HUGE_PAGE && entry->benefit < price) {
		query->answer = SMALL_GROUP;
	} else if (entry->order < HUGE_PAGE || query->event != COALESCE_AT_FAULT) {
		/* A huge fault would add memory, and the mapping may be a new one. */
		query->answer = entry->order;
	}
	return 0;
}

char _license[] SEC("license") = "GPL";
