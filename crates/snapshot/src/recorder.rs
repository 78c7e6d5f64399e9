//! Follows one invocation: finds the VMMs, keeps their read-ahead off, and notes the pages.

use crate::capture::Capture;
use crate::memory_file::stamp_of;
use crate::read_ahead::{FileId, Vmm};
use crate::{MemoryFile, SnapshotError};
use pagefit_core::Bytes;
use pagefit_core::working_set::{WorkingSet, group};
use pagefit_linux::Pid;
use pagefit_linux::process::Folder;
use pagefit_linux::thp::base_page;
use std::thread::sleep;
use std::time::{Duration, Instant};

const SHORTEST_SLEEP: Duration = Duration::from_millis(1);
/// Once a VMM is held, the search for others takes no more than this part of the time.
const SEARCH_SHARE: u32 = 20;
/// When to drop what a VMM had read ahead, after its advice. Reads under way cannot be dropped.
const SWEEPS: [Duration; 3] =
    [Duration::ZERO, Duration::from_millis(20), Duration::from_millis(200)];
const RELEASE_TRIES: usize = 50;

pub struct Recorder<'a> {
    memory: &'a MemoryFile,
    capture: Capture<'a>,
    vmms: Vec<Vmm>,
    next_search: Instant,
    /// The next is last.
    sweeps: Vec<Instant>,
    /// How many pages there were when the last advice took hold.
    before_advice: usize,
    file: FileId,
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
    /// The VMMs whose own advice could not be restored.
    pub unreleased: Vec<Pid>,
}

impl<'a> Recorder<'a> {
    /// Call [`pagefit_linux::remote::prepare`] before the first step.
    pub fn start(memory: &'a MemoryFile) -> Result<Self, SnapshotError> {
        let capture = Capture::start(memory)?;
        let (at_start, listed) = (capture.pages.len(), memory.cache.listed()?);
        Ok(Self {
            memory,
            capture,
            vmms: Vec::new(),
            next_search: Instant::now(),
            sweeps: Vec::new(),
            before_advice: 0,
            file: (listed.device, listed.inode),
            at_start,
            shared_filters: 0,
        })
    }

    /// Does what is due, and returns how long to sleep. A VMM is one of the `candidates` that maps
    /// the file.
    pub fn step<All: IntoIterator<Item = Folder>>(
        &mut self,
        candidates: impl FnOnce() -> All,
    ) -> Result<Duration, SnapshotError> {
        let began = Instant::now();
        if began >= self.next_search {
            self.search(candidates())?;
            let share = if self.vmms.is_empty() { 2 } else { SEARCH_SHARE };
            self.next_search = began + began.elapsed() * share;
        }
        let began = Instant::now();
        if self.sweeps.pop_if(|due| *due <= began).is_some() {
            self.sweep()?;
        }
        self.capture.look()?;
        Ok(began.elapsed().max(SHORTEST_SLEEP))
    }

    fn search(
        &mut self,
        candidates: impl IntoIterator<Item = Folder>,
    ) -> Result<(), SnapshotError> {
        for folder in candidates.into_iter().filter(|folder| folder.pid != Pid::this()) {
            let is_known = |vmm: &Vmm| vmm.process.pid() == folder.pid && vmm.process.is_current();
            if !self.vmms.iter().any(is_known) {
                self.vmms.extend(Vmm::find(folder, self.file, self.shared_filters));
            }
        }
        let held = self.vmms.iter_mut().map(Vmm::hold).filter(|&held| held);
        if held.count() > 0 {
            self.sweeps = SWEEPS.iter().rev().map(|&wait| Instant::now() + wait).collect();
        }
        Ok(())
    }

    fn sweep(&mut self) -> Result<(), SnapshotError> {
        let used = || self.vmms.iter().map(Vmm::used).collect::<Option<Vec<_>>>();
        let left = self.capture.forget_unused(|| Some(used()?.concat()))?;
        if self.sweeps.len() + 1 == SWEEPS.len() {
            self.before_advice = left.unwrap_or(self.capture.pages.len());
        }
        Ok(())
    }

    /// Returns the VMMs that keep pagefit's advice.
    fn release(&mut self) -> Vec<Pid> {
        let is_released = |vmm: &Vmm| {
            (0..RELEASE_TRIES).any(|_| vmm.release().inspect_err(|_| sleep(SHORTEST_SLEEP)).is_ok())
        };
        self.vmms.drain(..).filter(|vmm| !is_released(vmm)).map(|vmm| vmm.process.pid()).collect()
    }

    pub fn finish(mut self) -> Result<Recording, SnapshotError> {
        self.capture.look_at_all()?;
        let (memory, page) = (self.memory, base_page());
        if stamp_of(&memory.cache.file.metadata()?) != memory.stamp {
            return Err(SnapshotError::Written);
        } else if self.capture.pages.is_empty() {
            return Err(SnapshotError::Unused);
        }
        let runs = group(&self.capture.pages, page);
        let set = WorkingSet::new(memory.stamp, memory.content(&runs, page)?, page, runs);
        let blocked = self.vmms.iter().find_map(|vmm| Some((vmm.process.pid(), vmm.obstacle?)));
        let is_late =
            self.before_advice.saturating_sub(self.at_start) > self.capture.pages.len() / 10;
        let read_ahead = match blocked {
            Some((pid, cause)) => Some(format!("process {pid} could not be advised: {cause}")),
            None if is_late => Some("the VM was running before its VMM could be advised".into()),
            None => self.vmms.is_empty().then(|| "no process was seen to map the file".into()),
        };
        let at_start = page * self.at_start as u64;
        Ok(Recording {
            set,
            by_bpf: self.capture.has_bpf(),
            at_start,
            read_ahead,
            unreleased: self.release(),
        })
    }
}

impl Drop for Recorder<'_> {
    fn drop(&mut self) {
        self.release();
    }
}
