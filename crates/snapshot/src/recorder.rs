//! Follows one invocation: finds the VMMs, and looks at their page tables.

use crate::capture::Capture;
use crate::memory_file::stamp_of;
use crate::{MemoryFile, SnapshotError};
use pagefit_linux::maps::Mapping;
use pagefit_linux::process::ProcDir;
use pagefit_linux::thp::base_page;
use pagefit_linux::{Pid, Process};
use pagefit_types::working_set::{WorkingSet, group};
use pagefit_types::{Address, Bytes};
use std::time::{Duration, Instant};

const SHORTEST_SLEEP: Duration = Duration::from_millis(1);
/// Once a VMM is found, the search for others takes no more than this part of the time.
const SEARCH_SHARE: u32 = 20;

pub struct Recorder<'a> {
    memory: &'a MemoryFile,
    capture: Capture,
    vmms: Vec<Process>,
    next_search: Instant,
    /// Pagefit's own mapping, which has the device and the inode as any process lists them.
    listed: Mapping,
    at_start: usize,
    /// How many pages there were before the last look that found any in a VMM.
    before_last_look: Option<usize>,
}

pub struct Recording {
    pub set: WorkingSet,
    pub by_bpf: bool,
    /// Whether a VMM ended unseen, or while it was writing new pages.
    pub may_lack_writes: bool,
    /// What others had in use at the start, which could not be told from the working set.
    pub at_start: Bytes,
    /// How much the kernel maps at one read fault.
    pub fault_around: Bytes,
    /// How much at the ends of the set's runs may be there only for that reason.
    pub margins: Bytes,
    /// How much of the file did not stay in the page cache.
    pub uncached: Bytes,
}

/// The pages that would be unused if each run began and ended with one read in a whole window.
fn margins(pages: &[u64], window: u64) -> u64 {
    let mut sorted = pages.to_vec();
    sorted.sort_unstable();
    let windows = sorted.chunk_by(|a, b| a + 1 == *b).map(|run| run.len() as u64 / window);
    windows.map(|count| count.min(2) * (window - 1)).sum()
}

impl<'a> Recorder<'a> {
    pub fn start(memory: &'a MemoryFile) -> Result<Self, SnapshotError> {
        let (listed, capture) = (memory.cache.listed()?, Capture::start(memory)?);
        let (at_start, next_search) = (capture.pages.len(), Instant::now());
        Ok(Self {
            memory,
            capture,
            vmms: Vec::new(),
            next_search,
            listed,
            at_start,
            before_last_look: None,
        })
    }

    /// Does what is due, and returns how long to sleep. A VMM is one of the `candidates` that maps
    /// the file.
    pub fn step<All: IntoIterator<Item = ProcDir>>(
        &mut self,
        candidates: impl FnOnce() -> All,
    ) -> Duration {
        let began = Instant::now();
        if began >= self.next_search {
            self.search(candidates());
            let share = if self.vmms.is_empty() { 2 } else { SEARCH_SHARE };
            self.next_search = began + began.elapsed() * share;
        }
        let began = Instant::now();
        self.look();
        began.elapsed().max(SHORTEST_SLEEP)
    }

    fn mappings_in(&self, process: &Process) -> Vec<Mapping> {
        let mut all = process.mappings().unwrap_or_default();
        all.retain(|m| (m.device, m.inode) == (self.listed.device, self.listed.inode));
        all
    }

    fn search(&mut self, candidates: impl IntoIterator<Item = ProcDir>) {
        for folder in candidates.into_iter().filter(|folder| folder.pid != Pid::this()) {
            if !self.vmms.iter().any(|vmm| vmm.pid() == folder.pid && vmm.is_current()) {
                let vmm = Process::open(folder).ok().filter(|p| !self.mappings_in(p).is_empty());
                self.vmms.extend(vmm);
            }
        }
    }

    /// Notes the pages that are in the VMMs' page tables, as themselves or as private copies.
    /// Returns whether there are any.
    fn look(&mut self) -> bool {
        let (page, mut used) = (base_page(), Vec::new());
        for vmm in self.vmms.iter().filter(|vmm| vmm.is_current()) {
            let before = self.mappings_in(vmm);
            let present = Vec::from_iter(before.iter().map(|m| vmm.present(m.range, page)));
            // Other memory may have taken a mapping's place meanwhile.
            let after = self.mappings_in(vmm);
            for (mapping, present) in before.iter().zip(present).filter(|p| after.contains(p.0)) {
                let number = |at: Address| (mapping.offset + at.since(mapping.range.start)) / page;
                used.extend(present.into_iter().flatten().map(number));
            }
        }
        let is_in_use = !used.is_empty();
        if is_in_use {
            self.before_last_look = Some(self.capture.pages.len());
        }
        self.capture.note(used);
        is_in_use
    }

    pub fn finish(mut self) -> Result<Recording, SnapshotError> {
        let has_seen_all = self.look() || self.capture.has_bpf();
        let read = self.capture.referenced.find()?;
        let was_only_reading = self.before_last_look.is_some_and(|before| {
            self.capture.pages[before..].iter().all(|page| read.binary_search(page).is_ok())
        });
        self.capture.note(read);
        let (memory, page, capture) = (self.memory, base_page(), &self.capture);
        if stamp_of(&memory.cache.file.metadata()?) != memory.stamp {
            return Err(SnapshotError::Written);
        } else if capture.pages.is_empty() {
            return Err(SnapshotError::Unused);
        }
        let runs = group(&capture.pages, page);
        Ok(Recording {
            set: WorkingSet::new(memory.stamp, memory.content(&runs, page)?, page, runs),
            by_bpf: capture.has_bpf(),
            may_lack_writes: !has_seen_all && !was_only_reading,
            at_start: page * self.at_start as u64,
            fault_around: capture.fault_around,
            margins: page * margins(&capture.pages, (capture.fault_around / page).max(1)),
            uncached: capture.referenced.lost()?,
        })
    }
}
