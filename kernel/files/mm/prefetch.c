// SPDX-License-Identifier: GPL-2.0
/*
 * Lets a BPF program start the reads of a file's working set.
 *
 * See Documentation/admin-guide/mm/snapshots.rst.
 */

#include <linux/blkdev.h>
#include <linux/bpf.h>
#include <linux/btf_ids.h>
#include <linux/fadvise.h>
#include <linux/file.h>
#include <linux/fs.h>
#include <linux/kobject.h>
#include <linux/sched/signal.h>
#include <linux/sizes.h>

/* One piece of advice reads no more than the device's window, which is seldom less. */
#define PIECE	SZ_128K

struct prefetch_extent {
	u64 offset;
	u64 length;
};

/* The advice goes through the file system, so that an overlay reads its real file. */
static int prefetch_extent(struct file *file, struct prefetch_extent extent)
{
	u64 size = i_size_read(file_inode(file)), at, end;

	if (check_add_overflow(extent.offset, extent.length, &end))
		return -EINVAL;

	end = extent.length ? min(end, size) : 0;
	for (at = round_down(extent.offset, PAGE_SIZE); at < end; at += PIECE) {
		int err = vfs_fadvise(file, at, min_t(u64, PIECE, end - at),
				      POSIX_FADV_WILLNEED);

		if (err)
			return err;
		if (fatal_signal_pending(current))
			return -EINTR;
		cond_resched();
	}
	return 0;
}

int bpf_prefetch_file(void *extents, u32 extents__sz, int fd);

__bpf_kfunc_start_defs();

/**
 * bpf_prefetch_file - start to read parts of a file into the page cache
 * @extents: pairs of 64-bit words, an offset and a length in bytes
 * @extents__sz: their size in bytes
 * @fd: a regular file that the calling process has open for reading
 *
 * The reads are issued in order and under one plug. What lies past the end of
 * the file is left out. It waits only for room in the device's queue.
 *
 * Return: 0, or a negative errno.
 */
__bpf_kfunc int bpf_prefetch_file(void *extents, u32 extents__sz, int fd)
{
	struct prefetch_extent extent;
	struct blk_plug plug;
	struct file *file;
	int err = 0;
	u32 at;

	if (extents__sz % sizeof(extent))
		return -EINVAL;
	file = fget(fd);
	if (!file)
		return -EBADF;
	if (!(file->f_mode & FMODE_READ) || !S_ISREG(file_inode(file)->i_mode))
		err = -EBADF;

	blk_start_plug(&plug);
	for (at = 0; !err && at < extents__sz; at += sizeof(extent)) {
		/* They may be unaligned, or in a map that others write. */
		memcpy(&extent, extents + at, sizeof(extent));
		err = prefetch_extent(file, extent);
	}
	blk_finish_plug(&plug);
	fput(file);
	return err;
}

__bpf_kfunc_end_defs();

BTF_KFUNCS_START(prefetch_kfuncs)
BTF_ID_FLAGS(func, bpf_prefetch_file, KF_SLEEPABLE)
BTF_KFUNCS_END(prefetch_kfuncs)

BTF_ID_LIST_SINGLE(prefetch_id, func, bpf_prefetch_file)

static const struct btf_kfunc_id_set prefetch_set = {
	.owner = THIS_MODULE,
	.set = &prefetch_kfuncs,
};

/* This spares each start of a VM a search through megabytes of type information. */
static ssize_t prefetch_kfunc_show(struct kobject *kobj, struct kobj_attribute *attr,
				   char *buf)
{
	return sysfs_emit(buf, "%u\n", prefetch_id[0]);
}

static struct kobj_attribute prefetch_kfunc_attr = __ATTR_RO(prefetch_kfunc);

static int __init prefetch_init(void)
{
	return register_btf_kfunc_id_set(BPF_PROG_TYPE_SYSCALL, &prefetch_set) ?:
	       sysfs_create_file(mm_kobj, &prefetch_kfunc_attr.attr);
}
late_initcall(prefetch_init);
