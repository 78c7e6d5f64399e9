// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * A QEMU plugin that records one CPU's user code and data accesses in the file `trace`, as the
 * events of docs/research/simulator.md. The file's first word counts those taken, and the rest are the
 * events. Recording goes on while there is room, so the host starts it by zeroing the count.
 *
 * Debian ships no header for plugins, so the few calls that it needs are declared here.
 */
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define TRACED_CPU	1
#define READS_AND_WRITES 3
#define ADDRESS		((1UL << 48) - 1)
#define STORE		(1UL << 62)
#define FETCH		(2UL << 62)

void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*translated)(uint64_t, void *));
void qemu_plugin_register_vcpu_tb_exec_cb(void *tb, void (*entered)(unsigned int, void *),
					  int flags, void *data);
void qemu_plugin_register_vcpu_mem_cb(void *insn,
				      void (*accessed)(unsigned int, uint32_t, uint64_t, void *),
				      int flags, int kinds, void *data);
bool qemu_plugin_mem_is_store(uint32_t kind);
uint64_t qemu_plugin_insn_vaddr(const void *insn);
uint64_t qemu_plugin_tb_vaddr(const void *tb);
size_t qemu_plugin_tb_n_insns(const void *tb);
void *qemu_plugin_tb_get_insn(const void *tb, size_t index);

int qemu_plugin_version = 1;

static volatile uint64_t *words;
static uint64_t room;

static bool recording(unsigned int cpu)
{
	return cpu == TRACED_CPU && *words < room;
}

static void add(uint64_t event)
{
	uint64_t count = *words + 1;

	if (count <= room) {
		words[count] = event;
		*words = count;
	}
}

static void entered(unsigned int cpu, void *event)
{
	if (recording(cpu))
		add((uint64_t)event);
}

static void accessed(unsigned int cpu, uint32_t kind, uint64_t address, void *offset)
{
	if (recording(cpu))
		add(qemu_plugin_mem_is_store(kind) * STORE | (uint64_t)offset << 48 | (address & ADDRESS));
}

static void translated(uint64_t id, void *tb)
{
	uint64_t start = qemu_plugin_tb_vaddr(tb), count = qemu_plugin_tb_n_insns(tb);

	if (start > ADDRESS)
		return;
	qemu_plugin_register_vcpu_tb_exec_cb(tb, entered, 0, (void *)(FETCH | count << 48 | start));
	for (size_t i = 0; i < count; i++) {
		void *insn = qemu_plugin_tb_get_insn(tb, i);

		qemu_plugin_register_vcpu_mem_cb(insn, accessed, 0, READS_AND_WRITES,
						 (void *)(qemu_plugin_insn_vaddr(insn) - start));
	}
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
