//! A file's pages in the page cache: which are there, and how to drop or load them.

use crate::check;
use crate::maps::{self, Mapping};
use crate::thp::base_page;
use pagefit_core::Bytes;
use rustix::fs::{Advice, fadvise, fstatfs};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::num::NonZeroU64;

/// One request reads no more than the device's read-ahead window, which is seldom less than this.
const REQUEST: Bytes = Bytes::kib(128);

pub struct PageCache {
    pub file: File,
    /// It is never read, so a truncated file raises no signal.
    mapping: *mut c_void,
    size: usize,
}

impl PageCache {
    /// For a file of this size, which is not zero. No use of it reads ahead.
    pub fn new(file: File, size: Bytes) -> io::Result<Self> {
        fadvise(&file, 0, None, Advice::Random)?;
        let (size, anywhere) = (size.0 as usize, std::ptr::null_mut());
        // SAFETY: this maps fresh addresses.
        let mapping = unsafe { mmap(anywhere, size, ProtFlags::READ, MapFlags::SHARED, &file, 0) }?;
        let cache = Self { file, mapping, size };
        cache.advise(Bytes::ZERO, Bytes(size as u64), libc::MADV_RANDOM)?;
        // khugepaged would fill in the pages around each cached one. Not every kernel has it.
        _ = cache.advise(Bytes::ZERO, Bytes(size as u64), libc::MADV_NOHUGEPAGE);
        Ok(cache)
    }

    fn advise(&self, offset: Bytes, length: Bytes, advice: i32) -> io::Result<()> {
        if (offset + length).0 > self.size as u64 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        // The offset may be in the pages of a machine whose pages are smaller.
        let start = offset.0 - offset.0 % base_page().0;
        let at = self.mapping.wrapping_byte_add(start as usize);
        // SAFETY: the range is within the mapping, which nothing reads.
        check(unsafe { libc::madvise(at, ((offset + length).0 - start) as usize, advice) })
            .map(drop)
    }

    /// Its own mapping, which shows how any process's list names the file.
    pub fn listed(&self) -> io::Result<Mapping> {
        let all = maps::parse(io::BufReader::new(File::open("/proc/self/maps")?))?;
        let own = all.into_iter().find(|m| m.range.start.0 == self.mapping as u64);
        own.ok_or(io::ErrorKind::NotFound.into())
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
    pub fn resident(&self) -> io::Result<impl Iterator<Item = u64> + use<>> {
        let mut states = vec![0u8; self.size.div_ceil(base_page().0 as usize)];
        // SAFETY: there is a byte for each page of the mapping.
        check(unsafe { libc::mincore(self.mapping, self.size, states.as_mut_ptr()) })?;
        Ok(states.into_iter().zip(0..).filter(|(state, _)| state & 1 == 1).map(|(_, page)| page))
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
        self.advise(offset, length, libc::MADV_POPULATE_READ)
    }
}

impl Drop for PageCache {
    fn drop(&mut self) {
        // SAFETY: nothing else refers to the mapping.
        _ = unsafe { munmap(self.mapping, self.size) };
    }
}
