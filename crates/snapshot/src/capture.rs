//! Notes the pages of a file that are used, in their order, without stopping any thread.
//!
//! Nothing outside a process can turn its read-ahead off. So the whole file is cached first, which
//! leaves nothing to read ahead, and the set is what gets mapped. Three sources tell that:
//!
//! - The kernel's tracepoints give every fault in order, but need privileges.
//! - A VMM's page tables show what it has read or written, but only while it lives.
//! - Referenced flags outlast it, but show no order, and no page that it only wrote.

use crate::{MemoryFile, SnapshotError};
use pagefit_linux::bpf::FileFaults;
use pagefit_linux::referenced::ReferencedPages;
use pagefit_linux::thp::base_page;
use pagefit_types::Bytes;

pub struct Capture {
    /// With the file's device. Without it, only the pages of different looks are in order.
    queue: Option<(FileFaults, u32)>,
    pub referenced: ReferencedPages,
    is_noted: Vec<bool>,
    pub pages: Vec<u64>,
    /// How much the kernel maps at one read fault.
    pub fault_around: Bytes,
}

impl Capture {
    /// The pages that cannot be evicted are in use already, and come first.
    pub fn start(memory: &MemoryFile) -> Result<Self, SnapshotError> {
        let cache = &memory.cache;
        if cache.is_all_there_is()? {
            return Err(SnapshotError::Opaque);
        }
        // Some file systems cannot be written, and so refuse this.
        _ = cache.file.sync_data();
        // The cache may hold large folios, each of which would be mapped as a whole.
        cache.evict()?;
        let pages = cache.resident()?;
        let mut is_noted = vec![false; memory.stamp.size.0.div_ceil(base_page().0) as usize];
        pages.iter().for_each(|&page| is_noted[page as usize] = true);
        let probe = is_noted.iter().position(|is_noted| !is_noted);
        let probe = probe.ok_or(SnapshotError::Opaque)? as u64;
        let referenced = ReferencedPages::load(cache)?;
        // The probe's fault also shows that the tracepoints work, and how they name the device.
        let queue = FileFaults::of(memory.inode).ok();
        let fault_around = cache.fault_around(probe)?;
        let queue = queue.and_then(|queue| {
            let faults = std::iter::from_fn(|| queue.take());
            let device = faults.filter(|fault| fault.pages().contains(&probe)).last()?.device;
            Some((queue, device))
        });
        referenced.clear()?;
        Ok(Self { queue, referenced, is_noted, pages, fault_around })
    }

    pub fn has_bpf(&self) -> bool {
        self.queue.is_some()
    }

    /// Adds pages that are known to be used. The queue goes first, since it has their order.
    pub fn note(&mut self, used: impl IntoIterator<Item = u64>) {
        let queued = self.queue.iter().flat_map(|(queue, device)| {
            std::iter::from_fn(|| queue.take()).filter(|fault| fault.device == *device)
        });
        for page in queued.flat_map(|fault| fault.pages()).chain(used) {
            if let Some(is_noted @ false) = self.is_noted.get_mut(page as usize) {
                *is_noted = true;
                self.pages.push(page);
            }
        }
    }
}
