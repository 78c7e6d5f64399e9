/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef __ASM_CONTIG_CHECK_H
#define __ASM_CONTIG_CHECK_H

#include <linux/types.h>
#include <asm/pgtable-types.h>

struct mm_struct;

/* Faults that debugfs can switch on, to prove that the checks notice them. */
enum contig_mutation {
	CONTIG_SKIP_UNFOLD = 1,
	CONTIG_SKIP_FLUSH,
	CONTIG_MISALIGN,
};

#ifdef CONFIG_ARM64_CONTIG_CHECK

/* Call before an entry of any level is overwritten with @new. */
void contig_check_write(struct mm_struct *mm, unsigned long addr, pte_t *ptep,
			pte_t new);
void contig_check_flush(struct mm_struct *mm, unsigned long start,
			unsigned long end);
bool contig_mutated(enum contig_mutation mutation);

#else

#define contig_check_write(mm, addr, ptep, new)	do { } while (0)
#define contig_check_flush(mm, start, end)	do { } while (0)
#define contig_mutated(mutation)		false

#endif /* CONFIG_ARM64_CONTIG_CHECK */
#endif /* __ASM_CONTIG_CHECK_H */
