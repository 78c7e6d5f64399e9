//! Which hints a process should have on the pagefit kernel.
//!
//! A hint for huge pages is left to promotion, which adds no memory. Faults follow it only where a
//! plan says that the mapping fills, and only on credit that is repaid as the pages are seen used.

use super::{Area, Block, Reason, Residency, Space};
use crate::hints::{Hint, LAST_RANK, Sheet, rank_of};
use crate::{Address, Bytes, GROUP, Range};
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::Duration;

/// A group of huge pages with this many samples is hot.
const HOT_GROUP: f64 = 2.5;
const TRANSIT: Duration = Duration::from_millis(250);
/// Samples of a fill may arrive this long after a scan has seen it.
const FIRST_TOUCHES: Duration = Duration::from_millis(500);
/// The huge pages that faults may take on a plan's word, beyond what is known to be in use.
const FIRST_CREDIT: Bytes = Bytes::mib(256);
/// A block counts as full from this share, since pages that are being moved do not show.
const FULL: f64 = 15.0 / 16.0;

/// Two ranks for each halving of the stalled seconds a second.
pub(super) fn rank_for(rate: f64) -> u16 {
    (-2.0 * rate.log2()).clamp(0.0, f64::from(LAST_RANK - 1)) as u16
}

impl Space {
    /// The kernel takes hints, and these are there from an earlier pagefit.
    pub fn start_hinting(&mut self, standing: Vec<Hint>) {
        (self.hinting, self.bequeathed) = (true, standing);
    }

    pub fn stop_hinting(&mut self) {
        self.hinting = false;
        self.awaited.clear();
        self.refused.clear();
        self.usage.clear();
    }

    /// Takes the ranges of a hints file, hottest first. Each gets the largest size that it holds.
    pub fn follow_ranges(&mut self, ranges: &[Range]) {
        let sizes = self.pages.with_groups();
        for (i, &range) in ranges.iter().enumerate().filter(|_| self.hinting) {
            let size = sizes.into_iter().rfind(|&size| !range.inner(size).is_empty());
            let size = size.unwrap_or(sizes[0]);
            let first = self.areas.partition_point(|area| area.range.end <= range.start);
            for area in self.areas[first..].iter_mut().take_while(|a| a.range.start < range.end) {
                let (rank, blocks) = (rank_of(i, ranges.len()), range.inner(size.min(sizes[2])));
                area.sized.push(Hint::new(rank, size, blocks));
                // The ends would be rounded to the nearest huge page.
                if size >= sizes[2] && blocks != range {
                    area.sized.push(Hint::new(rank, sizes[1], range));
                }
            }
        }
    }

    fn hintable(&self) -> impl Iterator<Item = &Area> {
        let open = |a: &&Area| a.segment.is_none() && a.barred(self.pages.huge).is_none();
        self.areas.iter().filter(open).filter(|area| !area.lazily_freed)
    }

    /// Huge pages in a hot group should join their runs, and stay so when they come apart.
    fn want_hot_huge_pages(&mut self) {
        let (size, watched) = (self.pages.huge * GROUP, self.watched.max(0.25));
        let same_group = |a: &Block, b: &Block| a.at.align_down(size) == b.at.align_down(size);
        for group in self.blocks.chunk_by_mut(same_group) {
            let rate = group.iter().map(|b| b.stall).sum::<f64>() / watched / GROUP as f64;
            let is_hot = group.iter().map(|b| b.count).sum::<f64>() >= HOT_GROUP;
            let rank = group.iter().find_map(|b| b.wanted).or(is_hot.then(|| rank_for(rate)));
            for block in group.iter_mut().filter(|b| b.huge) {
                block.wanted = block.wanted.or(rank);
            }
        }
    }

    /// The area's wishes from a plan, and then those from an earlier pagefit.
    fn wishes<'a>(&'a self, area: &'a Area) -> impl Iterator<Item = Hint> + 'a {
        let all = area.sized.iter().chain(&self.bequeathed);
        all.map(|&hint| Hint { range: hint.range.intersect(area.range), ..hint })
            .filter(|hint| !hint.range.is_empty())
    }

    /// Each block that should be huge, with its rank and the largest size that it may be part of.
    fn wanted_blocks(&self) -> BTreeMap<Address, (u16, Bytes)> {
        let (huge, mut wanted) = (self.pages.huge, BTreeMap::new());
        for area in self.hintable() {
            for wish in self.wishes(area).filter(|wish| wish.size >= huge) {
                let nearest = |at: Address| (at + huge.scale(0.5)).align_down(huge);
                let blocks = Range::new(nearest(wish.range.start), nearest(wish.range.end));
                for at in blocks.intersect(area.range.inner(huge)).steps(huge) {
                    wanted.entry(at).or_insert((wish.rank, wish.size));
                }
            }
            for block in self.blocks_in(area.range) {
                if let Some(rank) = block.wanted {
                    wanted.entry(block.at).or_insert((rank, huge * GROUP));
                }
            }
        }
        wanted.retain(|&at, _| !self.is_demoted(at));
        wanted
    }

    /// Best first. `room` is what `--huge-budget` leaves for blocks that are not huge yet, and
    /// `credit` the most that faults may add.
    pub fn hints(&mut self, room: Option<Bytes>, credit: Bytes) -> Vec<Hint> {
        let (resident, vouched) = self
            .blocks
            .iter()
            .fold((FIRST_CREDIT, Bytes::ZERO), |s, b| (s.0 + b.resident, s.1 + b.vouched));
        let mut credit = credit.min(resident.saturating_sub(vouched * 2));
        self.want_hot_huge_pages();
        let ([base, small_group, huge, huge_group], mut sheet) =
            (self.pages.with_groups(), Sheet::new(self.pages));
        for area in self.hintable().filter(|area| area.own_choice.is_none()) {
            for group in self.demoted_in(area.range) {
                sheet.wish(Hint::new(0, base, group.intersect(area.range)));
            }
        }

        let mut ranked: Vec<_> = self.wanted_blocks().into_iter().collect();
        ranked.sort_by_key(|&(_, (rank, _))| rank);
        let (mut granted, mut awaited, mut refused) = (BTreeMap::new(), Vec::new(), Vec::new());
        for (at, (rank, most)) in ranked {
            let (block, range) = (self.block(at), Range::at(at, huge));
            let fills = self.area_at(at).is_some_and(|area| area.fills);
            let hint = Hint::new(rank, most, range);
            if block.is_some_and(|b| b.huge) {
                granted.insert(at, hint);
            } else if room.is_some_and(|room| room < huge * (awaited.len() as u64 + 1)) {
                refused.push(Hint { size: small_group, ..hint });
            } else if block.is_none() && fills && credit >= huge {
                credit = credit.saturating_sub(huge);
                granted.insert(at, Hint { at_faults: true, ..hint });
                awaited.push(at);
            } else if block.is_some_and(|b| fills || b.resident >= huge.scale(FULL)) {
                granted.insert(at, hint);
                awaited.push(at);
            } else {
                sheet.spare(range);
            }
        }
        let granted: Vec<Hint> = granted.into_values().collect();
        for group in granted.chunk_by(|a, b| a.range.outer(huge_group) == b.range.outer(huge_group))
        {
            if group.iter().filter(|hint| hint.size >= huge_group).count() as u64 == GROUP {
                let rank = group.iter().map(|hint| hint.rank).fold(LAST_RANK, u16::min);
                let at_faults = group.iter().any(|hint| hint.at_faults);
                sheet.wish(Hint {
                    rank,
                    at_faults,
                    size: huge_group,
                    range: group[0].range.outer(huge_group),
                });
            }
            for &hint in group {
                // A hint would keep the rest of the group out of this page's run.
                if hint.size > huge && self.block(hint.range.start).is_some_and(|b| b.huge) {
                    sheet.spare(hint.range);
                }
                sheet.wish(Hint { size: huge, ..hint });
            }
        }

        // A small size would override the program's own request for huge pages.
        self.areas.iter().filter(|a| a.own_choice.is_some()).for_each(|a| sheet.spare(a.range));
        self.refused = refused.iter().map(|hint| hint.range.start).collect();
        refused.into_iter().for_each(|hint| sheet.wish(hint));
        for area in self.hintable() {
            let kept_out = |b: &&Block| {
                !b.huge && matches!(b.reason, Some(Reason::Sparse | Reason::HugeBudget))
            };
            for block in self.blocks_in(area.range).iter().filter(kept_out) {
                let range = Range::at(block.at, huge);
                sheet.wish(Hint::new(LAST_RANK - 1, small_group, range));
            }
            for wish in self.wishes(area) {
                sheet.wish(Hint { size: wish.size.min(small_group), ..wish });
            }
        }
        awaited.sort_unstable();
        self.refused.sort_unstable();
        self.awaited = awaited;
        sheet.finish()
    }

    /// The blocks that are hinted as huge and were not so yet, in address order.
    pub fn awaited(&self) -> &[Address] {
        &self.awaited
    }

    /// Why a small block is so, if hints account for it. `scarcity` is what limited their room.
    pub fn reason_from_hints(&self, at: Address, scarcity: Reason) -> Option<Reason> {
        let is_in = |blocks: &[Address]| blocks.binary_search(&at).is_ok();
        is_in(&self.awaited).then_some(Reason::Hinted).or(is_in(&self.refused).then_some(scarcity))
    }

    /// A block that the kernel is copying looks empty, so it is gone only after a while.
    pub(super) fn with_blocks_in_transit<'a>(
        &mut self,
        scan: &'a [Residency],
        now: Duration,
    ) -> Cow<'a, [Residency]> {
        let mut all = Cow::Borrowed(scan);
        for block in self.blocks.iter_mut().filter(|_| self.hinting) {
            let is_found = scan.binary_search_by_key(&block.at, |seen| seen.at).is_ok();
            block.missed = block.missed.or(Some(now)).filter(|_| !is_found);
            let Block { at, resident, huge, .. } = *block;
            let is_mapped =
                !Range::at(at, resident).overlapping(&self.areas, |a| a.range).is_empty();
            if is_mapped && block.missed.is_some_and(|since| now < since + TRANSIT) {
                all.to_mut().push(Residency { at, resident, huge: Some(huge) });
            }
        }
        if let Cow::Owned(all) = &mut all {
            all.sort_by_key(|seen| seen.at);
        }
        all
    }

    /// Takes a scanned block. A huge page that a hint has brought about is pagefit's own.
    pub(super) fn note_hinted(&mut self, block: &mut Block, now: Duration) {
        if self.hinting && block.growth * 2 >= self.pages.huge {
            let area = self.area_at_mut(block.at).filter(|area| !area.sized.is_empty());
            area.into_iter().for_each(|area| area.filling = now + FIRST_TOUCHES);
        }
        if block.huge
            && let Ok(i) = self.awaited.binary_search(&block.at)
        {
            self.awaited.remove(i);
            // One that a fault made holds memory that only the plan vouches for.
            block.vouched = if block.ours { block.vouched } else { block.growth };
            block.ours = true;
        }
    }
}
