#!/bin/busybox sh
# shellcheck shell=dash
# lab-ask check | process PID | vm NUMBER
# Has the host check all page tables, or count one owner's memory by translation size.
exec 8>>/dev/lab/lock
flock 8
exec 9<>/dev/lab/control
echo "$*" >&9
read -r answer <&9
echo "$answer"
[ "$answer" != violated ]
