//! Samples the threads that have no clock: those that end before one could be opened, and those
//! past the limit on clocks.
//!
//! The kernel counts the user time of the whole process. What the clocks' samples do not account
//! for is shared out among the samples of a short burst on a few such threads.

use super::subject::DRAIN;
use super::ticker::{BURST, burst_period};
use pagefit_linux::perf::Clock;
use pagefit_linux::remote::{Snapshot, Threads};
use pagefit_linux::{Pid, Process};
use std::time::Duration;

/// Each burst is on this many threads at most.
const THREADS: usize = 4;
/// A burst comes at one poll in this many, since a service's changes wait for the polls between.
const POLLS: u32 = 3;
/// A burst may also stand for earlier tries that found no thread, up to this many in all.
const TRIES: u32 = 4;
/// The kernel's count drifts from the clocks', so the two are compared over this long.
const WINDOW: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Remainder {
    burst: Option<(Vec<Clock>, Duration)>,
    /// When the last try was, the user time then, and how much had passed since the try before.
    tried: Duration,
    user: Option<Duration>,
    last_step: Duration,
    /// When the window began, the user time in it, and the part that samples stand for.
    window: Duration,
    counted: Duration,
    sampled: Duration,
    /// What the clocks may have run without reporting it yet.
    pub pending: Duration,
    /// What earlier windows left.
    unseen: Duration,
}

impl Remainder {
    /// The clocks have given a sample of this weight.
    pub fn account(&mut self, weight: Duration) {
        self.sampled += weight;
    }

    fn behind(&self) -> Duration {
        self.counted.saturating_sub(self.sampled + self.pending)
    }

    /// The user time for which no sample stands.
    pub fn unseen(&self) -> Duration {
        self.unseen + self.behind()
    }

    /// When a burst that is under way must be ended, by [`Self::poll`].
    pub fn deadline(&self) -> Option<Duration> {
        self.burst.as_ref().map(|burst| burst.1)
    }

    /// Passes on each new sample, with the time that it stands for.
    pub fn poll(
        &mut self,
        (process, threads): (&Process, &mut Threads),
        has_clock: impl Fn(Pid) -> bool,
        (now, slowdown): (Duration, u32),
        mut take: impl FnMut(&Snapshot, Duration),
    ) {
        if let Some((mut clocks, _)) = self.burst.take_if(|burst| now >= burst.1) {
            let mut seen = Vec::new();
            clocks.iter_mut().for_each(|clock| _ = clock.drain(|snapshot| seen.push(*snapshot)));
            let share = self.behind().min(self.last_step * TRIES) / seen.len().max(1) as u32;
            // A sample or two must not stand for all the other threads.
            let share = share.min(self.last_step / 8);
            seen.iter().for_each(|snapshot| take(snapshot, share));
            self.sampled += share * seen.len() as u32;
        }
        if self.user.is_some() && now < self.tried + DRAIN * POLLS * slowdown {
            return;
        }
        let Some(stat) = process.dir.stat() else { return };
        let earlier = self.user.replace(stat.user_time).unwrap_or(stat.user_time);
        (self.tried, self.last_step) = (now, stat.user_time.saturating_sub(earlier));
        self.counted += self.last_step;
        if now > self.window + WINDOW {
            (self.unseen, self.window) = (self.unseen(), now);
            let owed = self.counted.saturating_sub(self.sampled).min(self.pending);
            (self.counted, self.sampled) = (owed, Duration::ZERO);
        }
        if self.behind() > DRAIN * slowdown && stat.threads > 1 {
            threads.refresh(process);
            let others = threads.running(process).into_iter().filter(|&thread| !has_clock(thread));
            // By the clock's noise, so that every thread gets its turn.
            let mut others = Vec::from_iter(others);
            let first = now.subsec_micros() as usize % others.len().max(1);
            others.rotate_left(first);
            let clocks =
                others.into_iter().take(THREADS).flat_map(|t| Clock::open(t, burst_period()));
            self.burst = Some((Vec::from_iter(clocks), now + BURST)).filter(|b| !b.0.is_empty());
        }
    }
}
