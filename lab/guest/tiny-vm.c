// SPDX-License-Identifier: MIT OR Apache-2.0
/* Runs a KVM guest that writes to 32 MiB of folded memory, and prints its stage-2 census. */
#include "lib/lab.h"

#include <linux/kvm.h>
#include <sys/ioctl.h>

#define SIZE (GROUP * HUGE_PAGE)

#ifdef __aarch64__
static const uint32_t code[] = {
	0xd2a00400, /*    mov  x0, #0x200000 */
	0xf9000400, /* 1: str  x0, [x0, #8]  */
	0x91480000, /*    add  x0, x0, #0x200000 */
	0x17fffffe, /*    b    1b */
};

int main(void)
{
	char *memory = map_aligned(SIZE, SIZE);
	struct kvm_userspace_memory_region region = { .memory_size = SIZE,
						      .userspace_addr = (uintptr_t)memory };
	int vm = ioctl(open("/dev/kvm", O_RDWR), KVM_CREATE_VM, 0);
	int cpu = ioctl(vm, KVM_CREATE_VCPU, 0);
	struct kvm_run *run = mmap(NULL, PAGE, RW, MAP_SHARED, cpu, 0);
	struct kvm_vcpu_init target;

	expect(run != MAP_FAILED && !madvise(memory, SIZE, MADV_HUGEPAGE));
	fill(memory, SIZE, 0);
	memcpy(memory, code, sizeof(code));
	expect(!ioctl(vm, KVM_SET_USER_MEMORY_REGION, &region));
	expect(!ioctl(vm, KVM_ARM_PREFERRED_TARGET, &target));
	expect(!ioctl(cpu, KVM_ARM_VCPU_INIT, &target));

	/* It stops at the first write beyond its memory. */
	expect(!ioctl(cpu, KVM_RUN, 0) && run->exit_reason == KVM_EXIT_MMIO);
	for (size_t at = HUGE_PAGE; at < SIZE; at += HUGE_PAGE)
		expect_equal(*(uint64_t *)(memory + at + 8), at);
	expect_equal(smaps(memory, SIZE, "PmdCoalesced:"), SIZE);
	check_tables();
	return !!system("lab-ask vm 0");
}
#else
int main(void)
{
	fail("tiny-vm runs only on arm64");
}
#endif
