//! Which hints a process should have on the pagefit kernel.
//!
//! A hint for huge pages is left to promotion, which adds no memory. Faults follow it only where a
//! plan says that the mapping fills, and only as far as the budget could pay for all of them.

use crate::constants::ROUND;
use crate::constants::{CHANCE, FULL, IN_TRANSIT};
use crate::process::{Process, Task};
use crate::space::{Block, Vma};
use crate::standing_hints::Hints;
use crate::{Memory, Request, Scan};
use pagefit_types::hints::{Hint, LAST_RANK, Sheet};
use pagefit_types::memory::{Residency, SkipReason};
use pagefit_types::{Address, Bytes, GROUP, Range};
use std::collections::BTreeMap;
use std::time::Duration;

/// Two ranks for each halving of the gain.
pub fn rank_for(gain: f64) -> u16 {
    (-2.0 * gain.log2()).clamp(0.0, f64::from(LAST_RANK - 1)) as u16
}

impl Process {
    pub fn keep_blocks_in_transit(&mut self, scan: &mut Scan, now: Duration) {
        let found = scan.blocks.len();
        for block in self.space.blocks.iter_mut().filter(|_| self.abilities.hints) {
            let is_missing =
                scan.blocks[..found].binary_search_by_key(&block.at, |seen| seen.at).is_err();
            block.missing = block.missing.or(Some(now)).filter(|_| is_missing);
            if block.missing.is_some_and(|since| now < since + IN_TRANSIT) {
                scan.blocks.push(Residency {
                    at: block.at,
                    resident: block.resident,
                    huge: Some(block.huge),
                });
            }
        }
        if scan.blocks.len() > found {
            scan.blocks.sort_by_key(|seen| seen.at);
        }
    }

    /// A huge page that a hint has brought about is pagefit's own, with all that it gained.
    pub fn note_promotions(&mut self, now: Duration) {
        self.hints.needs_scan = false;
        let is_huge = |at: Address| {
            self.space.block(at).filter(|block| block.huge).map(|block| (at, block.growth))
        };
        for (at, growth) in Vec::from_iter(self.hints.promised().filter_map(is_huge)) {
            self.space.made_huge(at, growth, now);
            self.hints.arrived(at, self.space.pages.huge);
        }
    }

    fn hintable(&self) -> impl Iterator<Item = &Vma> {
        let is_open = |vma: &&Vma| vma.segment.is_none() && vma.barred().is_none();
        self.space.vmas.iter().filter(is_open).filter(|vma| !vma.history.has_lazy_free)
    }

    /// Huge pages in a hot group should join their runs, and be made again when they are split.
    fn want_hot_huge_pages(&mut self) {
        let (size, watched) = (self.space.pages.huge * GROUP, self.watched.max(0.25));
        for group in
            self.space.blocks.chunk_by_mut(|a, b| a.at.align_down(size) == b.at.align_down(size))
        {
            let stall = group.iter().map(|b| b.heat.stall).sum::<f64>() / watched / GROUP as f64;
            let is_hot = group.iter().map(|b| b.heat.count()).sum::<f64>() > CHANCE;
            let rank = group.iter().find_map(|b| b.hint_rank).or(is_hot.then(|| rank_for(stall)));
            group
                .iter_mut()
                .filter(|b| b.huge)
                .for_each(|block| block.hint_rank = block.hint_rank.or(rank));
        }
    }

    /// The sizes that a plan gives a mapping, and then those that an earlier pagefit gave it.
    fn wishes<'a>(&'a self, vma: &'a Vma) -> impl Iterator<Item = Hint> + 'a {
        let all = vma.sized.iter().chain(&self.hints.inherited);
        all.map(|&hint| Hint { range: hint.range.intersect(vma.range), ..hint })
            .filter(|hint| !hint.range.is_empty())
    }

    /// Each block that should be huge, best first, with the largest size that it may be part of.
    fn wanted_blocks(&self) -> Vec<Hint> {
        let (huge, mut wanted) = (self.space.pages.huge, BTreeMap::new());
        let nearest = |at: Address| (at + huge.scale(0.5)).align_down(huge);
        for vma in self.hintable() {
            for wish in self.wishes(vma).filter(|wish| wish.size >= huge) {
                let blocks = Range::new(nearest(wish.range.start), nearest(wish.range.end));
                blocks
                    .intersect(vma.range.inner(huge))
                    .steps(huge)
                    .for_each(|at| _ = wanted.entry(at).or_insert((wish.rank, wish.size)));
            }
            for block in self.space.blocks_in(vma.range).iter().filter(|b| !b.is_held_back()) {
                block
                    .hint_rank
                    .into_iter()
                    .for_each(|rank| _ = wanted.entry(block.at).or_insert((rank, huge * GROUP)));
            }
        }
        let wanted = wanted.into_iter().filter(|&(at, _)| !self.demotion.is_demoted(at));
        let mut hints = Vec::from_iter(
            wanted.map(|(at, (rank, size))| Hint::new(rank, size, Range::at(at, huge))),
        );
        hints.sort_by_key(|hint| hint.rank);
        hints
    }

    /// Gives the wanted blocks what `room` allows. Returns those that are or will be huge, in address
    /// order, and those that are refused.
    fn grant(
        &mut self,
        mut room: Memory,
        at_faults: bool,
        sheet: &mut Sheet,
    ) -> (Vec<Hint>, Vec<Hint>) {
        let (huge, mut granted, mut refused) = (self.space.pages.huge, Vec::new(), Vec::new());
        self.hints.stop_awaiting();
        for hint in self.wanted_blocks() {
            let (at, block) = (hint.range.start, self.space.block(hint.range.start));
            let fills = at_faults && self.space.vma(at).is_some_and(|vma| vma.fills);
            let cost = Memory { added: if block.is_none() { huge } else { Bytes::ZERO }, huge };
            let is_ready = block
                .map_or(fills && room.added >= huge, |b| fills || b.resident >= huge.scale(FULL));
            if block.is_some_and(|block| block.huge) {
                granted.push(hint);
            } else if room.huge < huge {
                refused.push(hint);
            } else if is_ready {
                granted.push(Hint { at_faults: block.is_none(), ..hint });
                self.hints.awaited.insert(at, cost.added);
                room = room - cost;
            } else {
                sheet.spare(hint.range);
            }
        }
        self.hints.reserved =
            self.hints.awaited.values().map(|&added| Memory { added, huge }).sum();
        self.hints.refused = refused.iter().map(|hint| hint.range.start).collect();
        granted.sort_by_key(|hint| hint.range);
        (granted, refused)
    }

    /// Only a program that pagefit started is sure to be watched while hints `at_faults` add memory.
    pub fn choose_hints(&mut self, room: Memory, at_faults: bool) -> Request {
        self.want_hot_huge_pages();
        let ([base, small_group, huge, huge_group], mut sheet) =
            (self.space.pages.with_groups(), Sheet::new(self.space.pages));
        for vma in self.hintable().filter(|vma| vma.is_open()) {
            self.demotion
                .demoted_in(vma.range)
                .for_each(|group| sheet.wish(Hint::new(0, base, group.intersect(vma.range))));
        }
        // A huge page is charged before the small ones that it replaces are freed.
        let room = if self.is_near_limit { Memory::NONE } else { room };
        let (granted, refused) = self.grant(room, at_faults, &mut sheet);
        for group in granted.chunk_by(|a, b| a.range.outer(huge_group) == b.range.outer(huge_group))
        {
            // One fault would take the whole group, so the budget must have paid for all of it.
            if group.iter().filter(|hint| hint.size >= huge_group).count() as u64 == GROUP {
                let rank = group.iter().map(|hint| hint.rank).fold(LAST_RANK, u16::min);
                let (at_faults, range) =
                    (group.iter().any(|hint| hint.at_faults), group[0].range.outer(huge_group));
                sheet.wish(Hint { rank, at_faults, size: huge_group, range });
            }
            for &hint in group {
                // A hint would keep the rest of the group out of this page's run.
                if hint.size > huge && self.space.block(hint.range.start).is_some_and(|b| b.huge) {
                    sheet.spare(hint.range);
                }
                sheet.wish(Hint { size: huge, ..hint });
            }
        }
        // A small size would override the program's own request for huge pages.
        self.space
            .vmas
            .iter()
            .filter(|vma| vma.history.own_choice.is_some())
            .for_each(|vma| sheet.spare(vma.range));
        refused.into_iter().for_each(|hint| sheet.wish(Hint { size: small_group, ..hint }));
        for vma in self.hintable() {
            let is_kept_out = |b: &&Block| {
                !b.huge && matches!(b.skipped, Some(SkipReason::Sparse | SkipReason::HugeBudget))
            };
            for block in self
                .space
                .blocks_in(vma.range)
                .iter()
                .filter(is_kept_out)
                .filter(|b| b.planned.is_none())
            {
                sheet.wish(Hint::new(LAST_RANK - 1, small_group, Range::at(block.at, huge)));
            }
            self.wishes(vma)
                .for_each(|wish| sheet.wish(Hint { size: wish.size.min(small_group), ..wish }));
        }
        Request::Hint {
            hints: sheet.finish(),
            awaited: self.hints.awaited.keys().copied().collect(),
        }
    }

    pub fn withdraw_hints(&mut self) -> Request {
        self.hints.stop_awaiting();
        Request::Hint { hints: Vec::new(), awaited: Vec::new() }
    }

    pub fn observe_hints(&mut self, standing: Option<Vec<Hint>>) {
        let any_stands = standing.as_ref().is_some_and(|hints| !hints.is_empty());
        if std::mem::replace(&mut self.hints.any_stands, any_stands) && !any_stands {
            self.hints.needs_scan = true;
            self.want(Task::Scan, Duration::ZERO);
        }
        match standing {
            Some(standing) => self.report.note_hints(&standing),
            None => (self.abilities.hints, self.hints) = (false, Hints::default()),
        }
    }

    /// Takes the access bits of a round of probes.
    pub fn observe_idle(&mut self, probed: &[(Address, bool)], is_short: bool, now: Duration) {
        let demotions = self.demotion.end_round(&mut self.space, probed, is_short, now);
        self.want(Task::Probe, if is_short { now } else { now + ROUND });
        if !demotions.is_empty() {
            // The hint for small pages must stand first, or the kernel would promote them again.
            self.rest(Task::Hint, Duration::ZERO);
            self.want(Task::Hint, Duration::ZERO);
        }
        self.queue.extend(demotions);
        if is_short {
            self.want(Task::Flags, now);
        }
    }
}
