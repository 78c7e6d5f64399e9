//! Samples a running process, by the best means that the machine has.

mod access;
mod cross_check;
mod hardware;
mod interpreter;
mod probes;
mod remainder;
mod subject;
mod ticker;
mod timer;

use access::AccessBits;
use cross_check::{CrossCheck, Miss};
use hardware::Counters;
use pagefit_linux::Capabilities;
use pagefit_linux::idle::IdlePages;
use pagefit_linux::pmu::{Hardware, Unit};
use pagefit_linux::remote::RemoteError;
use pagefit_types::profile::{Kind, Sample};
use pagefit_types::{Bytes, Range};
use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;
pub use subject::{Layout, Needs, Sink, Subject};
use timer::{Method, Timer};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The hardware's sampler while it agrees with the timer, and else the timer.
    Auto,
    Hardware(Unit),
    Timer,
    Access,
}

/// Why a source cannot be used, and the fix.
pub type Refusal = (String, &'static str);

impl Source {
    pub fn check(self, capabilities: &Capabilities) -> Result<(), Refusal> {
        let timer = "use --source timer, which needs no PMU";
        let (cause, fix) = match (self, &capabilities.hardware) {
            (Self::Hardware(unit), Some(found)) if found.unit == unit && !found.permitted => (
                format!("you may not open the {} events", unit.name()),
                "use sudo, or lower kernel.perf_event_paranoid; see pagefit doctor",
            ),
            (Self::Hardware(unit), found) if found.as_ref().is_none_or(|f| f.unit != unit) => {
                (format!("this machine has no {} sampler; few VMs do", unit.name()), timer)
            }
            (Self::Access, _) => match IdlePages::open(Path::new("/")).map_err(|e| e.kind()) {
                Ok(_) => return Ok(()),
                Err(ErrorKind::NotFound) => {
                    ("this kernel was built without CONFIG_IDLE_PAGE_TRACKING".into(), timer)
                }
                Err(_) => ("only root may read access bits".into(), "use sudo, or --source timer"),
            },
            _ if Sampler::new(self, capabilities, Duration::ZERO).is_some() => return Ok(()),
            _ => (
                "perf events are denied".into(),
                "see pagefit doctor, or use sudo; record and attach can also sample with --pause-threads",
            ),
        };
        Err((cause, fix))
    }

    /// The kind of sample that stands for a miss.
    pub fn basis(self) -> Kind {
        if self == Self::Access { Kind::Access } else { Kind::Miss }
    }
}

enum Means {
    Timer(Box<Timer>),
    Counters(Counters),
    Access(AccessBits),
}

impl Means {
    fn set_slowdown(&mut self, slowdown: u32) {
        match self {
            Self::Timer(timer) => timer.set_slowdown(slowdown),
            Self::Counters(counters) => counters.set_slowdown(slowdown),
            Self::Access(bits) => bits.slowdown = slowdown,
        }
    }

    fn is_buffered(&self) -> bool {
        match self {
            Self::Timer(timer) => timer.is_buffered(),
            Self::Counters(_) => true,
            Self::Access(_) => false,
        }
    }

    fn deadline(&self) -> Option<Duration> {
        if let Self::Timer(timer) = self { timer.deadline() } else { None }
    }

    fn due(&self) -> Duration {
        match self {
            Self::Timer(timer) => timer.due(),
            Self::Counters(counters) => counters.due(),
            Self::Access(bits) => bits.due(),
        }
    }

    fn poll(&mut self, subject: Subject, sink: Sink) {
        match self {
            Self::Timer(timer) => timer.poll(subject, sink),
            Self::Counters(counters) => counters.poll(subject, sink),
            Self::Access(bits) => bits.poll(subject, sink),
        }
    }

    /// Closes its perf events, until the next poll.
    fn close(&mut self) {
        match self {
            Self::Timer(timer) => timer.close(),
            Self::Counters(counters) => counters.close(),
            Self::Access(_) => {}
        }
    }

    fn is_hardware(&self) -> bool {
        matches!(self, Self::Counters(_))
    }
}

/// A sample as the cross-check compares it. Huge pages are left out: there the timer still finds
/// stalls, which are no TLB misses.
fn comparable(sample: Sample, layout: &Layout, huge: Bytes) -> Option<Miss> {
    let (at, exact) = (sample.address, Range::at(sample.address, Bytes(1)));
    let mapping = || exact.overlapping(&layout.sampled, |range| *range).first();
    let within = if sample.inexact { Range::new(at, mapping()?.end) } else { exact };
    let block = exact.overlapping(&layout.blocks, |block| Range::at(block.at, huge));
    let is_huge = block.iter().any(|block| block.huge == Some(true));
    (sample.kind == Kind::Miss && !is_huge).then(|| Miss { within, seconds: sample.seconds() })
}

pub struct Sampler {
    /// Its samples are the ones that are passed on.
    means: Means,
    /// Under [`Source::Auto`], the other of the timer and the hardware. It runs only for a check.
    standby: Option<(Means, CrossCheck)>,
    slowdown: u32,
    /// Keeps [`Source::Auto`] on the timer.
    pub needs_timer: bool,
}

impl Sampler {
    pub fn new(source: Source, capabilities: &Capabilities, now: Duration) -> Option<Self> {
        let stops = capabilities.may_pause;
        let method = capabilities.perf.then_some(Method::Perf).or(stops.then_some(Method::Ptrace));
        let timer = method.map(|method| Box::new(Timer::new(method, stops, now)));
        let counters = |found: &Hardware| Means::Counters(Counters::new(found.clone(), now));
        let counters = capabilities.hardware.as_ref().filter(|found| found.permitted).map(counters);
        let (means, standby) = match source {
            Source::Access => (Means::Access(AccessBits::new(now)?), None),
            Source::Hardware(_) => (counters?, None),
            Source::Timer => (Means::Timer(timer?), None),
            Source::Auto => (Means::Timer(timer?), counters),
        };
        Some(Self {
            means,
            standby: standby.map(|means| (means, CrossCheck::new(now))),
            slowdown: 1,
            needs_timer: false,
        })
    }

    /// The one in use, and during a check the other.
    fn running(&self) -> impl Iterator<Item = &Means> {
        let checked = self.standby.iter().filter(|(_, check)| check.is_under_way());
        checked.map(|(means, _)| means).chain([&self.means])
    }

    pub fn name(&self) -> &'static str {
        match &self.means {
            Means::Timer(timer) => timer.name(),
            Means::Counters(counters) => counters.name(),
            Means::Access(_) => "access",
        }
    }

    /// Why the last try gave nothing, if that will not pass.
    pub fn failure(&self) -> Option<RemoteError> {
        if let Means::Timer(timer) = &self.means { timer.failure } else { None }
    }

    /// Whether over a tenth of its looks found samples lost, or a busy thread that had no event.
    pub fn is_patchy(&self) -> bool {
        match &self.means {
            Means::Timer(timer) => timer.is_patchy(),
            Means::Counters(counters) => counters.is_patchy(),
            Means::Access(_) => false,
        }
    }

    /// The CPU time of which it cannot say whether it waited for memory.
    pub fn unknown(&self) -> Duration {
        if let Means::Timer(timer) = &self.means { timer.unknown() } else { Duration::ZERO }
    }

    /// Samples `slowdown` times less often than the full rate.
    pub fn set_slowdown(&mut self, slowdown: u32) {
        self.slowdown = slowdown;
        self.means.set_slowdown(slowdown);
        self.standby.iter_mut().for_each(|(means, _)| means.set_slowdown(slowdown));
    }

    /// Whether samples gather by themselves, so that a late [`Self::poll`] loses none. A buffer
    /// lasts for twice 40 ms times the slowdown.
    pub fn is_buffered(&self) -> bool {
        self.running().all(Means::is_buffered)
    }

    /// When [`Self::poll`] must be called, buffered or not, because the process is slowed until then.
    pub fn deadline(&self) -> Option<Duration> {
        self.running().find_map(Means::deadline)
    }

    /// When [`Self::poll`] next has work.
    pub fn due(&self) -> Duration {
        self.running().map(Means::due).fold(Duration::MAX, Duration::min)
    }

    /// Passes on the samples drawn since the last call.
    pub fn poll(&mut self, subject: Subject, sink: Sink) {
        let Some((standby, check)) = &mut self.standby else {
            return self.means.poll(subject, sink);
        };
        let Subject { process, backend, layout, pages, now, needs } = subject;
        let count = 1 + usize::from(check.is_under_way());
        for (means, is_used) in
            [(&mut self.means, true), (&mut *standby, false)].into_iter().take(count)
        {
            let is_hardware = means.is_hardware();
            means.poll(
                Subject { process, backend, layout, pages, now, needs },
                &mut |sample, ip| {
                    comparable(sample, layout, pages.huge)
                        .into_iter()
                        .for_each(|miss| check.add(is_hardware, miss));
                    if is_used {
                        sink(sample, ip);
                    }
                },
            );
        }
        check.advance(now, self.slowdown);
        if (check.trusts_hardware() && !self.needs_timer) != self.means.is_hardware() {
            std::mem::swap(&mut self.means, standby);
        }
        if !check.is_under_way() {
            standby.close();
        }
    }
}
