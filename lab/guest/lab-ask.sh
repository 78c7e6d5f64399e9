#!/bin/busybox sh
# shellcheck shell=dash
# lab-ask check | [pages] process PID | [pages] vm NUMBER
# Has the host check all page tables, or count or list one owner's memory by translation size.
if ! echo "$*" | grep -Eqx 'check|booted|window|((pages )?(process|vm)|status|experiment) [0-9]+'; then
	echo 'usage: lab-ask check | [pages] process PID | [pages] vm NUMBER' >&2
	exit 2
elif [ "$1" = process ] && [ ! -d "/proc/$2" ]; then
	echo "lab-ask: there is no process $2" >&2
	exit 1
fi
exec 8>>/dev/lab/lock
flock 8
exec 9<>/dev/lab/control
echo "$*" >&9
read -r answer <&9
if [ "$answer" = unchecked ]; then
	echo "lab-ask: the host reads page tables only with the lab's own arm64 kernels" >&2
	exit 3
fi
if [ "$1" = pages ]; then echo "$answer" | tr ';' '\n'; else echo "$answer"; fi
[ "$answer" != violated ]
