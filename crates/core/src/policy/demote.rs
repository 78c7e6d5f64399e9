//! Which huge pages have gone cold, and should give their memory to others.
//!
//! Memory that has huge pages stops missing, so a lack of samples says nothing. Only an access bit
//! that stays clear counts as cold. Clearing one unfolds its group, so a group is probed only while
//! others lack huge pages, only if no sample shows it in use, and ever more rarely if it is.

use super::{Area, Reason, Space};
use crate::hints::LAST_RANK;
use crate::{Address, GROUP, Range};
use std::time::Duration;

/// The time between marking and reading access bits.
pub const ROUND: Duration = Duration::from_secs(1);
/// A group is demoted below the first average use, and may be promoted again above the second.
const COLD: f64 = 0.1;
const WARM: f64 = 0.7;
/// The samples in one round that show a group to be in use. Fewer may be misread addresses.
const EVIDENCE: u32 = 2;
/// The most groups to probe, and to demote, in one round.
const PROBED: usize = 64;
const DEMOTED: usize = 2;
/// Huge pages that a demotion left, as pinned ones, wait this long for the next.
const RETRY: Duration = Duration::from_secs(20);

/// How much one aligned group of blocks is used.
#[derive(Clone, Copy, Debug)]
pub(super) struct Usage {
    /// The moving average of the rounds in which it was touched.
    average: f64,
    samples: u32,
    /// Whether its access bits stayed clear in the round that has just ended.
    is_idle: bool,
    is_demoted: bool,
    demotions: u32,
    /// The probes in a row that found it touched, and when the next is due.
    touches: u32,
    next_probe: Duration,
}

impl Usage {
    const NEW: Self = Self {
        average: 1.0,
        samples: 0,
        is_idle: false,
        is_demoted: false,
        demotions: 0,
        touches: 0,
        next_probe: Duration::ZERO,
    };

    /// Each demotion that was taken back makes the next one twice as slow to come.
    fn observe(&mut self, touched: bool) {
        let weight = if touched { 0.5 } else { 0.5_f64.powi(1 + self.demotions as i32) };
        self.average += weight * (f64::from(u8::from(touched)) - self.average);
        if self.is_demoted && self.average > WARM {
            (self.is_demoted, self.demotions) = (false, self.demotions + 1);
        }
    }
}

impl Space {
    fn group_of(&self, at: Address) -> Range {
        Range::at(at, self.pages.base).outer(self.pages.huge * GROUP)
    }

    pub(super) fn note_use(&mut self, at: Address) {
        if self.hinting {
            let group = self.group_of(at).start;
            self.usage.entry(group).or_insert(Usage::NEW).samples += 1;
        }
    }

    pub(super) fn is_demoted(&self, at: Address) -> bool {
        self.usage.get(&self.group_of(at).start).is_some_and(|usage| usage.is_demoted)
    }

    pub(super) fn demoted_in(&self, range: Range) -> impl Iterator<Item = Range> {
        let groups = self.usage.range(self.group_of(range.start).start..range.end);
        groups.filter(|(_, usage)| usage.is_demoted).map(|(&at, _)| self.group_of(at))
    }

    /// The huge pages that pagefit may take from the program, in address order.
    fn demotable(&self, range: Range) -> impl Iterator<Item = Address> {
        let open = |area: &&Area| area.segment.is_none() && area.own_choice.is_none();
        let areas = range.overlapping(&self.areas, |area| area.range).iter().filter(open);
        let blocks = areas.flat_map(move |area| self.blocks_in(area.range.intersect(range)));
        blocks.filter(|block| block.huge).map(|block| block.at)
    }

    /// Ends a round. `probed` says, in address order, whether each probed block was touched.
    pub fn end_round(&mut self, probed: &[(Address, bool)], now: Duration) {
        for (group, mut usage) in std::mem::take(&mut self.usage) {
            let group = self.group_of(group);
            let bits = group.overlapping(probed, |&(at, _)| Range::at(at, self.pages.huge));
            let sampled = std::mem::take(&mut usage.samples) >= EVIDENCE;
            let touched = bits.iter().any(|&(_, touched)| touched);
            usage.is_idle = !(bits.is_empty() || sampled || touched);
            if sampled || !bits.is_empty() || usage.is_demoted {
                usage.observe(sampled || touched);
            }
            if sampled || touched {
                usage.touches += u32::from(touched);
                usage.next_probe = now + ROUND * (4 << usage.touches.min(6));
            } else if !bits.is_empty() {
                usage.touches = 0;
            }
            // Only hinted memory is refolded.
            for &(at, _) in bits.iter().filter(|_| touched) {
                let span = self.span(Range::at(at, self.pages.huge));
                self.blocks[span]
                    .iter_mut()
                    .for_each(|b| _ = b.wanted.get_or_insert(LAST_RANK - 1));
            }
            if !self.blocks_in(group).is_empty() {
                self.usage.insert(group.start, usage);
            }
        }
    }

    /// The blocks whose access bits to clear for the next round, in address order.
    pub fn choose_probes(&mut self, now: Duration) -> Vec<Address> {
        let everything = Range::new(Address(0), Address(u64::MAX));
        let mut groups: Vec<Range> =
            self.demotable(everything).map(|at| self.group_of(at)).collect();
        groups.dedup();
        groups.retain(|group| {
            let usage = self.usage.entry(group.start).or_insert(Usage::NEW);
            usage.next_probe <= now
        });
        groups.into_iter().take(PROBED).flat_map(|group| self.demotable(group)).collect()
    }

    /// The blocks to demote in this round. From now on their groups are hinted as small.
    pub fn choose_demotions(&mut self, now: Duration) -> Vec<Address> {
        let cold = self.usage.iter().filter(|(_, usage)| usage.is_idle && usage.average < COLD);
        let groups = cold.map(|(&at, _)| self.group_of(at));
        let groups: Vec<Range> =
            groups.filter(|&group| self.demotable(group).next().is_some()).take(DEMOTED).collect();
        for &group in &groups {
            self.usage.entry(group.start).and_modify(|usage| {
                (usage.is_demoted, usage.is_idle, usage.next_probe) = (true, false, now + RETRY)
            });
            let span = self.span(group);
            for block in &mut self.blocks[span] {
                (block.wanted, block.reason) = (None, Some(Reason::Cold));
            }
        }
        groups.into_iter().flat_map(|group| self.demotable(group)).collect()
    }
}
