/* A service for trials. It keeps its metrics in the file "metrics", and ends when its input does. */
#include "common.h"
#include <poll.h>
#include <sys/prctl.h>

#define SIZE (32 * MIB)

/* counted PERCENT [shared | asked]: it reports that much of its usual work while its memory is on huge pages.
 * With "asked" it rests unless a file of that name exists. */
int main(int argc, char **argv)
{
	struct pollfd input = { .fd = 0, .events = POLLIN };
	char *p = scattered(SIZE);
	double done = 0, waited = 0, last = seconds();
	int is_shared = argv[2] && !strcmp(argv[2], "shared");

	if (is_shared) {
		expect(mmap(p, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == p);
		memset(p, 1, SIZE);
	}
	prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
	for (int round = 0; !poll(&input, 1, 0); round++) {
		size_t large = smaps(p, SIZE, is_shared ? "ShmemPmdMapped:" : "AnonHugePages:");
		double pace = large > SIZE / 2 ? atof(argv[1]) / 100 : 1, took;
		FILE *file = fopen("next", "w");

		if (argv[2] && !is_shared && access(argv[2], F_OK))
			usleep(10000);
		else
			read_randomly(p, SIZE, 200000);
		took = seconds() - last;
		last += took;
		done += 1000 * pace * took;
		waited += took;
		fprintf(file, "done_total %f\nwait_sum %f\nwait_count %f\nlevel 1\n", done, waited, done);
		expect(!fclose(file) && !rename("next", "metrics"));
		if (!round) {
			puts("ready");
			fflush(stdout);
		}
	}
}
