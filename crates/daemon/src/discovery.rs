//! Finds the busy processes and the new ones, at little cost for each of the others.

use pagefit_engine::WORTH_WATCHING;
use pagefit_linux::process::{self, ProcDir};
use pagefit_linux::{Pid, root};
use std::collections::VecDeque;
use std::time::Duration;

/// A process that uses less of a core is not looked at.
const BUSY: f64 = 0.001;
/// A new process has this long to grow large, and so many are followed.
const YOUTH: Duration = Duration::from_secs(10);
const MAX_YOUNG: usize = 32;

#[derive(Default)]
pub struct Discovery {
    /// The CPU time of each process at the last sweep, in the order of pids.
    used: Vec<(Pid, Duration)>,
    swept: Option<Duration>,
    newest: Option<Pid>,
    young: VecDeque<(Pid, Duration)>,
}

impl Discovery {
    pub fn count(&self) -> usize {
        self.used.len()
    }

    /// Those of the last sweep, in ascending order.
    pub fn pids(&self) -> Vec<Pid> {
        self.used.iter().map(|entry| entry.0).collect()
    }

    /// The processes that were busy since the last sweep, each with its share of a core.
    pub fn sweep(&mut self, now: Duration) -> Vec<(Pid, f64)> {
        let others = process::all_pids(root()).filter(|&pid| pid != Pid::this());
        let used = others.filter_map(|pid| Some((pid, process::cpu_time(pid)?))).collect();
        let before = std::mem::replace(&mut self.used, used);
        let Some(elapsed) = self.swept.replace(now).map(|then| now - then) else {
            return Vec::new();
        };
        let share = |&(pid, used): &(Pid, Duration)| {
            let earlier = before.binary_search_by_key(&pid, |entry| entry.0).map(|i| before[i].1);
            (pid, used.saturating_sub(earlier.unwrap_or_default()).div_duration_f64(elapsed))
        };
        self.used.iter().map(share).filter(|&(_, share)| share >= BUSY).collect()
    }

    /// The new processes that have just grown large. Each is given once.
    pub fn grown(&mut self, now: Duration) -> Vec<ProcDir> {
        let newest = process::newest_pid(root());
        if let Some((last, newest)) = std::mem::replace(&mut self.newest, newest).zip(newest) {
            // Pids wrap round, and most of these are threads' or have ended.
            let first = (if last <= newest { last.0 } else { 0 }).max(newest.0 - 1024) + 1;
            let new = (first..=newest.0).map(Pid).filter(|&pid| process::cpu_time(pid).is_some());
            self.young.extend(new.map(|pid| (pid, now)));
            self.young.drain(..self.young.len().saturating_sub(MAX_YOUNG));
        }
        let mut grown = Vec::new();
        self.young.retain(|&(pid, born)| {
            // One that has hardly run has not grown, which is quicker to tell.
            let Some(used) = process::cpu_time(pid).filter(|_| now < born + YOUTH) else {
                return false;
            };
            let dir = (used.as_millis() >= 2).then(|| ProcDir::open(root(), pid).ok()).flatten();
            let large = dir.filter(|f| f.anonymous().is_ok_and(|size| size >= WORTH_WATCHING));
            large.map(|dir| grown.push(dir)).is_none()
        });
        grown
    }
}
