//! Huge pages for what a program's loops are bound to write.
//!
//! Written zeros look like untouched memory, so a lead cannot follow a table that is being cleared.
//! But a thread's registers tell how far its `memset`, or another counted loop, will go. The empty
//! blocks there are prefaulted and charged to the budget like any others. Those that the loop is seen
//! to have still before it *afterwards* are no longer charged, so the budget holds however late pagefit is.

use crate::constants::{BATCH, NEVER};
use crate::process::Process;
use crate::{Change, Request};
use pagefit_types::memory::StoreLoop;
use pagefit_types::{Address, Bytes};
use std::time::Duration;

impl Process {
    pub fn observe_loops(&mut self, mut loops: Vec<StoreLoop>) {
        loops.retain_mut(|found| {
            let first = if found.descending { found.range.end } else { found.range.start };
            let Some(vma) = self.space.vma(first).filter(|vma| vma.may_be_prefaulted()) else {
                return false;
            };
            found.range = found.range.intersect(vma.range);
            true
        });
        let size = self.space.pages.huge;
        for StoreLoop { range, .. } in &loops {
            let charged = self.space.blocks_in(range.inner(size)).iter();
            for at in Vec::from_iter(charged.filter(|b| b.added > Bytes::ZERO).map(|b| b.at)) {
                self.space.update(at, |block| block.added = Bytes::ZERO);
            }
        }
        self.loops = loops;
    }

    /// The next step: ask for the loops, or prefault up to `most` blocks at the far end of the one that
    /// has most to do. The nearer half is left for later, since a prefault fails where the program arrives.
    pub fn follow_loops(
        &mut self,
        most: usize,
        only_planned: bool,
        now: Duration,
    ) -> Option<Request> {
        if self.loops_due <= now {
            self.loops_due = NEVER;
            return (!only_planned).then_some(Request::Loops);
        }
        let size = self.space.pages.huge;
        let empty = |found: &StoreLoop| -> Vec<Address> {
            found
                .range
                .inner(size)
                .steps(size)
                .filter(|&at| self.space.block(at).is_none())
                .collect()
        };
        let all = self.loops.iter().map(|found| (empty(found), found.descending));
        let (blocks, descending) = all.max_by_key(|(blocks, _)| blocks.len())?;
        let count = most.min(blocks.len() / 2);
        if count == 0 {
            // Room may come when a thread that was waiting for a core shows its loop again.
            self.loops_due = if blocks.len() > 1 { now + BATCH } else { NEVER };
            self.loops.clear();
            return None;
        }
        self.loops_due = now;
        let farthest = if descending { &blocks[..count] } else { &blocks[blocks.len() - count..] };
        let changes = farthest.iter().copied().map(Change::Prefault).collect();
        Some(Request::Change { changes, limit: BATCH })
    }
}
