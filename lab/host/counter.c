// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * A QEMU plugin for one CPU. It counts how often each block of kernel code runs between two visits
 * to the address `toggle`, and then appends "ADDRESS INSTRUCTIONS RUNS" lines and a blank to `log`.
 *
 * Debian ships no header for plugins, so the few calls that it needs are declared here.
 */
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*translated)(uint64_t, void *));
void qemu_plugin_register_vcpu_tb_exec_cb(void *tb, void (*ran)(unsigned int, void *), int flags,
					  void *data);
uint64_t qemu_plugin_tb_vaddr(const void *tb);
size_t qemu_plugin_tb_n_insns(const void *tb);

int qemu_plugin_version = 1;

static struct block {
	struct block *next;
	uint64_t address, instructions, runs;
} *blocks;

static uint64_t toggle;
static bool counting;
static FILE *output;

static void ran(unsigned int cpu, void *data)
{
	struct block *block = data;

	block->runs += counting;
	if (block->address != toggle)
		return;
	counting = !counting;
	if (counting)
		return;
	for (block = blocks; block; block->runs = 0, block = block->next) {
		if (block->runs)
			fprintf(output, "%" PRIu64 " %" PRIu64 " %" PRIu64 "\n", block->address,
				block->instructions, block->runs);
	}
	fputs("\n", output);
	fflush(output);
}

static void translated(uint64_t id, void *tb)
{
	struct block *block;

	if (!(qemu_plugin_tb_vaddr(tb) >> 63))
		return;
	block = malloc(sizeof(*block));
	*block = (struct block){ blocks, qemu_plugin_tb_vaddr(tb), qemu_plugin_tb_n_insns(tb), 0 };
	blocks = block;
	qemu_plugin_register_vcpu_tb_exec_cb(tb, ran, 0, block);
}

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv)
{
	for (int i = 0; i < argc; i++) {
		if (!strncmp(argv[i], "toggle=", 7))
			toggle = strtoull(argv[i] + 7, NULL, 0);
		else if (!strncmp(argv[i], "log=", 4))
			output = fopen(argv[i] + 4, "w");
	}
	qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
	return !toggle || !output;
}
