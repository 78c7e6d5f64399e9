#!/bin/busybox sh
# shellcheck shell=dash
# Lets khugepaged run without its pauses, and waits until it has seen all memory twice.
! grep -q '\[never' /sys/kernel/mm/transparent_hugepage/enabled || exit 0
cd /sys/kernel/mm/transparent_hugepage/khugepaged || exit
until=$(($(cat full_scans) + 3))
echo 0 >scan_sleep_millisecs
while [ "$(cat full_scans)" -lt $until ]; do
	sleep 0.2
done
echo 10000 >scan_sleep_millisecs
