/* SPDX-License-Identifier: GPL-2.0 */
/* Loads an executable so that huge pages can map its code. A part of binfmt_elf.c. */
#ifndef _FS_BINFMT_ELF_TEXT_H
#define _FS_BINFMT_ELF_TEXT_H

#include <linux/coalesce_text.h>

#if defined(CONFIG_COALESCE_TEXT) && ELF_CLASS == ELFCLASS64

/* The largest segment of code, if the image can hold a huge page. */
static const struct elf_phdr *text_segment(struct elf_phdr *phdrs, int count)
{
	const struct elf_phdr *text = NULL, *load;

	for (load = phdrs; load < phdrs + count; load++) {
		if (load->p_type == PT_LOAD && load->p_flags == (PF_R | PF_X) &&
		    load->p_filesz == load->p_memsz && (!text || load->p_filesz > text->p_filesz))
			text = load;
	}
	return total_mapping_size(phdrs, count) >= PMD_SIZE ? text : NULL;
}

static unsigned long text_skew(const struct elf_phdr *load)
{
	return load->p_vaddr - load->p_offset;
}

/* Lowers a load bias by less than a huge page, so that the code is in step with its file. */
static unsigned long text_load_bias(unsigned long bias, struct elf_phdr *phdrs, int count,
				    unsigned long alignment)
{
	const struct elf_phdr *text;
	unsigned long step;

	text = text_is_aligned(current->mm) ? text_segment(phdrs, count) : NULL;
	if (!text)
		return bias;
	step = (bias + text_skew(text)) % PMD_SIZE;
	return IS_ALIGNED(step, max(alignment, PAGE_SIZE)) ? bias - step : bias;
}

static bool text_overlaps(unsigned long start, unsigned long end, unsigned long other,
			  unsigned long size)
{
	return other < end && other + size > start;
}

/*
 * Whether the addresses from @start to @end, before the bias, may map the file as the code
 * does. They must lie within the image, where nothing else will be put.
 */
static bool text_may_pad(struct elf_phdr *phdrs, int count, const struct elf_phdr *text,
			 unsigned long start, unsigned long end, bool over_data)
{
	unsigned long skew = text_skew(text), offset = start - skew;
	bool below = false, above = false;
	const struct elf_phdr *load;

	/* Either may have wrapped below zero. */
	if (start > end || offset > end - skew)
		return false;
	for (load = phdrs; load < phdrs + count; load++) {
		unsigned long first = ELF_PAGESTART(load->p_vaddr);
		unsigned long size = ELF_PAGEALIGN(load->p_vaddr + load->p_memsz) - first;

		if (load->p_type != PT_LOAD)
			continue;
		below |= first <= start && ELF_PAGESTART(load->p_offset) <= offset;
		above |= first + size >= end &&
			 ELF_PAGEALIGN(load->p_offset + load->p_filesz) >= end - skew;
		/* Data that is replaced must read the same afterwards. */
		if (text_overlaps(start, end, first, size) &&
		    (!over_data || load->p_flags != PF_R || text_skew(load) != skew ||
		     load->p_filesz != load->p_memsz))
			return false;
		if (!over_data && text_overlaps(offset, end - skew, load->p_offset, load->p_filesz))
			return false;
	}
	return below && above;
}

/*
 * Extends the code's mapping at each end to the edge of its huge page, once all segments are
 * loaded. A mapping that fails may have unmapped data, so it fails the exec.
 */
static int text_pad(struct linux_binprm *bprm, struct elf_phdr *phdrs, int count,
		    unsigned long bias, struct arch_elf_state *state, bool has_interp)
{
	unsigned int padding = READ_ONCE(text_padding);
	const struct elf_phdr *text;
	unsigned long ends[2][2];
	int i;

	if (!coalesce_mm_chosen(current->mm, PR_COALESCE_TEXT) || padding == TEXT_PAD_NEVER)
		return 0;
	text = text_segment(phdrs, count);
	if (!text || (bias + text_skew(text)) % PMD_SIZE)
		return 0;

	ends[0][1] = ELF_PAGESTART(bias + text->p_vaddr);
	ends[0][0] = ALIGN_DOWN(ends[0][1], PMD_SIZE);
	ends[1][0] = ELF_PAGEALIGN(bias + text->p_vaddr + text->p_filesz);
	ends[1][1] = ALIGN(ends[1][0], PMD_SIZE);
	for (i = 0; i < 2; i++) {
		unsigned long start = ends[i][0], end = ends[i][1], mapped;

		if (start == end || !text_may_pad(phdrs, count, text, start - bias, end - bias,
						  padding == TEXT_PAD_DATA && !bprm->secureexec))
			continue;
		mapped = vm_mmap(bprm->file, start, end - start,
				 make_prot(text->p_flags, state, has_interp, false),
				 MAP_PRIVATE | MAP_FIXED, start - bias - text_skew(text));
		if (IS_ERR_VALUE(mapped))
			return mapped;
		count_vm_event(COALESCE_TEXT_PADDED);
	}
	return 0;
}

#else

#define text_load_bias(bias, phdrs, count, alignment)		(bias)
#define text_pad(bprm, phdrs, count, bias, state, has_interp)	0

#endif
#endif /* _FS_BINFMT_ELF_TEXT_H */
