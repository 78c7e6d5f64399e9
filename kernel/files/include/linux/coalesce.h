/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Coalesced translations: one TLB entry for a group of pages that were each
 * faulted alone. See Documentation/admin-guide/mm/coalesce.rst.
 */
#ifndef _LINUX_COALESCE_H
#define _LINUX_COALESCE_H

#include <linux/jump_label.h>
#include <linux/mm.h>
#include <linux/prctl.h>

#ifdef CONFIG_COALESCE

/* A group is this many aligned entries of one page table. */
#define COALESCE_ORDER		4
#define COALESCE_NR		BIT(COALESCE_ORDER)
#define COALESCE_PTE_SIZE	(PAGE_SIZE * COALESCE_NR)
#define COALESCE_PMD_SIZE	(PMD_SIZE * COALESCE_NR)

/* Off until anyone first asks for a feature. */
DECLARE_STATIC_KEY_FALSE(coalesce_key);

/* For each feature, a bit for each of a process's choices that turns it on. */
extern u8 coalesce_modes[];

/* Added to the choices of a process that has been given a size hint. */
#define COALESCE_HINTED		4

static inline bool __coalesce_mm_enabled(struct mm_struct *mm, int feature,
					 u8 mask)
{
	return static_branch_unlikely(&coalesce_key) &&
	       READ_ONCE(coalesce_modes[feature]) &
	       BIT(READ_ONCE(mm->coalesce[feature]) & mask) &&
	       !test_bit(MMF_DISABLE_THP, &mm->flags);
}

static inline bool coalesce_mm_enabled(struct mm_struct *mm, int feature)
{
	return __coalesce_mm_enabled(mm, feature, U8_MAX);
}

/* A hint turns a feature's mechanism on, but not its policy for other memory. */
static inline bool coalesce_mm_chosen(struct mm_struct *mm, int feature)
{
	return __coalesce_mm_enabled(mm, feature, COALESCE_HINTED - 1);
}

void coalesce_mm_hinted(struct mm_struct *mm);

static inline bool coalesce_enabled(struct vm_area_struct *vma, int feature)
{
	return static_branch_unlikely(&coalesce_key) &&
	       coalesce_mm_enabled(vma->vm_mm, feature) &&
	       vma_is_anonymous(vma) &&
	       !(vma->vm_flags & (VM_NOHUGEPAGE | VM_UFFD_MISSING |
				  VM_UFFD_WP | VM_UFFD_MINOR));
}

static inline void coalesce_mm_init(struct mm_struct *mm)
{
	int i;

	for (i = 0; current->mm && i < sizeof(mm->coalesce); i++)
		mm->coalesce[i] = READ_ONCE(current->mm->coalesce[i]) & ~COALESCE_HINTED;
#ifdef CONFIG_COALESCE_PROMOTION
	memset(&mm->promotion, 0, sizeof(mm->promotion));
#endif
}

/* Alignment costs address randomness, so it is not a caller's to impose. */
static inline void coalesce_secure_exec(struct mm_struct *mm)
{
	memset(mm->coalesce, PR_COALESCE_DEFAULT, sizeof(mm->coalesce));
}

int coalesce_prctl(int option, unsigned long feature, unsigned long choice,
		   unsigned long arg4, unsigned long arg5);

/*
 * The architecture says whether a group's entries can be folded, and folds
 * them. Its setters unfold a group before they change it.
 */
#ifdef CONFIG_ARCH_HAS_COALESCE
bool arch_can_fold_ptes(pte_t *first);
bool arch_can_fold_pmds(pmd_t *first);
bool arch_can_fold_text(pte_t *first);
void arch_fold_ptes(struct mm_struct *mm, unsigned long addr, pte_t *first);
void arch_fold_pmds(struct mm_struct *mm, unsigned long addr, pmd_t *first);
#else
#define arch_can_fold_ptes(first)	false
#define arch_can_fold_pmds(first)	false
#define arch_fold_ptes(mm, addr, first)	BUILD_BUG()
#define arch_fold_pmds(mm, addr, first)	BUILD_BUG()
#endif

void __coalesce_pte(struct vm_area_struct *vma, unsigned long addr, pte_t *pte);
void __coalesce_pmd(struct vm_area_struct *vma, unsigned long addr, pmd_t *pmd);
void coalesce_range(struct vm_area_struct *vma, unsigned long start,
		    unsigned long end);

/* Folds the group that a new entry completes. The page table is locked. */
static inline void coalesce_pte(struct vm_area_struct *vma, unsigned long addr,
				pte_t *pte)
{
	unsigned int index;

	if (!IS_ENABLED(CONFIG_ARCH_HAS_COALESCE) ||
	    !static_branch_unlikely(&coalesce_key))
		return;

	/* Most faults leave a gap beside them, which is quick to see. */
	index = pte_index(addr) % COALESCE_NR;
	pte -= index;
	if (!pte_none(ptep_get(pte + (index + 1) % COALESCE_NR)) &&
	    !pte_none(ptep_get(pte + (index - 1) % COALESCE_NR)) &&
	    coalesce_enabled(vma, PR_COALESCE_FOLD))
		__coalesce_pte(vma, addr, pte + index);
}

static inline void coalesce_pmd(struct vm_area_struct *vma, unsigned long addr,
				pmd_t *pmd)
{
	if (coalesce_enabled(vma, PR_COALESCE_FOLD))
		__coalesce_pmd(vma, addr, pmd);
}

#else

static inline void coalesce_mm_init(struct mm_struct *mm)
{
}

static inline void coalesce_secure_exec(struct mm_struct *mm)
{
}

static inline int coalesce_prctl(int option, unsigned long feature,
				 unsigned long choice, unsigned long arg4,
				 unsigned long arg5)
{
	return -EINVAL;
}

static inline void coalesce_pte(struct vm_area_struct *vma, unsigned long addr,
				pte_t *pte)
{
}

static inline void coalesce_pmd(struct vm_area_struct *vma, unsigned long addr,
				pmd_t *pmd)
{
}

static inline void coalesce_range(struct vm_area_struct *vma,
				  unsigned long start, unsigned long end)
{
}

#endif /* CONFIG_COALESCE */
#endif /* _LINUX_COALESCE_H */
