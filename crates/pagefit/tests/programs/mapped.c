/* Reads a mapped file at random. Its scenarios take the file's name first. */
#include "common.h"
#include <fcntl.h>
#include <sys/stat.h>

static size_t size;

/* The mapping begins `skew` bytes after a block does. */
static char *map(const char *name, int access, size_t skew)
{
	int fd = open(name, access & PROT_WRITE ? O_RDWR : O_RDONLY);
	struct stat file;
	char *p;

	expect(fd >= 0 && !fstat(fd, &file));
	size = file.st_size;
	p = mmap(reserve_plain(size) + skew, size, access, MAP_SHARED | MAP_FIXED, fd, 0);
	expect(p != MAP_FAILED);
	return p;
}

static size_t mapped_huge(const char *p)
{
	return smaps(p, size, "FilePmdMapped:");
}

/* until-huge NAME [SECONDS]: only the first half is hot. It then goes on for that long. */
static void until_huge(char **words)
{
	char *p = map(words[0], PROT_READ, 0);

	expect(!madvise(p, size, MADV_POPULATE_READ) && !mapped_huge(p));
	puts("ready");
	fflush(stdout);
	for (double end = seconds() + DEADLINE; mapped_huge(p) < size / 2;) {
		expect(seconds() < end);
		read_randomly(p, size / 2, 500000);
	}
	read_for(p, size / 2, words[1] ? atof(words[1]) : 0);
	expect(mapped_huge(p) < size);
}

/* stays-small NAME [writable|misaligned] */
static void stays_small(char **words)
{
	const char *how = words[1] ? words[1] : "";
	char *p = map(words[0], PROT_READ | PROT_WRITE * !strcmp(how, "writable"), PAGE * !strcmp(how, "misaligned"));

	expect(!madvise(p, size, MADV_POPULATE_READ));
	puts("ready");
	fflush(stdout);
	read_for(p, size, 2.5);
	expect(!mapped_huge(p));
}

/* Succeeds if this kernel collapses the file although it is open for writing. */
static void collapse_itself(char **name)
{
	char *p = map(name[0], PROT_READ, 0);

	expect(open(name[0], O_WRONLY) >= 0 && !madvise(p, BLOCK, MADV_POPULATE_READ) && !madvise(p, BLOCK, COLLAPSE));
}

int main(int argc, char **argv)
{
	static const struct scenario scenarios[] = {
		{ "until-huge", until_huge }, { "stays-small", stays_small },
		{ "collapse-itself", collapse_itself }, { NULL },
	};

	return run_scenario(scenarios, argv);
}
