//! Gives each piece of shared memory, and each data file, one owner among the processes that map it.
//!
//! A huge page there serves them all, so their samples belong together and its cost is paid once.
//! The owner is the one with the most of both in its page tables, since only those show what
//! is resident.

use crate::space::AddressSpace;
use crate::{Memory, Pid, Usage};
use pagefit_types::journal::Entry;
use pagefit_types::memory::Segment;
use pagefit_types::profile::Sample;
use pagefit_types::{Address, Bytes, Range};
use std::collections::{BTreeMap, BTreeSet};

fn mapped(usage: &Usage) -> Bytes {
    usage.size().saturating_sub(usage.anonymous)
}

#[derive(Default)]
struct State {
    /// With how much it has mapped.
    owner: Option<(Pid, Bytes)>,
    /// Where each process could map a huge page of it.
    mappings: BTreeMap<Pid, (Segment, Range)>,
    /// The offsets of pagefit's huge pages, and what they added. They outlast the owner.
    huge: BTreeSet<Bytes>,
    added: Bytes,
}

#[derive(Default)]
pub struct SharedMemory {
    segments: BTreeMap<u64, State>,
    /// The size of a huge page, once a process has told.
    pub block: Bytes,
}

impl SharedMemory {
    pub fn new(journal: &[Entry]) -> Self {
        let mut shared = Self::default();
        for entry in journal {
            if let Entry::Shared { segment, offset, added } = *entry {
                let state = shared.segments.entry(segment).or_default();
                state.huge.insert(offset);
                state.added += added;
            }
        }
        shared
    }

    pub fn held(&self) -> Memory {
        self.segments
            .values()
            .map(|s| Memory { added: s.added, huge: self.block * s.huge.len() as u64 })
            .sum()
    }

    pub fn is_changed(&self) -> bool {
        self.segments.values().any(|state| !state.huge.is_empty())
    }

    /// Gives the budgets back what no process maps any more.
    pub fn keep_only(&mut self, mapped: &[u64]) {
        self.segments.retain(|id, _| mapped.contains(id));
    }

    pub fn has_owner(&self, pid: Pid) -> bool {
        self.segments.values().any(|state| state.owner.is_some_and(|owner| owner.0 == pid))
    }

    /// The margin keeps equals from taking turns, which would lose what each had learnt.
    pub fn owned_by_others(&self, usage: &Usage) -> Vec<u64> {
        let (pid, mapped) = (usage.pid, mapped(usage));
        let is_others = |state: &State| {
            state.owner.is_some_and(|(owner, size)| owner != pid && mapped <= size.scale(1.1))
        };
        self.segments.iter().filter(|(_, state)| is_others(state)).map(|(&id, _)| id).collect()
    }

    pub fn release(&mut self, pid: Pid) {
        self.segments.retain(|_, state| {
            state.owner = state.owner.filter(|owner| owner.0 != pid);
            state.mappings.remove(&pid);
            !state.mappings.is_empty() || !state.huge.is_empty()
        });
    }

    /// Takes a process's scan, which has read all of its shared memory but `skipped`.
    pub fn observe(&mut self, usage: &Usage, space: &mut AddressSpace, skipped: &[u64]) {
        let (pid, mapped) = (usage.pid, mapped(usage));
        self.release(pid);
        let shared =
            Vec::from_iter(space.vmas.iter().filter_map(|vma| Some((vma.segment?, vma.range))));
        for (segment, range) in shared {
            let state = self.segments.entry(segment.id).or_default();
            state.mappings.insert(pid, (segment, range.inner(self.block)));
            if !skipped.contains(&segment.id) {
                state.owner = Some((pid, mapped));
                let span = space.span(range);
                for block in space.blocks[span].iter_mut().filter(|block| block.is_shared) {
                    block.ours = block.huge && state.huge.contains(&segment.offset_of(block.at));
                }
            }
        }
    }

    /// A sample in memory that another process owns, at its address there.
    pub fn redirect(
        &self,
        pid: Pid,
        space: &AddressSpace,
        sample: Sample,
    ) -> Option<(Pid, Sample)> {
        self.segments.first_key_value()?;
        let segment = space.vma(sample.address)?.segment?;
        let state = self.segments.get(&segment.id)?;
        let (owner, _) = state.owner.filter(|owner| owner.0 != pid)?;
        let address = state.mappings.get(&owner)?.0.address_of(segment.offset_of(sample.address));
        Some((owner, Sample { address, ..sample }))
    }

    /// Takes a collapse. If it was of shared memory, returns where the other processes could map it whole.
    pub fn book(
        &mut self,
        pid: Pid,
        space: &AddressSpace,
        at: Address,
        added: Bytes,
    ) -> Vec<(Pid, Address)> {
        let Some(segment) = space.vma(at).and_then(|vma| vma.segment) else { return Vec::new() };
        let (state, offset) = (self.segments.entry(segment.id).or_default(), segment.offset_of(at));
        state.huge.insert(offset);
        state.added += added;
        let others = state
            .mappings
            .iter()
            .filter(|(other, (own, _))| **other != pid && own.barred(self.block).is_none());
        let place = |(&other, (own, range)): (&Pid, &(Segment, Range))| {
            Some((other, own.address_of(offset))).filter(|p| range.contains(p.1))
        };
        others.filter_map(place).collect()
    }
}
