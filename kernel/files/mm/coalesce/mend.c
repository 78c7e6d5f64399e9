// SPDX-License-Identifier: GPL-2.0
/*
 * Joins extents for a new mapping that none of them can hold.
 *
 * A mapping seldom ends with a top-order block. Small pages of others settle in the
 * rest of that block, or in the frames that it frees, and stay when it has gone. So each
 * program leaves a cut in the free memory, which migrating those few pages mends.
 */

#include <linux/cpuset.h>
#include <linux/memory_hotplug.h>
#include <linux/mempolicy.h>
#include <linux/migrate.h>
#include <linux/page-isolation.h>
#include <linux/placement.h>
#include <linux/rmap.h>
#include <linux/sched/mm.h>
#include <linux/swap.h>

#include "../internal.h"

/* A mapping may have one block cleared for this many of its own. */
#define BLOCKS_PER_CUT	16
#define TRIES		8
#define FAILURE_DELAY	(HZ / 10)

unsigned int contiguity_mend_blocks __read_mostly = 8;

/* A guess, from pages that are not ours. Frames on per-CPU lists count as free. */
static bool can_clear(struct zone *zone, unsigned long block)
{
	unsigned long pfn;

	for (pfn = block; pfn < block + MAX_ORDER_NR_PAGES; pfn++) {
		struct page *page = pfn_to_online_page(pfn);

		if (!page || page_zone(page) != zone || PageReserved(page) ||
		    PageCompound(page) || get_pageblock_migratetype(page) != MIGRATE_MOVABLE)
			return false;
		if (page_count(page) &&
		    (!READ_ONCE(page->mapping) || test_bit(PG_unevictable, &page->flags)))
			return false;
	}
	return true;
}

/* As in direct compaction, which the fault could also do, it waits for no folio lock or I/O. */
static void migrate_strays(struct zone *zone, unsigned long block)
{
	struct migration_target_control target = {
		.nid = zone_to_nid(zone),
		.gfp_mask = (GFP_HIGHUSER_MOVABLE & ~__GFP_RECLAIM) | __GFP_THISNODE |
			    __GFP_NOMEMALLOC | __GFP_NOWARN,
		.reason = MR_CONTIG_RANGE,
	};
	unsigned int moved = 0;
	unsigned long pfn;
	LIST_HEAD(list);

	for (pfn = block; pfn < block + MAX_ORDER_NR_PAGES; pfn++) {
		struct folio *folio = folio_get_nontail_page(pfn_to_page(pfn));

		if (!folio)
			continue;
		if (folio_test_lru(folio) && !folio_test_large(folio) &&
		    !folio_test_unevictable(folio) && !folio_maybe_dma_pinned(folio))
			isolate_folio_to_list(folio, &list);
		folio_put(folio);
	}
	if (migrate_pages(&list, alloc_migration_target, NULL, (unsigned long)&target,
			  MIGRATE_ASYNC, MR_CONTIG_RANGE, &moved))
		putback_movable_pages(&list);
	count_vm_events(COALESCE_MENDED, moved);
}

/* Undoing an isolation makes a block movable, so it is looked at once more. */
static bool isolate(struct zone *zone, unsigned long block)
{
	return can_clear(zone, block) &&
	       !start_isolate_page_range(block, block + MAX_ORDER_NR_PAGES, MIGRATE_MOVABLE,
					 0, GFP_NOWAIT);
}

/* Isolation keeps the strays out of the blocks' own gaps, and of each other's. */
static void clear(struct zone *zone, const unsigned long *cuts, unsigned int count)
{
	unsigned int i, isolated = 0;

	/* A page in a per-CPU batch looks unmovable. The batches of others cost a wait. */
	lru_add_drain();
	while (isolated < count && isolate(zone, cuts[isolated]))
		isolated++;
	if (isolated < count)
		lru_add_drain_all();
	while (isolated < count && isolate(zone, cuts[isolated]))
		isolated++;

	if (isolated == count) {
		drain_all_pages(zone);
		for (i = 0; i < count; i++)
			migrate_strays(zone, cuts[i]);
	}
	for (i = 0; i < isolated; i++)
		undo_isolate_page_range(cuts[i], cuts[i] + MAX_ORDER_NR_PAGES, MIGRATE_MOVABLE);
}

/* Returns whether it tried, on a stretch of @pages whose cuts looked as if they could go. */
static bool mend_zone(struct zone *zone, unsigned long pages, unsigned int most)
{
	/* Past a cut that would not go. The caller's mutex guards it. */
	static unsigned long resume;
	struct cut_extent found = { .pfn = zone->zone_start_pfn };
	unsigned int tries, i;
	unsigned long room;

	if (zone_spans_pfn(zone, resume))
		found.pfn = max(found.pfn, xchg(&resume, 0));
	for (tries = 0; tries < TRIES && contiguity_find_cuts(zone, pages, most, &found); tries++) {
		for (i = 0; i < found.count && can_clear(zone, found.cuts[i]); i++)
			cond_resched();
		if (i == found.count) {
			/* The claim keeps the strays out of the stretch's free blocks. */
			contiguity_claim(zone, found.pfn, pages, true);
			clear(zone, found.cuts, found.count);
			contiguity_claim(zone, found.pfn, pages, false);
			room = contiguity_room_at(zone, found.pfn);
			resume = room < pages ? found.pfn + room : 0;
			return true;
		}
		found.pfn = found.cuts[i] + MAX_ORDER_NR_PAGES;
	}
	return false;
}

static bool has_extent(struct pglist_data *node, unsigned long pages)
{
	int i;

	for (i = 0; i < MAX_NR_ZONES; i++) {
		if (contiguity_find(&node->node_zones[i], pages, true).pages >= pages)
			return true;
	}
	return false;
}

/*
 * Called before the first fault in @pages of a mapping allocates, where that may sleep. It
 * looks at the local node alone. One task mends at a time. The mapping's other threads wait
 * for it, which is safe since it takes no lock of their mm, and everyone else goes on.
 */
void contiguity_mend(struct vm_area_struct *vma, unsigned long pages)
{
	unsigned int most = min_t(unsigned long, READ_ONCE(contiguity_mend_blocks),
				  (pages >> MAX_PAGE_ORDER) / BLOCKS_PER_CUT);
	struct pglist_data *node = NODE_DATA(numa_mem_id());
	static struct anon_vma *served;
	static unsigned long failed, failed_pages;
	static DEFINE_MUTEX(mutex);
	int i;

	/* A forked child, like a private file mapping, may copy only a little. */
	if (!most || !vma_is_anonymous(vma) || vma->anon_vma->root != vma->anon_vma ||
	    current_gfp_context(GFP_HIGHUSER_MOVABLE) != GFP_HIGHUSER_MOVABLE ||
	    vma_policy(vma) || !node_isset(node->node_id, cpuset_current_mems_allowed))
		return;
	if (!mutex_trylock(&mutex)) {
		if (READ_ONCE(served) == vma->anon_vma && !mutex_lock_killable(&mutex))
			mutex_unlock(&mutex);
		return;
	}

	WRITE_ONCE(served, vma->anon_vma);
	/* Its first huge page may begin late in a block. */
	pages += HPAGE_PMD_NR;
	if ((jiffies - failed >= FAILURE_DELAY || pages < failed_pages) &&
	    !has_extent(node, pages)) {
		for (i = MAX_NR_ZONES; i-- && !mend_zone(&node->node_zones[i], pages, most);)
			;
		if (!has_extent(node, pages)) {
			failed = jiffies;
			failed_pages = pages;
		}
	}
	WRITE_ONCE(served, NULL);
	mutex_unlock(&mutex);
}
