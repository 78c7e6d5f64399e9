//! Samples a process without a PMU: a timer catches its threads while they wait for memory.

use super::probes::Probes;
use super::ticker::Ticker;
use super::{DRAIN, Layout, Sink, Subject, holds};
use crate::decode::{self, Expr, Site, Value};
use pagefit_core::profile::{Kind, Sample};
use pagefit_core::{Address, Bytes};
use pagefit_linux::Process;
use pagefit_linux::remote::{Paused, RemoteError, Snapshot};
use std::collections::HashMap;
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

/// The recent addresses of one access in the code.
#[derive(Clone, Copy)]
struct Trail {
    last: Address,
    rising: bool,
    /// How often it kept its direction. Random addresses give a third, and a sweep nearly one.
    steadiness: f32,
    /// How much more often it rose than fell. This shows a sweep that starts over every few samples.
    drift: f32,
}

impl Default for Trail {
    fn default() -> Self {
        Self { last: Address(0), rising: true, steadiness: 0.45, drift: 0.0 }
    }
}

impl Trail {
    /// A sweep misses the TLB once a page and the prefetcher hides it; a repeat does not miss.
    fn classify(&mut self, at: Address) -> Kind {
        let last = std::mem::replace(&mut self.last, at);
        if last.0 >> 12 == at.0 >> 12 {
            return Kind::Access;
        }
        let kept = std::mem::replace(&mut self.rising, at > last) == (at > last);
        self.steadiness += (f32::from(u8::from(kept)) - self.steadiness) / 12.0;
        self.drift += (if self.rising { 1.0 } else { -1.0 } - self.drift) / 12.0;
        if self.steadiness > 0.62 || self.drift.abs() > 0.4 { Kind::Access } else { Kind::Miss }
    }
}

/// Turns register snapshots into samples.
#[derive(Default)]
struct Interpreter {
    sites: HashMap<Address, Site>,
    /// By the instruction that makes the access, whose samples skid to several places.
    trails: HashMap<Address, [Trail; 3]>,
    /// How often a miss lay directly before the sampled instruction, and how often at it.
    votes: (u64, u64),
    turn: usize,
}

fn read_site(process: &Process, ip: Address) -> Site {
    let (mut before, mut after) = ([0; 64], [0; 15]);
    // The neighbouring page may not be mapped.
    let offset = (ip.0 % 4096) as usize;
    let before = [64, offset.min(64)]
        .into_iter()
        .find(|&n| process.read(ip - Bytes(n as u64), &mut before[..n]))
        .map(|n| &before[..n]);
    let after = [15, (4096 - offset).min(15)]
        .into_iter()
        .find(|&n| process.read(ip, &mut after[..n]))
        .map(|n| &after[..n]);
    let site = if cfg!(target_arch = "aarch64") { decode::arm64::site } else { decode::x86::site };
    site(before.unwrap_or(&[]), after.unwrap_or(&[]), ip.0)
}

impl Interpreter {
    fn interpret(
        &mut self,
        snapshot: &Snapshot,
        process: &Process,
        layout: &Layout,
    ) -> Option<(Address, Kind, bool)> {
        if snapshot.faulted {
            return None;
        }
        let ip = snapshot.ip;
        let site = &*self.sites.entry(ip).or_insert_with(|| read_site(process, ip));
        let load = |at: u64| {
            let (at, mut word) = (Address(at).untagged(), [0; 8]);
            (holds(&layout.readable, at) && process.read(at, &mut word))
                .then(|| u64::from_ne_bytes(word))
        };
        let mut follow = |expr: Option<&Expr>, trail: usize| {
            let Value { known, exact } = expr?.evaluate(&snapshot.general, &load);
            let at = Some(Address(known).untagged()).filter(|&at| holds(&layout.tunable, at))?;
            let skid = Bytes(if trail < 2 { site.skid } else { 0 });
            let trails = self.trails.entry(ip - skid).or_default();
            Some((at, if exact { trails[trail].classify(at) } else { Kind::Miss }, !exact))
        };
        let mut found = [
            follow(site.before.first(), 0),
            follow(site.before.get(1), 1),
            follow(site.at.as_ref(), 2),
        ];
        let misses = |f: &Option<(Address, Kind, bool)>| f.is_some_and(|f| f.1 == Kind::Miss);
        self.votes.0 += u64::from(site.adjacent && found[..2].iter().any(misses));
        self.votes.1 += u64::from(misses(&found[2]));
        // A bucket and the entry that it points to both miss, so they take turns.
        self.turn += 1;
        if !misses(&found[0]) && misses(&found[1])
            || misses(&found[1]) && self.turn.is_multiple_of(2)
        {
            found.swap(0, 1);
        }
        if self.votes.1 > 2 * self.votes.0 + 20 {
            found.rotate_right(1);
        }
        found.into_iter().flatten().next()
    }
}

pub struct Timer {
    method: Method,
    interpreter: Interpreter,
    clocks: Probes<Ticker>,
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
        self.clocks = Probes::new();
    }

    pub fn is_patchy(&self) -> bool {
        self.method == Method::Perf && self.clocks.is_patchy()
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.clocks.iter().filter_map(Ticker::deadline).min()
    }

    pub fn due(&self) -> Duration {
        match self.method {
            _ if self.failure.is_some() => self.last + Duration::from_secs(1),
            Method::Perf if self.clocks.is_empty() => self.last + DRAIN / 4,
            Method::Perf => self.deadline().unwrap_or(self.last + DRAIN),
            Method::Ptrace => self.last + PTRACE_PERIOD * self.slowdown,
        }
    }

    pub fn poll(&mut self, Subject { process, backend, layout, now, .. }: Subject, sink: Sink) {
        if now - self.forgot > SITE_LIFE {
            self.interpreter.sites.clear();
            self.interpreter.trails.clear();
            self.forgot = now;
        }
        let elapsed = now - std::mem::replace(&mut self.last, now);
        let running = backend.threads.running(process);
        let mut take = |snapshot: &Snapshot, weight: Duration| {
            let weight_ns = Some(u32::try_from(weight.as_nanos()).unwrap_or(u32::MAX));
            let running = Sample::new(snapshot.ip, now.as_micros() as u64, Kind::Instruction);
            sink(Sample { weight_ns, ..running }, None);
            let found = self.interpreter.interpret(snapshot, process, layout);
            if let Some((address, kind, inexact)) = found {
                let sample = Sample::new(address, now.as_micros() as u64, kind);
                sink(Sample { weight_ns, inexact, ..sample }, Some(snapshot.ip));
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
            clock.poll(&process.folder, &running, now, &mut take)
        });
        // Out of locked memory or descriptors, or denied for this process alone.
        let open = |thread| Ticker::open(&process.folder, thread, self.slowdown, now);
        let failed = self.clocks.cover(&running, now, open);
        let stat = failed.and_then(|thread| process.folder.thread_stat(thread));
        if self.may_stop && self.clocks.is_empty() && stat.is_some_and(|stat| stat.state == 'R') {
            self.method = Method::Ptrace;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn miss_share(addresses: impl Iterator<Item = u64>) -> f64 {
        let mut trail = Trail::default();
        addresses.take(1000).filter(|&at| trail.classify(Address(at)) == Kind::Miss).count() as f64
            / 1000.0
    }

    #[test]
    fn only_scattered_addresses_count_as_misses() {
        let random = std::iter::successors(Some(1_u64), |x| {
            Some(x.wrapping_mul(6364136223846793005).wrapping_add(1))
        });
        assert!(miss_share(random.map(|x| x >> 34)) > 0.95);
        for samples_in_a_pass in [4, 5, 6, 7, 50] {
            assert!(miss_share((0..).map(|i| (i % samples_in_a_pass) << 22)) < 0.05);
            assert!(miss_share((0..).map(|i| (99 - i % samples_in_a_pass) << 22)) < 0.05);
        }
        assert!(miss_share((0..).map(|i| 0x10000 + i % 4096)) < 0.01);
    }
}
