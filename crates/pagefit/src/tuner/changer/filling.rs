//! Makes huge pages ahead of the fills that the policy finds.

use super::{Changer, SLOW, announce};
use pagefit_core::journal::Entry;
use pagefit_core::policy::{Advice, Allowance, Frontier, Reason, Step};
use pagefit_core::{Address, Bytes, Range};
use pagefit_linux::Capabilities;
use std::time::Duration;

const MAX_FRONTIERS: usize = 16;

impl Changer {
    fn shows_trace(&self, block: Address) -> bool {
        [0.3, 0.8].iter().any(|&part| {
            let page = (block + self.pages.huge.scale(part)).align_down(self.pages.base);
            !self.process.is_blank(page, self.pages.base)
        })
    }

    /// Adds the fills that the last scan revealed. Where only mTHP sizes are to be had, a
    /// mapping that fills in order is advised instead, since no call makes those afterwards.
    pub fn find_frontiers(&mut self, capabilities: &Capabilities, known: &mut Vec<Frontier>) {
        for mut frontier in self.space.frontiers(self.now()) {
            let Some(area) = self.space.area_at(frontier.witness) else { continue };
            if capabilities.thp.needs_advice() && self.patron.gives_orders_that_last() {
                let range = area.range;
                if area.advice.is_none()
                    && self.learn_choices()
                    && self.space.area_at(range.start).is_some_and(|a| a.own_choice.is_none())
                {
                    self.advise(range, Advice::Large);
                }
            } else if capabilities.makes_huge_pages()
                && capabilities.prefault
                // Only a first touch says which node a page belongs on.
                && !capabilities.several_nodes
                && known.len() < MAX_FRONTIERS
                && known.iter().all(|f| f.witness != frontier.witness)
            {
                frontier.leaves_trace = self.shows_trace(frontier.behind(self.pages.huge));
                known.push(frontier);
            }
        }
    }

    /// Moves a frontier on if the fill has arrived. Returns whether it is worth keeping.
    pub fn follow(&mut self, frontier: &mut Frontier, allowance: &mut Allowance) -> bool {
        let (began, size) = (self.now(), self.pages.huge);
        let fill = loop {
            let Ok(fill) = self.process.fill(frontier.witness, self.pages) else { return false };
            match frontier.step(fill, &self.space) {
                Step::Overtaken => {}
                Step::Arrived => break fill,
                Step::Wait => return true,
                Step::Abandon => return false,
            }
        };
        let skipped =
            frontier.leaves_trace && !frontier.window.iter().all(|&at| self.shows_trace(at));
        if skipped || self.process.is_shared(frontier.witness, fill, self.pages) {
            return false;
        }
        let repaid = self.space.repay(&frontier.window);
        allowance.added += repaid.saturating_sub(allowance.excess);
        allowance.excess = allowance.excess.saturating_sub(repaid);
        if !self.rest.is_due(began) {
            return true;
        }
        let (witness, mut room) =
            (frontier.witness, self.headroom().scale(0.5).min(self.free_huge_pages()));
        // Under a cap, only what a plan calls hot is filled.
        if let Some(left) = allowance.huge {
            room = room.min(left).min(self.space.planned_ahead(frontier));
        }
        self.space.advance(frontier, fill, allowance.added + allowance.slack, room, began);
        let (Some(&low), Some(&high)) =
            (frontier.window.iter().min(), frontier.window.iter().max())
        else {
            return true;
        };
        let span = Range::new(low, high + size);
        // The last scan may be stale, and a page must never be faulted into another mapping.
        let mappings = self.process.mappings().unwrap_or_default();
        let end = mappings.partition_point(|mapping| mapping.range.start <= low);
        let near = &mappings[end.saturating_sub(2)..end];
        let tunable = self.stacks.tunable(&self.process, near, self.pages);
        if !tunable.iter().any(|(range, _)| range.intersect(span) == span) {
            return false;
        }
        let mut entries = frontier.window.iter().map(|&at| Entry::Collapsed { at, added: size });
        if !entries.all(|entry| announce(self.journals.as_ref(), entry, &mut self.outcome)) {
            return false;
        }
        // A read from outside fails where a userfaultfd would be asked, and a prefault would ask it.
        let last = if frontier.descending { low } else { span.end - self.pages.base };
        if !self.process.read(last, &mut [0]) || self.has_opted_out() {
            return false;
        }
        let is_checked = self.refresh_checks()
            && self.space.area_at(witness).is_some_and(|a| !a.lazily_freed && !a.has_userfaultfd);
        // The empty blocks come first, nearest first, since they save most. Each needs one page. The
        // kernel will not collapse a block in which pages keep arriving, so the witness gets all.
        let ahead = frontier.window[1..].iter().map(|&at| (at, self.pages.base));
        let mut batch = self.backend.batch(&self.process);
        let (mut result, mut made) = (Ok(Ok(())), Vec::new());
        for (at, needed) in ahead.chain(is_checked.then_some((witness, size))) {
            batch.prefault(Range::at(at, needed));
            result = batch.collapse(Range::at(at, size));
            match result {
                Ok(Ok(())) => made.push(at),
                Ok(Err(Reason::Busy)) => {}
                _ => break,
            }
        }
        drop(batch);
        for at in made {
            let used = if at == witness { fill.own } else { Bytes::ZERO };
            let added =
                if self.space.is_vouched_for(at) { Bytes::ZERO } else { size.saturating_sub(used) };
            self.space.promoted(at, used, added, self.now());
            allowance.added = allowance.added.saturating_sub(added);
            allowance.huge = allowance.huge.map(|left| left.saturating_sub(size));
            allowance.slack = allowance.slack.saturating_sub(size);
            self.outcome.filled_ahead += size;
        }
        match result {
            Ok(Ok(()))
                if self.now() - began
                    > SLOW + Duration::from_millis(5) * frontier.window.len() as u32 =>
            {
                self.held_up(Reason::Slow, began)
            }
            // The fill itself can be in the way of one block. The next is unaffected.
            Ok(Ok(()) | Err(Reason::Busy)) => self.troubles = 0,
            Ok(Err(reason)) => self.failed(witness, reason, began),
            Err(error) => self.obstructed(error),
        }
        matches!(result, Ok(Ok(()) | Err(Reason::Busy)))
    }
}
