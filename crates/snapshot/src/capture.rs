//! Notes a file's pages in the order in which they enter the page cache.

use crate::{MemoryFile, SnapshotError};
use pagefit_linux::bpf::Insertions;
use pagefit_linux::thp::base_page;
use std::io;
use std::os::unix::fs::FileExt;

pub struct Capture<'a> {
    memory: &'a MemoryFile,
    /// With the file's device. Without it, only the pages of different looks are in order.
    queue: Option<(Insertions, u32)>,
    is_noted: Vec<bool>,
    pub pages: Vec<u64>,
}

/// Reads a page that is not cached, to see that the program works and to learn the device.
fn try_bpf(memory: &MemoryFile, page: u64) -> Option<(Insertions, u32)> {
    let queue = Insertions::of(memory.inode).ok()?;
    memory.cache.file.read_at(&mut [0], (base_page() * page).0).ok()?;
    let device = std::iter::from_fn(|| queue.take()).filter(|i| i.page == page).last()?.device;
    Some((queue, device))
}

impl<'a> Capture<'a> {
    /// Empties the file's cache. The pages that stay are in use already, and come first.
    pub fn start(memory: &'a MemoryFile) -> Result<Self, SnapshotError> {
        if memory.cache.is_all_there_is()? {
            return Err(SnapshotError::Opaque);
        }
        // Some file systems cannot be written, and so refuse this.
        _ = memory.cache.file.sync_data();
        memory.cache.evict()?;
        let is_noted = vec![false; memory.stamp.size.0.div_ceil(base_page().0) as usize];
        let mut capture = Self { memory, queue: None, is_noted, pages: Vec::new() };
        capture.look_at_all()?;
        let absent = capture.is_noted.iter().position(|is_noted| !is_noted);
        let probe = absent.ok_or(SnapshotError::Opaque)? as u64;
        capture.queue = try_bpf(memory, probe);
        memory.cache.evict()?;
        Ok(capture)
    }

    pub fn has_bpf(&self) -> bool {
        self.queue.is_some()
    }

    fn note(&mut self, page: u64) {
        if let Some(is_noted @ false) = self.is_noted.get_mut(page as usize) {
            *is_noted = true;
            self.pages.push(page);
        }
    }

    fn drain(&mut self) {
        while let Some((insertion, device)) =
            self.queue.as_ref().and_then(|(queue, device)| Some((queue.take()?, *device)))
        {
            if insertion.device == device {
                (0..1 << insertion.order).for_each(|part| self.note(insertion.page + part));
            }
        }
    }

    pub fn look(&mut self) -> io::Result<()> {
        self.drain();
        if self.has_bpf() { Ok(()) } else { self.look_at_all() }
    }

    /// Also finds what a full queue has lost.
    pub fn look_at_all(&mut self) -> io::Result<()> {
        let resident = self.memory.cache.resident()?;
        // The queue has the order of those that came meanwhile.
        self.drain();
        resident.for_each(|page| self.note(page));
        Ok(())
    }

    /// Drops what was only read ahead, so that it is noted anew if it is ever used. `used` has the
    /// pages that are in page tables, as themselves or as private copies.
    /// Returns how many are left, or None if `used` cannot tell.
    pub fn forget_unused(
        &mut self,
        used: impl FnOnce() -> Option<Vec<u64>>,
    ) -> io::Result<Option<usize>> {
        self.look_at_all()?;
        self.memory.cache.evict()?;
        let resident = self.memory.cache.resident()?;
        let Some(mut kept) = used() else { return Ok(None) };
        let before = std::mem::take(&mut self.pages);
        kept.extend(resident);
        kept.sort_unstable();
        self.is_noted.fill(false);
        before.into_iter().filter(|p| kept.binary_search(p).is_ok()).for_each(|p| self.note(p));
        self.drain();
        kept.into_iter().for_each(|page| self.note(page));
        Ok(Some(self.pages.len()))
    }
}
