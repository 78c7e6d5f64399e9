//! A program's way through memory that it fills in order, and the next window ahead of it.

use crate::constants::{MAX_WINDOW, WINDOW_TIME};
use crate::space::AddressSpace;
use crate::{Change, Memory};
use pagefit_types::{Address, Bytes, Range};
use std::time::Duration;

/// A fill in progress.
pub struct Fill {
    pub sentinel: Address,
    pub descending: bool,
    /// The blocks that were made huge and are not yet inspected, and how many the last window had.
    pub window: Vec<Address>,
    pub size: u64,
    /// What the sentinel held when the fill was seen there.
    pub arrived: Option<Bytes>,
    pub moved: Duration,
}

impl Fill {
    /// The block `n` places beyond the sentinel, in the direction of the fill.
    pub fn beyond(&self, n: i64, size: Bytes) -> Address {
        let step = if self.descending { -n } else { n };
        Address(self.sentinel.0.wrapping_add_signed(step * size.0 as i64))
    }

    /// Chooses the next window, which doubles while it fills quickly. The mapping's last block, and
    /// the last of what a plan calls hot if `only_planned`, stays a sentinel.
    pub fn advance(
        &mut self,
        space: &AddressSpace,
        room: Memory,
        only_planned: bool,
        now: Duration,
    ) -> Vec<Change> {
        let (size, used) = (space.pages.huge, self.arrived.take().unwrap_or_default());
        let Some(vma) = space.vma(self.sentinel) else { return Vec::new() };
        let is_free = |at: Address| vma.range.inner(size).contains(at) && space.block(at).is_none();
        let is_wanted = |at: Address| {
            !only_planned || !Range::at(at, size).overlapping(&vma.planned, |r| *r).is_empty()
        };
        let wanted = (self.size * if now < self.moved + WINDOW_TIME { 2 } else { 1 }).max(1);
        let most = wanted.min((room.added + used).min(room.huge).min(MAX_WINDOW) / size) as i64;
        let count = (0..most)
            .take_while(|&n| is_wanted(self.beyond(n, size)) && is_free(self.beyond(n + 1, size)))
            .count();
        if count == 0 {
            return Vec::new();
        }
        // The empty blocks come first, since they save most.
        let ahead =
            (1..count as i64).map(|n| Change::Prefault { at: self.beyond(n, size), most: size });
        let sentinel = Change::Prefault { at: self.sentinel, most: size.saturating_sub(used) };
        let changes = Vec::from_iter(ahead.chain([sentinel]));
        self.window.extend(changes.iter().map(|change| change.address()));
        (self.sentinel, self.size, self.moved) =
            (self.beyond(count as i64, size), count as u64, now);
        changes
    }
}
