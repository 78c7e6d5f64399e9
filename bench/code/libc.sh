#!/bin/sh
# libc.sh PAGEFIT
# Shows padding on a C library, which is smaller than a huge page and so must be linked anew. It
# builds Debian's musl with the flags that `pagefit doctor` gives, and runs a program on each copy.
set -eu
pagefit=$(realpath "$1")
bench=$(realpath "$(dirname "$0")/..")
work=$(mktemp -d -p /var/tmp)
trap 'rm -rf "$work"' EXIT
cd "$work"

"$bench/scripts/source.sh" musl
(
	cd musl
	./configure LDFLAGS=-Wl,-z,max-page-size=0x200000,-z,separate-code
	make -j"$(nproc)" lib/libc.so
) >log 2>&1 || { cat log >&2 && exit 1; }
musl-gcc -O2 -o program "$bench/code/libc.c"
"$pagefit" align musl/lib/libc.so -o aligned

for library in musl/lib/libc.so aligned; do
	# Small writes, since the file system may give large ones huge pages by itself.
	rm -f libc.so
	dd if=$library of=libc.so bs=4k status=none
	chmod +x libc.so
	echo "$library:"
	"$pagefit" run --code-threshold 1 --budget 4M -- ./libc.so ./program 2>&1 | grep -A2 'code:' ||
		echo "  code: none has room for a huge page"
done
