// SPDX-License-Identifier: GPL-2.0
/*
 * Gives a process back its pages after a fork whose child has gone.
 *
 * Its next write to each would do the same. A fault is no way to do that here:
 * if the page had just been discarded or swapped out, it would bring in another.
 */

#include <linux/pagewalk.h>
#include <linux/rmap.h>

#include "promotion.h"

/* The test of wp_can_reuse_anon_folio(), under the page table's lock. */
static bool make_exclusive(struct folio *folio, struct vm_area_struct *vma)
{
	bool sole;

	if (!folio_test_anon(folio) || folio_test_ksm(folio) ||
	    !folio_test_swapbacked(folio) || folio_test_swapcache(folio))
		return false;
	if (PageAnonExclusive(&folio->page))
		return true;
	if (!folio_trylock(folio))
		return false;
	sole = !folio_test_ksm(folio) && folio_ref_count(folio) == 1;
	if (sole) {
		folio_move_anon_rmap(folio, vma);
		SetPageAnonExclusive(&folio->page);
	}
	folio_unlock(folio);
	return sole;
}

/* Only a dirty entry, whose next write nobody needs to hear of. */
static void allow_writes(struct folio_walk *walk, struct vm_area_struct *vma,
			 unsigned long addr)
{
	if (walk->level == FW_LEVEL_PMD) {
		if (pmd_dirty(walk->pmd) && !pmd_protnone(walk->pmd))
			pmdp_set_access_flags(vma, addr, walk->pmdp,
					      pmd_mkdirty(pmd_mkwrite(walk->pmd, vma)), 1);
	} else if (pte_dirty(walk->pte) && !pte_protnone(walk->pte)) {
		ptep_set_access_flags(vma, addr, walk->ptep,
				      pte_mkdirty(pte_mkwrite(walk->pte, vma)), 1);
	}
}

/* With mmap_lock held, for a mapping without userfaultfd. */
void reuse_members(struct turn *turn, struct vm_area_struct *vma,
		   const struct group *group)
{
	int i;

	for_each_set_bit(i, &group->protected, COALESCE_NR) {
		unsigned long addr = group->addr + i * (PAGE_SIZE << group->order);
		struct folio_walk walk;
		struct folio *folio = folio_walk_start(&walk, vma, addr, 0);

		turn->work += WORK_PER_COPY;
		if (!folio)
			continue;
		if (walk.level == (group->order ? FW_LEVEL_PMD : FW_LEVEL_PTE) &&
		    folio_order(folio) == group->order &&
		    make_exclusive(folio, vma) && vma->vm_flags & VM_WRITE)
			allow_writes(&walk, vma, addr);
		folio_walk_end(&walk, vma);
	}
}
