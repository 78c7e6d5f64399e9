//! Samples a process without a PMU: a timer catches its threads while they wait for memory.

use super::interpreter::{Finding, Interpreter};
use super::probes::Probes;
use super::remainder::Remainder;
use super::subject::{DRAIN, Sink, Subject};
use super::ticker::Ticker;
use pagefit_linux::remote::{Paused, RemoteError, Snapshot};
use pagefit_types::profile::{Kind, Sample};
use std::time::Duration;

const PTRACE_PERIOD: Duration = Duration::from_millis(3);
/// Sites are forgotten this often, because a JIT compiler reuses its addresses.
const SITE_LIFE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Perf,
    /// Brief stops, for where perf events are denied.
    Ptrace,
}

pub struct Timer {
    method: Method,
    interpreter: Interpreter,
    clocks: Probes<Ticker>,
    remainder: Remainder,
    /// The time of the samples whose address was lost.
    undecoded: Duration,
    /// Whether it may turn to stops if the clocks cannot be opened.
    may_stop: bool,
    /// The sampling period is multiplied by this.
    slowdown: u32,
    last: Duration,
    forgot: Duration,
    /// Why the last try gave nothing, if that will not pass.
    pub failure: Option<RemoteError>,
}

impl Timer {
    pub fn new(method: Method, may_stop: bool, now: Duration) -> Self {
        Self {
            method,
            interpreter: Interpreter::default(),
            clocks: Probes::new(),
            remainder: Remainder::default(),
            undecoded: Duration::ZERO,
            may_stop,
            slowdown: 1,
            last: now,
            forgot: now,
            failure: None,
        }
    }

    pub fn name(&self) -> &'static str {
        if self.is_buffered() { "timer" } else { "timer (ptrace)" }
    }

    pub fn is_buffered(&self) -> bool {
        self.method == Method::Perf
    }

    pub fn set_slowdown(&mut self, slowdown: u32) {
        if std::mem::replace(&mut self.slowdown, slowdown) != slowdown {
            self.clocks.iter_mut().for_each(|clock| clock.set_slowdown(slowdown));
        }
    }

    pub fn close(&mut self) {
        (self.clocks, self.remainder) = (Probes::new(), Remainder::default());
    }

    pub fn unknown(&self) -> Duration {
        self.undecoded + self.remainder.unseen()
    }

    pub fn is_patchy(&self) -> bool {
        self.method == Method::Perf && self.clocks.is_patchy()
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.clocks.iter().filter_map(Ticker::deadline).chain(self.remainder.deadline()).min()
    }

    pub fn due(&self) -> Duration {
        match self.method {
            _ if self.failure.is_some() => self.last + Duration::from_secs(1),
            Method::Perf if self.clocks.is_empty() => {
                self.deadline().unwrap_or(self.last + DRAIN / 4)
            }
            Method::Perf => self.deadline().unwrap_or(self.last + DRAIN),
            Method::Ptrace => self.last + PTRACE_PERIOD * self.slowdown,
        }
    }

    pub fn poll(
        &mut self,
        Subject { process, backend, layout, now, needs, .. }: Subject,
        sink: Sink,
    ) {
        if now - self.forgot > SITE_LIFE {
            self.interpreter.forget_sites();
            self.forgot = now;
        }
        let elapsed = now - std::mem::replace(&mut self.last, now);
        let running = backend.threads.running(process);
        let mut take = |snapshot: &Snapshot, weight: Duration| {
            let weight_ns = Some(u32::try_from(weight.as_nanos()).unwrap_or(u32::MAX));
            let running = Sample::new(snapshot.ip, now.as_micros() as u64, Kind::Instruction);
            sink(Sample { weight_ns, ..running }, None);
            match self.interpreter.interpret(snapshot, process, layout) {
                Finding::Access { address, kind, inexact } => {
                    let sample = Sample::new(address, now.as_micros() as u64, kind);
                    sink(Sample { weight_ns, inexact, ..sample }, Some(snapshot.ip));
                }
                Finding::Unknown => self.undecoded += weight,
                Finding::Nothing => {}
            }
        };
        if self.method == Method::Ptrace {
            // One thread a turn, chosen by the clock's noise, stands for all that are running.
            let Some(&thread) = running.get(now.subsec_micros() as usize % running.len().max(1))
            else {
                return;
            };
            if backend.threads.is_quiet(process, thread) {
                let snapshot =
                    Paused::new(process, thread, backend.access).map(|paused| paused.snapshot());
                self.failure = snapshot.err().filter(|&error| error != RemoteError::NotNow);
                let weight = elapsed.min(4 * PTRACE_PERIOD * self.slowdown) * running.len() as u32;
                snapshot.into_iter().flatten().for_each(|s| take(&s, weight));
            }
            return;
        }
        self.clocks.drain(&backend.threads, now, |clock| {
            clock.poll(&process.dir, &running, now, |snapshot, weight| {
                self.remainder.account(weight);
                take(snapshot, weight);
            })
        });
        // This comes first, or a brief thread would get a clock that it does not live to use.
        self.remainder.pending = self.clocks.iter().map(|clock| clock.lag(now)).sum();
        let has_clock = |thread| self.clocks.covers(thread);
        self.remainder.poll((process, &mut backend.threads), has_clock, (now, self.slowdown), take);
        // Out of locked memory or descriptors, or denied for this process alone.
        let open = |thread| Ticker::open(&process.dir, thread, self.slowdown, needs, now);
        let failed = self.clocks.cover(&running, now, open);
        let stat = failed.and_then(|thread| process.dir.thread_stat(thread));
        if self.may_stop && self.clocks.is_empty() && stat.is_some_and(|stat| stat.state == 'R') {
            self.method = Method::Ptrace;
        }
    }
}
