/* SPDX-License-Identifier: GPL-2.0 */
#undef TRACE_SYSTEM
#define TRACE_SYSTEM coalesce

#if !defined(_TRACE_COALESCE_H) || defined(TRACE_HEADER_MULTI_READ)
#define _TRACE_COALESCE_H

#include <linux/tracepoint.h>
#ifdef CONFIG_COALESCE_BPF
#include <linux/coalesce_bpf.h>
#endif

TRACE_EVENT(coalesce_fold,

	TP_PROTO(struct mm_struct *mm, unsigned long addr, unsigned long pfn,
		 unsigned int order, bool folded),

	TP_ARGS(mm, addr, pfn, order, folded),

	TP_STRUCT__entry(
		__field(struct mm_struct *, mm)
		__field(unsigned long, addr)
		__field(unsigned long, pfn)
		__field(unsigned int, order)
		__field(bool, folded)
	),

	TP_fast_assign(
		__entry->mm = mm;
		__entry->addr = addr;
		__entry->pfn = pfn;
		__entry->order = order;
		__entry->folded = folded;
	),

	TP_printk("mm=%p addr=%#lx pfn=%#lx order=%u folded=%d", __entry->mm,
		  __entry->addr, __entry->pfn, __entry->order, __entry->folded)
);

TRACE_EVENT(coalesce_place,

	TP_PROTO(unsigned long addr, unsigned int order, unsigned long wanted,
		 struct page *page),

	TP_ARGS(addr, order, wanted, page),

	TP_STRUCT__entry(
		__field(unsigned long, addr)
		__field(unsigned int, order)
		__field(unsigned long, wanted)
		__field(unsigned long, pfn)
	),

	TP_fast_assign(
		__entry->addr = addr;
		__entry->order = order;
		__entry->wanted = wanted;
		__entry->pfn = page ? page_to_pfn(page) : -1UL;
	),

	TP_printk("addr=%#lx order=%u wanted=%#lx pfn=%#lx", __entry->addr,
		  __entry->order, __entry->wanted, __entry->pfn)
);

#ifdef CONFIG_COALESCE_PROMOTION
TRACE_EVENT(coalesce_promote,

	TP_PROTO(struct mm_struct *mm, unsigned long addr, unsigned int order,
		 unsigned long copied),

	TP_ARGS(mm, addr, order, copied),

	TP_STRUCT__entry(
		__field(struct mm_struct *, mm)
		__field(unsigned long, addr)
		__field(unsigned int, order)
		__field(unsigned long, copied)
	),

	TP_fast_assign(
		__entry->mm = mm;
		__entry->addr = addr;
		__entry->order = order;
		__entry->copied = copied;
	),

	TP_printk("mm=%p addr=%#lx order=%u copied=%lu", __entry->mm,
		  __entry->addr, __entry->order, __entry->copied)
);
#endif

#ifdef CONFIG_COALESCE_HINTS
TRACE_EVENT(coalesce_hint,

	TP_PROTO(struct mm_struct *mm, unsigned long start, unsigned long end,
		 int advice, unsigned int rank),

	TP_ARGS(mm, start, end, advice, rank),

	TP_STRUCT__entry(
		__field(struct mm_struct *, mm)
		__field(unsigned long, start)
		__field(unsigned long, end)
		__field(int, advice)
		__field(unsigned int, rank)
	),

	TP_fast_assign(
		__entry->mm = mm;
		__entry->start = start;
		__entry->end = end;
		__entry->advice = advice;
		__entry->rank = rank;
	),

	TP_printk("mm=%p start=%#lx end=%#lx advice=%#x rank=%u", __entry->mm,
		  __entry->start, __entry->end, __entry->advice, __entry->rank)
);
#endif

#ifdef CONFIG_COALESCE_DEMOTION
TRACE_EVENT(coalesce_demote,

	TP_PROTO(struct mm_struct *mm, unsigned long addr, unsigned long pfn),

	TP_ARGS(mm, addr, pfn),

	TP_STRUCT__entry(
		__field(struct mm_struct *, mm)
		__field(unsigned long, addr)
		__field(unsigned long, pfn)
	),

	TP_fast_assign(
		__entry->mm = mm;
		__entry->addr = addr;
		__entry->pfn = pfn;
	),

	TP_printk("mm=%p addr=%#lx pfn=%#lx", __entry->mm, __entry->addr,
		  __entry->pfn)
);
#endif

#ifdef CONFIG_KVM_COALESCE
TRACE_EVENT(coalesce_stage2,

	TP_PROTO(struct mm_struct *mm, u64 start, u64 end, bool folded),

	TP_ARGS(mm, start, end, folded),

	TP_STRUCT__entry(
		__field(struct mm_struct *, mm)
		__field(u64, start)
		__field(u64, end)
		__field(bool, folded)
	),

	TP_fast_assign(
		__entry->mm = mm;
		__entry->start = start;
		__entry->end = end;
		__entry->folded = folded;
	),

	TP_printk("mm=%p start=%#llx end=%#llx folded=%d", __entry->mm,
		  __entry->start, __entry->end, __entry->folded)
);
#endif

#ifdef CONFIG_COALESCE_TEXT
TRACE_EVENT(coalesce_text,

	TP_PROTO(struct mm_struct *mm, unsigned long region, bool huge,
		 unsigned long gathered),

	TP_ARGS(mm, region, huge, gathered),

	TP_STRUCT__entry(
		__field(struct mm_struct *, mm)
		__field(unsigned long, region)
		__field(bool, huge)
		__field(unsigned long, gathered)
	),

	TP_fast_assign(
		__entry->mm = mm;
		__entry->region = region;
		__entry->huge = huge;
		__entry->gathered = gathered;
	),

	TP_printk("mm=%p region=%#lx huge=%d gathered=%#lx", __entry->mm,
		  __entry->region, __entry->huge, __entry->gathered)
);
#endif

#ifdef CONFIG_COALESCE_BPF
#ifndef DECLARE_TRACE_WRITABLE
#define DECLARE_TRACE_WRITABLE(call, proto, args, size) \
	DECLARE_TRACE(call, PARAMS(proto), PARAMS(args))
#define COALESCE_DEFINED_WRITABLE
#endif

DECLARE_TRACE_WRITABLE(coalesce_size,

	TP_PROTO(struct coalesce_query *query),

	TP_ARGS(query),

	sizeof(struct coalesce_query)
);

/* The pass that makes the BPF probe has a definition of its own. */
#ifdef COALESCE_DEFINED_WRITABLE
#undef COALESCE_DEFINED_WRITABLE
#undef DECLARE_TRACE_WRITABLE
#endif
#endif

#endif /* _TRACE_COALESCE_H */

#include <trace/define_trace.h>
