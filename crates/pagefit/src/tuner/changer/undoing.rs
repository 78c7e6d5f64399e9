//! Takes back what a journal lists, and reads back what the kernel did.

use super::{Changer, hinting, is_forked};
use crate::journal::Journal;
use crate::tuner::Throttle;
use pagefit_core::hints::Hint;
use pagefit_core::journal::Entry;
use pagefit_core::policy::Advice;
use pagefit_core::{Address, Bytes, PageSizes, Range};
use pagefit_linux::Capabilities;
use pagefit_linux::backend::Batch;
use pagefit_linux::hints::Hinter;
use pagefit_linux::maps::Mapping;
use pagefit_linux::remote::RemoteError;
use serde::Serialize;
use std::time::{Duration, Instant};

/// It gives up after this long without a thread that can make the changes.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default, Serialize)]
pub struct Undone {
    pub split: Bytes,
    /// What was in small pages again already, or has been freed or moved.
    pub gone: Bytes,
    /// The mappings whose advice was turned round.
    pub readvised: Bytes,
    /// The memory whose hints were removed.
    pub unhinted: Bytes,
    /// What stays huge, by reason.
    pub wanted: Bytes,
    pub forked: Bytes,
    pub pinned: Bytes,
    pub shared: Bytes,
}

/// Whether the advice that a mapping has now is the journal's.
fn has_our_advice(mapping: &Mapping, entries: &[Entry]) -> bool {
    entries.iter().any(|entry| {
        matches!(*entry, Entry::Advised(ours, given) if Some(given) == mapping.advice && ours.overlaps(mapping.range))
    })
}

/// Has the pagefit kernel split a block, which takes no thread. The first hint is refused where
/// the program has one of its own, which demotion would replace.
fn demote(hinter: &Hinter, at: Address, pages: PageSizes) -> bool {
    let block = [Range::at(at, pages.huge)];
    hinter.give(&block, Hint::new(0, pages.base, block[0]).kind()).is_ok() && {
        let demoted = hinter.demote(&block);
        hinter.clear(&block).and(demoted).is_ok()
    }
}

impl Changer {
    /// Makes a change for each item, at the throttle's pace.
    fn paced<T: Copy>(
        &mut self,
        mut items: &[T],
        throttle: &mut Throttle,
        mut change: impl FnMut(&mut Batch, T) -> Result<(), RemoteError>,
    ) -> Result<(), RemoteError> {
        let mut progress = self.now();
        while !items.is_empty() && self.process.is_current() {
            std::thread::sleep(throttle.next.saturating_sub(self.now()));
            self.backend.threads.refresh(&self.process);
            let (began, timer, left) = (self.now(), Instant::now(), items.len());
            let (mut batch, mut result) = (self.backend.batch(&self.process), Ok(()));
            while let [first, rest @ ..] = items
                && result.is_ok()
                && (items.len() == left || timer.elapsed() < throttle.limit)
            {
                result = change(&mut batch, *first);
                items = if result.is_ok() { rest } else { items };
            }
            drop(batch);
            match result {
                _ if items.len() < left => {
                    progress = self.now();
                    throttle.done(began, progress);
                }
                Err(RemoteError::NotNow) if began < progress + PATIENCE => {
                    throttle.next = began + throttle.limit
                }
                _ => result?,
            }
        }
        Ok(())
    }

    /// Splits the journal's blocks. Returns those that a later undo could still split.
    fn split_all(
        &mut self,
        entries: &[Entry],
        mappings: &[Mapping],
        capabilities: &Capabilities,
        throttle: &mut Throttle,
        undone: &mut Undone,
    ) -> Result<Vec<Address>, RemoteError> {
        let mut blocks: Vec<Address> = entries.iter().filter_map(Entry::block).collect();
        blocks.dedup();
        let (pages, all, exact) = (self.pages, blocks.len(), capabilities.pagemap_scan);
        let size = |blocks: usize| pages.huge * blocks as u64;
        // Before Linux 6.7 a scan does not say which blocks are huge, and only smaps' total does.
        let may_be_huge = |changer: &Self, at: Address| {
            changer.space.block(at).is_some_and(|b| b.huge || !exact && b.resident == pages.huge)
        };
        let total = |mappings: &[Mapping]| mappings.iter().map(|m| m.huge).sum::<Bytes>();
        self.space.expect(entries);
        self.scan()?;
        // The kernel keeps all of a huge page that a free or a fork has left partly mapped.
        let remains = Vec::from_iter(blocks.iter().copied().filter(|&at| !may_be_huge(self, at)));
        self.paced(&remains, throttle, |batch, at| match batch.split_remains(at, pages) {
            // The pagefit kernel's own demotion leaves no remains.
            Err(RemoteError::NoHelper) if capabilities.hints => Ok(()),
            result => result.map(drop),
        })?;
        blocks.retain(|&at| may_be_huge(self, at));
        undone.gone += size(all - blocks.len());

        let asked = |m: &&Mapping| m.advice == Some(Advice::Large) && !has_our_advice(m, entries);
        let wanted: Vec<Range> = mappings.iter().filter(asked).map(|m| m.range).collect();
        let huge = blocks.len();
        blocks.retain(|&at| Range::at(at, pages.huge).overlapping(&wanted, |r| *r).is_empty());
        let tried = blocks.len();
        undone.wanted += size(huge - tried);

        let hinter = Hinter::open(&self.process, pages).ok().filter(|_| capabilities.hints);
        let demoted = |at| hinter.as_ref().is_some_and(|hinter| demote(hinter, at, pages));
        self.paced(&blocks, throttle, |batch, at| match batch.split(Range::at(at, pages.base)) {
            Err(_) if demoted(at) => Ok(()),
            // Demotion can fail for the moment.
            Err(RemoteError::NoHelper) if hinter.is_some() => Err(RemoteError::NotNow),
            result => result.map(drop),
        })?;
        self.scan()?;
        blocks
            .retain(|&at| may_be_huge(self, at) && (exact || is_forked(&self.process, pages, at)));
        let most = size(tried - blocks.len());
        let split = match exact {
            true => most,
            false => total(mappings).saturating_sub(total(&self.process.detailed_mappings()?)),
        };
        undone.split += split.min(most);
        undone.gone += most.saturating_sub(split);
        let forked = blocks.iter().filter(|&&at| is_forked(&self.process, pages, at)).count();
        undone.forked += size(forked);
        undone.pinned += size(blocks.len() - forked);
        Ok(blocks)
    }

    /// It comes first, or the kernel would make again what is split.
    fn remove_hints(&mut self, journal: &Journal, undone: &mut Undone) -> Result<(), RemoteError> {
        let entries = journal.entries();
        let hints: Vec<Hint> = entries.iter().filter_map(Entry::hint).collect();
        let is_delegated = entries.contains(&Entry::Delegated);
        if hints.is_empty() && !is_delegated {
            return Ok(());
        }
        let hinter = Hinter::open(&self.process, self.pages)?;
        hinting::clear(&hinter, &hints)?;
        if is_delegated {
            hinter.delegate(0)?;
        }
        undone.unhinted += hints.iter().map(|hint| hint.range.size()).sum();
        _ = journal.retain(|entry| !matches!(entry, Entry::Hinted(_) | Entry::Delegated));
        Ok(())
    }

    pub fn take_back(
        &mut self,
        journal: &Journal,
        capabilities: &Capabilities,
        throttle: &mut Throttle,
        undone: &mut Undone,
    ) -> Result<(), RemoteError> {
        self.remove_hints(journal, undone)?;
        let (entries, mappings) = (journal.entries(), self.process.detailed_mappings()?);
        let shared = entries.iter().filter(|entry| matches!(entry, Entry::Shared { .. }));
        undone.shared += self.pages.huge * shared.count() as u64;
        let stay = self.split_all(&entries, &mappings, capabilities, throttle, undone)?;
        _ = journal.retain(|entry| entry.block().is_none_or(|at| stay.binary_search(&at).is_ok()));

        // The kernel has no call that removes advice, so the opposite is given where ours stands.
        let advised: Vec<&Mapping> =
            mappings.iter().filter(|m| m.advice.is_some() && has_our_advice(m, &entries)).collect();
        self.paced(&advised, throttle, |batch, &Mapping { range, advice, .. }| {
            let opposite =
                if advice == Some(Advice::Large) { Advice::Small } else { Advice::Large };
            if batch.advise(range, opposite)? {
                undone.readvised += range.size();
            }
            Ok(())
        })?;
        _ = journal.retain(|entry| !matches!(entry, Entry::Advised(..)));
        Ok(())
    }
}
