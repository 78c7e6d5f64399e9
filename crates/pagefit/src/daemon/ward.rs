//! One service in the daemon's care.

use super::config::{Config, Mode, Treatment};
use super::identity::Identity;
use crate::tuner::{Mandate, Tuner};
use pagefit_core::Bytes;
use pagefit_core::division::{Bid, Bidder, Share};
use std::collections::VecDeque;
use std::time::Duration;

/// A share must be too small for so many divisions in a row before anything is given back.
const DOUBT: usize = 3;
/// A service is judged only after this many intervals.
const TRIAL: u32 = 6;
/// Its worth is remembered for about so many, and it has so many to give something back.
const MEMORY: u32 = 60;
/// Less than this share of a core to gain is not worth the sampling.
const LEAST_GAIN: f64 = 0.002;

/// Why a service is given up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Parting {
    NothingToGain,
    Obstructed,
    NoBetter,
    Outbid,
    Deselected,
}

impl Parting {
    pub fn describe(self) -> &'static str {
        match self {
            Self::NothingToGain => "it has nothing to gain",
            Self::Obstructed => "it cannot be sampled or tuned",
            Self::NoBetter => "huge pages did not help it",
            Self::Outbid => "other services gain more",
            Self::Deselected => "its settings have changed",
        }
    }
}

pub struct Ward {
    pub identity: Identity,
    pub label: String,
    pub plan_name: Option<String>,
    pub treatment: Treatment,
    pub tuner: Tuner,
    pub held: Share,
    /// The CPU seconds that its huge pages should save in a second, and that more of them would.
    pub gain: (f64, f64),
    pub is_pressed: bool,
    /// Both together, with the first counted twice, over the last few minutes.
    pub worth: f64,
    pub parting: Option<Parting>,
    /// For how many divisions it has been parting, and could give nothing back.
    stuck: u32,
    /// When it came, and when its tuner next has work.
    pub since: Duration,
    pub due: Duration,
    /// The size of its huge pages when its plan was last saved.
    pub remembered: Bytes,
    /// The last obstacle that was logged.
    pub told: Option<String>,
    /// Its shares at the last few divisions, the newest first.
    shares: VecDeque<Share>,
}

impl Ward {
    pub fn new(
        identity: Identity,
        (label, plan_name): (String, Option<String>),
        treatment: Treatment,
        tuner: Tuner,
        now: Duration,
    ) -> Self {
        Self {
            identity,
            label,
            plan_name,
            treatment,
            tuner,
            held: Share::default(),
            gain: (0.0, 0.0),
            is_pressed: false,
            worth: 0.0,
            parting: None,
            stuck: 0,
            since: now,
            due: now,
            remembered: Bytes::ZERO,
            told: None,
            shares: VecDeque::new(),
        }
    }

    fn may_take(&self) -> bool {
        self.treatment.mode == Mode::Tune && self.parting.is_none()
    }

    fn mandate(&self, config: &Config, room: Share) -> Mandate {
        let mut most = self.shares.front().map_or(Share::default(), |share| share.least(room));
        let mut keep = self.shares.iter().copied().reduce(Share::most).unwrap_or(Share::ALL);
        if !self.may_take() {
            (most, keep) = Default::default();
        } else if self.is_pressed {
            (most, keep.added) = (Share::default(), Bytes::ZERO);
        }
        let Treatment { budget, huge_budget, .. } = self.treatment;
        let Config { stall_limit, cold_after, .. } = *config;
        Mandate { most, keep, budget, huge_budget, stall_limit, cold_after }
    }

    /// `room` is what the others leave of the budgets, which may be less than its share.
    pub fn step(&mut self, config: &Config, room: Share) -> Duration {
        let sleep = self.tuner.step(self.mandate(config, room));
        if std::mem::replace(&mut self.held, self.tuner.held()).huge > self.held.huge {
            self.stuck = 0;
        }
        sleep
    }

    /// One that is still loading its data has yet to show what it does with it.
    pub fn is_on_trial(&self, config: &Config) -> bool {
        self.tuner.steady_for() < config.interval * TRIAL || self.tuner.is_starting()
    }

    pub fn bid(&mut self, config: &Config, now: Duration) -> Bidder {
        let mut bids = self.tuner.bids();
        let gain =
            |is_held| bids.iter().filter(|b| b.is_held == is_held).fold(0.0, |all, b| all + b.gain);
        self.gain = (gain(true), gain(false));
        let worth = 2.0 * self.gain.0 + self.gain.1;
        self.worth = worth.max(self.worth + (worth - self.worth) / f64::from(MEMORY));
        self.stuck = if self.parting.is_some() { self.stuck + 1 } else { 0 };
        if !self.may_take() {
            return Bidder {
                bids: vec![Bid { gain: f64::MAX, cost: self.held, is_held: true }],
                cap: self.held,
            };
        }
        // What cannot be given back comes first. So does what it came with, until it has samples.
        let fixed = self.held.huge.saturating_sub(self.tuner.returnable());
        let cost = if now < self.since + config.interval * 2 {
            bids.retain(|bid| !bid.is_held);
            self.held
        } else {
            Share { added: Bytes::ZERO, huge: fixed }
        };
        bids.push(Bid { gain: f64::MAX, cost, is_held: true });
        Bidder { bids, cap: self.tuner.cap(&self.mandate(config, Share::ALL)) }
    }

    pub fn receive(&mut self, share: Share) {
        self.shares.push_front(share);
        self.shares.truncate(DOUBT);
    }

    /// Why it cannot be sampled or tuned.
    pub fn obstacle(&self) -> Option<&str> {
        let is_denied = !self.tuner.capabilities().perf;
        is_denied.then_some("cannot be sampled: perf events are denied").or(self.tuner.obstacle())
    }

    /// Whether to give it up, by its own figures.
    pub fn judge(&self) -> Option<Parting> {
        if self.held.huge == Bytes::ZERO && self.gain.1 < LEAST_GAIN {
            Some(self.obstacle().map_or(Parting::NothingToGain, |_| Parting::Obstructed))
        } else {
            let has_enough =
                self.tuner.returnable() > Bytes::ZERO && self.gain.1 < self.gain.0 / 4.0;
            (has_enough && self.tuner.is_no_better()).then_some(Parting::NoBetter)
        }
    }

    pub fn is_stuck(&self) -> bool {
        self.stuck > MEMORY
    }

    /// Shared memory cannot be split, and counts for as long as the settings select its service.
    pub fn is_done(&self) -> bool {
        self.tuner.pids().next().is_none()
            || self.parting.is_some_and(|why| match why {
                Parting::Deselected => self.tuner.returnable() == Bytes::ZERO || self.is_stuck(),
                _ => self.held.huge == Bytes::ZERO,
            })
    }
}
