// SPDX-License-Identifier: GPL-2.0
/*
 * The contiguity map: a bit for each free, movable top-order block of a zone.
 * A row of them is an extent, which can be far larger than any buddy block.
 *
 * A mapping claims the blocks that it aims for. They stay free, but other
 * mappings look elsewhere, and ordinary allocations take them last. A claim that
 * no fault renews lapses after one or two periods of hold_secs. One on a block that
 * is used and freed again ends at once.
 *
 * All of this is advice. A frame is checked under the zone's lock when it is taken.
 */

#include <linux/bitmap.h>
#include <linux/memory_hotplug.h>
#include <linux/mutex.h>
#include <linux/placement.h>
#include <linux/slab.h>

#include "../internal.h"

struct contiguity_map {
	/* The first block's number, and how many there are. */
	unsigned long base, count;
	/* Written under the zone's lock. */
	unsigned long *free;
	/* The blocks freed since the claims were last locked. Written atomically. */
	unsigned long *returned;

	/* Guards writes to the rest. It is never taken inside the zone's lock. */
	spinlock_t lock;
	/* The claims of this period and the last, and those of this one. */
	unsigned long *claimed, *renewed;
	unsigned long epoch;
	/* Where the next search begins. */
	unsigned long rover;
	unsigned long bits[];
};

DEFINE_STATIC_KEY_FALSE(contiguity_key);

static struct contiguity_map *map_of(struct zone *zone)
{
	/* Pairs with the release in build_map(). */
	return smp_load_acquire(&zone->placement.map);
}

/* At least map->count for memory that was plugged in after the map was made. */
static unsigned long bit_of(struct contiguity_map *map, unsigned long pfn)
{
	return (pfn >> MAX_PAGE_ORDER) - map->base;
}

static unsigned long pfn_of(struct contiguity_map *map, unsigned long bit)
{
	return (map->base + bit) << MAX_PAGE_ORDER;
}

void __contiguity_track(struct zone *zone, struct page *block, bool free)
{
	struct contiguity_map *map = map_of(zone);
	unsigned long pfn = page_to_pfn(block);

	if (!map || bit_of(map, pfn) >= map->count)
		return;
	if (free)
		set_bit(bit_of(map, pfn), map->returned);
	__assign_bit(bit_of(map, pfn), map->free, free);
}

static int build_map(struct zone *zone)
{
	struct free_area *area = &zone->free_area[MAX_PAGE_ORDER];
	unsigned long base = zone->zone_start_pfn >> MAX_PAGE_ORDER;
	unsigned long count = DIV_ROUND_UP(zone_end_pfn(zone), MAX_ORDER_NR_PAGES) - base;
	unsigned long words = BITS_TO_LONGS(count);
	struct contiguity_map *map;
	struct page *block;

	map = kvzalloc(struct_size(map, bits, 4 * words), GFP_KERNEL);
	if (!map)
		return -ENOMEM;
	map->base = base;
	map->count = count;
	map->free = map->bits;
	map->claimed = map->bits + words;
	map->renewed = map->bits + 2 * words;
	map->returned = map->bits + 3 * words;
	spin_lock_init(&map->lock);

	spin_lock_irq(&zone->lock);
	/* Searches find the map without the zone's lock. */
	smp_store_release(&zone->placement.map, map);
	list_for_each_entry(block, &area->free_list[MIGRATE_MOVABLE], buddy_list)
		__contiguity_track(zone, block, true);
	spin_unlock_irq(&zone->lock);
	return 0;
}

/* Gives a map to each zone that has none. Maps are kept up for ever after. */
int contiguity_start(void)
{
	static DEFINE_MUTEX(mutex);
	struct zone *zone;
	int err = 0;

	static_branch_enable(&coalesce_key);
	static_branch_enable(&contiguity_key);
	get_online_mems();
	mutex_lock(&mutex);
	for_each_populated_zone(zone) {
		if (!err && !map_of(zone))
			err = build_map(zone);
	}
	mutex_unlock(&mutex);
	put_online_mems();
	return err;
}

/* The number of the period in which a value of jiffies lies. */
unsigned long contiguity_epoch(unsigned long when)
{
	return when / max(READ_ONCE(placement_hold_secs) * HZ, 1U);
}

static bool claims_stand(struct contiguity_map *map)
{
	return contiguity_epoch(jiffies) - READ_ONCE(map->epoch) < 2;
}

static void lock_claims(struct contiguity_map *map)
{
	unsigned long epoch, word;

	spin_lock(&map->lock);
	for (word = 0; word < BITS_TO_LONGS(map->count); word++) {
		unsigned long returned;

		if (!READ_ONCE(map->returned[word]))
			continue;
		returned = xchg(&map->returned[word], 0);
		WRITE_ONCE(map->claimed[word], map->claimed[word] & ~returned);
		map->renewed[word] &= ~returned;
	}

	epoch = contiguity_epoch(jiffies);
	if (epoch == map->epoch)
		return;
	if (epoch == map->epoch + 1)
		bitmap_copy(map->claimed, map->renewed, map->count);
	else
		bitmap_zero(map->claimed, map->count);
	bitmap_zero(map->renewed, map->count);
	WRITE_ONCE(map->epoch, epoch);
}

/* Whether any of the frames that a search of @zone once gave are claimed now. */
bool contiguity_is_claimed(struct zone *zone, unsigned long pfn, unsigned long pages)
{
	struct contiguity_map *map = map_of(zone);
	unsigned long end = bit_of(map, pfn + pages - 1) + 1;
	bool claimed;

	lock_claims(map);
	claimed = find_next_bit(map->claimed, end, bit_of(map, pfn)) < end;
	spin_unlock(&map->lock);
	return claimed;
}

/* The pages in all of the zone's unclaimed extents. */
unsigned long contiguity_unclaimed(struct zone *zone)
{
	struct contiguity_map *map = map_of(zone);
	unsigned long blocks;

	if (!map)
		return 0;
	lock_claims(map);
	blocks = bitmap_weight_andnot(map->free, map->claimed, map->count);
	spin_unlock(&map->lock);
	return blocks << MAX_PAGE_ORDER;
}

/* Makes or gives up a claim on frames that a search of @zone gave. */
void contiguity_claim(struct zone *zone, unsigned long pfn, unsigned long pages,
		      bool claim)
{
	struct contiguity_map *map = map_of(zone);
	unsigned long first = bit_of(map, pfn), last = bit_of(map, pfn + pages - 1);

	if (!pages || WARN_ON_ONCE(first > last || last >= map->count))
		return;
	lock_claims(map);
	if (claim) {
		bitmap_set(map->claimed, first, last - first + 1);
		bitmap_set(map->renewed, first, last - first + 1);
	} else {
		bitmap_clear(map->claimed, first, last - first + 1);
		bitmap_clear(map->renewed, first, last - first + 1);
	}
	spin_unlock(&map->lock);
}

/* Carries what is left of a claim into the next period. */
void contiguity_renew(struct zone *zone, unsigned long pfn, unsigned long pages)
{
	struct contiguity_map *map = map_of(zone);
	unsigned long bit = bit_of(map, pfn), end = bit_of(map, pfn + pages - 1) + 1;

	lock_claims(map);
	for_each_set_bit_from(bit, map->claimed, end)
		__set_bit(bit, map->renewed);
	spin_unlock(&map->lock);
}

/*
 * Sorts the top-order list, in effect: ordinary allocations pack together at the
 * top of the zone, where compaction moves pages too, and leave the extents whole.
 */
struct page *__contiguity_next_block(struct page *head)
{
	struct contiguity_map *map = map_of(page_zone(head));
	unsigned long word, spared;

	if (!map || !READ_ONCE(coalesce_modes[PR_COALESCE_CONTIGUITY]))
		return head;

	spared = claims_stand(map) ? ULONG_MAX : 0;
	for (word = BITS_TO_LONGS(map->count); word--;) {
		unsigned long claimed = READ_ONCE(map->claimed[word]) &
					~READ_ONCE(map->returned[word]);
		unsigned long bits = map->free[word] & ~(claimed & spared);

		for (; bits; bits &= ~BIT(__fls(bits))) {
			unsigned long bit = word * BITS_PER_LONG + __fls(bits);
			struct page *block = pfn_to_page(pfn_of(map, bit));

			if (WARN_ON_ONCE(!PageBuddy(block) ||
					 buddy_order(block) != MAX_PAGE_ORDER))
				return head;
			if (!placement_is_spare(block))
				return block;
		}
	}
	return head;
}

static unsigned long end_of_extent(struct contiguity_map *map, unsigned long bit)
{
	return find_next_bit(map->claimed,
			     find_next_zero_bit(map->free, map->count, bit), bit);
}

/* The pages from the block boundary @pfn on that are free and unclaimed. */
unsigned long contiguity_room_at(struct zone *zone, unsigned long pfn)
{
	struct contiguity_map *map = map_of(zone);
	unsigned long bit = bit_of(map, pfn), end;

	if (bit >= map->count)
		return 0;
	lock_claims(map);
	end = end_of_extent(map, bit);
	spin_unlock(&map->lock);
	return (end - bit) << MAX_PAGE_ORDER;
}

/**
 * contiguity_find() - choose an unclaimed extent
 * @zone: where to look
 * @pages: the size wanted
 * @lasting: the pages will outlive the process, so they go to the zone's top
 *
 * Return: the next extent that fits, or else the largest, which may be empty.
 */
struct free_extent contiguity_find(struct zone *zone, unsigned long pages,
				   bool lasting)
{
	unsigned long wanted = DIV_ROUND_UP(pages, MAX_ORDER_NR_PAGES);
	unsigned long bit, end, limit, best = 0, size = 0;
	struct contiguity_map *map = map_of(zone);

	if (!map)
		return (struct free_extent){};

	lock_claims(map);
	limit = map->count;
	for (end = lasting ? 0 : map->rover; lasting || size < wanted;) {
		bit = find_next_andnot_bit(map->free, map->claimed, limit, end);
		if (bit >= limit) {
			if (lasting || limit == map->rover)
				break;
			limit = map->rover;
			end = 0;
			continue;
		}
		/* The block may have been taken since. */
		end = max(end_of_extent(map, bit), bit + 1);
		if (end - bit >= min(size + 1, wanted)) {
			best = bit;
			size = end - bit;
		}
	}
	if (lasting && size > wanted) {
		best += size - wanted;
		size = wanted;
	}
	if (!lasting && size)
		map->rover = (best + min(size, wanted)) % map->count;
	spin_unlock(&map->lock);
	return (struct free_extent){ pfn_of(map, best), size << MAX_PAGE_ORDER };
}

/**
 * contiguity_find_cuts() - find a stretch that is unclaimed, and free but for a few blocks
 * @zone: where to look
 * @pages: the size wanted
 * @most: how many blocks may be in use, up to CONTIGUITY_MAX_CUTS
 * @found: the result. The search begins at its pfn.
 *
 * Return: whether there is one.
 */
bool contiguity_find_cuts(struct zone *zone, unsigned long pages, unsigned int most,
			  struct cut_extent *found)
{
	unsigned long wanted = DIV_ROUND_UP(pages, MAX_ORDER_NR_PAGES), first, bit;
	struct contiguity_map *map = map_of(zone);

	if (!map)
		return false;

	lock_claims(map);
	for (first = bit_of(map, found->pfn);; first = max(end_of_extent(map, first), first + 1)) {
		first = find_next_andnot_bit(map->free, map->claimed, map->count, first);
		if (first + wanted > map->count)
			break;
		found->count = 0;
		for (bit = end_of_extent(map, first);
		     bit < first + wanted && found->count < most && !test_bit(bit, map->claimed);
		     bit = end_of_extent(map, bit + 1))
			found->cuts[found->count++] = pfn_of(map, bit);
		if (bit >= first + wanted)
			break;
	}
	spin_unlock(&map->lock);
	found->pfn = pfn_of(map, first);
	return first + wanted <= map->count;
}
