/* Takes its core for a moment, thousands of times a second. */
#include <unistd.h>

int main(void)
{
	for (;;)
		usleep(100);
}
