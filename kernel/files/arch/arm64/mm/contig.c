// SPDX-License-Identifier: GPL-2.0-only
/*
 * The contiguous bit on groups that span folios: 16 small pages, or 16 THPs.
 *
 * Hardware may record an access or a write in any one entry of a group, and
 * core code needs both for each folio. So every entry of a folded group is
 * young, and dirty unless it is read-only code. That leaves hardware nothing to
 * record, and the setters unfold the group before they change any entry.
 *
 * Everything here runs under the lock of the page table that holds the group.
 */

#include <linux/coalesce.h>
#include <linux/export.h>
#include <linux/mm.h>
#include <linux/vmstat.h>
#include <asm/tlbflush.h>

#include <trace/events/coalesce.h>

static_assert(CONT_PTES == COALESCE_NR && CONT_PMDS == COALESCE_NR);

static pte_t *first_of(void *entry)
{
	return PTR_ALIGN_DOWN((pte_t *)entry, sizeof(pte_t) * COALESCE_NR);
}

static __always_inline void write_entry(struct mm_struct *mm,
					unsigned long addr, pte_t *ptep,
					pte_t pte)
{
	contig_check_write(mm, addr, ptep, pte);
	__set_pte_nosync(ptep, pte);
}

/*
 * Break-before-make, for entries that each map 2^@order pages. Plain stores
 * lose nothing, because hardware has no state left to set. The frames and the
 * permissions stay, so neither caches, tags nor page_table_check need to know.
 *
 * A broken entry stays present. Walkers that take no lock skip an empty entry,
 * and they hold the lock of at most one of the group's folios. A thread that
 * faults meanwhile waits for the page table lock, and then tries again.
 */
static __always_inline void rewrite(struct mm_struct *mm, unsigned long addr,
				    pte_t *first, unsigned int order, bool fold)
{
	struct vm_area_struct vma = TLB_FLUSH_VMA(mm, 0);
	unsigned long size = PAGE_SIZE << order;
	pte_t pte;
	int i;

	addr = ALIGN_DOWN(addr, size * COALESCE_NR);
	for (i = 0; i < COALESCE_NR; i++) {
		pte = pte_mknoncont(__ptep_get(first + i));
		write_entry(mm, addr + i * size, first + i, pte_mkinvalid(pte));
	}

	if (!contig_mutated(CONTIG_SKIP_FLUSH))
		__flush_tlb_range(&vma, addr, addr + size * COALESCE_NR, size,
				  true, order ? 2 : 3);

	/* A user entry is never global, so PTE_PRESENT_INVALID stays as nG. */
	BUILD_BUG_ON(PTE_PRESENT_INVALID != PTE_NG);
	for (i = 0; i < COALESCE_NR; i++) {
		pte = pte_mkpresent(__ptep_get(first + i));
		if (fold)
			pte = set_pte_bit(pte, __pgprot(PTE_CONT));
		write_entry(mm, addr + i * size, first + i, pte);
	}
	trace_coalesce_fold(mm, addr, pte_pfn(__ptep_get(first)), order, fold);
}

/*
 * Whether the entries are unfolded, young and dirty, and map one aligned run of
 * frames alike. Within such a run, the frames differ only in their low bits.
 */
static __always_inline bool is_foldable(pte_t *first, unsigned int order)
{
	const pteval_t need = PTE_VALID | PTE_AF | PTE_DIRTY | PTE_NG;
	const pteval_t step = PAGE_SIZE << order;
	pte_t head = __ptep_get(first);
	pteval_t ignore = 0;
	int i;

	if (contig_mutated(CONTIG_MISALIGN))
		ignore = PTE_ADDR_LOW;

	/* Hardware may have dirtied an entry without the software bit. */
	if (!pte_dirty(head) || (pte_write(head) && pte_rdonly(head)))
		return false;
	pte_val(head) |= PTE_DIRTY;
	if ((pte_val(head) & (need | PTE_CONT | PTE_SPECIAL)) != need ||
	    pte_val(head) & ~ignore & step * (COALESCE_NR - 1))
		return false;
	if (pte_write(head))
		ignore |= PTE_DIRTY;

	/* Downwards, since memory mostly fills upwards. */
	for (i = COALESCE_NR - 1; i; i--) {
		pteval_t expected = pte_val(head) + i * step;

		if ((pte_val(__ptep_get(first + i)) ^ expected) & ~ignore)
			return false;
	}
	return true;
}

bool arch_can_fold_ptes(pte_t *first)
{
	return is_foldable(first, 0);
}

/* The same for clean entries that cannot be written. */
bool arch_can_fold_text(pte_t *first)
{
	const pteval_t need = PTE_VALID | PTE_AF | PTE_RDONLY | PTE_NG;
	pte_t head = __ptep_get(first);
	int i;

	if ((pte_val(head) & (need | PTE_WRITE | PTE_DIRTY | PTE_CONT | PTE_SPECIAL)) != need ||
	    pte_pfn(head) % COALESCE_NR)
		return false;
	for (i = 1; i < COALESCE_NR; i++) {
		if (pte_val(__ptep_get(first + i)) != pte_val(head) + i * PAGE_SIZE)
			return false;
	}
	return true;
}

bool arch_can_fold_pmds(pmd_t *first)
{
	return pmd_sect(pmdp_get(first)) &&
	       is_foldable((pte_t *)first, HPAGE_PMD_ORDER);
}

void arch_fold_ptes(struct mm_struct *mm, unsigned long addr, pte_t *first)
{
	rewrite(mm, addr, first, 0, true);
}

void arch_fold_pmds(struct mm_struct *mm, unsigned long addr, pmd_t *first)
{
	rewrite(mm, addr, (pte_t *)first, HPAGE_PMD_ORDER, true);
}

bool contig_unfold_ptes(struct mm_struct *mm, unsigned long addr, pte_t *ptep)
{
	pte_t pte = __ptep_get(ptep);

	/*
	 * contpte.c's groups lie in one large folio, and ours hold none. A folio
	 * changes its size only while it is unmapped.
	 */
	if (!pte_valid_cont(pte) || pte_special(pte) ||
	    PageCompound(pte_page(pte)))
		return false;

	if (!contig_mutated(CONTIG_SKIP_UNFOLD))
		rewrite(mm, addr, first_of(ptep), 0, false);
	count_vm_event(COALESCE_UNFOLD_PTE);
	return true;
}

void __contig_unfold_pmds(struct mm_struct *mm, unsigned long addr, pmd_t *pmdp)
{
	if (WARN_ON_ONCE(mm == &init_mm))
		return;

	/*
	 * GUP marks HugeTLB entries young and dirty through a THP setter. There
	 * the bit gives the page's size, and that setter leaves it in place.
	 */
	if (folio_test_hugetlb(pmd_folio(pmdp_get(pmdp))))
		return;

	assert_spin_locked(pmd_lockptr(mm, pmdp));
	if (!contig_mutated(CONTIG_SKIP_UNFOLD))
		rewrite(mm, addr, first_of(pmdp), HPAGE_PMD_ORDER, false);
	count_vm_event(COALESCE_UNFOLD_PMD);
}
EXPORT_SYMBOL_GPL(__contig_unfold_pmds);
