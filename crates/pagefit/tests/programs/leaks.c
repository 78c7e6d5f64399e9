/* For AddressSanitizer, whose leak check traces the program's own threads as it exits. */
#include "common.h"

#define SIZE (24 * MIB)

static char *table;

static void *work(void *unused)
{
	for (;;)
		read_randomly(table, SIZE, 1000);
	return NULL;
}

/* It ends as soon as tuning has begun, so that the check runs while pagefit is at work. */
int main(void)
{
	pthread_t thread;

	table = scattered(SIZE);
	expect(!pthread_create(&thread, NULL, work, NULL));
	for (double end = seconds() + DEADLINE; !huge(table, SIZE); usleep(1000))
		expect(seconds() < end);
}
