#!/bin/busybox sh
# shellcheck shell=dash
# The guest's first process.
export PATH=/usr/local/bin:/usr/bin:/usr/sbin:/busybox HOME=/root LANG=C.UTF-8
mkdir -p /busybox /work /dev/shm /dev/lab
/bin/busybox --install -s /busybox
mount -t proc none /proc
mount -t sysfs none /sys
mount -t debugfs none /sys/kernel/debug
[ ! -d /sys/kernel/tracing ] || mount -t tracefs none /sys/kernel/tracing
mount -t cgroup2 none /sys/fs/cgroup
mount -t tmpfs none /dev/shm
ifconfig lo up
chmod 1777 /tmp /work
ln -s /proc/self/fd /dev/fd
ln -s /proc/self/fd/0 /dev/stdin
ln -s /proc/self/fd/1 /dev/stdout
ln -s /proc/self/fd/2 /dev/stderr
echo '+memory +cpuset' >/sys/fs/cgroup/cgroup.subtree_control

# The ports get their names a moment after they appear.
until [ -e /dev/lab/stdout ] && [ -e /dev/lab/stderr ] && [ -e /dev/lab/control ]; do
	for port in /sys/class/virtio-ports/*; do
		read -r name 2>/dev/null <"$port/name" && ln -sf "/dev/${port##*/}" "/dev/lab/$name"
	done
done

read -r sectors </sys/block/vdc/size
if [ "$sectors" -gt 8 ]; then
	mkswap /dev/vdc >/dev/null && swapon /dev/vdc
fi
echo always >/sys/kernel/mm/transparent_hugepage/enabled
if [ "${lab_policy-}" ] && [ -e /sys/kernel/mm/coalesce/fold ]; then
	echo always >/sys/kernel/mm/coalesce/fold
	echo always >/sys/kernel/mm/coalesce/place
elif [ "${lab_policy-}" ] && [ -e /sys/kernel/mm/coalesce/contiguity ]; then
	echo always >/sys/kernel/mm/coalesce/contiguity
fi
lab-ask booted >/dev/null

# A port can be open only once, and programs reopen their streams, so these are pipes.
mkfifo -m 666 /dev/lab/out /dev/lab/err
cat /dev/lab/out >/dev/lab/stdout &
out=$!
cat /dev/lab/err >/dev/lab/stderr &
err=$!
cd /work && setsid /bin/dash /lab-command </dev/null >/dev/lab/out 2>/dev/lab/err
status=$?

lab-ask check >/dev/null 2>&1
# What the command left running would hold the pipes open. This spares init's own session.
killall5 -9
wait $out $err
lab-ask "status $status" >/dev/null
reboot -f
