/* The usual trick, as a library to preload: copy all large code to anonymous huge pages. */
#define _GNU_SOURCE
#include <link.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define HUGE (2UL << 20)

static void remap(uintptr_t start, size_t size)
{
	char *room = mmap(NULL, size + HUGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	char *copy = (char *)(((uintptr_t)room + HUGE - 1) & -HUGE);

	if (room == MAP_FAILED || madvise(copy, size, MADV_HUGEPAGE))
		abort();
	memcpy(copy, (void *)start, size);
	if (mprotect(copy, size, PROT_READ | PROT_EXEC) ||
	    mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, start) == MAP_FAILED)
		abort();
}

static int visit(struct dl_phdr_info *object, size_t size, void *unused)
{
	for (int i = 0; i < object->dlpi_phnum; i++) {
		const ElfW(Phdr) *load = &object->dlpi_phdr[i];
		uintptr_t first = object->dlpi_addr + load->p_vaddr;
		uintptr_t start = (first + HUGE - 1) & -HUGE, end = (first + load->p_filesz) & -HUGE;

		if (load->p_type == PT_LOAD && load->p_flags & PF_X && start < end)
			remap(start, end - start);
	}
	return 0;
}

__attribute__((constructor)) static void remap_all(void)
{
	dl_iterate_phdr(visit, NULL);
}
