//! Gives each piece of shared memory, and each data file, one owner among the processes that map it.
//!
//! A huge page there serves them all, so their samples belong together and its cost is paid once.
//! The owner is the one with the most of that kind in its page tables, since only those show what
//! is resident.
//!
//! After a collapse the kernel drops the others' page tables there, and their next faults map the huge
//! page. Before Linux 6.6 it does not, so each collapse is repeated in the others, which copies nothing.

use crate::space::AddressSpace;
use crate::{Memory, Pid, Usage};
use pagefit_types::journal::Entry;
use pagefit_types::memory::Segment;
use pagefit_types::profile::Sample;
use pagefit_types::{Address, Bytes, Range};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
struct State {
    is_file: bool,
    /// With how much of that kind it has in its page tables.
    owner: Option<(Pid, Bytes)>,
    /// Where each process could map a huge page of it. Some map a file in pieces.
    mappings: Vec<(Pid, Segment, Range)>,
    /// The offsets of pagefit's huge pages, and what they added. They outlast the owner.
    huge: BTreeSet<Bytes>,
    added: Bytes,
}

impl State {
    fn mapped_by(&self, usage: &Usage) -> Bytes {
        if self.is_file { usage.files } else { usage.shared }
    }

    /// Each process that could map the byte at this offset in a huge page, with its address there.
    fn places(&self, offset: Bytes) -> impl Iterator<Item = (Pid, Segment, Address)> {
        self.mappings.iter().filter_map(move |&(pid, segment, range)| {
            Some((pid, segment, segment.address_of(offset))).filter(|place| range.contains(place.2))
        })
    }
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
        self.segments
            .values()
            .any(|state| !state.is_file && state.owner.is_some_and(|owner| owner.0 == pid))
    }

    /// The margin keeps equals from taking turns, which would lose what each had learnt.
    pub fn owned_by_others(&self, usage: &Usage) -> Vec<u64> {
        let is_others = |state: &State| {
            state.owner.is_some_and(|(owner, size)| {
                owner != usage.pid && state.mapped_by(usage) <= size.scale(1.1)
            })
        };
        self.segments.iter().filter(|(_, state)| is_others(state)).map(|(&id, _)| id).collect()
    }

    pub fn release(&mut self, pid: Pid) {
        self.segments.retain(|_, state| {
            state.owner = state.owner.filter(|owner| owner.0 != pid);
            state.mappings.retain(|mapping| mapping.0 != pid);
            !state.mappings.is_empty() || !state.huge.is_empty()
        });
    }

    /// Takes a process's scan, which has read all of its shared memory but `skipped`.
    pub fn observe(&mut self, usage: &Usage, space: &mut AddressSpace, skipped: &[u64]) {
        self.release(usage.pid);
        for i in 0..space.vmas.len() {
            let (vma, span) = (&space.vmas[i], space.span(space.vmas[i].range));
            let Some(segment) = vma.segment else { continue };
            let (state, range) =
                (self.segments.entry(segment.id).or_default(), vma.range.inner(self.block));
            state.is_file = vma.is_file();
            state.mappings.push((usage.pid, segment, range));
            // A mapping that is barred must not keep a file from those that could tune it.
            if skipped.contains(&segment.id) || state.is_file && vma.barred().is_some() {
                continue;
            }
            state.owner = Some((usage.pid, state.mapped_by(usage)));
            // Unlike shared memory, a file's huge pages are often evicted.
            let is_lost =
                |at| range.contains(at) && space.block(at).is_none_or(|block| !block.huge);
            state.huge.retain(|&offset| !state.is_file || !is_lost(segment.address_of(offset)));
            for block in &mut space.blocks[span] {
                block.ours = block.huge && state.huge.contains(&segment.offset_of(block.at));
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
        let (.., address) =
            state.places(segment.offset_of(sample.address)).find(|place| place.0 == owner)?;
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
            .places(offset)
            .filter(|(other, own, _)| *other != pid && own.barred(self.block).is_none());
        others.map(|(other, _, at)| (other, at)).collect()
    }
}
