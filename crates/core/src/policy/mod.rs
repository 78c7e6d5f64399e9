//! What to do to a running process, decided from what has been seen of it.
//!
//! The caller reads the process, tells a [`Space`] what it saw, and carries out what the space
//! then asks for. Times are measured from any fixed moment.

mod bidding;
mod bloat;
mod demote;
mod frontier;
mod hinting;
mod promote;
mod resume;
mod space;

pub use demote::ROUND;
pub use frontier::{Fill, Frontier, Step};
pub use promote::Allowance;
pub use space::{Advice, Area, Block, Origin, Residency, Segment, Space};

use serde::{Deserialize, Serialize};

/// Why memory stayed in small pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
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
}

impl Reason {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Cold => "too few misses to repay a huge page",
            Self::Sparse => "sparse, so huge pages would exceed --budget",
            Self::HugeBudget => "--huge-budget is used up",
            Self::Shared => "shared with a forked process",
            Self::OptedOut => "the program opted out of huge pages",
            Self::LazilyFreed => "the mapping holds memory that was given up with MADV_FREE",
            Self::Fragmented => "no huge page was free; memory is fragmented",
            Self::Slow => "huge pages were slow to make; memory may be fragmented",
            Self::MemoryLimit => "the cgroup or the machine is near its memory limit",
            Self::Busy => "the pages were pinned or in use by the kernel",
            Self::Refused => "the kernel refused to collapse it",
            Self::Unsuitable => "a file, a stack or memory without permissions",
            Self::Misaligned => "shared memory that was not mapped on a huge page's boundary",
            Self::Waiting => "hot, but its turn had not come; --stall-limit sets the pace",
            Self::Quota => "a sparse file in /dev/shm, which added pages could fill up",
            Self::Numa => "spread over NUMA nodes, and a huge page would move it to one of them",
            Self::Userfaultfd => "partly absent, and the program fills such pages by userfaultfd",
            Self::Hinted => "hinted, so the kernel will promote it when it can",
        }
    }
}
