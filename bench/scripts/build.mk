# A parallel build of many short compiles.
all: $(addsuffix .s,$(addprefix copy,1 2 3 4 5 6 7 8))

%.s:
	@cc -O2 -S -o /dev/null sources/generate.c
