//! Watches one large process: scans it, samples it, and says when to act.

use super::code::{Code, mapping_at};
use super::recorder::{self, Recorded, Recorder};
use super::schedule::Schedule;
use super::service::Effect;
use super::tripwire::Tripwire;
use super::{Changer, Commons, Goal, Outcome, Patron};
use pagefit_core::code::Threshold;
use pagefit_core::policy::{Allowance, Frontier, Reason, Space};
use pagefit_core::profile::{Kind, Sample};
use pagefit_core::{Address, Bytes};
use pagefit_linux::Capabilities;
use pagefit_sample::sampler::{Layout, Sampler, Subject};
use std::time::Duration;

/// Sampling halves its rate after this long without a gain, down to `SLOWEST`.
const PATIENCE: Duration = Duration::from_millis(700);
const SLOWEST: u32 = 16;
/// Each window of filling ahead reads the mappings, which beyond this many costs what it saves.
const MAX_MAPPINGS_TO_FILL: usize = 2000;
/// With less memory than this to decide on, fewer samples will do.
const FULL_RATE: Bytes = Bytes::mib(256);
/// So they will with this many blocks chosen and waiting for their turn.
const BACKLOG: usize = 64;

/// What a target works with in one step.
pub(super) struct Context<'a> {
    pub goal: &'a Goal,
    pub capabilities: &'a Capabilities,
    pub commons: &'a mut Commons,
    pub allowance: &'a mut Allowance,
    /// How far the family was past `--huge-budget` when the tick began.
    pub huge_excess: Bytes,
}

pub struct Target {
    changer: Changer,
    /// The changer's totals, kept so that a tick need not add them up.
    pub debt: Bytes,
    pub promoted: Bytes,
    pub returnable: Bytes,
    pub found_huge: Bytes,
    pub huge: Bytes,
    is_new: bool,
    layout: Layout,
    sampler: Option<Sampler>,
    slowdown: u32,
    samples: Vec<Sample>,
    frontiers: Vec<Frontier>,
    tripwire: Tripwire,
    code: Code,
    recorder: Recorder,
    effect: Effect,
    /// How many areas there were when a recording last looked for opt-outs.
    checked_areas: usize,
    /// The size at the last step and at the last scan.
    size: Bytes,
    scanned_size: Bytes,
    schedule: Schedule,
    /// When samples last led to a huge page.
    gained: Duration,
    met: Duration,
    cpu_at_start: Duration,
    faults_at_start: u64,
}

impl Target {
    pub fn new(changer: Changer, is_service: bool) -> Self {
        let stat = changer.process.folder.stat();
        Self {
            debt: Bytes::ZERO,
            promoted: Bytes::ZERO,
            returnable: Bytes::ZERO,
            found_huge: Bytes::ZERO,
            huge: Bytes::ZERO,
            is_new: true,
            layout: Layout::default(),
            sampler: None,
            slowdown: 1,
            samples: Vec::new(),
            frontiers: Vec::new(),
            tripwire: Tripwire::default(),
            code: Code::default(),
            recorder: Recorder::default(),
            effect: Effect::default(),
            checked_areas: 0,
            size: Bytes::ZERO,
            scanned_size: Bytes::ZERO,
            schedule: Schedule { is_service, ..Schedule::default() },
            gained: changer.now(),
            met: changer.now(),
            cpu_at_start: stat.as_ref().map_or(Duration::ZERO, |stat| stat.cpu_time),
            faults_at_start: stat.map_or(0, |stat| stat.minor_faults),
            changer,
        }
    }

    pub fn is_current(&self) -> bool {
        self.changer.process.is_current()
    }

    /// The most memory that it was seen with.
    pub fn peak(&self) -> Bytes {
        self.changer.outcome.resident
    }

    pub fn space(&self) -> &Space {
        &self.changer.space
    }

    pub fn outcome(&self) -> &Outcome {
        &self.changer.outcome
    }

    pub fn is_no_better(&self) -> bool {
        self.effect.is_no_better()
    }

    pub fn set_batch(&mut self, limit: Duration) {
        self.changer.batch = limit;
    }

    /// Its start is over, so it is treated as any running service from now on.
    pub fn settle(&mut self) {
        self.schedule.is_service = true;
        self.frontiers.clear();
        self.changer.space.forget_plan();
        self.effect.is_blind = true;
    }

    pub fn give_back(&mut self, excess: Bytes, cold_after: Duration) -> bool {
        let tried = self.changer.give_back(excess, cold_after);
        if tried {
            self.count();
        }
        tried
    }

    pub fn refresh_threads(&mut self) {
        self.changer.backend.threads.refresh(&self.changer.process);
    }

    /// Another process of the family has ended, and may have been a fork of this one.
    pub fn reconsider(&mut self) {
        self.changer.space.reconsider_shared();
        // It is scanned as if it had grown, to find the huge pages that the fork left torn.
        self.scanned_size = Bytes::ZERO;
    }

    /// Does what is due, and returns when more will be.
    pub(super) fn step(
        &mut self,
        context: &mut Context,
        anonymous: Bytes,
        shared: Bytes,
    ) -> Duration {
        let Context { goal, capabilities, .. } = *context;
        let (now, is_service) = (self.changer.now(), self.schedule.is_service);
        let records = matches!(goal, Goal::Record(_));
        let keeps = records || context.commons.sharing.is_keeper(self.changer.process.pid());
        let size = anonymous + if keeps { shared } else { Bytes::ZERO };
        let outcome = &mut self.changer.outcome;
        outcome.resident = outcome.resident.max(size);
        if !records && capabilities.obstacle().is_some() {
            return Duration::MAX;
        }
        let resized = std::mem::replace(&mut self.size, anonymous + shared) != self.size;
        let moved = Bytes(self.size.0.abs_diff(self.scanned_size.0)) >= capabilities.thp.pages.huge;
        let filled = resized && self.follow_frontiers(context.allowance);
        let scans =
            self.schedule.routine_scan.is_due(now) || moved && self.schedule.scan.is_due(now);
        if scans {
            self.scan(context, shared);
        }
        // What a journal owes counts from the next tick, and nothing may be spent before that.
        if std::mem::take(&mut self.is_new) && self.changer.space.promoted_bytes() > Bytes::ZERO {
            self.effect.is_blind = true;
            self.count();
            self.changer.take_stock();
            return now;
        }
        // The blocks that it awaits from hints are its own to spend again during this step, less
        // what faults have taken meanwhile.
        let collapsed = self.changer.outcome.collapsed;
        context.allowance.huge = context.allowance.huge.map(|room| {
            let newly_found = self.changer.space.found_huge_bytes().saturating_sub(self.found_huge);
            (room + self.awaited()).saturating_sub(context.huge_excess + newly_found)
        });
        let eager = scans && !matches!(goal, Goal::Fit { plan: None, .. }) && !is_service;
        let decides = eager || self.schedule.decide.is_due(now);
        // A service's samples are left to gather until they are needed.
        let gathers = is_service && self.sampler.as_ref().is_some_and(Sampler::is_buffered);
        if decides || !gathers || self.deadline().is_some_and(|deadline| deadline <= now) {
            self.sample(context);
        }
        if capabilities.perf && matches!(goal, Goal::Fit { huge_budget: None, .. }) && !is_service {
            self.tripwire.update(resized, &self.changer.backend.threads);
        }
        let reviews = matches!(goal, Goal::Fit { .. })
            && !context.commons.only_observes()
            && (self.schedule.review.is_due(now) || scans && capabilities.thp.is_always());
        // Giving memory back has the first call on a service's turn.
        if reviews && is_service {
            self.review(context);
        }
        if decides {
            self.tune_code(context);
            self.decide(context, size);
        }
        if reviews && !is_service {
            self.review(context);
        }
        if (scans || decides) && self.changer.is_hinting() {
            let spent = self.changer.outcome.collapsed > collapsed;
            self.hint(context, spent);
        }
        context.allowance.huge =
            context.allowance.huge.map(|room| room.saturating_sub(self.awaited()));
        if filled || scans || decides {
            self.count();
            self.changer.take_stock();
        }
        let sampler = self.sampler.as_ref().filter(|_| !gathers);
        let due = sampler.map(Sampler::due).or(self.deadline());
        self.schedule.decide.next.min(due.unwrap_or(Duration::MAX))
    }

    /// Until when sampling slows the process, if it does at present.
    pub fn deadline(&self) -> Option<Duration> {
        self.sampler.as_ref()?.deadline()
    }

    fn awaited(&self) -> Bytes {
        self.changer.space.pages().huge * self.changer.space.awaited().len() as u64
    }

    fn count(&mut self) {
        let space = &self.changer.space;
        let (added, collapsed) = self.code.spent(space.pages().huge);
        self.debt = space.debt() + added;
        self.promoted = space.promoted_bytes() + self.awaited() + collapsed;
        self.returnable = space.returnable_bytes();
        (self.huge, self.found_huge) = (space.huge_bytes(), space.found_huge_bytes());
    }

    /// There is little code, so it comes before the data.
    fn tune_code(&mut self, Context { goal, capabilities, commons, allowance, .. }: &mut Context) {
        let (began, aside) = (self.changer.now(), self.changer.aside);
        let throttle = commons.service.as_mut().map(|service| &mut service.throttle);
        if let Goal::Fit { code_threshold, .. } = goal
            && *code_threshold != Some(Threshold::OFF)
            && capabilities.makes_huge_pages()
            && throttle.as_ref().is_none_or(|throttle| began >= throttle.next)
            && self.code.promote(&mut self.changer, *code_threshold, allowance)
        {
            let began = began + (self.changer.aside - aside);
            throttle.into_iter().for_each(|throttle| throttle.done(began, self.changer.now()));
        }
    }

    fn hint(&mut self, Context { commons, allowance, .. }: &mut Context, spent: bool) {
        let began = self.changer.now();
        if self.schedule.hint.is_due(began) || spent && allowance.huge.is_some() {
            let watch = self.schedule.begin(began);
            self.changer.update_hints(allowance.huge);
            self.schedule.hinted(watch.stop(self.changer.now()));
            self.changer.redistribute(&mut commons.demand, allowance.huge);
        }
    }

    fn review(&mut self, Context { capabilities, commons, allowance, .. }: &mut Context) {
        let began = self.changer.now();
        let throttle = commons.service.as_mut().map(|service| &mut service.throttle);
        if throttle.as_ref().is_some_and(|throttle| began < throttle.next) {
            return;
        }
        let watch = self.schedule.begin(began);
        if let Some((changed, throttle)) = self.changer.trim(capabilities, allowance).zip(throttle)
        {
            throttle.done(changed, self.changer.now());
        }
        let fruitful = self.changer.space.has_fresh_waste();
        self.schedule.reviewed(watch.stop(self.changer.now()), self.slowdown, fruitful);
    }

    /// Returns whether any moved.
    fn follow_frontiers(&mut self, allowance: &mut Allowance) -> bool {
        let before = self.changer.outcome.filled_ahead;
        self.frontiers.retain_mut(|frontier| self.changer.follow(frontier, allowance));
        self.changer.outcome.filled_ahead != before
    }

    fn cpu_seconds(&mut self) -> f64 {
        let Changer { outcome, process, .. } = &mut self.changer;
        if let Some(stat) = process.folder.stat() {
            outcome.cpu_seconds = stat.cpu_time.saturating_sub(self.cpu_at_start).as_secs_f64();
            outcome.minor_faults = stat.minor_faults.saturating_sub(self.faults_at_start);
        }
        outcome.cpu_seconds
    }

    fn scan(&mut self, Context { goal, capabilities, commons, .. }: &mut Context, shared: Bytes) {
        let (began, pid, records) =
            (self.changer.now(), self.changer.process.pid(), matches!(goal, Goal::Record(_)));
        let watch = self.schedule.begin(began);
        self.scanned_size = self.size;
        let scanned = self.changer.scan_keeping(|segments| match records {
            true => segments.iter().map(|segment| segment.id).collect(),
            false => commons.sharing.claim(pid, segments, shared),
        });
        if let Ok(mappings) = scanned {
            self.layout.readable = mappings
                .iter()
                .filter(|m| m.is_private_data() || m.is_anonymous_data())
                .map(|m| m.range)
                .collect();
            self.layout.sampled =
                self.changer.space.areas().iter().map(|area| area.range).collect();
            if records {
                self.layout
                    .sampled
                    .extend(self.recorder.observe_files(&mappings, capabilities.thp.pages.huge));
                self.layout.sampled.sort_unstable();
            }
            // A process that is ending shows none, and what became of its code is still to be told.
            if self.is_current() && !mappings.is_empty() {
                self.code.observe(mappings, capabilities.thp.pages.huge);
            }
        }
        self.cpu_seconds();
        let Changer { space, outcome, .. } = &mut self.changer;
        match goal {
            Goal::Record(_) => self.recorder.observe(space, outcome),
            Goal::Everywhere => {}
            Goal::Fit { huge_budget, plan, .. } => {
                if let Some(plan) = plan {
                    let data = space.follow(plan, outcome.id());
                    let huge = space.pages().huge;
                    let code = plan.code.as_ref().map_or(0, |code| self.code.follow(code, huge));
                    outcome.planned_mappings = outcome.planned_mappings.max(data + code.min(1));
                    outcome.has_planned_code |= code > 0;
                }
                // Scarce huge pages are for memory that is known to be hot, and a window of
                // filling ahead would hold a service's thread for too long, unless it is starting.
                let fills = huge_budget.is_none() && commons.service.is_none()
                    || commons.patron == Patron::Daemon && plan.is_some();
                if fills && self.layout.readable.len() <= MAX_MAPPINGS_TO_FILL {
                    self.frontiers.retain(|f| began - f.moved.min(began) < Duration::from_secs(30));
                    self.changer.find_frontiers(capabilities, &mut self.frontiers);
                }
            }
        }
        let ended = self.changer.now();
        let is_fresh = |moved: Duration| ended - moved < Duration::from_millis(20);
        let explained = self.frontiers.iter().any(|f| !f.window.is_empty() && is_fresh(f.moved));
        self.schedule.scanned(watch.stop(ended), self.slowdown, explained);
    }

    fn sample(&mut self, Context { goal, capabilities, commons, .. }: &mut Context) {
        let now = self.changer.now();
        if self.sampler.is_none() {
            self.sampler = match goal {
                Goal::Everywhere => None,
                Goal::Record(source) => Sampler::new(*source, capabilities, now),
                Goal::Fit { .. } => Sampler::new(commons.patron.source(), capabilities, now),
            };
        }
        let Changer { process, backend, space, outcome, .. } = &mut self.changer;
        // The daemon changes nothing without evidence of a gain.
        let is_mostly_unknown = outcome.unknown_seconds * 2.0 > outcome.cpu_seconds.max(1.0);
        space.is_unsampled =
            (self.sampler.is_none() || is_mostly_unknown) && commons.patron == Patron::User;
        let Some(sampler) = self
            .sampler
            .as_mut()
            .filter(|s| s.due() <= now || self.schedule.is_service && s.is_buffered())
        else {
            return;
        };
        let subject = Subject { process, backend, layout: &self.layout, space, now };
        let records = matches!(goal, Goal::Record(_));
        sampler.poll(subject, &mut |sample, ip| {
            let is_instruction = sample.kind == Kind::Instruction;
            let ip = if is_instruction { Some(sample.address) } else { ip }.filter(|_| records);
            let place = ip.and_then(|ip| Some((mapping_at(&self.code.mappings, ip)?, ip)));
            if is_instruction {
                place.inspect(|(code, _)| self.recorder.add_instruction(code, process, sample));
                self.code.add(&sample, capabilities.thp.pages.huge);
            } else {
                let site = |(code, ip)| recorder::site(code, ip, process, &mut commons.sites);
                self.samples.push(Sample { function: place.and_then(site), ..sample });
            }
        });
        (outcome.sampler, outcome.patchy) = (Some(sampler.name()), sampler.is_patchy());
        outcome.unknown_seconds = sampler.unknown().as_secs_f64();
        outcome.obstacle = sampler.failure().map(|e| e.to_string()).or(outcome.obstacle.take());
    }

    fn record(&mut self) {
        let Changer { space, outcome, .. } = &self.changer;
        // A long recording thins out, so that its size grows with the root of its length.
        self.slowdown = 1 + (outcome.samples.max(self.code.samples) / 100_000) as u32;
        for (at, seen) in self.code.look(&self.changer) {
            let mapping = mapping_at(&self.code.mappings, at);
            mapping.inspect(|mapping| self.recorder.observe_code(mapping, at, seen));
        }
        self.recorder.add(space, outcome, &self.samples);
        let areas = space.areas().len();
        if !self.samples.is_empty() && self.checked_areas != areas && self.changer.learn_choices() {
            self.checked_areas = areas;
        }
    }

    /// The blocks to collapse. It also sets how fast to sample for the next choice.
    fn choose(&mut self, allowance: Allowance, now: Duration) -> Vec<Address> {
        let space = &mut self.changer.space;
        let quiet = now.saturating_sub(self.gained.max(space.last_grown()));
        let idle = 1 << quiet.div_duration_f64(PATIENCE).min(8.0) as u32;
        // Scarce pages need each block's own heat, where otherwise its neighbours' will do.
        let is_scarce = allowance.huge.is_some() && !space.is_rationed;
        let few = if is_scarce { 1 } else { FULL_RATE / (space.undecided() + Bytes(1)) };
        let chosen = space.choose(allowance, now);
        self.slowdown = few.max(idle).min(SLOWEST.into()) as u32;
        if self.schedule.is_service {
            let ahead = chosen.len() >= BACKLOG && self.effect.shares().0.is_some();
            self.slowdown = self.slowdown.max(if ahead { 4 } else { 1 }).next_power_of_two();
        }
        chosen
    }

    fn decide(&mut self, context: &mut Context, size: Bytes) {
        let Context {
            goal,
            capabilities,
            commons: Commons { sharing, service, patron, .. },
            allowance,
            ..
        } = context;
        let (began, pid) = (self.changer.now(), self.changer.process.pid());
        let watch = self.schedule.begin(began);
        if service.is_some() {
            let (cpu, outcome) = (self.cpu_seconds(), &mut self.changer.outcome);
            self.effect.observe(&self.samples, cpu, outcome.collapsed.share_of(size));
            (outcome.stalled_before, outcome.stalled_after) = self.effect.shares();
            outcome.held_back.get_or_insert(Reason::Waiting);
        }
        let Changer { space, outcome, .. } = &mut self.changer;
        outcome.samples += self.samples.len() as u64;
        sharing.exchange(pid, space, &mut self.samples);
        space.observe_samples(&self.samples, began);
        self.slowdown = SLOWEST;
        let mut chosen = match goal {
            Goal::Record(_) => {
                self.record();
                Vec::new()
            }
            _ if !capabilities.makes_huge_pages() => Vec::new(),
            Goal::Everywhere => space.choose_all(began),
            Goal::Fit { .. } => self.choose(**allowance, began),
        };
        let compares = service.is_some()
            && self.sampler.is_some()
            && matches!(goal, Goal::Fit { plan: None, .. })
            && began - self.met < patron.baseline();
        if let Some(share) = self.effect.room().filter(|_| compares) {
            if patron.bids() {
                self.slowdown = 1;
            }
            let room = Bytes((share * size.0 as f64) as u64);
            let left = room.saturating_sub(self.changer.outcome.collapsed);
            chosen.truncate((left / capabilities.thp.pages.huge) as usize);
        }
        self.samples.clear();
        self.slowdown = sharing.agree(pid, &self.changer.space, self.slowdown);
        self.sampler.iter_mut().for_each(|sampler| sampler.set_slowdown(self.slowdown));
        let decided = self.changer.now();
        let (deciding, aside) = (watch.stop(decided), self.changer.aside);
        if matches!(goal, Goal::Everywhere) {
            self.changer.advise_everywhere();
        }
        // A burst of samples would go on for as long as the changes take.
        let is_turn = service
            .as_ref()
            .is_none_or(|service| decided >= service.throttle.next && self.deadline().is_none());
        let handled = if is_turn { self.changer.promote(&chosen, allowance) } else { 0 };
        // Before Linux 6.6 a collapse leaves the other processes their small mappings. 6.7's
        // `PAGEMAP_SCAN` is the nearest feature that can be probed.
        if !capabilities.pagemap_scan {
            sharing.publish(pid, &self.changer.space, &chosen[..handled]);
        }
        let mapped = is_turn && handled == 0 && self.changer.map_whole(sharing);
        let (ended, aside) = (self.changer.now(), self.changer.aside - aside);
        // A stray block now and then is no new phase.
        if handled > 0 && chosen.len() >= 4 {
            self.gained = ended;
        }
        sharing.owe(self.changer.shared_debts.drain(..));
        if let Some(service) = service.as_mut().filter(|_| handled > 0 || mapped) {
            service.throttle.done(decided + aside, ended);
        }
        let turn = service.as_ref().map(|service| service.throttle.next);
        self.schedule.decided(deciding, self.slowdown, ended);
        if handled < chosen.len() && (handled > 0 || turn.is_some()) {
            self.schedule.hurry(ended, turn);
        }
    }

    pub fn finish(mut self, goal: &Goal) -> (Outcome, Recorded) {
        if matches!(goal, Goal::Record(_)) && self.is_current() {
            self.cpu_seconds();
            self.recorder.add(&self.changer.space, &self.changer.outcome, &self.samples);
        }
        self.changer.tidy_journal();
        if matches!(goal, Goal::Fit { code_threshold, .. } if *code_threshold != Some(Threshold::OFF))
        {
            self.code.look_at_all(&self.changer);
            let Changer { outcome, space, .. } = &mut self.changer;
            outcome.code = self.code.outcome(space.pages().huge);
            outcome.added += outcome.code.as_ref().map_or(Bytes::ZERO, |code| code.added);
        }
        (self.changer.outcome, self.recorder.finish())
    }
}
