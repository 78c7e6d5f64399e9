// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * A QEMU plugin that records the addresses of user code's data accesses in the file `trace`.
 * The file's first word counts those taken, and the rest are the addresses. Recording goes on
 * while there is room, so the host starts it by zeroing the count.
 *
 * Debian ships no header for plugins, so the few calls that it needs are declared here.
 */
#include <fcntl.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define READS_AND_WRITES 3

void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*translated)(uint64_t, void *));
void qemu_plugin_register_vcpu_mem_cb(void *insn,
				      void (*accessed)(unsigned int, uint32_t, uint64_t, void *),
				      int flags, int kinds, void *data);
uint64_t qemu_plugin_tb_vaddr(const void *tb);
size_t qemu_plugin_tb_n_insns(const void *tb);
void *qemu_plugin_tb_get_insn(const void *tb, size_t index);

int qemu_plugin_version = 1;

static uint64_t *words, room;

static void accessed(unsigned int cpu, uint32_t kind, uint64_t address, void *data)
{
	uint64_t slot;

	if (__atomic_load_n(words, __ATOMIC_RELAXED) >= room)
		return;
	slot = __atomic_add_fetch(words, 1, __ATOMIC_RELAXED);
	if (slot <= room)
		words[slot] = address;
}

static void translated(uint64_t id, void *tb)
{
	for (size_t i = 0; !(qemu_plugin_tb_vaddr(tb) >> 63) && i < qemu_plugin_tb_n_insns(tb); i++)
		qemu_plugin_register_vcpu_mem_cb(qemu_plugin_tb_get_insn(tb, i), accessed, 0,
						 READS_AND_WRITES, NULL);
}

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv)
{
	int file = argc == 1 && !strncmp(*argv, "trace=", 6) ? open(*argv + 6, O_RDWR) : -1;
	off_t size = lseek(file, 0, SEEK_END);

	words = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	room = size / sizeof(*words) - 1;
	qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
	return words == MAP_FAILED;
}
