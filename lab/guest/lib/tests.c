// SPDX-License-Identifier: MIT OR Apache-2.0
/* Runs tests and reports them. */
#include "lab.h"

#include <stdarg.h>

void fail(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	fputs("  ", stderr);
	vfprintf(stderr, format, arguments);
	fputs("\n", stderr);
	_exit(1);
}

void expect_equal_at(const char *function, int line, const char *what, long got, long wanted)
{
	if (got != wanted)
		fail("%s:%d: %s is %ld, not %ld", function, line, what, got, wanted);
}

static bool succeeds(void (*run)(void))
{
	pid_t child;
	int status;

	fflush(stdout);
	child = fork();
	if (!child) {
		run();
		_exit(0);
	}
	return waitpid(child, &status, 0) == child && !status;
}

void in_child(void (*run)(void))
{
	expect(succeeds(run));
}

int exit_code(int status)
{
	return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

int run_tests(const struct test *tests, size_t count, const char *label, const char *only)
{
	int failed = 0, ran = 0;

	for (size_t i = 0; i < count; i++) {
		bool passed;

		if (only && strcmp(only, tests[i].name))
			continue;
		passed = succeeds(tests[i].run);
		printf("%-7s %s: %s\n", passed ? "ok" : "FAILED", label, tests[i].name);
		failed += !passed;
		ran++;
	}
	if (!ran)
		fail("no test is named %s", only);
	return failed;
}
