#!/bin/busybox sh
# shellcheck shell=dash
# await-file FILE: waits until it exists, and prints it.
until [ -e "$1" ]; do usleep 100000; done
cat "$1"
