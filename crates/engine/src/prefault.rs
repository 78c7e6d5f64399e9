//! Huge pages ahead of a program that fills memory in order.
//!
//! One huge page costs a tenth of the 512 small faults that it replaces, but only before the first
//! touch. So a window of blocks ahead of the fill is made huge, and all of it is charged to the
//! budget. The block after it, the sentinel, stays small. When the fill arrives there, the window is
//! inspected, and what the program has written is no longer charged. So the budget holds whatever
//! the program does, and however late pagefit is. Only below the program's earlier peak may a window be larger.

use crate::constants::{MAX_FILLS, MAX_WINDOW, SETTLE, SLOW, WINDOW_TIME};
use crate::fill::Fill;
use crate::process::{Process, Task};
use crate::space::Vma;
use crate::{Change, Memory, Request};
use pagefit_types::memory::{self, Advice};
use pagefit_types::{Address, Bytes};
use std::time::Duration;

impl Process {
    /// Adds the fills that the last scan shows: a full block, a growing one, and an empty one. Where
    /// only mTHP sizes are to be had, their mapping is advised, since no call makes those afterwards.
    pub fn find_fills(&mut self, now: Duration) {
        let (space, size) = (&self.space, self.space.pages.huge);
        let resident = |at: Address| space.block(at).map_or(Bytes::ZERO, |block| block.resident);
        self.fills.retain(|fill| now < fill.moved + 300 * WINDOW_TIME);
        let growing = space.blocks.iter().filter(|block| block.growth > Bytes::ZERO && !block.huge);
        for (block, descending) in growing.flat_map(|block| [(block, false), (block, true)]) {
            // Hints from a plan give the faults themselves the right size.
            let is_open =
                |vma: &&Vma| vma.is_open() && vma.sized.is_empty() && vma.history.advice.is_none();
            let Some(vma) = space.vma(block.at).filter(is_open) else { continue };
            let mut fill = Fill {
                sentinel: block.at,
                descending,
                window: Vec::new(),
                size: 0,
                arrived: None,
                moved: now,
            };
            fill.sentinel = fill.beyond((block.resident == size).into(), size);
            let [behind, here, ahead] = [-1, 0, 1].map(|n| fill.beyond(n, size));
            let is_fill =
                resident(behind) == size && resident(here) < size && resident(ahead) == Bytes::ZERO;
            let advice = Change::Advise { range: vma.range, from: None, to: Advice::Large };
            if !is_fill || !vma.range.inner(size).contains(ahead) {
                continue;
            } else if self.abilities.needs_advice
                && self.abilities.advise
                && !self.queue.contains(&advice)
            {
                self.queue.push_front(advice);
            } else if self.abilities.prefault
                && self.fills.len() < MAX_FILLS
                && self.fills.iter().all(|f| f.sentinel != here)
            {
                self.fills.push(fill);
            }
        }
    }

    /// Until when a fill is likely to need its next window, which other changes would delay.
    pub fn filling_until(&self) -> Duration {
        self.fills
            .iter()
            .filter(|fill| fill.size > 1)
            .map(|fill| fill.moved + SETTLE)
            .max()
            .unwrap_or_default()
    }

    /// Takes the page tables of each sentinel.
    pub fn observe_sentinels(&mut self, seen: &[(memory::Fill, Option<Bytes>)], now: Duration) {
        let (space, mut seen, mut any_moved) = (&self.space, seen.iter(), false);
        let (size, page) = (space.pages.huge, space.pages.base);
        self.fills.retain_mut(|fill| {
            let Some((pages, _)) = seen.next() else { return true };
            let run = if fill.descending { pages.high } else { pages.low };
            if pages.own == size {
                fill.sentinel = fill.beyond(1, size);
            } else if run >= page * 4 {
                fill.arrived = Some(pages.own);
            }
            any_moved |= pages.own == size || fill.arrived.is_some();
            let is_in_order =
                pages.own.saturating_sub(run) <= page * 16 && pages.swapped == Bytes::ZERO;
            is_in_order
                && space
                    .vma(fill.sentinel)
                    .is_some_and(|vma| vma.range.inner(size).contains(fill.sentinel))
        });
        // Two may have been found of one fill, before and after it was overtaken.
        self.fills.sort_by_key(|fill| (fill.sentinel, std::cmp::Reverse(fill.size)));
        self.fills.dedup_by_key(|fill| fill.sentinel);
        if any_moved {
            self.want(Task::Prefault, now);
        }
    }

    /// The next step: read the sentinels, inspect a window that was passed, or make the next one.
    pub fn follow_fills(
        &mut self,
        room: Memory,
        only_planned: bool,
        now: Duration,
    ) -> Option<Request> {
        let Some(fill) = self.fills.iter_mut().find(|fill| fill.arrived.is_some()) else {
            let blocks = Vec::from_iter(self.fills.iter().map(|fill| fill.sentinel));
            return (!blocks.is_empty() && now >= self.retry)
                .then_some(Request::Inspect { blocks, zeros: false });
        };
        // The fill does not wait, so the inspection is left for later while there is room without it.
        let is_short = room.added < (self.space.pages.huge * (2 * fill.size)).min(MAX_WINDOW);
        fill.window.retain(|&at| {
            self.space.block(at).is_some_and(|b| b.is_worth_inspecting(self.space.pages))
        });
        let window = if is_short { std::mem::take(&mut fill.window) } else { Vec::new() };
        let request = match window {
            blocks if blocks.is_empty() => {
                let changes = fill.advance(&self.space, room, only_planned, now);
                (!changes.is_empty()).then_some(Request::Change { changes, limit: SLOW })
            }
            blocks => Some(Request::Inspect { blocks, zeros: true }),
        };
        if request.is_none() && room.added * 2 < self.space.pages.huge {
            // Only a growing budget or an inspection can make room.
            self.rest(Task::Prefault, now + SETTLE);
        }
        if self.fills.iter().any(|fill| fill.arrived.is_some()) {
            self.want(Task::Prefault, now);
        }
        request
    }
}
