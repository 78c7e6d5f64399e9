# A parallel build of many short compiles.
all: 1 2 3 4 5 6 7 8

1 2 3 4 5 6 7 8:
	@cc -O2 -S -o /dev/null sources/generate.c
