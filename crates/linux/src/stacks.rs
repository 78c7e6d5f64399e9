//! Which mappings are threads' stacks, found without stopping a thread.
//!
//! The kernel names only the first stack. The others lie above a guard, but so do many buffers, so
//! a guarded mapping is a stack only if a thread is seen to have one there.

use crate::maps::{self, Mapping};
use crate::process::ProcDir;
use crate::{Capabilities, Pid, Process};
use pagefit_types::memory::Origin;
use pagefit_types::{Address, PageSizes, Range};
use std::cell::LazyCell;
use std::collections::BTreeMap;

pub struct Stacks {
    /// An address in each thread's stack.
    known: BTreeMap<Pid, Address>,
    may_inspect: bool,
}

/// glibc keeps a thread's list of robust futexes at the top of its stack. Unlike the stack pointer,
/// that can be asked while the thread runs.
pub(crate) fn robust_list(thread: Pid) -> Option<Address> {
    let (mut head, mut size) = (0_u64, 0_usize);
    // SAFETY: the kernel writes one word to each.
    unsafe { libc::syscall(libc::SYS_get_robust_list, thread.0, &mut head, &mut size) };
    (head != 0).then_some(Address(head))
}

/// Only of a thread that is blocked.
fn stack_pointer(process: &ProcDir, thread: Pid) -> Option<Address> {
    let call = process.text(&format!("task/{thread}/syscall")).ok()?;
    call.split_whitespace().nth_back(1)?.parse().ok()
}

impl Stacks {
    pub fn new(capabilities: &Capabilities) -> Self {
        Self { known: BTreeMap::new(), may_inspect: capabilities.inspect }
    }

    /// In address order. None while some thread's stack is unknown.
    fn locate(&mut self, process: &ProcDir) -> Option<Vec<Address>> {
        let (known, threads) = (std::mem::take(&mut self.known), process.threads());
        for &thread in &threads {
            let found = known
                .get(&thread)
                .copied()
                .or_else(|| self.may_inspect.then(|| robust_list(thread))?);
            self.known
                .extend(found.or_else(|| stack_pointer(process, thread)).map(|at| (thread, at)));
        }
        let mut all = Vec::from_iter(self.known.values().copied());
        all.sort_unstable();
        threads.iter().all(|t| *t == process.pid || self.known.contains_key(t)).then_some(all)
    }

    /// The mappings that pagefit may tune, of those that have room for a huge page.
    pub fn tunable(
        &mut self,
        process: &Process,
        mappings: &[Mapping],
        pages: PageSizes,
    ) -> Vec<(Range, Origin)> {
        let stacks = LazyCell::new(|| self.locate(&process.dir));
        maps::tunable(mappings, pages.huge, |mapping, below| {
            let range = mapping.range;
            let has_a_thread = |all: &Vec<Address>| {
                all.get(all.partition_point(|&at| at < range.start))
                    .is_some_and(|&at| at < range.end)
            };
            (mapping.is_stack_above(below) || process.is_guard(range.start, pages.base))
                && stacks.as_ref().is_none_or(has_a_thread)
        })
    }
}
