// SPDX-License-Identifier: GPL-2.0
/* The switches: /sys/kernel/mm/coalesce, and a prctl for each process. */

#include <linux/coalesce.h>
#include <linux/kobject.h>
#include <linux/nospec.h>
#include <linux/sizes.h>
#include <linux/string.h>
#include <linux/sysfs.h>

#define CREATE_TRACE_POINTS
#include <trace/events/coalesce.h>

#define NR_FEATURES	(IS_ENABLED(CONFIG_COALESCE_PLACEMENT) ? 2 : 1)

#define ALWAYS		(BIT(PR_COALESCE_ON) | BIT(PR_COALESCE_DEFAULT))
#define ON_REQUEST	BIT(PR_COALESCE_ON)
#define NEVER		0

DEFINE_STATIC_KEY_FALSE(coalesce_key);

u8 coalesce_modes[] __read_mostly = {
	[PR_COALESCE_FOLD] = ON_REQUEST,
	[PR_COALESCE_PLACE] = NR_FEATURES > 1 ? ON_REQUEST : NEVER,
};

int coalesce_prctl(int option, unsigned long feature, unsigned long choice,
		   unsigned long arg4, unsigned long arg5)
{
	u8 *choices = current->mm->coalesce;

	if (feature >= NR_FEATURES || arg4 || arg5)
		return -EINVAL;
	feature = array_index_nospec(feature, NR_FEATURES);

	if (option == PR_GET_COALESCE)
		return choice ? -EINVAL : READ_ONCE(choices[feature]);
	if (choice > PR_COALESCE_OFF)
		return -EINVAL;

	/* First, so that no hook acts before all of them are patched in. */
	if (choice == PR_COALESCE_ON)
		static_branch_enable(&coalesce_key);
	WRITE_ONCE(choices[feature], choice);
	return 0;
}

static ssize_t mode_show(int feature, char *buf)
{
	switch (READ_ONCE(coalesce_modes[feature])) {
	case ALWAYS:
		return sysfs_emit(buf, "[always] prctl never\n");
	case ON_REQUEST:
		return sysfs_emit(buf, "always [prctl] never\n");
	default:
		return sysfs_emit(buf, "always prctl [never]\n");
	}
}

static int mode_store(int feature, const char *buf)
{
	u8 mode;

	if (sysfs_streq(buf, "always"))
		mode = ALWAYS;
	else if (sysfs_streq(buf, "prctl"))
		mode = ON_REQUEST;
	else if (sysfs_streq(buf, "never"))
		mode = NEVER;
	else
		return -EINVAL;

	if (mode == ALWAYS)
		static_branch_enable(&coalesce_key);
	WRITE_ONCE(coalesce_modes[feature], mode);
	return 0;
}

static ssize_t fold_show(struct kobject *kobj, struct kobj_attribute *attr,
			 char *buf)
{
	return mode_show(PR_COALESCE_FOLD, buf);
}

static ssize_t fold_store(struct kobject *kobj, struct kobj_attribute *attr,
			  const char *buf, size_t count)
{
	return mode_store(PR_COALESCE_FOLD, buf) ?: count;
}

static struct kobj_attribute fold_attr = __ATTR_RW(fold);

#ifdef CONFIG_COALESCE_PLACEMENT
#include <linux/placement.h>

static int number_store(const char *buf, unsigned int *number, unsigned int max)
{
	unsigned int value;

	if (kstrtouint(buf, 10, &value) || value > max)
		return -EINVAL;
	WRITE_ONCE(*number, value);
	return 0;
}

static ssize_t place_show(struct kobject *kobj, struct kobj_attribute *attr,
			  char *buf)
{
	return mode_show(PR_COALESCE_PLACE, buf);
}

static ssize_t place_store(struct kobject *kobj, struct kobj_attribute *attr,
			   const char *buf, size_t count)
{
	return mode_store(PR_COALESCE_PLACE, buf) ?: count;
}

static ssize_t tlb_entries_show(struct kobject *kobj,
				struct kobj_attribute *attr, char *buf)
{
	return sysfs_emit(buf, "%u\n", READ_ONCE(placement_tlb_entries));
}

static ssize_t tlb_entries_store(struct kobject *kobj,
				 struct kobj_attribute *attr, const char *buf,
				 size_t count)
{
	return number_store(buf, &placement_tlb_entries, SZ_1M) ?: count;
}

static ssize_t hold_secs_show(struct kobject *kobj,
			      struct kobj_attribute *attr, char *buf)
{
	return sysfs_emit(buf, "%u\n", READ_ONCE(placement_hold_secs));
}

static ssize_t hold_secs_store(struct kobject *kobj,
			       struct kobj_attribute *attr, const char *buf,
			       size_t count)
{
	return number_store(buf, &placement_hold_secs, 3600) ?: count;
}

static struct kobj_attribute place_attr = __ATTR_RW(place);
static struct kobj_attribute tlb_entries_attr = __ATTR_RW(tlb_entries);
static struct kobj_attribute hold_secs_attr = __ATTR_RW(hold_secs);
#endif /* CONFIG_COALESCE_PLACEMENT */

static struct attribute *coalesce_attrs[] = {
	&fold_attr.attr,
#ifdef CONFIG_COALESCE_PLACEMENT
	&place_attr.attr,
	&tlb_entries_attr.attr,
	&hold_secs_attr.attr,
#endif
	NULL,
};

static const struct attribute_group coalesce_group = {
	.name = "coalesce",
	.attrs = coalesce_attrs,
};

static int __init coalesce_init(void)
{
	return sysfs_create_group(mm_kobj, &coalesce_group);
}
subsys_initcall(coalesce_init);
