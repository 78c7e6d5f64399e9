/* SPDX-License-Identifier: GPL-2.0-only */
/* What the entry setters of <asm/pgtable.h> need of arch/arm64/mm/contig.c. */
#ifndef __ASM_CONTIG_H
#define __ASM_CONTIG_H

#include <linux/types.h>
#include <asm/pgtable-types.h>

struct mm_struct;

#ifdef CONFIG_COALESCE

/* Unfolds the group of @ptep if it spans folios, and says whether it did. */
bool contig_unfold_ptes(struct mm_struct *mm, unsigned long addr, pte_t *ptep);
void __contig_unfold_pmds(struct mm_struct *mm, unsigned long addr,
			  pmd_t *pmdp);

#define contig_unfold_pmds(mm, addr, pmdp)				\
do {									\
	pmd_t *__entry = (pmdp);					\
									\
	if (unlikely(pte_valid_cont(pmd_pte(READ_ONCE(*__entry)))))	\
		__contig_unfold_pmds(mm, addr, __entry);		\
} while (0)

/*
 * The bit leaks to core code, which may write it back, perhaps elsewhere. In
 * an entry that is not present the same bit belongs to the swap offset.
 */
#define contig_strip_pmd(pmd)						\
({									\
	pte_t __value = pmd_pte(pmd);					\
									\
	pte_pmd(pte_present(__value) ? pte_mknoncont(__value) : __value); \
})

#else

#define contig_unfold_ptes(mm, addr, ptep)	({ false; })
#define contig_unfold_pmds(mm, addr, pmdp)	do { } while (0)
#define contig_strip_pmd(pmd)			(pmd)

#endif /* CONFIG_COALESCE */
#endif /* __ASM_CONTIG_H */
