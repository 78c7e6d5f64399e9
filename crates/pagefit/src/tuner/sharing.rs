//! Gives each piece of shared memory one keeper among the processes that map it.
//!
//! A huge page there serves them all, so their samples belong together and its cost is paid once.
//! The keeper is the one with the most shared memory in its page tables, since only those show what
//! is resident.

use pagefit_core::Address;
use pagefit_core::Bytes;
use pagefit_core::policy::{Segment, Space};
use pagefit_core::profile::Sample;
use pagefit_linux::Pid;
use std::collections::{BTreeMap, BTreeSet};

/// Samples beyond this many wait for no keeper.
const MAX_WAITING: usize = 1 << 14;

struct Keeping {
    keeper: Pid,
    mapped: Bytes,
    /// The others' samples, with offsets for addresses.
    waiting: Vec<Sample>,
    /// How fast the keeper wants samples.
    slowdown: u32,
    /// For each process that maps it, the offsets of the huge pages that it has yet to map whole.
    unmapped: BTreeMap<Pid, BTreeSet<Bytes>>,
}

#[derive(Default)]
pub struct Sharing {
    kept: BTreeMap<u64, Keeping>,
    /// What was added to each segment. That stays when its keeper ends.
    pub debts: BTreeMap<u64, Bytes>,
}

impl Sharing {
    /// Takes all that a process maps, and how much of that is resident. Returns what it keeps.
    pub fn claim(&mut self, pid: Pid, segments: &[Segment], mapped: Bytes) -> Vec<u64> {
        self.kept.retain(|&id, kept| kept.keeper != pid || segments.iter().any(|s| s.id == id));
        let mut own = Vec::new();
        for &Segment { id, .. } in segments {
            let new = || Keeping {
                keeper: pid,
                mapped,
                waiting: Vec::new(),
                slowdown: 1,
                unmapped: BTreeMap::new(),
            };
            let kept = self.kept.entry(id).or_insert_with(new);
            kept.unmapped.entry(pid).or_default();
            // The margin keeps equals from taking turns, which would lose what each had learned.
            if kept.keeper == pid || mapped > kept.mapped.scale(1.1) {
                (kept.keeper, kept.mapped) = (pid, mapped);
                own.push(id);
            }
        }
        own
    }

    pub fn owe(&mut self, debts: impl IntoIterator<Item = (u64, Bytes)>) {
        for (id, added) in debts.into_iter().filter(|debt| debt.1 > Bytes::ZERO) {
            *self.debts.entry(id).or_default() += added;
        }
    }

    pub fn release(&mut self, pid: Pid) {
        self.kept.retain(|_, kept| kept.keeper != pid);
        self.kept.values_mut().for_each(|kept| _ = kept.unmapped.remove(&pid));
    }

    /// Tells the others which of these blocks a keeper has made huge.
    pub fn publish(&mut self, pid: Pid, space: &Space, blocks: &[Address]) {
        for &at in blocks.iter().filter(|&&at| space.block(at).is_some_and(|block| block.huge)) {
            let Some(segment) = space.area_at(at).and_then(|area| area.segment) else { continue };
            let Some(kept) = self.kept.get_mut(&segment.id) else { continue };
            for (_, offsets) in kept.unmapped.iter_mut().filter(|(other, _)| **other != pid) {
                offsets.insert(segment.offset_of(at));
            }
        }
    }

    /// A published block that this process has room to map whole.
    pub fn next_unmapped(&self, pid: Pid, space: &Space) -> Option<(Segment, Address)> {
        let huge = space.pages().huge;
        // A hole punched since would be filled, which a file system with a quota may not afford.
        let mut open = space.areas().iter().filter(|a| a.barred(huge).is_none() && !a.has_quota());
        open.find_map(|area| {
            let segment = area.segment?;
            let offsets = self.kept.get(&segment.id)?.unmapped.get(&pid)?;
            let offset = *offsets.range(segment.offset_of(area.range.start)..).next()?;
            (offset + huge <= segment.offset_of(area.range.end))
                .then_some((segment, segment.address_of(offset)))
        })
    }

    /// Strikes off a block that [`Self::next_unmapped`] gave.
    pub fn strike_off(&mut self, pid: Pid, segment: Segment, at: Address) {
        if let Some(offsets) = self.kept.get_mut(&segment.id).and_then(|k| k.unmapped.get_mut(&pid))
        {
            offsets.remove(&segment.offset_of(at));
        }
    }

    pub fn is_keeper(&self, pid: Pid) -> bool {
        self.kept.values().any(|kept| kept.keeper == pid)
    }

    /// Hands a process's samples to the keepers of their memory, and adds those that are for it.
    pub fn exchange(&mut self, pid: Pid, space: &Space, samples: &mut Vec<Sample>) {
        if self.kept.is_empty() {
            return;
        }
        samples.retain(|sample| {
            let Some(segment) = space.area_at(sample.address).and_then(|a| a.segment) else {
                return true;
            };
            let Some(kept) = self.kept.get_mut(&segment.id).filter(|kept| kept.keeper != pid)
            else {
                return true;
            };
            let address = Address(segment.offset_of(sample.address).0);
            kept.waiting.extend(
                (kept.waiting.len() < MAX_WAITING).then_some(Sample { address, ..*sample }),
            );
            false
        });
        for segment in space.areas().iter().filter_map(|area| area.segment) {
            let kept = self.kept.get_mut(&segment.id).filter(|kept| kept.keeper == pid);
            let here = |s: Sample| Sample { address: segment.address_of(Bytes(s.address.0)), ..s };
            samples.extend(kept.into_iter().flat_map(|kept| kept.waiting.drain(..)).map(here));
        }
    }

    /// Takes the slowdown that a process wants for itself, and returns the one to use.
    pub fn agree(&mut self, pid: Pid, space: &Space, own: u32) -> u32 {
        let segments = space.areas().iter().filter_map(|area| area.segment);
        segments.fold(own, |least, segment| {
            let Some(kept) = self.kept.get_mut(&segment.id) else { return least };
            if kept.keeper == pid {
                kept.slowdown = own;
            }
            least.min(kept.slowdown)
        })
    }
}
