#!/bin/busybox sh
# shellcheck shell=dash
# lab-trace PID [NESTED_PID]
# Moves a process to the CPU that an experiment traces, and waits until the host has its trace.
set -e
taskset -p 1 $$ >/dev/null
taskset -a -p 2 "$1" >/dev/null
lab-ask experiment "${2-$1}" >/dev/null
