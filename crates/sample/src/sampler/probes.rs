//! Keeps a perf event on each of a process's busy threads.

use pagefit_linux::Pid;
use pagefit_linux::remote::Threads;
use std::collections::HashMap;
use std::io;
use std::time::Duration;

const MAX_PROBES: usize = 32;
/// A thread that gives nothing for this long makes room for another.
const PATIENCE: Duration = Duration::from_secs(3);

/// Each probe, with when it last gave a sample.
pub struct Probes<T>(HashMap<Pid, (T, Duration)>);

impl<T> Probes<T> {
    pub fn new() -> Self {
        Self(HashMap::new())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.values().map(|(probe, _)| probe)
    }

    /// `drain` says whether a probe had anything. Those of idle and dead threads are then closed.
    pub fn drain(
        &mut self,
        threads: &Threads,
        now: Duration,
        mut drain: impl FnMut(&mut T) -> bool,
    ) {
        self.0.retain(|&thread, (probe, active)| {
            if drain(probe) {
                *active = now;
            }
            threads.exists(thread) && now - *active < PATIENCE
        });
    }

    /// Opens one on each of these threads that has none. Returns a thread for which that failed.
    pub fn cover(
        &mut self,
        running: &[Pid],
        now: Duration,
        open: impl Fn(Pid) -> io::Result<T>,
    ) -> Option<Pid> {
        let mut failed = None;
        for &thread in running {
            if self.0.len() < MAX_PROBES && !self.0.contains_key(&thread) {
                match open(thread) {
                    Ok(probe) => _ = self.0.insert(thread, (probe, now)),
                    Err(_) => failed = Some(thread),
                }
            }
        }
        failed
    }
}
