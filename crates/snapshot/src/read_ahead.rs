//! Keeps the kernel from reading ahead for one VMM's mappings of the memory file.
//!
//! Nothing outside a process can do that, short of changing the whole disk's setting. So one of
//! its threads is paused to give the advice. It takes MADV_NOHUGEPAGE too: after MADV_HUGEPAGE,
//! which QEMU always gives, every fault reads 2 MiB at least.

use pagefit_core::policy::Advice;
use pagefit_core::{Address, Bytes, Range};
use pagefit_linux::Process;
use pagefit_linux::maps::Mapping;
use pagefit_linux::process::Folder;
use pagefit_linux::remote::{self, Access, RemoteError, Threads};
use pagefit_linux::thp::base_page;

/// The device and the inode, as a list of mappings has them.
pub type FileId = ((u32, u32), u64);

pub struct Vmm {
    pub process: Process,
    file: FileId,
    /// Each state that they were advised out of.
    advised: Vec<Mapping>,
    shared_filters: u64,
    /// Why it still reads ahead.
    pub obstacle: Option<RemoteError>,
}

fn reads_ahead(mapping: &Mapping) -> bool {
    !mapping.is_random || mapping.advice == Some(Advice::Large)
}

fn is_alike(one: &Mapping, other: &Mapping) -> bool {
    (one.range, one.advice, one.is_random) == (other.range, other.advice, other.is_random)
}

fn is_of(file: FileId, mapping: &Mapping) -> bool {
    (mapping.device, mapping.inode) == file
}

impl Vmm {
    /// If the process maps the file.
    pub fn find(folder: Folder, file: FileId, shared_filters: u64) -> Option<Self> {
        let process = Process::open(folder).ok()?;
        let maps_it = process.mappings().ok()?.iter().any(|mapping| is_of(file, mapping));
        maps_it.then_some(Self {
            process,
            file,
            advised: Vec::new(),
            shared_filters,
            obstacle: None,
        })
    }

    fn mappings(&self) -> Vec<Mapping> {
        let mut all = self.process.detailed_mappings().unwrap_or_default();
        all.retain(|mapping| is_of(self.file, mapping));
        all
    }

    fn advise(&self, calls: &[(Range, i32)]) -> Result<(), RemoteError> {
        let stubs = remote::stub_area(&self.process.mappings()?);
        let (access, mut threads) =
            (Access { stubs, shared_filters: self.shared_filters }, Threads::default());
        if !self.process.can_read() {
            return Err(RemoteError::Denied);
        }
        threads.refresh(&self.process);
        let mut paused = threads.borrow_one(&self.process, access, true)?;
        // A kernel without huge pages refuses the advice about them, and needs none.
        calls.iter().try_for_each(|&(range, advice)| paused.madvise(range, advice).map(drop))
    }

    /// Returns whether it was reading ahead until now.
    pub fn hold(&mut self) -> bool {
        let mut loose = self.mappings();
        loose.retain(reads_ahead);
        if loose.is_empty() {
            return false;
        }
        let large = loose.iter().filter(|m| m.advice == Some(Advice::Large));
        let calls = large.map(|m| (m.range, libc::MADV_NOHUGEPAGE));
        let calls = calls.chain(loose.iter().map(|m| (m.range, libc::MADV_RANDOM)));
        self.obstacle = self.advise(&Vec::from_iter(calls)).err();
        // A try that failed may have given a part of the advice.
        if matches!(self.obstacle, None | Some(RemoteError::NotNow)) {
            loose.retain(|mapping| !self.advised.iter().any(|old| is_alike(old, mapping)));
            self.advised.append(&mut loose);
        }
        self.obstacle.is_none()
    }

    /// Gives the mappings that are still there their own advice again.
    pub fn release(&self) -> Result<(), RemoteError> {
        let mut calls = Vec::new();
        for now in self.mappings() {
            for before in self.advised.iter().filter(|before| before.range.overlaps(now.range)) {
                let range = before.range.intersect(now.range);
                calls.extend((!before.is_random).then_some((range, libc::MADV_NORMAL)));
                let was_large = before.advice == Some(Advice::Large);
                calls.extend(was_large.then_some((range, libc::MADV_HUGEPAGE)));
            }
        }
        if calls.is_empty() { Ok(()) } else { self.advise(&calls) }
    }

    /// The file's pages that are in its page tables, unless it no longer maps the file.
    pub fn used(&self) -> Option<Vec<u64>> {
        let (page, mut used) = (base_page(), Vec::new());
        for mapping in self.mappings().iter().filter(|m| m.resident > Bytes::ZERO) {
            let number = |at: Address| (mapping.offset + at.since(mapping.range.start)) / page;
            used.extend(self.process.present(mapping.range, page).ok()?.into_iter().map(number));
        }
        (!self.mappings().is_empty()).then_some(used)
    }
}
