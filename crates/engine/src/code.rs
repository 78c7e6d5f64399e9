//! Follows where a process's instruction samples fall, and claims huge pages for the hot regions.
//!
//! Private, writable code that a JIT compiler made, such as HotSpot's and V8's, is collapsed like
//! data. Code that is huge already counts against neither budget.

use crate::constants::{NEVER, back_off};
use crate::report::{CodeReport, LeftSmall};
use crate::space::AddressSpace;
use crate::{Change, CodeVma, Memory, Outcome};
use pagefit_types::code::Threshold;
use pagefit_types::code::{self, CodePlan, CodeSkipReason, LEAST_SECONDS, Occupancy};
use pagefit_types::memory::SkipReason;
use pagefit_types::profile::Sample;
use pagefit_types::text::file_name;
use pagefit_types::tlb::CodeTlb;
use pagefit_types::{Address, Bytes, Range};
use std::collections::BTreeMap;
use std::time::Duration;

/// A region that stays small is looked at again after this long, and twice as long each time.
const FIRST_WAIT: Duration = Duration::from_millis(50);
/// A region is given up when the kernel has refused it this often.
const REFUSALS: u32 = 4;
/// Reasons are told apart for this many files.
const MAX_FILES: usize = 256;

/// A region that drew samples or is planned, and could be huge.
#[derive(Default)]
struct Region {
    inode: u64,
    samples: u64,
    seconds: f64,
    is_planned: bool,
    /// Whether its last inspection found it worth a huge page, and that has not been tried yet.
    is_wanted: bool,
    seen: Occupancy,
    /// The resident memory that pagefit added, once it has collapsed the file's pages.
    added: Option<Bytes>,
    skipped: Option<CodeSkipReason>,
    refusals: u32,
    inspections: u32,
    next_inspection: Duration,
}

impl Region {
    fn is_hot(&self) -> bool {
        self.repays(LEAST_SECONDS)
    }

    fn repays(&self, least: f64) -> bool {
        self.is_planned || self.seconds >= least
    }
}

#[derive(Default)]
pub struct Code {
    /// In address order.
    vmas: Vec<CodeVma>,
    regions: BTreeMap<Address, Region>,
    /// The samples outside those regions, by file. Only a file with room for a huge page is named.
    elsewhere: BTreeMap<(CodeSkipReason, String), u64>,
    pub samples: u64,
}

fn vma_at(vmas: &[CodeVma], at: Address) -> Option<&CodeVma> {
    Range::at(at, Bytes(1)).overlapping(vmas, |vma| vma.range).first()
}

fn region_of(vma: &CodeVma, at: Address, huge: Bytes) -> Result<Address, CodeSkipReason> {
    let region = code::region_of(at, vma.range, (vma.inode != 0).then_some(vma.offset), huge)?;
    vma.is_open.then_some(region).ok_or(CodeSkipReason::Protected)
}

fn for_code(reason: SkipReason) -> CodeSkipReason {
    match reason {
        SkipReason::Sparse => CodeSkipReason::Budget,
        SkipReason::HugeBudget => CodeSkipReason::HugeBudget,
        SkipReason::OptedOut => CodeSkipReason::OptedOut,
        SkipReason::Shared => CodeSkipReason::Protected,
        SkipReason::Refused => CodeSkipReason::Unsupported,
        SkipReason::Unsuitable => CodeSkipReason::Unreadable,
        SkipReason::Fragmented | SkipReason::MemoryLimit => CodeSkipReason::NoMemory,
        _ => CodeSkipReason::Busy,
    }
}

impl Code {
    pub fn vma(&self, at: Address) -> Option<&CodeVma> {
        vma_at(&self.vmas, at)
    }

    /// Takes the mappings of a scan, and forgets the regions that are gone.
    pub fn observe(&mut self, vmas: Vec<CodeVma>, huge: Bytes) {
        // A process that is ending shows none, and what became of its code is still to be told.
        if !vmas.is_empty() {
            self.regions.retain(|&at, region| {
                vma_at(&vmas, at).is_some_and(|vma| {
                    vma.inode == region.inode && region_of(vma, at, huge).is_ok()
                })
            });
            self.vmas = vmas;
        }
    }

    /// Marks a plan's regions, in files of the same name and as much code. Returns whether it found any.
    pub fn follow(&mut self, plan: &CodePlan, huge: Bytes) -> bool {
        for vma in self.vmas.iter().filter(|vma| vma.inode != 0 && vma.range.size() >= huge) {
            let own = plan.regions.iter().filter(|r| {
                file_name(&r.path) == file_name(&vma.name) && r.mapped == vma.range.size()
            });
            let into =
                own.filter_map(|planned| planned.offset.0.checked_sub(vma.offset.0).map(Bytes));
            for at in into.filter_map(|into| region_of(vma, vma.range.start + into, huge).ok()) {
                let region = self.regions.entry(at).or_default();
                (region.inode, region.is_planned) = (vma.inode, true);
            }
        }
        self.regions.values().any(|region| region.is_planned)
    }

    pub fn add(&mut self, sample: &Sample, huge: Bytes) {
        let Some(vma) = vma_at(&self.vmas, sample.address) else { return };
        self.samples += 1;
        match region_of(vma, sample.address, huge) {
            Ok(at) => {
                let region = self.regions.entry(at).or_default();
                (region.inode, region.samples) = (vma.inode, region.samples + 1);
                region.seconds += sample.seconds();
            }
            Err(reason) => {
                let is_named = vma.range.size() >= huge && self.elsewhere.len() < MAX_FILES;
                *self
                    .elsewhere
                    .entry((reason, if is_named { vma.name.clone() } else { String::new() }))
                    .or_default() += 1;
            }
        }
    }

    pub fn next_inspection(&self) -> Duration {
        self.regions
            .values()
            .filter(|r| !r.seen.huge)
            .map(|r| r.next_inspection)
            .fold(NEVER, Duration::min)
    }

    pub fn inspect_all(&mut self) {
        self.regions.values_mut().for_each(|region| region.next_inspection = Duration::ZERO);
    }

    pub fn due_for_inspection(&mut self, now: Duration) -> Option<Vec<Address>> {
        let mut due = Vec::new();
        for (&at, region) in
            self.regions.iter_mut().filter(|(_, r)| !r.seen.huge && r.next_inspection <= now)
        {
            region.next_inspection = now + back_off(FIRST_WAIT, region.inspections);
            region.inspections += u32::from(region.is_hot() || region.inspections < 4);
            due.push(at);
        }
        (!due.is_empty()).then_some(due)
    }

    /// Whether a region has yet to be collapsed, or to be seen huge.
    pub fn is_pending(&self) -> bool {
        self.regions.values().any(|r| r.is_hot() && !r.seen.huge && r.skipped.is_none())
    }

    /// What was added for files, and the size of their new huge pages.
    pub fn held(&self, huge: Bytes) -> Memory {
        self.regions.values().filter_map(|region| Some(Memory { added: region.added?, huge })).sum()
    }

    /// Takes the allocator's answer.
    pub fn skip(&mut self, at: Address, reason: Option<SkipReason>) {
        self.regions.entry(at).and_modify(|region| region.skipped = reason.map(for_code));
    }

    pub fn book(&mut self, change: Change, outcome: Outcome, now: Duration) {
        let Some(region) = self.regions.get_mut(&change.address()) else { return };
        (region.skipped, region.is_wanted) = (outcome.err().map(for_code), false);
        region.refusals += u32::from(outcome == Err(SkipReason::Refused));
        match (change, outcome) {
            (Change::Remap(_), Ok(_)) => region.seen.huge = true,
            (_, Ok(added)) => {
                (region.added, region.inspections, region.next_inspection) =
                    (Some(added), 0, now + FIRST_WAIT)
            }
            (_, Err(_)) => {}
        }
    }

    /// None unless some of its code has room for a huge page.
    pub fn report(&self, space: &AddressSpace) -> Option<CodeReport> {
        let (huge, mut small) = (space.pages.huge, self.elsewhere.clone());
        let Memory { added, huge: collapsed } = self.held(huge);
        let mut report =
            CodeReport { added, collapsed, samples: self.samples, ..CodeReport::default() };
        for (&at, region) in &self.regions {
            // A process may end between the collapse and the inspection that would confirm it.
            let block = space.block(at);
            if region.seen.huge
                || region.added.is_some() && region.skipped.is_none()
                || block.is_some_and(|b| b.huge)
            {
                (report.huge, report.samples_on_huge) =
                    (report.huge + huge, report.samples_on_huge + region.samples);
            } else {
                let as_data = block
                    .filter(|_| region.is_wanted)
                    .and_then(|b| space.vma(at)?.barred().or(b.skipped));
                let unsettled =
                    if region.is_hot() { CodeSkipReason::Busy } else { CodeSkipReason::Cold };
                let reason = as_data.map(for_code).or(region.skipped).unwrap_or(unsettled);
                *small
                    .entry((reason, self.vma(at).map(|vma| vma.name.clone()).unwrap_or_default()))
                    .or_default() += region.samples;
            }
        }
        let has_room = !self.regions.is_empty() || small.keys().any(|key| !key.1.is_empty());
        let part = |((reason, name), samples)| LeftSmall {
            reason,
            path: Some(name).filter(|name: &String| name.starts_with('/')),
            samples,
        };
        report.left_small = small.into_iter().map(part).collect();
        report.left_small.sort_by_key(|part| std::cmp::Reverse(part.samples));
        has_room.then_some(report)
    }

    /// Notes that the regions which have run for under so many seconds would not repay a huge page.
    pub fn skip_colder_than(&mut self, least: f64) {
        let cold = self.regions.values_mut().filter(|r| r.is_wanted && !r.repays(least));
        cold.for_each(|region| region.skipped = Some(CodeSkipReason::Cold));
    }

    /// The others that are worth one: whether each is a file's, its seconds, and its memory.
    pub fn wanted(&self, least: f64) -> impl Iterator<Item = (Address, bool, f64, Bytes)> {
        let wanted = self.regions.iter().filter(move |(_, r)| r.is_wanted && r.repays(least));
        wanted.map(|(&at, region)| (at, region.inode != 0, region.seconds, region.seen.resident))
    }

    pub fn observe_region(&mut self, at: Address, seen: Occupancy) {
        self.regions.entry(at).and_modify(|region| region.seen = seen);
    }

    /// Judges regions by the occupancy threshold. Returns those that are to be mapped again.
    pub fn judge(
        &mut self,
        inspected: &[Address],
        tlb: CodeTlb,
        threshold: Threshold,
    ) -> Vec<Address> {
        let (regions, mut remaps) = (&mut self.regions, Vec::new());
        let mut hot = Vec::from_iter(regions.iter_mut().filter(|(_, region)| region.is_hot()));
        hot.sort_by(|a, b| b.1.seconds.total_cmp(&a.1.seconds));
        let admitted = code::admit(Vec::from_iter(hot.iter().map(|(_, r)| r.seen)), tlb, threshold);
        for ((&at, region), is_admitted) in hot.into_iter().zip(admitted) {
            if !inspected.contains(&at) || region.seen.huge || region.refusals == REFUSALS {
                region.is_wanted &= !region.seen.huge;
            } else if region.added.is_some() {
                // The kernel left this process its small mappings, or cannot say that it did not.
                remaps.push(at);
            } else {
                region.is_wanted = is_admitted || region.is_planned;
                let earlier = region.skipped.filter(|&reason| reason != CodeSkipReason::Threshold);
                region.skipped =
                    if region.is_wanted { earlier } else { Some(CodeSkipReason::Threshold) };
            }
        }
        remaps
    }
}
