//! Follows where a process's instruction samples fall, and gives the hot regions huge pages.

use super::Changer;
use super::changer::hindrance;
use super::code_summary::{CodeOutcome, LeftSmall};
use pagefit_core::code::{self, CodePlan, Hindrance, LEAST_SECONDS, Occupancy, Threshold};
use pagefit_core::policy::Allowance;
use pagefit_core::profile::{Sample, file_name};
use pagefit_core::tlb::CodeTlb;
use pagefit_core::{Address, Bytes, Range};
use pagefit_linux::maps::Mapping;
use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::Duration;

/// A region that stays small is looked at again after this long, and twice as long each time.
const FIRST_WAIT: Duration = Duration::from_millis(50);
const DOUBLINGS: u32 = 9;
/// A region is given up when the kernel has refused it this often.
const REFUSALS: u32 = 4;
/// Hindrances are told apart for this many files.
const MAX_FILES: usize = 256;

static TLB: LazyLock<CodeTlb> = LazyLock::new(|| pagefit_linux::cpu::tlb().code);

/// A region that drew samples or is planned, and could be huge.
#[derive(Default)]
struct Region {
    inode: u64,
    samples: u64,
    seconds: f64,
    is_planned: bool,
    seen: Occupancy,
    /// The resident memory that pagefit added, once it has collapsed the file's pages.
    added: Option<Bytes>,
    hindrance: Option<Hindrance>,
    refusals: u32,
    looks: u32,
    next_look: Duration,
}

impl Region {
    fn is_due(&self, now: Duration) -> bool {
        !self.seen.huge && now >= self.next_look
    }

    fn is_hot(&self) -> bool {
        self.is_planned || self.seconds >= LEAST_SECONDS
    }
}

#[derive(Default)]
pub struct Code {
    /// The executable mappings, in address order.
    pub mappings: Vec<Mapping>,
    regions: BTreeMap<Address, Region>,
    /// The samples outside those regions, by file. Only a file with room for a huge page is named.
    hindered: BTreeMap<(Hindrance, String), u64>,
    pub samples: u64,
}

pub fn mapping_at(mappings: &[Mapping], at: Address) -> Option<&Mapping> {
    Range::at(at, Bytes(1)).overlapping(mappings, |mapping| mapping.range).first()
}

fn region_of(mapping: &Mapping, at: Address, huge: Bytes) -> Result<Address, Hindrance> {
    let offset = (mapping.inode != 0).then_some(mapping.offset);
    let region = code::region_of(at, mapping.range, offset, huge)?;
    let is_open = match mapping.inode {
        0 => mapping.is_private_data(),
        _ => &mapping.permissions == b"r-xp",
    };
    is_open.then_some(region).ok_or(Hindrance::Protected)
}

impl Code {
    /// Takes the mappings of a scan, and forgets the regions that are gone.
    pub fn observe(&mut self, mut mappings: Vec<Mapping>, huge: Bytes) {
        mappings.retain(Mapping::is_code);
        self.regions.retain(|&at, region| {
            mapping_at(&mappings, at)
                .is_some_and(|m| m.inode == region.inode && region_of(m, at, huge).is_ok())
        });
        self.mappings = mappings;
    }

    /// Marks a plan's regions, in files of the same name and as much code. Returns how many it found.
    pub fn follow(&mut self, plan: &CodePlan, huge: Bytes) -> usize {
        for mapping in self.mappings.iter().filter(|m| m.inode != 0 && m.range.size() >= huge) {
            let own =
                plan.regions.iter().filter(|r| file_name(&r.path) == file_name(&mapping.name));
            let own = own.filter(|planned| planned.mapped == mapping.range.size());
            let into = own.filter_map(|planned| planned.offset.0.checked_sub(mapping.offset.0));
            for into in into.map(Bytes).filter(|&into| into < mapping.range.size()) {
                if let Ok(at) = region_of(mapping, mapping.range.start + into, huge) {
                    let region = self.regions.entry(at).or_default();
                    (region.inode, region.is_planned) = (mapping.inode, true);
                }
            }
        }
        self.regions.values().filter(|region| region.is_planned).count()
    }

    pub fn add(&mut self, sample: &Sample, huge: Bytes) {
        let Some(mapping) = mapping_at(&self.mappings, sample.address) else { return };
        self.samples += 1;
        match region_of(mapping, sample.address, huge) {
            Ok(at) => {
                let region = self.regions.entry(at).or_default();
                region.inode = mapping.inode;
                region.samples += 1;
                region.seconds += sample.seconds();
            }
            Err(hindrance) => {
                let is_named = mapping.range.size() >= huge && self.hindered.len() < MAX_FILES;
                let name = if is_named { mapping.name.clone() } else { String::new() };
                *self.hindered.entry((hindrance, name)).or_default() += 1;
            }
        }
    }

    /// Reads the page tables of the regions that are due. Returns each with what it holds.
    pub fn look(&mut self, changer: &Changer) -> Vec<(Address, Occupancy)> {
        let (now, pages) = (changer.now(), changer.space.pages());
        let mut looked = Vec::new();
        for (&at, region) in self.regions.iter_mut().filter(|(_, region)| region.is_due(now)) {
            if let Ok(seen) = changer.process.occupancy(at, pages) {
                // Before Linux 6.7 only the tuner's own record says what is huge.
                let huge = seen.huge || changer.space.block(at).is_some_and(|block| block.huge);
                region.seen = Occupancy { huge, ..seen };
                looked.push((at, region.seen));
            }
            region.next_look = now + FIRST_WAIT * (1 << region.looks.min(DOUBLINGS));
            region.looks += u32::from(region.is_hot() || region.looks < 4);
        }
        looked
    }

    /// A last look, however recent the one before.
    pub fn look_at_all(&mut self, changer: &Changer) {
        self.regions.values_mut().for_each(|region| region.next_look = Duration::ZERO);
        self.look(changer);
    }

    /// Collapses the regions that repay it, hottest first, for one batch. Returns whether it
    /// tried any.
    pub fn promote(
        &mut self,
        changer: &mut Changer,
        threshold: Option<Threshold>,
        allowance: &mut Allowance,
    ) -> bool {
        let (began, looked) = (changer.now(), self.look(changer));
        if looked.is_empty() {
            return false;
        }
        let tlb = *TLB;
        let mut hot: Vec<_> = self.regions.iter_mut().filter(|(_, r)| r.is_hot()).collect();
        hot.sort_by(|a, b| b.1.seconds.total_cmp(&a.1.seconds));
        let seen: Vec<Occupancy> = hot.iter().map(|(_, region)| region.seen).collect();
        let admitted = code::admit(seen, tlb, threshold.unwrap_or(Threshold::for_tlb(tlb)));
        let mut tried = false;
        for ((&at, region), is_admitted) in hot.into_iter().zip(admitted) {
            let is_fresh = looked.binary_search_by_key(&at, |look| look.0).is_ok();
            let Some(mapping) = mapping_at(&self.mappings, at) else { continue };
            if !is_fresh || region.seen.huge || region.refusals == REFUSALS {
                continue;
            } else if !(is_admitted || region.is_planned || region.added.is_some()) {
                region.hindrance = Some(Hindrance::Threshold);
            } else if tried && changer.now() + (changer.now() - began) > began + changer.batch {
                (region.looks, region.next_look) = (region.looks - 1, began);
            } else {
                region.hindrance = collapse(changer, mapping, at, region, allowance).err();
                region.refusals += u32::from(region.hindrance == Some(Hindrance::Unsupported));
                tried |=
                    !matches!(region.hindrance, Some(Hindrance::Budget | Hindrance::HugeBudget));
            }
        }
        tried
    }

    /// Whether a region has yet to be collapsed, or to be seen huge.
    pub fn is_pending(&self) -> bool {
        self.regions.values().any(|r| r.is_hot() && !r.seen.huge && r.hindrance.is_none())
    }

    /// The resident memory that was added for files, and the size of their new huge pages.
    pub fn spent(&self, huge: Bytes) -> (Bytes, Bytes) {
        let added = || self.regions.values().filter_map(|region| region.added);
        (added().sum(), huge * added().count() as u64)
    }

    /// None unless some of its code has room for a huge page.
    pub fn outcome(&self, huge: Bytes) -> Option<CodeOutcome> {
        let (mut hindered, mut outcome) = (self.hindered.clone(), CodeOutcome::default());
        for (&at, region) in &self.regions {
            // A process may end between the collapse and the look that would confirm it.
            if region.seen.huge || (region.added.is_some() && region.hindrance.is_none()) {
                outcome.huge += huge;
                outcome.samples_on_huge += region.samples;
            } else {
                let name = mapping_at(&self.mappings, at).map(|m| m.name.clone());
                let unsettled = if region.is_hot() { Hindrance::Busy } else { Hindrance::Cold };
                let key = (region.hindrance.unwrap_or(unsettled), name.unwrap_or_default());
                *hindered.entry(key).or_default() += region.samples;
            }
        }
        let has_room = !self.regions.is_empty() || hindered.keys().any(|key| !key.1.is_empty());
        outcome.left_small =
            Vec::from_iter(hindered.into_iter().map(|((reason, name), samples)| LeftSmall {
                reason,
                path: Some(name).filter(|name| name.starts_with('/')),
                samples,
            }));
        outcome.left_small.sort_by_key(|part| std::cmp::Reverse(part.samples));
        (outcome.added, outcome.collapsed) = self.spent(huge);
        has_room.then_some(CodeOutcome { samples: self.samples, ..outcome })
    }
}

fn collapse(
    changer: &mut Changer,
    mapping: &Mapping,
    at: Address,
    region: &mut Region,
    allowance: &mut Allowance,
) -> Result<(), Hindrance> {
    if mapping.inode == 0 {
        changer.collapse_generated(at, allowance)?;
    } else if region.added.is_some() {
        // The kernel left this process its small mappings, or cannot say that it did not.
        changer.collapse_mapped(mapping, at)?;
    } else {
        let (huge, mut after) = (changer.space.pages().huge, *allowance);
        let added = huge.saturating_sub(region.seen.resident);
        after.spend(huge, added).map_err(hindrance)?;
        changer.collapse_cached(mapping, at)?;
        (*allowance, region.added) = (after, Some(added));
        (region.looks, region.next_look) = (0, changer.now() + FIRST_WAIT);
        return Ok(());
    }
    region.seen.huge = true;
    Ok(())
}
