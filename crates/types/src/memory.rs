//! What can be seen of a process's memory, and why some of it stays in small pages.

use crate::{Address, Bytes, Range};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A piece of shared memory or a data file, as one process maps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Segment {
    /// The same in every process that maps it.
    pub id: u64,
    /// Where its first byte is, or would be if it were mapped whole.
    pub base: Address,
}

impl Segment {
    pub fn offset_of(self, at: Address) -> Bytes {
        Bytes(at.0.wrapping_sub(self.base.0))
    }

    pub fn address_of(self, offset: Bytes) -> Address {
        Address(self.base.0.wrapping_add(offset.0))
    }

    /// A huge page of it can be mapped only where its offset and its address agree.
    pub fn barred(self, huge: Bytes) -> Option<SkipReason> {
        (self.base.align_down(huge) != self.base).then_some(SkipReason::Misaligned)
    }
}

/// Where a mapping came from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Origin {
    Heap,
    File {
        path: String,
        offset: Bytes,
    },
    Anonymous,
    Shared {
        name: String,
        segment: Segment,
    },
    /// A data file, with any reason for which it must stay in small pages. It is `Cold`, and
    /// is not read, until a scan has had a lead in it.
    Mapped {
        path: String,
        segment: Segment,
        refusal: Option<SkipReason>,
    },
}

impl Origin {
    pub fn segment(&self) -> Option<Segment> {
        match self {
            Self::Shared { segment, .. } | Self::Mapped { segment, .. } => Some(*segment),
            _ => None,
        }
    }

    /// Why it can have no huge pages, if so.
    pub fn barred(&self, huge: Bytes) -> Option<SkipReason> {
        match self {
            Self::Shared { segment, .. } => segment.barred(huge),
            Self::Mapped { segment, refusal, .. } => {
                refusal.or(segment.barred(huge).and(Some(SkipReason::MisalignedFile)))
            }
            _ => None,
        }
    }
}

/// `MADV_HUGEPAGE` or `MADV_NOHUGEPAGE`, which last as long as their mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Advice {
    Large,
    Small,
}

/// What a scan found in one block, which is an aligned range of the huge page's size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Residency {
    pub at: Address,
    pub resident: Bytes,
    /// None on kernels that do not tell.
    pub huge: Option<bool>,
}

/// The pages of one block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fill {
    /// Resident, and in no other process.
    pub own: Bytes,
    /// Resident but not the process's alone: shared after a fork, or the kernel's zero page.
    pub borrowed: Bytes,
    pub swapped: Bytes,
}

/// The memory in one block that is resident only because of a large page.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Waste {
    /// Pages that hold only zeros.
    pub zeros: Bytes,
    /// Pages that the program has freed, and that the kernel keeps with the rest of their huge page.
    pub freed: Bytes,
}

impl Waste {
    pub fn total(self) -> Bytes {
        self.zeros + self.freed
    }
}

/// What one page holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Content {
    Absent,
    Zeros,
    Data,
}

/// A running loop that has yet to write to every page of a range, and will.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoreLoop {
    pub range: Range,
    pub descending: bool,
}

/// Why memory stayed in small pages.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
#[schemars(rename = "Reason")]
pub enum SkipReason {
    Cold,
    Sparse,
    HugeBudget,
    Shared,
    OptedOut,
    LazilyFreed,
    Fragmented,
    Slow,
    MemoryLimit,
    Busy,
    Refused,
    Unsuitable,
    Misaligned,
    Waiting,
    Quota,
    Hinted,
    Numa,
    Userfaultfd,
    Late,
    // The rest are for data files.
    MisalignedFile,
    Writable,
    Written,
    Uncached,
    Unsupported,
    Unreadable,
    MayLoseWrites,
}

impl SkipReason {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Cold => "too few TLB misses were seen there to be worth converting it",
            Self::Sparse => "it is only partly used, so huge pages would exceed --budget",
            Self::HugeBudget => "--huge-budget is used up",
            Self::Shared => "it is shared with a forked process",
            Self::OptedOut => "the program opted out of huge pages",
            Self::LazilyFreed => "the mapping holds memory that was given up with MADV_FREE",
            Self::Fragmented => "no huge page was free; memory is fragmented",
            Self::Slow => "huge pages were slow to make; memory may be fragmented",
            Self::MemoryLimit => "the cgroup or the machine is near its memory limit",
            Self::Busy => "the pages were pinned or in use by the kernel",
            Self::Refused => "the kernel refused to collapse it",
            Self::Unsuitable => "a stack, a small file or memory without permissions",
            Self::Misaligned => "shared memory that was not mapped on a huge page's boundary",
            Self::Waiting => {
                "pagefit has not got to it yet; changes are paced so as not to hold the program up"
            }
            Self::Quota => "a sparse file on tmpfs, which added pages could fill up",
            Self::Numa => "spread over NUMA nodes, and a huge page would move it to one of them",
            Self::Userfaultfd => "partly absent, and the program fills such pages by userfaultfd",
            Self::Late => {
                "it would not be repaid before the command's last run ended; --no-history ignores that"
            }
            Self::Hinted => "hinted, so the kernel will promote it when it can",
            Self::MisalignedFile => "the file was not mapped on a huge page's boundary",
            Self::Writable => "the program can write the file, and huge pages would slow that",
            Self::Written => "the file was written in the last minute",
            Self::Uncached => "the file is only partly in use, or is still being read from disk",
            Self::Unsupported => "this kernel cannot collapse files on that file system",
            Self::Unreadable => "the file is deleted, or closed to you",
            Self::MayLoseWrites => "this kernel could lose a later write to a file with huge pages",
        }
    }

    /// What the operator can change to remove it, if anything.
    pub fn fix(self) -> Option<&'static str> {
        Some(match self {
            Self::Misaligned => {
                "echo advise | sudo tee /sys/kernel/mm/transparent_hugepage/shmem_enabled, and restart it once; pagefit doctor PID gives the steps"
            }
            Self::MisalignedFile => {
                "keep the file on ext4, XFS or btrfs, which in a container takes a volume, and let the kernel choose the address"
            }
            Self::Writable => {
                "if it only reads, have it open and map the file read-only, as SQLite's mode=ro and LMDB's MDB_RDONLY do"
            }
            Self::Written => {
                "try again once it has not been written for a minute; a pagefit that stays does so by itself"
            }
            Self::OptedOut => {
                "find where it calls madvise(MADV_NOHUGEPAGE) or prctl(PR_SET_THP_DISABLE); a setting often controls that, as disable-thp does in Redis"
            }
            Self::Unreadable => "use sudo",
            Self::Unsupported => {
                "Linux 7.3 and later can on ext4 and XFS; or read a copy in RAM, on a tmpfs that is mounted with huge=always"
            }
            Self::MayLoseWrites => {
                "if the file never changes, sudo chattr +i FILE; or use XFS, or Linux 7.3 or later"
            }
            _ => return None,
        })
    }
}
