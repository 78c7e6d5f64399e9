//! Watches one large process: scans it, samples it, and says when to act.

use super::pace::Pace;
use super::recorder::Recorder;
use super::tripwire::Tripwire;
use super::{Changer, Goal, Outcome};
use pagefit_core::Bytes;
use pagefit_core::policy::{Allowance, Frontier};
use pagefit_core::profile::{Region, Sample};
use pagefit_linux::{Capabilities, Process};
use pagefit_sample::timer::{Layout, Method, Timer};
use std::time::{Duration, Instant};

const MILLISECOND: Duration = Duration::from_millis(1);
const DECIDE: Duration = Duration::from_millis(40);
/// Sampling halves its rate after this long without a gain, down to `SLOWEST`.
const PATIENCE: Duration = Duration::from_millis(700);
const SLOWEST: u32 = 16;
/// Each window of filling ahead reads the mappings, which beyond this many costs what it saves.
const MAX_MAPPINGS_TO_FILL: usize = 2000;
/// With less memory than this to decide on, fewer samples will do.
const FULL_RATE: Bytes = Bytes::mib(256);

pub struct Target {
    changer: Changer,
    /// The changer's totals, kept so that a tick need not add them up.
    pub debt: Bytes,
    pub promoted: Bytes,
    layout: Layout,
    timer: Option<Timer>,
    samples: Vec<Sample>,
    frontiers: Vec<Frontier>,
    tripwire: Tripwire,
    recorder: Recorder,
    /// How many areas there were when a recording last looked for opt-outs.
    checked_areas: usize,
    /// The size at the last step and at the last scan.
    size: Bytes,
    scanned_size: Bytes,
    /// When a scan may follow a change in size, and when one is due without any.
    scan: Pace,
    routine_scan: Pace,
    decide: Pace,
    review: Pace,
    /// When samples last led to a huge page.
    gained: Duration,
    cpu_at_start: Duration,
}

impl Target {
    pub fn new(
        process: Process,
        capabilities: &Capabilities,
        descendant: bool,
        start: Instant,
    ) -> Self {
        let cpu_at_start = process.folder.stat().map(|s| s.cpu_time).unwrap_or_default();
        Self {
            changer: Changer::new(process, capabilities, descendant, start),
            debt: Bytes::ZERO,
            promoted: Bytes::ZERO,
            layout: Layout::default(),
            timer: None,
            samples: Vec::new(),
            frontiers: Vec::new(),
            tripwire: Tripwire::default(),
            recorder: Recorder::default(),
            checked_areas: 0,
            size: Bytes::ZERO,
            scanned_size: Bytes::ZERO,
            scan: Pace::default(),
            routine_scan: Pace::default(),
            decide: Pace::default(),
            review: Pace::default(),
            gained: start.elapsed(),
            cpu_at_start,
        }
    }

    pub fn is_current(&self) -> bool {
        self.changer.process.is_current()
    }

    pub fn refresh_threads(&mut self) {
        self.changer.backend.threads.refresh(&self.changer.process);
    }

    /// Does what is due, and returns when more will be.
    pub fn step(
        &mut self,
        goal: &Goal,
        capabilities: &Capabilities,
        size: Bytes,
        allowance: &mut Allowance,
    ) -> Duration {
        let now = self.changer.now();
        let outcome = &mut self.changer.outcome;
        outcome.resident = outcome.resident.max(size);
        let changes = !matches!(goal, Goal::Record);
        if changes && capabilities.obstacle().is_some() {
            return Duration::MAX;
        }
        let resized = std::mem::replace(&mut self.size, size) != size;
        let moved = Bytes(size.0.abs_diff(self.scanned_size.0)) >= capabilities.thp.pages.huge;
        let filled = resized && self.follow_frontiers(allowance);
        let scans = self.routine_scan.is_due(now) || moved && self.scan.is_due(now);
        if scans {
            self.scan(goal, capabilities);
        }
        self.sample(goal, capabilities);
        if capabilities.perf && matches!(goal, Goal::Fit { huge_budget: None, .. }) {
            self.tripwire.update(resized, &self.changer.backend.threads);
        }
        let eager = scans && !matches!(goal, Goal::Fit { plan: None, .. });
        let decides = eager || self.decide.is_due(now);
        if decides {
            self.decide(goal, capabilities, allowance);
        }
        if matches!(goal, Goal::Fit { .. })
            && (self.review.is_due(now) || scans && capabilities.thp.is_always())
        {
            let began = self.changer.now();
            self.changer.trim(capabilities, allowance);
            self.review.done(began, self.changer.now(), 2 * DECIDE, 20);
        }
        if filled || scans || decides {
            (self.debt, self.promoted) =
                (self.changer.space.debt(), self.changer.space.promoted_bytes());
            self.changer.take_stock(size);
        }
        self.decide.next.min(self.timer.as_ref().map_or(Duration::MAX, Timer::due))
    }

    /// Returns whether any moved.
    fn follow_frontiers(&mut self, allowance: &mut Allowance) -> bool {
        let before = self.changer.outcome.filled_ahead;
        self.frontiers.retain_mut(|frontier| self.changer.follow(frontier, allowance));
        self.changer.outcome.filled_ahead != before
    }

    fn scan(&mut self, goal: &Goal, capabilities: &Capabilities) {
        let began = self.changer.now();
        self.scanned_size = self.size;
        if let Ok(mappings) = self.changer.scan() {
            self.layout.readable =
                mappings.iter().filter(|m| m.is_private_data()).map(|m| m.range).collect();
            self.layout.tunable =
                self.changer.space.areas().iter().map(|area| area.range).collect();
        }
        let Changer { space, outcome, process, .. } = &mut self.changer;
        if let Some(stat) = process.folder.stat() {
            outcome.cpu_seconds = stat.cpu_time.saturating_sub(self.cpu_at_start).as_secs_f64();
        }
        match goal {
            Goal::Record => self.recorder.observe(space, outcome, capabilities.thp.pages),
            Goal::Everywhere => {}
            Goal::Fit { huge_budget, plan, .. } => {
                if let Some(plan) = plan {
                    outcome.planned_mappings =
                        outcome.planned_mappings.max(space.follow(plan, &outcome.program));
                }
                // Scarce huge pages are for memory that is known to be hot.
                if huge_budget.is_none() && self.layout.readable.len() <= MAX_MAPPINGS_TO_FILL {
                    self.frontiers.retain(|f| began - f.moved.min(began) < Duration::from_secs(30));
                    self.changer.find_frontiers(capabilities, &mut self.frontiers);
                }
            }
        }
        let ended = self.changer.now();
        let explained = self
            .frontiers
            .iter()
            .any(|f| !f.window.is_empty() && ended - f.moved < 20 * MILLISECOND);
        self.scan.done(began, ended, if explained { 10 * MILLISECOND } else { MILLISECOND }, 8);
        self.routine_scan.done(began, ended, 400 * MILLISECOND, 200);
    }

    fn sample(&mut self, goal: &Goal, capabilities: &Capabilities) {
        let now = self.changer.now();
        if self.timer.is_none() && !matches!(goal, Goal::Everywhere) {
            self.timer = Method::best(capabilities).map(|method| Timer::new(method, now));
        }
        let Changer { process, backend, outcome, .. } = &mut self.changer;
        let Some(timer) = self.timer.as_mut().filter(|timer| timer.due() <= now) else { return };
        timer.poll(process, backend, &self.layout, now, &mut self.samples);
        outcome.sampler = Some(timer.method().name());
        outcome.obstacle = timer.failure.map(|error| error.to_string()).or(outcome.obstacle.take());
    }

    fn decide(&mut self, goal: &Goal, capabilities: &Capabilities, allowance: &mut Allowance) {
        let began = self.changer.now();
        let Changer { space, outcome, .. } = &mut self.changer;
        outcome.samples += self.samples.len() as u64;
        space.observe_samples(&self.samples, began);
        let mut slowdown = SLOWEST;
        let chosen = match goal {
            Goal::Record => {
                // A long recording thins out, so that its size grows with the root of its length.
                slowdown = 1 + (outcome.samples / 100_000) as u32;
                self.recorder.add(space, &self.samples);
                if !self.samples.is_empty() && self.checked_areas != space.areas().len() {
                    let areas = space.areas().len();
                    if self.changer.learn_choices() {
                        self.checked_areas = areas;
                    }
                }
                Vec::new()
            }
            _ if !capabilities.makes_huge_pages() => Vec::new(),
            Goal::Everywhere => space.choose_all(began),
            Goal::Fit { .. } => {
                let idle = 1
                    << (began - self.gained.max(space.last_grown()))
                        .div_duration_f64(PATIENCE)
                        .min(8.0) as u32;
                // Scarce pages need each block's own heat, where otherwise its neighbours' will do.
                let few = if allowance.huge.is_some() {
                    1
                } else {
                    FULL_RATE / (space.undecided() + Bytes(1))
                };
                slowdown = few.max(idle).min(SLOWEST.into()) as u32;
                space.choose(*allowance, began)
            }
        };
        self.samples.clear();
        self.timer.iter_mut().for_each(|timer| timer.set_slowdown(slowdown));
        self.decide.done(began, self.changer.now(), DECIDE, 50);
        if matches!(goal, Goal::Everywhere) {
            self.changer.advise_everywhere();
        }
        let handled = self.changer.promote(&chosen, allowance);
        let ended = self.changer.now();
        // A stray block now and then is no new phase.
        if handled > 0 && chosen.len() >= 4 {
            self.gained = ended;
        }
        if handled > 0 && handled < chosen.len() {
            self.decide.next = ended + 2 * MILLISECOND;
        }
    }

    pub fn finish(self) -> (Outcome, Vec<Region>) {
        (self.changer.outcome, self.recorder.finish())
    }
}
