//! Estimates the waste in each large process in turn, at a bounded cost.

use crate::identity::Identity;
use pagefit_engine::WORTH_WATCHING;
use pagefit_linux::process::{self, ProcDir, own_cpu_time};
use pagefit_linux::waste::{self, Estimator, SAMPLES};
use pagefit_linux::{Capabilities, Pid, Process, root};
use pagefit_types::Bytes;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// The survey takes this share of a core, and may save up this much. It starts with all of that.
const SHARE: f64 = 0.001;
const MOST_CREDIT: f64 = 1.0;

/// Of one process, or of a service.
#[derive(Default)]
pub struct Findings {
    /// The anonymous memory at the estimate.
    pub size: Bytes,
    pub wasted: Bytes,
    /// The part of that which a split would free.
    pub returnable: Bytes,
    pub runs_a_vm: bool,
    pub pids: Vec<Pid>,
}

pub struct Survey {
    estimator: Estimator,
    is_always: bool,
    split_frees: bool,
    entries: BTreeMap<Pid, (Identity, Findings)>,
    /// The last process that has had its turn.
    cursor: Pid,
    /// The seconds of CPU time that it may spend, as of when.
    credit: (f64, Duration),
}

impl Survey {
    pub fn new(Capabilities { thp, split_frees, .. }: &Capabilities) -> Self {
        let (estimator, credit) = (Estimator::new(thp), (MOST_CREDIT, Duration::ZERO));
        Self {
            estimator,
            is_always: thp.is_always(),
            split_frees: *split_frees,
            entries: BTreeMap::new(),
            cursor: Pid(0),
            credit,
        }
    }

    fn size_of(pid: Pid) -> Option<(ProcDir, Bytes)> {
        let dir = ProcDir::open(root(), pid).ok()?;
        dir.anonymous().ok().filter(|&size| size >= WORTH_WATCHING).map(|size| (dir, size))
    }

    fn estimate(
        &self,
        pid: Pid,
        identify: impl Fn(&ProcDir) -> Option<Identity>,
    ) -> Option<(Identity, Findings)> {
        let (dir, size) = Self::size_of(pid)?;
        let who = identify(&dir)?;
        // It may have become another program before its memory was open.
        let process = Process::open(dir).ok().filter(|process| who.is_of(&process.dir))?;
        let mappings = process.mappings().ok()?;
        let all = self.estimator.mappings(&process, &mappings, SAMPLES)?;
        let wasted = all.iter().map(|waste| waste.total()).sum();
        let returnable =
            if self.split_frees { wasted } else { all.iter().map(|waste| waste.freed).sum() };
        Some((
            who,
            Findings {
                size,
                wasted,
                returnable,
                runs_a_vm: waste::runs_a_vm(&mappings),
                pids: vec![pid],
            },
        ))
    }

    /// Estimates the `busy` or known processes whose size has changed by a tenth, and then goes on through
    /// `all`, which ascend. It reads no memory of a process that `identify` refuses.
    pub fn advance(
        &mut self,
        (all, busy): (&[Pid], &[Pid]),
        now: Duration,
        identify: impl Fn(&ProcDir) -> Option<Identity>,
    ) {
        self.entries.retain(|pid, _| all.binary_search(pid).is_ok());
        let credit = (self.credit.0 + SHARE * (now - self.credit.1).as_secs_f64()).min(MOST_CREDIT);
        self.credit = (credit, now);
        if !self.is_always && self.entries.is_empty() && !process::has_huge_pages(root()) {
            return;
        }
        let began = own_cpu_time();
        let spent = || own_cpu_time().saturating_sub(began).as_secs_f64();
        let has_changed = |pid: &Pid| {
            let before = self.entries.get(pid).map_or(Bytes::ZERO, |entry| entry.1.size);
            Self::size_of(*pid).is_some_and(|(_, size)| size.0.abs_diff(before.0) * 10 > before.0)
        };
        // khugepaged makes an idle process grow too.
        let likely = BTreeSet::from_iter(busy.iter().chain(self.entries.keys()).copied());
        let changed = Vec::from_iter(likely.into_iter().filter(has_changed));
        let (done, next) = all.split_at(all.partition_point(|&pid| pid <= self.cursor));
        let turns =
            next.iter().chain(done).filter(|pid| !changed.contains(pid)).map(|pid| (pid, true));
        for (&pid, is_its_turn) in changed.iter().map(|pid| (pid, false)).chain(turns) {
            // Half of the credit is kept for what changes.
            if spent() >= credit - MOST_CREDIT / 2.0 * f64::from(u8::from(is_its_turn)) {
                break;
            }
            self.entries.remove(&pid);
            self.entries.extend(self.estimate(pid, &identify).map(|entry| (pid, entry)));
            self.cursor = if is_its_turn { pid } else { self.cursor };
        }
        self.credit.0 -= spent();
    }

    /// Has the processes of these services estimated anew, however little their size has changed.
    pub fn forget(&mut self, is_stale: impl Fn(&Identity) -> bool) {
        let stale = self.entries.values_mut().filter(|(who, _)| is_stale(who));
        stale.for_each(|(_, found)| *found = Findings::default());
    }

    /// The services that have any waste.
    pub fn services(&self) -> BTreeMap<&Identity, Findings> {
        let mut all: BTreeMap<_, Findings> = BTreeMap::new();
        for (who, own) in self.entries.values() {
            let sum = all.entry(who).or_default();
            (sum.size, sum.wasted) = (sum.size + own.size, sum.wasted + own.wasted);
            sum.returnable += own.returnable;
            sum.runs_a_vm |= own.runs_a_vm;
            sum.pids.extend(&own.pids);
        }
        all.retain(|_, found| found.wasted > Bytes::ZERO);
        all
    }
}
