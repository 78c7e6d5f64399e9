// SPDX-License-Identifier: GPL-2.0
/* Compiled against each lab kernel, never linked: tells pagetables.py where fields lie. */
#include <linux/kbuild.h>
#include <linux/kvm_host.h>
#include <linux/sched.h>
#include <asm/kvm_pgtable.h>

int main(void)
{
	OFFSET(task_tasks, task_struct, tasks);
	OFFSET(task_mm, task_struct, mm);
	OFFSET(task_pid, task_struct, pid);
	OFFSET(mm_pgd, mm_struct, pgd);
	OFFSET(kvm_vm_list, kvm, vm_list);
	OFFSET(kvm_pgt, kvm, arch.mmu.pgt);
	OFFSET(pgt_pgd, kvm_pgtable, pgd);
	OFFSET(pgt_bits, kvm_pgtable, ia_bits);
	OFFSET(pgt_level, kvm_pgtable, start_level);
	return 0;
}
