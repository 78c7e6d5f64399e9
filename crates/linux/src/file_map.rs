//! A private mapping of a whole file, through which to advise the kernel and to ask it.

use crate::check;
use crate::maps::{self, Mapping};
use crate::thp::base_page;
use pagefit_types::{Address, Bytes, Range};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use std::ffi::c_void;
use std::fs::File;
use std::io;

/// It is never dereferenced, so a truncated file raises no signal. No fault in it reads ahead.
pub(crate) struct FileMap {
    start: *mut c_void,
    size: Bytes,
}

impl FileMap {
    /// For a file of this size, which is not zero.
    pub fn new(file: &File, size: Bytes, access: ProtFlags) -> io::Result<Self> {
        let (anywhere, flags) = (std::ptr::null_mut(), MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: this maps fresh addresses.
        let start = unsafe { mmap(anywhere, size.0 as usize, access, flags, file, 0) }?;
        let map = Self { start, size };
        map.advise(map.range(), libc::MADV_RANDOM)?;
        // khugepaged would fill in the pages around each cached one. Not every kernel has it.
        _ = map.advise(map.range(), libc::MADV_NOHUGEPAGE);
        Ok(map)
    }

    pub fn range(&self) -> Range {
        self.at(Bytes::ZERO, self.size)
    }

    /// The whole pages that hold this part of the file.
    pub fn at(&self, offset: Bytes, length: Bytes) -> Range {
        Range::at(Address(self.start as u64) + offset, length).outer(base_page())
    }

    pub fn advise(&self, part: Range, advice: i32) -> io::Result<()> {
        if part.start < self.range().start || part.end > self.range().end {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let at = self.start.with_addr(part.start.0 as usize);
        // SAFETY: the range is within the mapping, which nothing reads.
        check(unsafe { libc::madvise(at, part.size().0 as usize, advice) }).map(drop)
    }

    /// Its entries in `smaps`. Parts that have different advice have one each.
    pub fn entries(&self) -> io::Result<Vec<Mapping>> {
        let mut all = maps::parse(io::BufReader::new(File::open("/proc/self/smaps")?))?;
        all.retain(|mapping| mapping.range.overlaps(self.range()));
        Ok(all)
    }

    /// How much of the file is in its page tables.
    pub fn mapped(&self) -> io::Result<Bytes> {
        Ok(self.entries()?.iter().map(|mapping| mapping.resident).sum())
    }

    /// The numbers of the pages that are in the page cache, by `mincore`.
    pub fn cached(&self) -> io::Result<Vec<u64>> {
        let mut states = vec![0u8; (self.range().size() / base_page()) as usize];
        // SAFETY: there is a byte for each page of the mapping.
        check(unsafe { libc::mincore(self.start, self.size.0 as usize, states.as_mut_ptr()) })?;
        Ok((0..).zip(states).filter(|(_, state)| state & 1 == 1).map(|(page, _)| page).collect())
    }
}

impl Drop for FileMap {
    fn drop(&mut self) {
        // SAFETY: nothing else refers to the mapping.
        _ = unsafe { munmap(self.start, self.size.0 as usize) };
    }
}
