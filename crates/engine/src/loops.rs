//! Huge pages for what a program's loops are bound to write.
//!
//! Written zeros look like untouched memory, so a lead cannot follow a table that is being cleared.
//! But a thread's registers tell how far its `memset`, or another counted loop, will go.
//!
//! If pagefit is late, the loop may have ended and another mapping taken its table's place. So the empty
//! blocks are prefaulted in batches that are charged to the budget. A batch is released by evidence from
//! after it was made: the loop still has it ahead, or the huge page of the batch before it is still there.

use crate::constants::{BATCH, LOOP_SPAN, NEVER};
use crate::space::AddressSpace;
use crate::{Change, Request};
use pagefit_types::memory::StoreLoop;
use pagefit_types::{Address, Bytes, Range};
use std::time::Duration;

pub struct Loops {
    /// What the threads were bound to write just now, and when to ask for that.
    running: Vec<StoreLoop>,
    pub due: Duration,
    /// The batches since the last scan, each with the huge page beyond it.
    batches: Vec<(Range, Address)>,
}

fn release(space: &mut AddressSpace, range: Range) {
    let charged = space.blocks_in(range).iter().filter(|block| block.added > Bytes::ZERO);
    for at in Vec::from_iter(charged.map(|block| block.at)) {
        space.update(at, |block| block.added = Bytes::ZERO);
    }
}

impl Loops {
    pub fn new() -> Self {
        Self { running: Vec::new(), due: NEVER, batches: Vec::new() }
    }

    pub fn any_runs(&self) -> bool {
        !self.running.is_empty()
    }

    pub fn will_write(&self, at: Address) -> bool {
        self.running.iter().any(|found| found.range.contains(at))
    }

    pub fn observe(&mut self, found: Vec<StoreLoop>, space: &mut AddressSpace) {
        let whole_blocks = |StoreLoop { range, descending }| {
            let at = if descending { range.end } else { range.start };
            let vma = space.vma(at).filter(|vma| vma.may_be_prefaulted())?;
            let span = Range::at(at.align_down(LOOP_SPAN), LOOP_SPAN);
            let range = range.intersect(vma.range).intersect(span).inner(space.pages.huge);
            Some(StoreLoop { range, descending })
        };
        self.running = found.into_iter().filter_map(whole_blocks).collect();
        self.running.iter().for_each(|found| release(space, found.range));
    }

    pub fn after_scan(&mut self, space: &mut AddressSpace) {
        for (batch, beyond) in self.batches.drain(..) {
            if space.block(beyond).is_some_and(|block| block.ours) {
                release(space, batch);
            }
        }
    }

    /// The next step: ask for the loops, or prefault up to `most` blocks at the far end of the one that
    /// has most to do. The nearer half is left for later, since a prefault fails where the program arrives.
    pub fn follow(&mut self, space: &AddressSpace, most: usize, now: Duration) -> Option<Request> {
        let size = space.pages.huge;
        if self.due <= now {
            (self.due, self.running) = (NEVER, Vec::new());
            return (most > 0 || space.totals.added > Bytes::ZERO).then_some(Request::Loops);
        }
        let empty = |found: &StoreLoop| {
            (found.range.size() / size) as usize - space.blocks_in(found.range).len()
        };
        let found = *self.running.iter().max_by_key(|found| empty(found))?;
        let count = most.min(empty(&found) / 2);
        if count == 0 {
            // Room may come when a thread that was waiting for a core shows its loop again.
            self.due = if empty(&found) > 1 { now + BATCH } else { NEVER };
            self.running.clear();
            return None;
        }
        let blocks =
            Vec::from_iter(found.range.steps(size).filter(|&at| space.block(at).is_none()));
        let blocks =
            if found.descending { &blocks[..count] } else { &blocks[blocks.len() - count..] };
        let batch = Range::new(blocks[0], blocks[count - 1] + size);
        let beyond = if found.descending { batch.start - size } else { batch.end };
        let is_witness =
            found.range.contains(beyond) && space.block(beyond).is_some_and(|b| b.ours);
        self.batches.extend(is_witness.then_some((batch, beyond)));
        self.due = now;
        let changes = blocks.iter().copied().map(Change::Prefault).collect();
        Some(Request::Change { changes, limit: BATCH })
    }
}
