//! Follows one invocation: finds the VMMs, keeps their read-ahead off, and notes the pages.

use crate::capture::Capture;
use crate::memory_file::stamp_of;
use crate::read_ahead::Vmm;
use crate::{MemoryFile, SnapshotError};
use pagefit_core::Bytes;
use pagefit_core::working_set::{WorkingSet, group};
use pagefit_linux::Pid;
use pagefit_linux::process::Folder;
use pagefit_linux::remote::RemoteError;
use pagefit_linux::thp::base_page;
use std::time::{Duration, Instant};

const SHORTEST_SLEEP: Duration = Duration::from_millis(1);
/// Once a VMM is held, the search for others takes no more than this part of the time.
const SEARCH_SHARE: u32 = 20;
const RELEASE_TRIES: usize = 50;

pub struct Recorder<'a> {
    memory: &'a MemoryFile,
    capture: Capture<'a>,
    vmms: Vec<Vmm>,
    next_search: Instant,
    at_start: usize,
    /// How many seccomp filters the VMMs have from pagefit, which has tried them.
    pub shared_filters: u64,
}

pub struct Recording {
    pub set: WorkingSet,
    pub by_bpf: bool,
    /// What others had in use at the start, which could not be told from the working set.
    pub at_start: Bytes,
    /// Why pages that were only read ahead may be in the set.
    pub read_ahead: Option<String>,
}

impl<'a> Recorder<'a> {
    /// Call [`pagefit_linux::remote::prepare`] before the first step.
    pub fn start(memory: &'a MemoryFile) -> Result<Self, SnapshotError> {
        let capture = Capture::start(memory)?;
        let at_start = capture.pages.len();
        Ok(Self {
            memory,
            capture,
            vmms: Vec::new(),
            next_search: Instant::now(),
            at_start,
            shared_filters: 0,
        })
    }

    /// Does what is due, and returns how long to sleep. A VMM is one of the `candidates` that maps
    /// the file.
    pub fn step(
        &mut self,
        candidates: impl FnOnce() -> Vec<Folder>,
    ) -> Result<Duration, SnapshotError> {
        let began = Instant::now();
        if began >= self.next_search {
            self.search(candidates())?;
            let share = if self.vmms.is_empty() { 2 } else { SEARCH_SHARE };
            self.next_search = began + began.elapsed() * share;
        }
        let began = Instant::now();
        self.capture.look()?;
        Ok(began.elapsed().max(SHORTEST_SLEEP))
    }

    fn search(&mut self, candidates: Vec<Folder>) -> Result<(), SnapshotError> {
        for folder in candidates.into_iter().filter(|folder| folder.pid != Pid::this()) {
            let is_known = |vmm: &Vmm| vmm.process.pid() == folder.pid && vmm.process.is_current();
            if !self.vmms.iter().any(is_known) {
                self.vmms.extend(Vmm::find(folder, self.memory, self.shared_filters));
            }
        }
        let held = self.vmms.iter_mut().map(|vmm| vmm.hold(self.memory)).filter(|&held| held);
        // What a VMM that has ended used can no longer be told.
        if held.count() > 0 && self.vmms.iter().all(|vmm| vmm.process.is_current()) {
            let used = || self.vmms.iter().flat_map(|vmm| vmm.used(self.memory)).collect();
            self.capture.forget_unused(used)?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Recording, SnapshotError> {
        self.capture.look_at_all()?;
        let (memory, page) = (self.memory, base_page());
        if stamp_of(&memory.cache.file)? != memory.stamp {
            return Err(SnapshotError::Written);
        } else if self.capture.pages.len() <= self.at_start {
            return Err(SnapshotError::Unused);
        }
        let runs = group(&self.capture.pages, page);
        let set = WorkingSet::new(memory.stamp, memory.content(&runs, page)?, page, runs);
        let blocked = self.vmms.iter().find_map(|vmm| Some((vmm.process.pid(), vmm.obstacle?)));
        let read_ahead = match blocked {
            Some((pid, cause)) => Some(format!("process {pid} could not be advised: {cause}")),
            None => self.vmms.is_empty().then(|| "no process was seen to map the file".into()),
        };
        let at_start = page * self.at_start as u64;
        Ok(Recording { set, by_bpf: self.capture.has_bpf(), at_start, read_ahead })
    }
}

impl Drop for Recorder<'_> {
    fn drop(&mut self) {
        for vmm in &self.vmms {
            for _ in 0..RELEASE_TRIES {
                if vmm.release(self.memory) != Err(RemoteError::NotNow) {
                    break;
                }
                std::thread::sleep(SHORTEST_SLEEP);
            }
        }
    }
}
