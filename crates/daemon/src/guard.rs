//! Compares small and huge pages in a service by its own metric, as `pagefit trial` does.
//!
//! The experiment has a thread of its own, since it waits for the service's answers. It switches the
//! pages by asking for a huge budget of nothing, and the engine does the rest.

use pagefit_linux::{Pid, process};
use pagefit_trial::{Experiment, Kind, Metric, Outcome, Reading, Subject, Verdict};
use pagefit_types::Bytes;
use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

/// The pairs of periods that are compared.
const PAIRS: usize = 8;
/// A switch is over once no more than this share has changed or waited, in each of so many intervals.
const STRAY: f64 = 0.02;
const SETTLED: u32 = 4;
/// The first huge page may take this many.
const FIRST: u32 = 60;
/// It is over at once when this share of the hot memory is huge again.
const RESTORED: f64 = 0.95;

/// How the service stands. It comes at each interval.
#[derive(Default)]
pub struct Look {
    /// The huge pages that can be split, and the memory that waits for a change.
    pub huge: Bytes,
    pub queued: Bytes,
    pub pids: Vec<Pid>,
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Trial(#[from] pagefit_trial::Error),
    #[error("the service has left")]
    Left,
}

enum Message {
    Switch(bool),
    Done(Result<Outcome, String>),
}

struct Service {
    metric: (Metric, Kind),
    messages: Sender<Message>,
    looks: Receiver<Look>,
    last: Look,
    /// What became huge the first time.
    hot: Option<Bytes>,
}

impl Subject for Service {
    type Error = Failure;

    fn switch(&mut self, huge: bool) -> Result<f64, Failure> {
        self.messages.send(Message::Switch(huge)).or(Err(Failure::Left))?;
        let mut calm = 0;
        loop {
            let look = self.looks.recv().or(Err(Failure::Left))?;
            let moved = Bytes(look.huge.0.abs_diff(self.last.huge.0)) + look.queued;
            calm = if moved <= look.huge.scale(STRAY) { calm + 1 } else { 0 };
            self.last = look;
            let share = self.hot.map(|hot| self.last.huge.share_of(hot));
            match share {
                Some(share)
                    if calm >= SETTLED || if huge { share >= RESTORED } else { share == 0.0 } =>
                {
                    return Ok(share);
                }
                None if calm >= FIRST => return Err(pagefit_trial::Error::Stuck.into()),
                None if calm >= SETTLED && self.last.huge > Bytes::ZERO => {
                    self.hot = Some(self.last.huge);
                    return Ok(1.0);
                }
                _ => {}
            }
        }
    }

    fn read(&mut self) -> Result<Reading, Failure> {
        Ok(self.metric.0.read(self.metric.1)?)
    }

    fn cpu_times(&self) -> BTreeMap<i32, Duration> {
        self.last.pids.iter().filter_map(|&pid| Some((pid.0, process::cpu_time(pid)?))).collect()
    }

    fn sleep(&mut self, time: Duration) -> Result<(), Failure> {
        let end = Instant::now() + time;
        loop {
            match self.looks.recv_timeout(end.saturating_duration_since(Instant::now())) {
                Ok(look) => self.last = look,
                Err(RecvTimeoutError::Timeout) => return Ok(()),
                Err(RecvTimeoutError::Disconnected) => return Err(Failure::Left),
            }
        }
    }
}

fn compare(
    (metric, period): (Metric, Duration),
    messages: Sender<Message>,
    looks: Receiver<Look>,
) -> Result<Outcome, Failure> {
    let kind = metric.kind()?;
    let service =
        Service { metric: (metric, kind), messages, looks, last: Look::default(), hot: None };
    let mut experiment = Experiment::new(service, kind, period)?;
    experiment.subject.switch(true)?;
    Ok(Outcome::of(&experiment.randomised(Instant::now(), PAIRS)?, kind))
}

/// The daemon's side of an experiment. The thread ends when this is dropped.
pub struct Guard {
    pub settings: (Metric, Duration),
    looks: Sender<Look>,
    messages: Receiver<Message>,
    /// Whether the service may have huge pages at present.
    pub allows_huge: bool,
    pub result: Option<Result<Outcome, String>>,
}

impl Guard {
    pub fn start(settings: (Metric, Duration)) -> Self {
        let ((looks, seen), (sender, messages), own) = (channel(), channel(), settings.clone());
        let thread = std::thread::Builder::new().spawn(move || {
            let result = compare(own, sender.clone(), seen);
            _ = sender.send(Message::Done(result.map_err(|failure| failure.to_string())));
        });
        let result = thread.err().map(|error| Err(format!("cannot start a thread: {error}")));
        Self { settings, looks, messages, allows_huge: false, result }
    }

    /// Takes what the experiment asks for, and tells it how the service stands. Returns its result when that is new.
    pub fn advance(&mut self, look: Look) -> Option<&Result<Outcome, String>> {
        match self.messages.try_recv() {
            // This look is from before the switch.
            Ok(Message::Switch(huge)) => self.allows_huge = huge,
            Ok(Message::Done(result)) => {
                self.result = Some(result);
                self.allows_huge = self.objection().is_none();
                return self.result.as_ref();
            }
            Err(_) => _ = self.looks.send(look),
        }
        None
    }

    pub fn outcome(&self) -> Option<Outcome> {
        self.result.clone()?.ok()
    }

    /// Why the service must not keep its huge pages.
    pub fn objection(&self) -> Option<String> {
        match self.result.as_ref()? {
            Ok(outcome) if outcome.verdict == Verdict::Worse => {
                Some(format!("huge pages made its metric worse: {outcome}"))
            }
            Ok(_) => None,
            Err(cause) => Some(format!("its guard gave no verdict: {cause}")),
        }
    }
}
