//! Which of a file's cached pages were read, even by a process that has since ended.
//!
//! The kernel sets a page's referenced flag at a `read`, and when it removes a page table entry
//! that was accessed. Only root may see the flag in `kpageflags`. But `smaps` counts it for each
//! mapping, so anyone can map the file, leave it untouched, and bisect that mapping.
//!
//! An unmapping sets no flag under `MADV_RANDOM` or `MADV_SEQUENTIAL`, so such a process's last
//! reads can be missed. Only the first 16 GiB of a file are kept from khugepaged. A huge page that
//! it makes beyond them counts as a whole, or is missed if the process ends at once.

use crate::file_map::FileMap;
use crate::page_cache::{PageCache, REQUEST};
use crate::thp::{Thp, base_page};
use pagefit_types::{Bytes, Range};
use rustix::mm::ProtFlags;
use rustix::pipe::{SpliceFlags, fcntl_setpipe_size, splice};
use std::io::{self, PipeReader};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

/// The ranges that are halved at once. Each takes three of the 65,530 mappings that are allowed.
const BATCH: usize = 8192;

/// A page is absent while compaction moves it, which takes less than this.
const MIGRATION: Duration = Duration::from_millis(20);

/// The largest pipe that anyone may have, by default.
const PIPE: Bytes = Bytes::mib(1);
/// Half of what a user may have by default before the kernel shrinks all their new pipes.
const MAX_PIPES: usize = 32;

/// It still works in a child that is forked after [`Self::clear`].
pub struct ReferencedPages {
    map: FileMap,
    _pins: Vec<PipeReader>,
}

/// Holds one page of each block in a pipe, as far as the pipes go. VMMs advise huge pages, and
/// khugepaged would then replace the cached pages, flags and all. It skips a block with a page in use.
fn pin_blocks(cache: &PageCache) -> Vec<PipeReader> {
    let block = Thp::read(Path::new("/"), base_page()).pages.huge;
    let offsets = Vec::from_iter((0..cache.size.0).step_by(block.0 as usize));
    let pin = |offsets: &[u64]| -> io::Result<PipeReader> {
        let (reader, writer) = io::pipe()?;
        fcntl_setpipe_size(&writer, offsets.len() * base_page().0 as usize)?;
        for mut offset in offsets.iter().copied() {
            splice(&cache.file, Some(&mut offset), &writer, None, 1, SpliceFlags::NONBLOCK)?;
        }
        Ok(reader)
    };
    offsets.chunks((PIPE / base_page()) as usize).take(MAX_PIPES).flat_map(pin).collect()
}

impl ReferencedPages {
    /// Reads the whole file into the page cache. What was not there comes in small pages.
    pub fn load(cache: &PageCache) -> io::Result<Self> {
        cache.request(Bytes::ZERO, cache.size)?;
        // An inactive page loses the flag at its second use, when it becomes active. An active
        // one keeps it.
        let mut buffer = vec![0; REQUEST.0 as usize];
        for offset in (0..cache.size.0).step_by(buffer.len()) {
            (0..2).try_for_each(|_| cache.file.read_at(&mut buffer, offset).map(drop))?;
        }
        // `fork` copies the page tables of a file's mapping only if it has had a private page.
        let map = FileMap::new(&cache.file, cache.size, ProtFlags::READ | ProtFlags::WRITE)?;
        let first = map.at(Bytes::ZERO, base_page());
        map.advise(first, libc::MADV_POPULATE_WRITE)?;
        map.advise(first, libc::MADV_DONTNEED)?;
        // These are two more uses, for a page that compaction kept from becoming active above.
        (0..2).try_for_each(|_| map.advise(map.range(), libc::MADV_POPULATE_READ))?;
        Ok(Self { map, _pins: pin_blocks(cache) })
    }

    pub fn clear(&self) -> io::Result<()> {
        let file_mappings = "3";
        std::fs::write("/proc/self/clear_refs", file_mappings)
    }

    /// How much of the file the kernel has reclaimed or moved since it was loaded.
    pub fn lost(&self) -> io::Result<Bytes> {
        Ok(self.map.range().size().saturating_sub(self.map.mapped()?))
    }

    /// The numbers of the pages that have the flag, in order.
    pub fn find(&self) -> io::Result<Vec<u64>> {
        let mut found = Vec::new();
        let absent = self.bisect(vec![self.map.range()], &mut found)?;
        if !absent.is_empty() {
            std::thread::sleep(MIGRATION);
            self.bisect(absent, &mut found)?;
        }
        found.sort_unstable();
        Ok(found)
    }

    /// Returns the ranges that showed no flag, but lacked a page.
    fn bisect(&self, mut mixed: Vec<Range>, found: &mut Vec<u64>) -> io::Result<Vec<Range>> {
        let (map, page, mut absent) = (&self.map, base_page(), Vec::new());
        while !mixed.is_empty() {
            // Advice that differs from its neighbours' gives each half an entry of its own.
            let mut halves = Vec::new();
            for range in mixed.split_off(mixed.len().saturating_sub(BATCH)) {
                let middle = range.start + page * (range.size() / page / 2);
                let (low, high) = (Range::new(range.start, middle), Range::new(middle, range.end));
                map.advise(low, libc::MADV_SEQUENTIAL)?;
                map.advise(high, libc::MADV_NORMAL)?;
                halves.extend([low, high]);
            }
            halves.sort_unstable_by_key(|half| (half.start, half.end));
            for entry in map.entries()? {
                let key = (entry.range.start, entry.range.end);
                let is_half = halves.binary_search_by_key(&key, |h| (h.start, h.end)).is_ok();
                if is_half && entry.referenced == entry.range.size() {
                    found.extend(entry.offset / page..(entry.offset + entry.referenced) / page);
                } else if is_half && entry.referenced > Bytes::ZERO {
                    mixed.push(entry.range);
                } else if is_half && entry.resident < entry.range.size() {
                    absent.push(entry.range);
                }
            }
            map.advise(map.range(), libc::MADV_RANDOM)?;
        }
        Ok(absent)
    }
}
