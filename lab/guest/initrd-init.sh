#!/bin/busybox sh
# shellcheck shell=dash
# The first process under a packaged kernel, whose drivers are modules.
/bin/busybox --install -s /bin
for module in /modules/*.ko; do
	insmod "$module"
done
mkdir -p /dev /root
mount -t devtmpfs none /dev
mount -t ext4 /dev/vda /root
mount --move /dev /root/dev
exec switch_root /root /bin/sh "$@"
