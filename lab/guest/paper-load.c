// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * paper-load KIND MIB
 * The papers' kinds of workload that Debian has no program for. Each builds about MIB of data in
 * arrays from malloc, prints a dot, and then works on it until it is killed.
 *
 *   graph   breadth-first search of a random graph
 *   join    probes of a chained hash table, with a stream of keys
 *   btree   look-ups in a B+tree with 64 keys in a node
 *   xs      Monte Carlo look-ups of neutron cross-sections, on a unionised energy grid
 *   gups    updates of random words
 */
#include "lib/lab.h"

#define DEGREE		14
#define FANOUT		64
#define NUCLIDES	64

static uint64_t state = 1;
static volatile uint64_t sink;

#define array(type, count) ((type *)allocate((count) * sizeof(type)))

static void *allocate(size_t size)
{
	char *memory = malloc(size);

	expect(memory);
	for (size_t at = 0; at < size; at += PAGE)
		((volatile char *)memory)[at] = 0;
	return memory;
}

static uint64_t below(uint64_t limit)
{
	state = state * 6364136223846793005UL + 1442695040888963407UL;
	return (state >> 32) * limit >> 32;
}

static void ready(void)
{
	expect(write(STDOUT_FILENO, ".", 1) == 1);
}

static void graph(size_t size)
{
	size_t nodes = size / (DEGREE + 2) / sizeof(uint32_t);
	uint32_t *edges = array(uint32_t, nodes * DEGREE);
	uint32_t *seen = array(uint32_t, nodes), *queue = array(uint32_t, nodes);

	for (size_t i = 0; i < nodes * DEGREE; i++)
		edges[i] = below(nodes);
	ready();
	for (uint32_t search = 1;; search++) {
		size_t tail = 1;

		queue[0] = below(nodes);
		seen[queue[0]] = search;
		for (size_t head = 0; head < tail; head++) {
			for (size_t i = 0; i < DEGREE; i++) {
				uint32_t next = edges[(size_t)queue[head] * DEGREE + i];

				if (seen[next] != search) {
					seen[next] = search;
					queue[tail++] = next;
				}
			}
		}
	}
}

static void join(size_t size)
{
	struct row {
		struct row *next;
		uint64_t key, payload[4];
	};
	size_t count = size / (sizeof(struct row) + 2 * sizeof(uint64_t));
	struct row *rows = array(struct row, count), **buckets = array(struct row *, count);
	uint64_t *keys = array(uint64_t, count);

	for (size_t i = 0; i < count; i++) {
		struct row **bucket = &buckets[mix(i) % count];

		rows[i].key = i;
		rows[i].next = *bucket;
		*bucket = &rows[i];
		keys[i] = below(2 * count);
	}
	ready();
	for (size_t i = 0;; i = (i + 1) % count) {
		for (struct row *row = buckets[mix(keys[i]) % count]; row; row = row->next) {
			if (row->key == keys[i])
				sink = row->payload[0];
		}
	}
}

static void btree(size_t size)
{
	struct node {
		uint64_t keys[FANOUT];
		struct node *children[FANOUT];
	};
	size_t leaves = size / sizeof(struct node) * (FANOUT - 1) / FANOUT, count = leaves;
	struct node *level = array(struct node, leaves + leaves / (FANOUT - 1) + 8), *next = level + leaves;

	for (size_t key = 0; key < leaves * FANOUT; key++)
		level[key / FANOUT].keys[key % FANOUT] = key;
	for (; count > 1; count = (count + FANOUT - 1) / FANOUT, level = next, next += count) {
		for (size_t i = 0; i < count || i % FANOUT; i++) {
			next[i / FANOUT].keys[i % FANOUT] = i < count ? level[i].keys[0] : UINT64_MAX;
			next[i / FANOUT].children[i % FANOUT] = &level[i];
		}
	}
	ready();
	for (;;) {
		uint64_t key = below(leaves * FANOUT), found = 0;

		for (struct node *node = level; node;) {
			size_t at = 0;

			for (size_t step = FANOUT / 2; step; step /= 2)
				at += node->keys[at + step] <= key ? step : 0;
			found = node->keys[at];
			node = node->children[at];
		}
		expect(found == key);
	}
}

static void xs(size_t size)
{
	struct point {
		double energy, sections[5];
	};
	size_t energies = size / (sizeof(double) + NUCLIDES * sizeof(uint32_t) + sizeof(struct point));
	size_t each = energies / NUCLIDES;
	double *grid = array(double, energies);
	uint32_t *indices = array(uint32_t, energies * NUCLIDES);
	struct point *points = array(struct point, energies);

	for (size_t i = 0; i < energies; i++) {
		grid[i] = i;
		for (size_t nuclide = 0; nuclide < NUCLIDES; nuclide++)
			indices[i * NUCLIDES + nuclide] = i / NUCLIDES % (each - 1);
	}
	ready();
	for (;;) {
		double energy = below(energies), total = 0;
		size_t low = 0, high = energies, material = below(NUCLIDES);

		while (high - low > 1)
			*(grid[(low + high) / 2] > energy ? &high : &low) = (low + high) / 2;
		for (size_t i = 0; i < 12; i++) {
			size_t nuclide = (material + 5 * i) % NUCLIDES;
			struct point *point = &points[nuclide * each + indices[low * NUCLIDES + nuclide]];

			for (size_t kind = 0; kind < COUNT(point->sections); kind++)
				total += point[0].sections[kind] + point[1].sections[kind] * (energy - point->energy);
		}
		sink = total;
	}
}

static void gups(size_t size)
{
	volatile uint64_t *table = allocate(size);

	ready();
	for (;;) {
		size_t at = below(size / sizeof(*table));

		table[at] ^= state;
	}
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*run)(size_t size);
	} kinds[] = { TEST(graph), TEST(join), TEST(btree), TEST(xs), TEST(gups) };

	for (size_t i = 0; argc == 3 && atol(argv[2]) > 0 && i < COUNT(kinds); i++) {
		if (!strcmp(argv[1], kinds[i].name))
			kinds[i].run(atol(argv[2]) * MIB);
	}
	fail("usage: paper-load graph|join|btree|xs|gups MIB");
}
