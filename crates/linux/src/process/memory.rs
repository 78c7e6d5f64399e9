//! How much memory a process and the machine have.

use super::{Pid, ProcDir};
use pagefit_types::Bytes;
use std::{io, path::Path};

/// What one process holds, or several.
#[derive(Clone, Copy, Default)]
pub struct Footprint {
    /// Each page is divided among the processes that share it.
    pub total: Bytes,
    /// These two count shared pages whole.
    pub anonymous: Bytes,
    pub huge: Bytes,
}

impl std::iter::Sum for Footprint {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |a, b| Self {
            total: a.total + b.total,
            anonymous: a.anonymous + b.anonymous,
            huge: a.huge + b.huge,
        })
    }
}

impl ProcDir {
    /// This walks every page table.
    pub fn footprint(&self) -> Option<Footprint> {
        let text = self.text(&self.live("smaps_rollup")).ok()?;
        let size = |key| crate::number(&text, key).map(Bytes::kib);
        Some(Footprint {
            total: size("Pss")?,
            anonymous: size("Anonymous")?,
            huge: size("AnonHugePages")?,
        })
    }

    /// The resident anonymous memory. Reading it takes no lock.
    pub fn anonymous(&self) -> io::Result<Bytes> {
        let mut text = self.text("statm")?;
        if text.starts_with("0 ") {
            text = self.text(&self.live("statm")).unwrap_or(text);
        }
        let mut pages = text.split(' ').skip(1).map(|n| n.parse::<u64>().unwrap_or(0));
        let (resident, shared) = (pages.next().unwrap_or(0), pages.next().unwrap_or(0));
        Ok(crate::thp::base_page() * resident.saturating_sub(shared))
    }

    /// The same, with each page divided among the processes that share it. This walks every page
    /// table, so it is never polled.
    pub fn proportional(&self) -> Option<Bytes> {
        crate::number(&self.text(&self.live("smaps_rollup")).ok()?, "Pss_Anon").map(Bytes::kib)
    }

    /// The shared memory and the files that are in its own page tables.
    pub fn shared_and_files(&self) -> (Bytes, Bytes) {
        let status = self.text(&self.live("status")).unwrap_or_default();
        ["RssShmem", "RssFile"]
            .map(|key| Bytes::kib(crate::number(&status, key).unwrap_or(0)))
            .into()
    }

    /// The most memory that it has had resident.
    pub fn peak_resident(&self) -> Option<Bytes> {
        crate::number(&self.text("status").ok()?, "VmHWM").map(Bytes::kib)
    }

    /// Whether it runs in its parent's address space, as between `vfork` and `exec`.
    pub fn borrows_memory(&self) -> bool {
        self.stat().is_some_and(|stat| share_memory(self.pid, stat.parent))
    }
}

pub(crate) fn share_memory(one: Pid, other: Pid) -> bool {
    const KCMP_VM: u64 = 1;
    // SAFETY: the call takes and returns plain integers.
    unsafe { libc::syscall(libc::SYS_kcmp, one.0, other.0, KCMP_VM, 0_u64, 0_u64) == 0 }
}

/// All the memory that the machine has.
pub fn machine_memory(root: &Path) -> Option<Bytes> {
    let text = std::fs::read_to_string(root.join("proc/meminfo")).ok()?;
    crate::number(&text, "MemTotal").map(Bytes::kib)
}

/// Whether any process has anonymous huge pages.
pub fn has_huge_pages(root: &Path) -> bool {
    let text = std::fs::read_to_string(root.join("proc/meminfo")).unwrap_or_default();
    crate::number(&text, "AnonHugePages") > Some(0)
}

/// Changes whenever any process calls `MADV_FREE`: a cheap cue to find out whether ours did.
pub fn lazy_frees(root: &Path) -> Option<u64> {
    crate::number(&std::fs::read_to_string(root.join("proc/vmstat")).ok()?, "pglazyfree")
}
