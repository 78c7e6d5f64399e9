//! What this kernel, and the sandbox around pagefit, allow. Features are tried, never inferred
//! from a version.

use crate::coalesce::{Coalescing, Switch};
use crate::pmu::Hardware;
use crate::process::ProcDir;
use crate::signals;
use crate::thp::{self, Mode, Thp};
use crate::{Pid, Process, advice, check};
use pagefit_types::{Address, Range, Tlb};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use serde::Serialize;
use std::{io, path::Path, ptr, time::Duration};

const CAP_SYS_NICE: u32 = 23;

/// What pagefit does only when its user asks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Consent {
    pub pauses: bool,
    /// To make huge pages although THP is set to `never`.
    pub despite_never: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Capabilities {
    pub thp: Thp,
    pub tlb: Tlb,
    /// The pagefit kernel's switches.
    pub coalescing: Option<Coalescing>,
    /// Whether it takes size hints, and promotes by them.
    pub hints: bool,
    /// `MADV_COLLAPSE`, from Linux 6.1.
    pub collapse: bool,
    /// The other advice that pagefit gives.
    pub advise: bool,
    pub perf: bool,
    /// The PMU that samples TLB misses.
    pub hardware: Option<Hardware>,
    /// Whether pagefit can trace its own descendants.
    pub ptrace: bool,
    /// Whether it may also stop a running thread, which the user must ask for.
    #[serde(skip)]
    pub may_pause: bool,
    #[serde(skip)]
    pub despite_never: bool,
    /// Whether `process_madvise` may be called. Another process's memory needs `CAP_SYS_NICE` too.
    pub process_madvise: bool,
    pub sys_nice: bool,
    /// Whether a page can be faulted in from outside, which filling ahead needs.
    pub prefault: bool,
    /// Whether `kcmp` and `get_robust_list` may be called, though they may fail.
    #[serde(skip)]
    pub inspect: bool,
    /// Whether `sched_setaffinity` may be called.
    #[serde(skip)]
    pub affinity: bool,
    /// `PAGEMAP_SCAN`, from Linux 6.7.
    pub pagemap_scan: bool,
    /// Whether splitting a huge page frees its unused parts, from Linux 6.12.
    pub split_frees: bool,
    /// Whether more than one NUMA node has memory, and if so whether a page's node can be asked.
    pub several_nodes: bool,
    pub move_pages: bool,
    pub seccomp_filters: u64,
    pub perf_event_paranoid: Option<i32>,
    pub yama_ptrace_scope: Option<i32>,
}

fn madvise(range: Range, advice: i32) -> io::Result<()> {
    // SAFETY: none of the advice used here changes the content of memory.
    check(unsafe { libc::madvise(range.start.0 as _, range.size().0 as usize, advice) }).map(drop)
}

/// A child that sleeps until it is killed, by this process or by its death.
pub(crate) fn sleeping_child() -> io::Result<Pid> {
    // SAFETY: the child makes only system calls.
    unsafe {
        let (parent, child) = (libc::getpid(), check(libc::fork())?);
        if child == 0 {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            while libc::getppid() == parent {
                libc::syscall(libc::SYS_ppoll, 0_u64, 0_u64, 0_u64, 0_u64, 0_u64);
            }
            libc::_exit(0);
        }
        Ok(Pid(child))
    }
}

fn can_trace_a_child() -> bool {
    // SAFETY: it takes no argument. A thread that was stopped in a sleep resumes through this call.
    unsafe { libc::syscall(libc::SYS_restart_syscall) };
    let Ok(child) = sleeping_child() else { return false };
    // SAFETY: this request takes no pointer.
    let traced =
        unsafe { libc::syscall(libc::SYS_ptrace, libc::PTRACE_SEIZE, child.0, 0_u64, 0_u64) };
    signals::send(child, libc::SIGKILL, None);
    signals::wait(Some(child), libc::WEXITED).is_ok() && traced == 0
}

/// Makes a huge page with one byte in it, splits it, and sees whether the rest is freed.
fn split_frees(own: &Process, thp: &Thp) -> Option<bool> {
    let (pages, length) = (thp.pages, 2 * thp.pages.huge.0 as usize);
    // SAFETY: a new mapping, written only inside its bounds and unmapped at the end.
    unsafe {
        let map = mmap_anonymous(
            ptr::null_mut(),
            length,
            ProtFlags::READ | ProtFlags::WRITE,
            MapFlags::PRIVATE,
        )
        .ok()?;
        let at = Address(map as u64).align_up(pages.huge);
        (at.0 as *mut u8).write_volatile(1);
        let split = madvise(Range::at(at, pages.huge), advice::COLLAPSE)
            .and_then(|()| madvise(Range::at(at, pages.base), libc::MADV_COLD));
        let freed =
            split.and_then(|()| own.fill(at, pages)).is_ok_and(|fill| fill.own < pages.huge);
        _ = munmap(map, length);
        Some(freed)
    }
}

impl Capabilities {
    /// SIGCHLD must not be ignored.
    pub fn probe(root: &Path) -> Self {
        let thp = Thp::read(root, thp::base_page());
        let setting = |name: &str| {
            std::fs::read_to_string(root.join("proc/sys/kernel").join(name))
                .ok()?
                .trim()
                .parse()
                .ok()
        };
        let own = ProcDir::open(root, Pid::this()).and_then(Process::open).ok();
        let status = own.as_ref().and_then(|own| own.dir.text("status").ok()).unwrap_or_default();
        let seccomp_filters = crate::number(&status, "Seccomp_filters").unwrap_or(0);
        // Each throw-away child takes as long as a starting program needs to fill a megabyte.
        let is_unfiltered = crate::number(&status, "Seccomp") == Some(0);
        let works = |attempt: &dyn Fn() -> bool| {
            if is_unfiltered { attempt() } else { signals::works(attempt) }
        };
        // An empty range tests only whether the advice is known and allowed.
        let known = |advice: i32| madvise(Range::default(), advice).is_ok();
        let collapse = works(&|| known(advice::COLLAPSE));
        let advise = works(&|| {
            [libc::MADV_HUGEPAGE, libc::MADV_NOHUGEPAGE, libc::MADV_COLD].into_iter().all(known)
        });
        let first_page = Range::at(Address(0), thp.pages.base);
        // A trial with a larger page would take up to 512 MiB. This switch came with the feature.
        let shrinker = root.join("sys/kernel/mm/transparent_hugepage/shrink_underused");
        let frees = || match thp.pages.huge <= pagefit_types::Bytes::mib(32) {
            true => own.as_ref().and_then(|own| split_frees(own, &thp)) == Some(true),
            false => shrinker.exists(),
        };
        let coalescing = Coalescing::read(root);
        let several_nodes = crate::numa::has_several_nodes(root, &status);
        Self {
            tlb: crate::cpu::tlb(),
            coalescing,
            hints: coalescing.is_some_and(|c| c.switch().min(c.promote) != Switch::Never)
                && works(&|| crate::hints::are_known(thp.pages)),
            collapse,
            advise,
            inspect: works(&|| {
                _ = crate::process::share_memory(Pid::this(), Pid::this());
                _ = crate::stacks::robust_list(Pid::this());
                true
            }),
            // No task has this id.
            affinity: works(&|| {
                crate::cpu::move_here(Pid(i32::MAX));
                true
            }),
            perf: works(&|| crate::perf::open(Pid(0), Duration::from_secs(1)).is_ok()),
            hardware: Hardware::find(root).map(|found| Hardware {
                permitted: works(&|| found.events.iter().all(|e| e.open_event(Pid(0), 1).is_ok())),
                ..found
            }),
            ptrace: works(&can_trace_a_child),
            may_pause: false,
            despite_never: false,
            process_madvise: works(&|| {
                let nothing = [advice::iovec(Range::default())];
                advice::pidfd(Pid::this())
                    .and_then(|fd| advice::process_madvise(&fd, &nothing, libc::MADV_COLD, 0))
                    .is_ok()
            }),
            sys_nice: crate::mask(&status, "CapEff") >> CAP_SYS_NICE & 1 == 1,
            prefault: works(&|| advice::prefault(Pid::this(), first_page)),
            pagemap_scan: own
                .as_ref()
                .is_some_and(|own| own.resident_runs(first_page, |_, _| {}).is_ok()),
            split_frees: collapse && advise && frees(),
            several_nodes,
            move_pages: several_nodes
                && works(&|| crate::numa::query(Pid(0), &[], &mut []).is_ok()),
            seccomp_filters,
            perf_event_paranoid: setting("perf_event_paranoid"),
            yama_ptrace_scope: setting("yama/ptrace_scope"),
            thp,
        }
    }

    pub fn with(self, consent: Consent) -> Self {
        Self {
            may_pause: consent.pauses && self.ptrace,
            despite_never: consent.despite_never,
            ..self
        }
    }

    /// Whether pagefit makes huge pages here. The kernel would collapse even under `never`, but
    /// that is the administrator's choice.
    pub fn makes_huge_pages(&self) -> bool {
        self.collapse && (self.thp.huge != Some(Mode::Never) || self.despite_never)
    }

    /// Whether other processes can be changed without pausing them.
    pub fn acts_from_outside(&self) -> bool {
        self.process_madvise && self.sys_nice
    }

    /// Why nothing at all can be tuned here, and the fix.
    pub fn obstacle(&self) -> Option<(&'static str, &'static str)> {
        let by_advice = self.advise && (self.thp.needs_advice() || self.thp.is_always());
        if self.makes_huge_pages() || by_advice {
            None
        } else if self.thp.huge == Some(Mode::Never) {
            Some((
                "transparent huge pages are set to never",
                "echo madvise | sudo tee /sys/kernel/mm/transparent_hugepage/enabled, or give run or attach --despite-never",
            ))
        } else if self.thp.huge.is_some() && !self.advise {
            Some((
                "a seccomp filter denies madvise",
                "allow madvise in the container's seccomp profile",
            ))
        } else {
            Some((
                "this kernel cannot collapse huge pages",
                "use Linux 6.1 or later, built with CONFIG_TRANSPARENT_HUGEPAGE",
            ))
        }
    }
}
