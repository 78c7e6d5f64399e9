// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * mutate none|unfold|flush|misalign mthp|64K|32M
 * Makes the debug kernel break one rule for one kind of group, and has the host look.
 */
#include "lib/lab.h"

int main(int argc, char **argv)
{
	size_t unit, group;
	char *memory, *target;
	int mutation;

	if (argc != 3)
		fail("usage: mutate none|unfold|flush|misalign mthp|64K|32M");
	unit = strcmp(argv[2], "32M") ? PAGE : HUGE_PAGE;
	group = GROUP * unit;
	if (!strcmp(argv[2], "mthp")) {
		write_file(THP "hugepages-128kB/enabled", "madvise");
		try_write(COALESCE "fold", "never");
	}
	memory = map_aligned(8 * group, 2 * group);
	target = map_aligned(7 * group, group) + unit;
	if (strcmp(argv[2], "64K"))
		expect(!madvise(memory, 8 * group, MADV_HUGEPAGE));
	fill(memory, 8 * group, 1);
	check_tables();

	mutation = !strcmp(argv[1], "unfold") ? 1 : !strcmp(argv[1], "flush") ? 2 :
		   !strcmp(argv[1], "misalign") ? 3 : 0;
	if (mutation)
		write_file(MUTATION, (char[]){ '0' + mutation, 0 });

	expect(!mprotect(memory + 7 * group + 5 * unit, unit, PROT_READ));
	/* Several groups, since only runs that lie side by side can be folded askew. */
	expect(mremap(memory, 6 * group, 6 * group, MREMAP_MAYMOVE | MREMAP_FIXED, target) == target);
	/* A fork maps a large folio's entries in one batch, which is where mTHP sets the bit. */
	if (!strcmp(argv[2], "mthp") && mutation == 3)
		in_child(check_tables);
	check_tables();
	return 0;
}
