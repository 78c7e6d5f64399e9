//! What a host tells the engine, and what the engine asks of it.
//!
//! Each [`Action::Poll`] gets one [`Event::Polled`], and each [`Action::Request`] one
//! [`Event::Done`]. A service has one of them under way at most, so a slow or hung one holds up no
//! other service. No message holds the content of a program's memory.

use crate::constants::LEAST_IN_FILES;
use crate::{Limits, Memory, Scheduling, Settings};
use pagefit_types::code::Occupancy;
use pagefit_types::hints::Hint;
use pagefit_types::journal::Entry;
use pagefit_types::memory::{Advice, Content, Origin, Residency, SkipReason, StoreLoop, Waste};
use pagefit_types::plan::Plan;
use pagefit_types::profile::Sample;
use pagefit_types::tlb::CodeTlb;
use pagefit_types::{Address, Bytes, PageSizes, Range};
use serde::{Deserialize, Serialize};
use std::time::Duration;

pub type Pid = i32;

/// Names the processes that share one set of budgets. The host chooses the number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ServiceId(pub u32);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Event {
    /// `journal` holds what an earlier pagefit did to the service's shared memory, and `held` all
    /// that it left there. That counts against the others until each process has been opened.
    Added {
        service: ServiceId,
        settings: Box<Settings>,
        journal: Vec<Entry>,
        held: Memory,
    },
    Limited {
        service: ServiceId,
        limits: Limits,
    },
    /// From now on the services share these budgets too.
    Reconfigured(Scheduling),
    /// The service has begun to grow, or has new processes.
    Woken(ServiceId),
    /// `cpu` is what the action cost the host, and `is_crowded` says that it kept another task off a core.
    Polled {
        service: ServiceId,
        cpu: Duration,
        is_crowded: bool,
        usage: Vec<Usage>,
        segments: Option<Vec<u64>>,
    },
    /// `flags` come with any reply for which the host had to read `smaps`.
    Done {
        service: ServiceId,
        cpu: Duration,
        reply: Reply,
        flags: Option<Vec<VmaFlags>>,
    },
    /// The plan that the engine last gave could not be saved.
    PlanLost(ServiceId),
    /// Every service is to be left as it is.
    Stopping,
    Timeout,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Action {
    /// Read each process's size.
    Poll {
        service: ServiceId,
        extras: Extras,
    },
    Request {
        service: ServiceId,
        pid: Pid,
        request: Request,
    },
    SavePlan {
        service: ServiceId,
        plan: Box<Plan>,
    },
    /// The service begins to give its huge pages back.
    Withdraw {
        service: ServiceId,
        why: Departure,
        huge: Bytes,
    },
    /// The engine is done with the service, and its report is ready.
    Release {
        service: ServiceId,
        why: Departure,
    },
}

/// The costlier parts of a poll.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extras {
    /// Look for new processes and threads.
    pub discover: bool,
    /// Read the sizes of shared memory and mapped files.
    pub shared: bool,
    /// List the shared memory that any of the processes maps.
    pub segments: bool,
}

/// Why the engine lets a service go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Departure {
    Ended,
    Stopped,
    NothingToGain,
    Obstructed,
    NoBetter,
    Displaced,
    Deselected,
}

/// One live process.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    pub pid: Pid,
    pub anonymous: Bytes,
    /// These two are as of the last poll that asked for them.
    pub shared: Bytes,
    pub files: Bytes,
    /// The part of `anonymous` that it shares with relatives, if the host has measured that.
    pub inherited: Option<Bytes>,
    /// Whether it was started by a program that pagefit cannot follow, as a build's compilers are.
    pub is_job: bool,
    /// Whether the address space that was watched has given way to another, as at an `exec`.
    pub is_replaced: bool,
}

impl Usage {
    /// The memory that could gain from huge pages.
    pub fn size(&self) -> Bytes {
        self.anonymous + self.shared + self.files * (self.files >= LEAST_IN_FILES).into()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Open the process.
    Watch,
    /// Read its mappings and page tables, but not those of the shared memory in `skip`. Where a
    /// mapping is too vast to read whole, read around `leads`.
    Scan {
        skip: Vec<u64>,
        leads: Vec<Range>,
        code: bool,
    },
    /// Take its samples, and go on at this fraction of the full rate. Only the `timer` sees which
    /// huge pages are in use, since those hardly miss.
    Sample {
        slowdown: u32,
        code: bool,
        timer: bool,
    },
    /// Read the flags of its mappings.
    Flags,
    /// Count the pages of zeros in these blocks.
    Inspect(Vec<Address>),
    /// Estimate the waste in these blocks, and say what these pages hold.
    Estimate {
        blocks: Vec<Address>,
        pages: Vec<Address>,
    },
    /// Say whether each of these pages is in use.
    Peek(Vec<Address>),
    /// Say what the threads that take page faults from now on are bound to write.
    Loops,
    InspectCode(Vec<Address>),
    /// Make these in order, for about that long at most.
    Change {
        changes: Vec<Change>,
        limit: Duration,
    },
    /// Make these the standing hints. They should make the `awaited` blocks huge.
    Hint {
        hints: Vec<Hint>,
        awaited: Vec<Address>,
    },
    /// Clear the access bits of these blocks, and later read them.
    MarkIdle(Vec<Address>),
    ReadIdle,
    /// Make these the journal's blocks, each with the memory that was added to it.
    SaveJournal(Vec<(Address, Bytes)>),
}

/// A change carries its guard. The host checks that just before it acts, and refuses if it cannot
/// tell. It also refuses any collapse that would harm the program, for a [`SkipReason`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    /// Only if it adds `most` or less. With `lift`, pagefit's `MADV_NOHUGEPAGE` on that mapping is
    /// lifted for the moment.
    Collapse {
        at: Address,
        most: Bytes,
        lift: Option<Range>,
    },
    /// Give a huge page to a block that the program is about to fill, if it is still empty.
    Prefault(Address),
    /// Collapse a region of a file's code in the page cache.
    CollapseFile {
        at: Address,
        most: Bytes,
    },
    /// Map whole a huge page that a file or shared memory has already.
    Remap(Address),
    Split(Address),
    /// Split a huge page, if it still holds `least` of zeros, which that frees.
    Trim {
        at: Address,
        least: Bytes,
    },
    /// Split a huge page that is only partly mapped, which frees the rest of it.
    SplitPartial(Address),
    /// Have the pagefit kernel split a huge page into scattered frames.
    Demote(Address),
    /// Only if the mapping has exactly this range, and the advice `from`. Small pages may also replace
    /// the program's own wish for huge ones.
    Advise {
        range: Range,
        from: Option<Advice>,
        to: Advice,
    },
}

impl Change {
    /// Whether it is what a huge page's claim leads to if it loses.
    pub(crate) fn is_split(self) -> bool {
        matches!(self, Self::Split(_) | Self::Trim { .. })
    }

    pub fn address(self) -> Address {
        match self {
            Self::Collapse { at, .. } | Self::Prefault(at) => at,
            Self::CollapseFile { at, .. } | Self::Remap(at) | Self::Split(at) => at,
            Self::Trim { at, .. } | Self::SplitPartial(at) | Self::Demote(at) => at,
            Self::Advise { range, .. } => range.start,
        }
    }
}

impl std::fmt::Display for Change {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let verb = match self {
            Self::Collapse { .. } => "collapse",
            Self::Prefault(_) => "prefault",
            Self::CollapseFile { .. } => "collapse the file at",
            Self::Remap(_) => "remap",
            Self::Split(_) => "split",
            Self::Trim { .. } => "free the zeros in",
            Self::SplitPartial(_) => "split what is left of",
            Self::Demote(_) => "demote",
            Self::Advise { to: Advice::Large, .. } => "advise huge pages for",
            Self::Advise { to: Advice::Small, .. } => "advise small pages for",
        };
        write!(f, "{verb} {}", self.address())
    }
}

/// After a collapse, the memory that it added. After a split, what stays resident.
pub type Outcome = Result<Bytes, SkipReason>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    /// The request has no result, or the process has gone.
    Nothing,
    Watched {
        identity: Identity,
        age: Duration,
        abilities: Abilities,
        journal: Vec<Entry>,
    },
    Refused {
        identity: Identity,
        why: String,
    },
    Scanned(Scan),
    Sampled(Sampled),
    /// For the first so many of the blocks. Zeros are unknown in a block that is shared or swapped.
    Inspected(Vec<Option<Bytes>>),
    /// For the first so many of the blocks too, and for all the pages.
    Estimated {
        blocks: Vec<Option<Waste>>,
        pages: Vec<Content>,
    },
    Peeked(Vec<Content>),
    Loops(Vec<StoreLoop>),
    CodeInspected(Vec<Option<Occupancy>>),
    /// For the first so many of the changes. `stall` is the time that the program may have waited,
    /// `aside` the rest of the time, in which they did not hold it up, and `checks` the CPU time before both in
    /// which the guards read its mappings.
    Changed {
        outcomes: Vec<Outcome>,
        stall: Duration,
        aside: Duration,
        checks: Duration,
        failure: Option<Failure>,
    },
    /// The hints that stand now. None if the kernel takes no more.
    Hinted(Option<Vec<Hint>>),
    /// Whether each marked block was touched, and whether the machine is short of huge pages.
    Idle {
        touched: Vec<(Address, bool)>,
        is_short: bool,
    },
}

/// Why a batch of changes ended early.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub cause: String,
    /// Whether another try may work at once.
    pub is_transient: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Identity {
    pub program: String,
    /// As `ps` shows it, which differs where the program is a script or was reached by a link.
    pub name: String,
    pub instance: Option<String>,
}

/// What the kernel and pagefit's rights allow for one process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Abilities {
    pub pages: PageSizes,
    /// The name of the core's TLB, its entries, its reach with base pages, and its part for code.
    pub tlb: (String, u32),
    pub tlb_reach: Bytes,
    pub code_tlb: CodeTlb,
    pub collapse: bool,
    pub prefault: bool,
    pub split: bool,
    /// Whether a split frees pages of zeros, from Linux 6.12.
    pub split_frees: bool,
    /// Whether it can see that a huge page is only partly mapped, which takes root.
    pub sees_freed: bool,
    /// Whether a collapse of shared memory reaches the other processes, from Linux 6.6.
    pub remaps: bool,
    pub advise: bool,
    pub hints: bool,
    /// Whether the kernel gives large pages unasked, and whether it gives them only on advice.
    pub is_always: bool,
    pub needs_advice: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Scan {
    /// The mappings that could be tuned. Each list is in address order.
    pub mappings: Vec<(Range, Origin)>,
    /// The other anonymous ones with room for a huge page: stacks, and those without permissions.
    pub unsuitable: Vec<Range>,
    pub blocks: Vec<Residency>,
    pub code: Vec<CodeVma>,
    /// Whether its cgroup or the machine is near the memory limit. Only hints and huge pages need to know.
    pub is_near_limit: bool,
    pub runs_a_vm: bool,
}

impl Scan {
    pub(crate) fn resident_outside_files(&self, huge: Bytes) -> Bytes {
        let others = self.mappings.iter().filter(|m| !matches!(m.1, Origin::Mapped { .. }));
        let ranges = others.map(|mapping| &mapping.0).chain(&self.unsuitable);
        let blocks =
            ranges.flat_map(|r| r.overlapping(&self.blocks, |seen| Range::at(seen.at, huge)));
        blocks.map(|seen| seen.resident).sum()
    }
}

/// An executable mapping.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CodeVma {
    pub range: Range,
    pub offset: Bytes,
    /// Zero for generated code.
    pub inode: u64,
    pub name: String,
    /// Whether its permissions allow a collapse.
    pub is_open: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct VmaFlags {
    pub start: Address,
    pub advice: Option<Advice>,
    /// Whether the whole process has turned huge pages off.
    pub is_opted_out: bool,
    pub has_lazy_free: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sampled {
    pub samples: Vec<Sample>,
    /// None if nothing can sample it.
    pub sampler: Option<String>,
    /// These are totals since it was opened: its CPU time, the parts of that which the sampler could
    /// not see into and which the kernel took, and its faults.
    pub cpu: Duration,
    pub unknown: Duration,
    pub system: Duration,
    pub minor_faults: u64,
    pub major_faults: u64,
    pub is_patchy: bool,
    pub failure: Option<String>,
    /// When the sampler needs its next call, whatever the rate, and whether it slows the process
    /// until then.
    pub due: Option<Duration>,
    pub is_bursting: bool,
}
