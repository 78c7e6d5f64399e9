//! A file's pages in the page cache: which are there, and how to drop or load them.

use crate::file_map::FileMap;
use crate::maps::Mapping;
use crate::thp::base_page;
use pagefit_types::Bytes;
use rustix::fs::{Advice, fadvise, fstatfs};
use rustix::mm::ProtFlags;
use std::fs::File;
use std::io;
use std::num::NonZeroU64;

/// One request reads no more than the device's read-ahead window, which is seldom less than this.
pub(crate) const REQUEST: Bytes = Bytes::kib(128);

pub struct PageCache {
    pub file: File,
    pub(crate) size: Bytes,
    map: FileMap,
}

impl PageCache {
    /// For a file of this size, which is not zero. No use of it reads ahead.
    pub fn new(file: File, size: Bytes) -> io::Result<Self> {
        fadvise(&file, 0, None, Advice::Random)?;
        Ok(Self { map: FileMap::new(&file, size, ProtFlags::READ)?, file, size })
    }

    /// Its own mapping, which shows how any process's list names the file.
    pub fn listed(&self) -> io::Result<Mapping> {
        self.map.entries()?.pop().ok_or(io::ErrorKind::NotFound.into())
    }

    /// Whether the file has no disk, as on tmpfs.
    pub fn is_all_there_is(&self) -> io::Result<bool> {
        let (tmpfs, ramfs, hugetlbfs) = (0x0102_1994, 0x8584_58f6, 0x9584_58f6);
        Ok([tmpfs, ramfs, hugetlbfs].contains(&(fstatfs(&self.file)?.f_type as u32)))
    }

    /// Drops the pages that are clean and that nobody maps.
    pub fn evict(&self) -> io::Result<()> {
        Ok(fadvise(&self.file, 0, None, Advice::DontNeed)?)
    }

    /// The numbers of the pages that have been read. To someone who neither owns the file nor may
    /// write it, the kernel says that all have.
    pub fn resident(&self) -> io::Result<Vec<u64>> {
        self.map.cached()
    }

    /// Starts the reads, and waits only for room in the device's queue.
    pub fn request(&self, offset: Bytes, length: Bytes) -> io::Result<()> {
        let end = (offset + length).0;
        for start in (offset.0..end).step_by(REQUEST.0 as usize) {
            let length = NonZeroU64::new(REQUEST.0.min(end - start));
            fadvise(&self.file, start, length, Advice::WillNeed)?;
        }
        Ok(())
    }

    /// Returns when the pages are there, and reads those that no request has covered.
    pub fn wait_for(&self, offset: Bytes, length: Bytes) -> io::Result<()> {
        self.map.advise(self.map.at(offset, length), libc::MADV_POPULATE_READ)
    }

    /// Takes one read fault on this page, and returns how much the kernel mapped for it.
    pub fn fault_around(&self, page: u64) -> io::Result<Bytes> {
        let map = FileMap::new(&self.file, self.size, ProtFlags::READ)?;
        map.advise(map.at(base_page() * page, base_page()), libc::MADV_POPULATE_READ)?;
        map.mapped()
    }
}
