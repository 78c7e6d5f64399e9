//! A snapshot's memory file, which is only ever read.

use pagefit_linux::bpf::Prefetcher;
use pagefit_linux::page_cache::PageCache;
use pagefit_types::Bytes;
use pagefit_types::working_set::{self, Run, Stamp, WorkingSet};
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

#[derive(Debug, thiserror::Error)]
pub enum SnapshotError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is empty, or not a regular file")]
    NotMemory,
    #[error("it stays in memory, or the kernel hides from you which of its pages are there")]
    Opaque,
    #[error("it changed during the recording")]
    Written,
    #[error("nothing read it during the recording")]
    Unused,
    #[error("it has {found} bytes, and the recorded one had {recorded}")]
    OtherSize { found: u64, recorded: u64 },
    #[error("its time of modification is not the recorded one, @{0}")]
    OtherTime(i64),
    #[error("its content is not the recorded one's")]
    OtherContent,
}

impl SnapshotError {
    pub fn fix(&self) -> &'static str {
        match self {
            Self::Io(_) => "check the path, its permissions and its disk",
            Self::NotMemory => "name the file that holds the VM's memory",
            Self::Opaque => {
                "record as its owner or with sudo, from a disk and not a tmpfs, while no VM uses it"
            }
            Self::Written => "have the VMM map it privately, as with share=off in QEMU",
            Self::Unused => "restore the VM from this file, and call it, while pagefit records",
            Self::OtherTime(_) => "record again; or if it is a copy, keep its time with cp -p",
            Self::OtherSize { .. } | Self::OtherContent => "record again for this snapshot",
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Method {
    Bpf,
    Advice,
}

pub struct MemoryFile {
    pub(crate) cache: PageCache,
    pub(crate) inode: u64,
    /// As it was when it was opened.
    pub stamp: Stamp,
}

pub(crate) fn stamp_of(found: &Metadata) -> Stamp {
    Stamp { size: Bytes(found.len()), modified: (found.mtime(), found.mtime_nsec()) }
}

impl MemoryFile {
    pub fn open(path: &Path) -> Result<Self, SnapshotError> {
        // Opening a pipe would wait for its writer.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        let found = file.metadata()?;
        let stamp = stamp_of(&found);
        if !found.is_file() || stamp.size == Bytes::ZERO {
            return Err(SnapshotError::NotMemory);
        }
        Ok(Self { cache: PageCache::new(file, stamp.size)?, inode: found.ino(), stamp })
    }

    /// The digest of a few pages of the runs, which are read together.
    pub(crate) fn content(&self, runs: &[Run], page: Bytes) -> io::Result<String> {
        let offsets = || working_set::samples(runs).map(|number| page * number);
        offsets().try_for_each(|offset| self.cache.request(offset, page))?;
        let mut all = Vec::new();
        for offset in offsets() {
            let mut bytes = vec![0; page.min(self.stamp.size.saturating_sub(offset)).0 as usize];
            self.cache.file.read_exact_at(&mut bytes, offset.0)?;
            all.append(&mut bytes);
        }
        Ok(working_set::digest(all))
    }

    /// Fails unless this is the file that the set was recorded from, or a copy of it.
    pub fn check(&self, set: &WorkingSet) -> Result<(), SnapshotError> {
        if self.stamp.size != set.stamp.size {
            Err(SnapshotError::OtherSize { found: self.stamp.size.0, recorded: set.stamp.size.0 })
        } else if !self.stamp.has_time_of(set.stamp) {
            Err(SnapshotError::OtherTime(set.stamp.modified.0))
        } else if !self.content(&set.runs, set.page)?.eq_ignore_ascii_case(&set.content) {
            Err(SnapshotError::OtherContent)
        } else {
            Ok(())
        }
    }

    /// Starts to read the set into the page cache, in its order. Returns how it did.
    pub fn request(&self, set: &WorkingSet) -> io::Result<Method> {
        if Prefetcher::of(&self.cache.file).and_then(|bpf| bpf.request(set.extents())).is_ok() {
            return Ok(Method::Bpf);
        }
        set.extents().try_for_each(|(offset, length)| self.cache.request(offset, length))?;
        Ok(Method::Advice)
    }

    /// Returns when all of the set is in the page cache.
    pub fn load(&self, set: &WorkingSet) -> io::Result<Method> {
        let method = self.request(set)?;
        set.extents().try_for_each(|(offset, length)| self.cache.wait_for(offset, length))?;
        Ok(method)
    }
}
