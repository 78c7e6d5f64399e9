// SPDX-License-Identifier: GPL-2.0
/* Decides which groups are folded. The architecture does the folding. */

#include <linux/coalesce.h>
#include <linux/pagewalk.h>
#include <linux/vmstat.h>

static bool vma_covers(struct vm_area_struct *vma, unsigned long start,
		       unsigned long size)
{
	return range_in_vma(vma, start, start + size);
}

/*
 * Only memory that is this process's alone is folded. Anything else is about to
 * have its entries changed. The state may change later without the page table
 * lock, which is safe: the entries are dirty, and are unfolded before they are
 * cleaned, protected or unmapped.
 */
static __always_inline bool is_settled(struct page *page, unsigned int order)
{
	struct folio *folio = page_folio(page);

	return folio_order(folio) == order && folio_test_anon(folio) &&
	       !folio_test_ksm(folio) && PageAnonExclusive(page) &&
	       folio_test_swapbacked(folio) && !folio_test_swapcache(folio) &&
	       !folio_is_zone_device(folio);
}

static __always_inline bool all_settled(struct page *page, unsigned int order)
{
	int i;

	for (i = 0; i < COALESCE_NR; i++) {
		if (!is_settled(nth_page(page, i << order), order))
			return false;
	}
	return true;
}

void __coalesce_pte(struct vm_area_struct *vma, unsigned long addr, pte_t *pte)
{
	unsigned long start = ALIGN_DOWN(addr, COALESCE_PTE_SIZE);
	pte_t *first = pte - pte_index(addr) % COALESCE_NR;

	if (arch_can_fold_ptes(first) &&
	    vma_covers(vma, start, COALESCE_PTE_SIZE) &&
	    all_settled(pte_page(ptep_get(first)), 0)) {
		arch_fold_ptes(vma->vm_mm, start, first);
		count_vm_event(COALESCE_FOLD_PTE);
	}
}

/* One lock guards a whole table of PMDs, and so the whole group. */
void __coalesce_pmd(struct vm_area_struct *vma, unsigned long addr, pmd_t *pmd)
{
	unsigned long start = ALIGN_DOWN(addr, COALESCE_PMD_SIZE);
	pmd_t *first = pmd - pmd_index(addr) % COALESCE_NR;

	if (arch_can_fold_pmds(first) &&
	    vma_covers(vma, start, COALESCE_PMD_SIZE) &&
	    all_settled(pmd_page(pmdp_get(first)), HPAGE_PMD_ORDER)) {
		arch_fold_pmds(vma->vm_mm, start, first);
		count_vm_event(COALESCE_FOLD_PMD);
	}
}

static int fold_pmd_entry(pmd_t *pmd, unsigned long addr, unsigned long end,
			  struct mm_walk *walk)
{
	spinlock_t *ptl = pmd_trans_huge_lock(pmd, walk->vma);
	unsigned long start = addr;
	pte_t *pte;

	if (ptl) {
		__coalesce_pmd(walk->vma, addr, pmd);
		spin_unlock(ptl);
		return 0;
	}

	pte = pte_offset_map_lock(walk->mm, pmd, addr, &ptl);
	if (!pte)
		return 0;
	for (; addr < end; addr = ALIGN(addr + 1, COALESCE_PTE_SIZE))
		__coalesce_pte(walk->vma, addr, pte + (addr - start) / PAGE_SIZE);
	pte_unmap_unlock(pte, ptl);
	cond_resched();
	return 0;
}

static const struct mm_walk_ops fold_ops = {
	.pmd_entry = fold_pmd_entry,
	.walk_lock = PGWALK_RDLOCK,
};

/**
 * coalesce_range() - fold every complete group that a range touches
 * @vma: the mapping, with mmap_lock held
 * @start: the start of the range, within @vma
 * @end: its end
 *
 * For changes that unfold entries and that no fault follows.
 */
void coalesce_range(struct vm_area_struct *vma, unsigned long start,
		    unsigned long end)
{
	if (coalesce_enabled(vma, PR_COALESCE_FOLD) && vma->anon_vma)
		walk_page_range_vma(vma, start, end, &fold_ops, NULL);
}
