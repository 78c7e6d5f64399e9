//! One thread's sampling clock, which runs only in short bursts if the thread often sleeps.
//!
//! The kernel sets and cancels the clock's timer at each context switch, whatever its period, and
//! in a VM each of those traps to the host. A clock that is switched off costs nothing.
//!
//! `PERF_EVENT_IOC_REFRESH` would end a burst without a wake-up, but hangs Linux 6.16 and 6.17.

use super::subject::Needs;
use pagefit_linux::Pid;
use pagefit_linux::perf::{self, Clock};
use pagefit_linux::process::{ProcDir, Usage};
use pagefit_linux::remote::Snapshot;
use pagefit_linux::ring::Haul;
use std::io;
use std::time::Duration;

const PERIOD: Duration = Duration::from_millis(1);
/// A thread whose turns on a CPU are shorter than this gets bursts.
const SHORT_TURN: Duration = Duration::from_micros(500);
/// That is judged over at least this much of its CPU time.
const EVIDENCE: Duration = Duration::from_millis(20);
/// At the full rate, each cycle has one burst, or one look at the thread's turns.
const CYCLE: Duration = Duration::from_millis(240);
pub const BURST: Duration = Duration::from_millis(2);
const BURST_PERIOD: Duration = Duration::from_micros(100);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Steady,
    Resting,
    Bursting { until: Duration },
}

pub struct Ticker {
    clock: Clock,
    thread: Pid,
    mode: Mode,
    slowdown: u32,
    needs: Needs,
    /// When the last cycle began.
    began: Duration,
    /// When it last had a sample to pass on.
    reported: Duration,
    judged: Usage,
    /// The thread's user time that samples have stood for.
    accounted: Duration,
    /// Whether the last burst gave a sample.
    was_busy: bool,
}

pub fn burst_period() -> Duration {
    BURST_PERIOD.max(perf::shortest_period())
}

/// None if too little ran to tell. A burst sees only one phase of a program, so where each phase is
/// needed, a thread does not get bursts just because others take its core.
fn has_short_turns(earlier: Usage, usage: Usage, needs: Needs) -> Option<bool> {
    let cpu = usage.cpu.saturating_sub(earlier.cpu);
    let switches =
        |usage: Usage| usage.sleeps + if needs.each_phase { 0 } else { usage.preemptions };
    let turns = switches(usage).saturating_sub(switches(earlier)) as f64;
    (cpu >= EVIDENCE).then(|| turns > cpu.div_duration_f64(SHORT_TURN))
}

impl Ticker {
    pub fn open(
        process: &ProcDir,
        thread: Pid,
        slowdown: u32,
        needs: Needs,
        now: Duration,
    ) -> io::Result<Self> {
        let mut ticker = Self {
            clock: Clock::open(thread, PERIOD * slowdown)?,
            thread,
            mode: Mode::Steady,
            slowdown,
            needs,
            began: now,
            reported: now,
            judged: Usage::default(),
            accounted: Duration::ZERO,
            was_busy: false,
        };
        process.thread_usage(thread).into_iter().for_each(|usage| ticker.judge(usage));
        Ok(ticker)
    }

    pub fn set_slowdown(&mut self, slowdown: u32) {
        self.slowdown = slowdown;
        if self.mode == Mode::Steady {
            self.clock.set_period(PERIOD * slowdown);
        }
    }

    /// When a burst that is under way must be ended, by [`Self::poll`].
    pub fn deadline(&self) -> Option<Duration> {
        if let Mode::Bursting { until } = self.mode { Some(until) } else { None }
    }

    /// The longest that its thread may have run without a sample to stand for that yet.
    pub fn lag(&self, now: Duration) -> Duration {
        if self.mode == Mode::Steady {
            Duration::ZERO
        } else {
            (now - self.reported).min(CYCLE * self.slowdown)
        }
    }

    fn judge(&mut self, usage: Usage) {
        let Some(short) = has_short_turns(self.judged, usage, self.needs) else { return };
        self.judged = usage;
        if short && self.mode == Mode::Steady {
            self.clock.set_enabled(false);
            self.clock.set_period(burst_period());
            // The first burst comes soon, and shows whether this was only a start-up.
            (self.mode, self.accounted, self.was_busy) = (Mode::Resting, usage.user, false);
        } else if !short && self.mode == Mode::Resting {
            self.clock.set_period(PERIOD * self.slowdown);
            self.clock.set_enabled(true);
            self.mode = Mode::Steady;
        }
    }

    /// Passes on each new sample, with the time that it stands for.
    pub fn poll(
        &mut self,
        process: &ProcDir,
        running: &[Pid],
        now: Duration,
        mut take: impl FnMut(&Snapshot, Duration),
    ) -> Haul {
        // All threads keep the same beat, so that their bursts share a wake-up.
        let cycle = |time: Duration| time.as_micros() / (CYCLE * self.slowdown).as_micros();
        let is_due = cycle(now) != cycle(self.began);
        // A thread that works only now and then would sleep through most bursts.
        let may_retry = !self.was_busy && now >= self.began + CYCLE / 3;
        match self.mode {
            Mode::Steady => {
                let haul = self.clock.drain(|seen| take(seen, PERIOD * self.slowdown));
                self.reported = now;
                if is_due {
                    self.began = now;
                    process.thread_usage(self.thread).into_iter().for_each(|u| self.judge(u));
                }
                return haul;
            }
            Mode::Resting if is_due || may_retry && running.contains(&self.thread) => {
                (self.mode, self.began) = (Mode::Bursting { until: now + BURST }, now);
                self.clock.set_enabled(true);
            }
            Mode::Bursting { until } if now >= until => {
                self.end_burst(process, take);
                self.reported = if self.was_busy { now } else { self.reported };
            }
            _ => {}
        }
        Haul { any: self.was_busy, lost: false }
    }

    /// A burst slows the thread, so its samples share out the user time that the kernel counted.
    /// One that is lost only leaves more to the others.
    fn end_burst(&mut self, process: &ProcDir, mut take: impl FnMut(&Snapshot, Duration)) {
        self.clock.set_enabled(false);
        let mut seen = Vec::new();
        (self.mode, self.was_busy) = (Mode::Resting, self.clock.drain(|s| seen.push(*s)).any);
        let Some(usage) = process.thread_usage(self.thread) else { return };
        // A burst with a sample or two leaves most of its cycle to the next ones.
        let most = CYCLE * self.slowdown / 8;
        let share = usage.user.saturating_sub(self.accounted) / seen.len().max(1) as u32;
        for snapshot in &seen {
            take(snapshot, share.min(most));
            self.accounted += share.min(most);
        }
        self.judge(usage);
    }
}
