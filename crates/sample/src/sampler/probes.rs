//! Keeps a perf event on each of a process's busy threads.

use pagefit_linux::Pid;
use pagefit_linux::remote::Threads;
use pagefit_linux::ring::Haul;
use std::collections::HashMap;
use std::io;
use std::time::Duration;

const MAX_PROBES: usize = 32;
/// A thread that gives nothing for this long makes room for another.
const PATIENCE: Duration = Duration::from_secs(3);
/// While there is room, it keeps its probe for this long. Its next spell of work may be brief.
const LONG_PATIENCE: Duration = Duration::from_secs(60);

pub struct Probes<T> {
    /// Each with when it last gave a sample.
    open: HashMap<Pid, (T, Duration)>,
    /// The looks at a busy thread, and those at which it had lost samples or had no probe.
    looks: u64,
    gaps: u64,
}

impl<T> Probes<T> {
    pub fn new() -> Self {
        Self { open: HashMap::new(), looks: 0, gaps: 0 }
    }

    /// Whether so much was missed that the totals are too low.
    pub fn is_patchy(&self) -> bool {
        self.gaps > 2 && self.gaps * 10 > self.looks
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn covers(&self, thread: Pid) -> bool {
        self.open.contains_key(&thread)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.open.values().map(|(probe, _)| probe)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.open.values_mut().map(|(probe, _)| probe)
    }

    /// Empties each probe. Those of idle and dead threads are then closed.
    pub fn drain(
        &mut self,
        threads: &Threads,
        now: Duration,
        mut drain: impl FnMut(&mut T) -> Haul,
    ) {
        let patience = if self.open.len() < MAX_PROBES / 2 { LONG_PATIENCE } else { PATIENCE };
        self.open.retain(|&thread, (probe, active)| {
            let Haul { any, lost } = drain(probe);
            self.gaps += u64::from(lost);
            if any {
                (*active, self.looks) = (now, self.looks + 1);
            }
            threads.exists(thread) && now - *active < patience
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
            if self.open.len() < MAX_PROBES && !self.open.contains_key(&thread) {
                match open(thread) {
                    Ok(probe) => _ = self.open.insert(thread, (probe, now)),
                    Err(error) if pagefit_linux::process::has_ended(&error) => {}
                    Err(_) => (failed, self.gaps) = (Some(thread), self.gaps + 1),
                }
            }
        }
        failed
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use pagefit_linux::{Process, process::ProcDir};
    use std::path::Path;

    #[test]
    fn an_idle_thread_keeps_its_probe_while_there_is_room() {
        let own = ProcDir::open(Path::new("/"), Pid::this()).and_then(Process::open).unwrap();
        let (mut probes, mut threads) = (Probes::new(), Threads::default());
        threads.refresh(&own);
        probes.cover(&[Pid::this()], Duration::ZERO, |_| Ok(()));
        for (seconds, is_closed) in [(30, false), (90, true)] {
            probes.drain(&threads, Duration::from_secs(seconds), |()| Haul::default());
            assert_eq!(probes.is_empty(), is_closed);
        }
    }

    #[test]
    fn a_thread_that_can_never_be_sampled_is_noticed() {
        let mut probes = Probes::<()>::new();
        for _ in 0..3 {
            assert!(!probes.is_patchy());
            probes.cover(&[Pid(1)], Duration::ZERO, |_| Err(io::ErrorKind::OutOfMemory.into()));
        }
        assert!(probes.is_patchy());
    }
}
