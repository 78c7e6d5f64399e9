//! Takes back what a journal lists, and reads back what the kernel did.

use crate::executor::is_forked;
use crate::journal::{Journal, Journals};
use pagefit_engine::{ProcessReport, Throttle};
use pagefit_linux::backend::{Backend, Batch, Starter};
use pagefit_linux::hints::Hinter;
use pagefit_linux::maps::Mapping;
use pagefit_linux::process::ProcDir;
use pagefit_linux::remote::RemoteError;
use pagefit_linux::{Capabilities, Pid, Process, root};
use pagefit_types::hints::Hint;
use pagefit_types::journal::Entry;
use pagefit_types::memory::Advice;
use pagefit_types::{Address, Bytes, PageSizes, Range};
use schemars::JsonSchema;
use serde::Serialize;
use std::time::{Duration, Instant};

/// It gives up after this long without a thread that can make the changes.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default, Serialize, JsonSchema)]
pub struct Undone {
    /// Is back in small pages. From Linux 6.12, what pagefit had added is freed.
    pub split: Bytes,
    /// Was already split, freed or moved. A huge page that `mremap` moved stays huge.
    pub gone: Bytes,
    /// Had lasting advice, which cannot be removed, and now has the opposite advice.
    pub readvised: Bytes,
    /// Had its size hints removed.
    pub unhinted: Bytes,
    /// Stays huge because the program asked with `MADV_HUGEPAGE`.
    pub wanted: Bytes,
    /// Stays huge while a forked process shares it. Undo again later.
    pub forked: Bytes,
    /// Stays huge because it is locked or pinned.
    pub pinned: Bytes,
    /// Stays huge because it is shared memory or a data file.
    pub shared: Bytes,
    /// The part of `gone` that is still whole, as after a write to a page that a fork shared.
    #[serde(skip)]
    pub copied: Bytes,
}

fn gave(advice: Advice, mapping: &Mapping, entries: &[Entry]) -> bool {
    entries.iter().any(|entry| {
        matches!(*entry, Entry::Advised(ours, given) if given == advice && ours.overlaps(mapping.range))
    })
}

/// Whether the advice that a mapping has now is the journal's, and is to be turned round. One that
/// pagefit stopped took huge pages before, so it is as it was if it takes them again.
fn has_our_advice(mapping: &Mapping, entries: &[Entry]) -> bool {
    let ours =
        [Advice::Small, Advice::Large].into_iter().find(|&advice| gave(advice, mapping, entries));
    ours.is_some() && mapping.advice == ours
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

/// Undoes one process after another, within one stall limit.
pub struct Undo<'a> {
    capabilities: &'a Capabilities,
    limit: Duration,
    throttle: Throttle,
    start: Instant,
    pub undone: Undone,
}

impl<'a> Undo<'a> {
    pub fn new(capabilities: &'a Capabilities, limit: Duration) -> Self {
        Self {
            capabilities,
            limit,
            throttle: Throttle::default(),
            start: Instant::now(),
            undone: Undone::default(),
        }
    }

    /// Makes a change for each item, at the pace of the stall limit.
    fn paced<T: Copy>(
        &mut self,
        (process, backend): (&Process, &mut Backend),
        mut items: &[T],
        mut change: impl FnMut(&mut Batch, T) -> Result<(), RemoteError>,
    ) -> Result<(), RemoteError> {
        let mut progress = self.start.elapsed();
        while !items.is_empty() && process.is_current() {
            std::thread::sleep(self.throttle.next.saturating_sub(self.start.elapsed()));
            backend.threads.refresh(process);
            let (began, left) = (self.start.elapsed(), items.len());
            let (mut batch, mut result) = (backend.batch(process), Ok(()));
            while let [first, rest @ ..] = items
                && result.is_ok()
                && (items.len() == left || self.start.elapsed() < began + self.limit)
            {
                result = change(&mut batch, *first);
                items = if result.is_ok() { rest } else { items };
            }
            drop(batch);
            match result {
                _ if items.len() < left => {
                    progress = self.start.elapsed();
                    self.throttle.charge(began, progress - began, self.limit);
                }
                Err(RemoteError::NotNow) if began < progress + PATIENCE => {
                    self.throttle.next = began + self.limit
                }
                _ => result?,
            }
        }
        Ok(())
    }

    /// Splits the journal's blocks. Returns those that a later undo could still split.
    fn split_all(
        &mut self,
        process: &Process,
        backend: &mut Backend,
        entries: &[Entry],
        mappings: &[Mapping],
    ) -> Result<Vec<Address>, RemoteError> {
        let (capabilities, mut blocks) =
            (self.capabilities, Vec::from_iter(entries.iter().filter_map(Entry::block)));
        blocks.dedup();
        let (pages, exact) = (capabilities.thp.pages, capabilities.pagemap_scan);
        let size = |blocks: usize| pages.huge * blocks as u64;
        // Before Linux 6.7 a scan does not say which blocks are huge, and only smaps' total does.
        // With THP on `always`, undo there also splits hot blocks that the kernel had made huge.
        let may_be_huge = |&at: &Address| {
            let mut found = Vec::new();
            _ = process.scan(Range::at(at, pages.huge), pages, &[], &mut found);
            found.first().is_some_and(|block| block.huge.unwrap_or(block.resident == pages.huge))
        };
        let is_anonymous = |at: &Address| {
            Range::at(*at, pages.huge)
                .overlapping(mappings, |m| m.range)
                .iter()
                .all(Mapping::is_anonymous)
        };
        let all = blocks.len();
        let (mut blocks, remains): (Vec<_>, Vec<_>) =
            blocks.into_iter().filter(is_anonymous).partition(may_be_huge);
        // The kernel keeps all of a huge page that a free or a fork has left partly mapped.
        self.paced((process, backend), &remains, |batch, at| {
            match batch.split_remains(at, pages) {
                // The pagefit kernel's own demotion leaves no remains.
                Err(RemoteError::NoHelper) if capabilities.hints => Ok(()),
                result => result.map(drop),
            }
        })?;
        self.undone.gone += size(all - blocks.len());
        let is_whole = |at: &&Address| {
            process.fill(**at, pages).is_ok_and(|fill| fill.own + fill.borrowed == pages.huge)
        };
        self.undone.copied += size(remains.iter().filter(is_whole).count());

        let asked =
            |m: &&Mapping| m.advice == Some(Advice::Large) && !gave(Advice::Large, m, entries);
        let (wanted, huge) =
            (Vec::from_iter(mappings.iter().filter(asked).map(|m| m.range)), blocks.len());
        blocks.retain(|&at| Range::at(at, pages.huge).overlapping(&wanted, |r| *r).is_empty());
        let tried = blocks.len();
        self.undone.wanted += size(huge - tried);

        let hinter = Hinter::open(process, pages).ok().filter(|_| capabilities.hints);
        let demoted = |at| hinter.as_ref().is_some_and(|hinter| demote(hinter, at, pages));
        self.paced((process, backend), &blocks, |batch, at| {
            match batch.split(Range::at(at, pages.base)) {
                Err(_) if demoted(at) => Ok(()),
                // Demotion can fail for the moment.
                Err(RemoteError::NoHelper) if hinter.is_some() => Err(RemoteError::NotNow),
                result => result.map(drop),
            }
        })?;
        blocks.retain(|at| may_be_huge(at) && (exact || is_forked(process, pages, *at)));
        let (most, total) = (size(tried - blocks.len()), |all: &[Mapping]| {
            all.iter().map(|m| m.huge).sum::<Bytes>()
        });
        let split = if exact {
            most
        } else {
            total(mappings).saturating_sub(total(&process.detailed_mappings()?))
        };
        let forked = blocks.iter().filter(|&&at| is_forked(process, pages, at)).count();
        self.undone.split += split.min(most);
        self.undone.gone += most.saturating_sub(split);
        self.undone.forked += size(forked);
        self.undone.pinned += size(blocks.len() - forked);
        Ok(blocks)
    }

    /// It comes first, or the kernel would make again what is split.
    fn remove_hints(&mut self, process: &Process, journal: &Journal) -> Result<(), RemoteError> {
        let entries = journal.entries();
        let (hints, is_delegated) = (
            Vec::from_iter(entries.iter().filter_map(Entry::hint)),
            entries.contains(&Entry::Delegated),
        );
        if hints.is_empty() && !is_delegated {
            return Ok(());
        }
        let hinter = Hinter::open(process, self.capabilities.thp.pages)?;
        crate::standing_hints::clear(&hinter, &hints)?;
        if is_delegated {
            hinter.delegate(0)?;
        }
        self.undone.unhinted += hints.iter().map(|hint| hint.range.size()).sum();
        _ = journal.retain(|entry| !matches!(entry, Entry::Hinted(_) | Entry::Delegated));
        Ok(())
    }

    /// Splits the huge pages of the processes that were seen to fork and write. Nothing will collapse
    /// them again after the next fork, and the kernel would keep each beside its copies.
    pub fn leave_forking(&mut self, processes: &[ProcessReport], journals: &Journals) {
        let open = |report: &ProcessReport| {
            let dir = ProcDir::open(root(), Pid(report.pid))
                .ok()
                .filter(|dir| dir.instance() == report.instance)?;
            journals.take(&dir).ok().zip(Process::open(dir).ok())
        };
        for (journal, mut process) in
            processes.iter().filter(|report| report.forks).filter_map(open)
        {
            let (backend, entries) = (
                &mut Backend::new(&mut process, self.capabilities, Starter::Other),
                journal.entries(),
            );
            _ = self.remove_hints(&process, &journal);
            let Ok(mappings) = process.detailed_mappings() else { continue };
            if let Ok(stay) = self.split_all(&process, backend, &entries, &mappings) {
                _ = journal
                    .retain(|entry| entry.block().is_none_or(|at| stay.binary_search(&at).is_ok()));
            }
        }
    }

    pub fn take_back(
        &mut self,
        process: &mut Process,
        journal: &Journal,
    ) -> Result<(), RemoteError> {
        let backend = &mut Backend::new(process, self.capabilities, Starter::Other);
        self.remove_hints(process, journal)?;
        let (entries, mappings) = (journal.entries(), process.detailed_mappings()?);
        let shared = entries.iter().filter(|entry| matches!(entry, Entry::Shared { .. }));
        self.undone.shared += self.capabilities.thp.pages.huge * shared.count() as u64;
        let stay = self.split_all(process, backend, &entries, &mappings)?;
        _ = journal.retain(|entry| entry.block().is_none_or(|at| stay.binary_search(&at).is_ok()));

        // The kernel has no call that removes advice, so the opposite is given where ours stands.
        let advised = Vec::from_iter(mappings.iter().filter(|m| has_our_advice(m, &entries)));
        let mut readvised = Bytes::ZERO;
        self.paced((process, backend), &advised, |batch, &Mapping { range, advice, .. }| {
            let opposite =
                if advice == Some(Advice::Large) { Advice::Small } else { Advice::Large };
            readvised += range.size() * batch.advise(range, opposite)?.into();
            Ok(())
        })?;
        self.undone.readvised += readvised;
        _ = journal.retain(|entry| !matches!(entry, Entry::Advised(..)));
        Ok(())
    }
}
