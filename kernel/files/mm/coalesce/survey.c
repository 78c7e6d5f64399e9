// SPDX-License-Identifier: GPL-2.0
/*
 * Reads a group's entries, to tell whether promotion can and should move them.
 *
 * The answer is stale as soon as the page table is unlocked. That costs at most
 * some copies: migration, collapse and folding each check again what they need.
 */

#include <linux/mmu_notifier.h>
#include <linux/size_hints.h>

#include "../internal.h"
#include "promotion.h"

#define MEMBER_UNFIT		BIT(0)
#define MEMBER_PINNED		BIT(1)
#define MEMBER_PROTECTED	BIT(2)

static unsigned int judge(struct vm_area_struct *vma, struct page *page,
			  bool writable)
{
	struct folio *folio;

	if (!page)
		return MEMBER_UNFIT;
	folio = page_folio(page);
	if (!folio_test_anon(folio) || folio_test_ksm(folio) ||
	    folio_is_zone_device(folio) || !folio_test_swapbacked(folio) ||
	    folio_test_swapcache(folio))
		return MEMBER_UNFIT;

	/* A fault reuses such a page only if nothing else refers to it. */
	if (!PageAnonExclusive(page))
		return folio_ref_count(folio) == 1 ? MEMBER_PROTECTED : MEMBER_UNFIT;

	return (!writable && vma->vm_flags & VM_WRITE ? MEMBER_PROTECTED : 0) |
	       (folio_ref_count(folio) != folio_mapcount(folio) ? MEMBER_PINNED : 0);
}

/* A VM's accesses show only in its own page tables. */
static bool is_in_use(struct vm_area_struct *vma, unsigned long addr, bool young)
{
	return young || mmu_notifier_test_young(vma->vm_mm, addr);
}

static bool join_node(int *nid, int own)
{
	if (*nid == NUMA_NO_NODE)
		*nid = own;
	return own != NUMA_NO_NODE && own == *nid;
}

static bool add_member(struct group *group, int i, struct vm_area_struct *vma,
		       struct page *page, bool writable)
{
	unsigned int verdict = judge(vma, page, writable);

	if (verdict & MEMBER_UNFIT ||
	    folio_order(page_folio(page)) != group->order ||
	    !join_node(&group->nid, page_to_nid(page)))
		return false;

	group->pfn[i] = page_to_pfn(page);
	__assign_bit(i, &group->pinned, verdict & MEMBER_PINNED);
	__assign_bit(i, &group->protected, verdict & MEMBER_PROTECTED);
	return true;
}

/**
 * survey_table() - whether to collapse a table of small pages into a huge one
 * @turn: the turn that pays for the look
 * @vma: the mapping, which holds the whole block
 * @addr: the start of the block
 *
 * Return: the node of the pages, or NUMA_NO_NODE if they should stay small.
 */
int survey_table(struct turn *turn, struct vm_area_struct *vma,
		 unsigned long addr)
{
	unsigned long flags = hinted_vm_flags(vma, addr);
	int i, holes = READ_ONCE(promotion_max_holes), nid = NUMA_NO_NODE;
	pmd_t *pmd = mm_find_pmd(turn->mm, addr);
	bool in_use = false;
	spinlock_t *ptl;
	pte_t *first;

	if (!pmd ||
	    !thp_vma_allowable_order(vma, flags, TVA_ENFORCE_SYSFS, HPAGE_PMD_ORDER))
		return NUMA_NO_NODE;
	first = pte_offset_map_lock(turn->mm, pmd, addr, &ptl);
	if (!first)
		return NUMA_NO_NODE;

	for (i = 0; i < HPAGE_PMD_NR; i++, addr += PAGE_SIZE) {
		pte_t pte = ptep_get(first + i);
		struct page *page;

		if (pte_none(pte) || (pte_present(pte) && is_zero_pfn(pte_pfn(pte)))) {
			if (!holes--)
				break;
			continue;
		}
		if (!pte_present(pte) || !pte_write(pte))
			break;
		page = vm_normal_page(vma, addr, pte);
		if (judge(vma, page, true) || !join_node(&nid, page_to_nid(page)))
			break;
		in_use = in_use || is_in_use(vma, addr, pte_young(pte));
	}
	pte_unmap_unlock(first, ptl);
	turn->work += i;
	return i == HPAGE_PMD_NR && in_use ? nid : NUMA_NO_NODE;
}

static enum group_state survey_ptes(struct vm_area_struct *vma, pmd_t *pmd,
				    struct group *group)
{
	enum group_state state = GROUP_READY;
	unsigned long addr = group->addr;
	spinlock_t *ptl;
	pte_t *first;
	int i;

	first = pte_offset_map_lock(vma->vm_mm, pmd, addr, &ptl);
	if (!first)
		return GROUP_UNFIT;

	for (i = 0; i < COALESCE_NR && state == GROUP_READY; i++, addr += PAGE_SIZE) {
		pte_t pte = ptep_get(first + i);

		if (pte_present(pte) && pte_leaf_size(pte) > PAGE_SIZE)
			state = GROUP_FOLDED;
		else if (!pte_present(pte) || pte_protnone(pte) || !pte_dirty(pte) ||
			 !add_member(group, i, vma, vm_normal_page(vma, addr, pte),
				     pte_write(pte)) ||
			 !is_in_use(vma, addr, pte_young(pte)))
			state = GROUP_UNFIT;
	}
	pte_unmap_unlock(first, ptl);
	return state;
}

static enum group_state survey_pmds(struct turn *turn, struct vm_area_struct *vma,
				    pmd_t *first, struct group *group)
{
	spinlock_t *ptl = pmd_lock(turn->mm, first);
	enum group_state state = GROUP_READY;
	unsigned long addr = group->addr;
	int i;

	for (i = 0; i < COALESCE_NR && state == GROUP_READY; i++, addr += PMD_SIZE) {
		pmd_t pmd = pmdp_get(first + i);

		if (pmd_present(pmd) && !pmd_trans_huge(pmd))
			__set_bit(i, &group->scattered);
		else if (pmd_present(pmd) && pmd_leaf_size(pmd) > PMD_SIZE)
			state = GROUP_FOLDED;
		else if (!pmd_present(pmd) || pmd_protnone(pmd) || !pmd_dirty(pmd) ||
			 !add_member(group, i, vma, vm_normal_page_pmd(vma, addr, pmd),
				     pmd_write(pmd)) ||
			 !is_in_use(vma, addr, pmd_young(pmd)))
			state = GROUP_UNFIT;
	}
	spin_unlock(ptl);
	if (state != GROUP_READY)
		return state;

	for_each_set_bit(i, &group->scattered, COALESCE_NR) {
		if (!join_node(&group->nid,
			       survey_table(turn, vma, group->addr + i * PMD_SIZE)))
			return GROUP_UNFIT;
	}
	return GROUP_READY;
}

/**
 * survey_group() - fill in a group's members
 * @turn: the turn that pays for the look
 * @vma: the mapping, which holds the whole group
 * @group: zeroed but for its address and order
 *
 * Only a group that could be folded afterwards is ready. So memory that has not
 * been used since it was aged is neither moved nor made to look young.
 */
enum group_state survey_group(struct turn *turn, struct vm_area_struct *vma,
			      struct group *group)
{
	pmd_t *pmd = mm_find_pmd(turn->mm, group->addr);

	turn->work += COALESCE_NR;
	group->nid = NUMA_NO_NODE;
	if (!pmd)
		return GROUP_UNFIT;
	return group->order ? survey_pmds(turn, vma, pmd, group) :
			      survey_ptes(vma, pmd, group);
}
