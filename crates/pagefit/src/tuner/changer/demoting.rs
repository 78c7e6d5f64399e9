//! Probes the access bits of huge pages while the machine is short of them, and demotes cold ones.

use super::Changer;
use crate::tuner::root;
use pagefit_core::policy::{ROUND, Reason};
use pagefit_core::{Address, Bytes, PageSizes, Range};
use pagefit_linux::hints;
use pagefit_linux::idle::{Frame, IdlePages};
use std::time::Duration;

/// A failure counts as demand for this long. The kernel may wait 8 s before it tries again.
const DEMAND_LASTS: Duration = Duration::from_secs(20);
/// Nothing is demoted while this much could be had as huge pages.
const AMPLE: Bytes = Bytes::mib(128);

/// Whether any process on the machine lacks huge pages.
#[derive(Default)]
pub struct Demand {
    idle: Option<IdlePages>,
    failures: Option<u64>,
    last_failure: Option<Duration>,
    next_look: Duration,
    is_unmet: bool,
}

impl Demand {
    /// Opens the access bits when they are first needed, if it has the right to.
    fn refresh(&mut self, pages: PageSizes, now: Duration) {
        if now >= self.next_look {
            let failures = hints::disappointments(root());
            if self.failures.replace(failures).is_some_and(|before| before != failures) {
                self.last_failure = Some(now);
            }
            self.is_unmet = self.last_failure.is_some_and(|last| now < last + DEMAND_LASTS)
                && hints::free_huge(root(), pages) < AMPLE;
            self.next_look = now + ROUND / 2;
            if self.is_unmet && self.idle.is_none() {
                self.idle = IdlePages::open(root()).ok();
            }
        }
    }
}

/// The blocks that were marked idle in this round, and when it ends.
#[derive(Default)]
pub struct Round {
    probes: Vec<(Address, Frame)>,
    ends: Duration,
}

impl Changer {
    fn read_probes(&mut self, idle: Option<&IdlePages>) {
        let probes = std::mem::take(&mut self.round.probes);
        // A page that has moved would read as touched.
        let still = probes.iter().filter(|p| self.process.frame(p.0, self.pages.base) == Some(p.1));
        let bits: Vec<(Address, bool)> =
            still.filter_map(|&(at, frame)| Some((at, idle?.was_touched(frame)))).collect();
        self.space.end_round(&bits, self.now());
        if let Some(hints) = self.hints.as_mut().filter(|_| bits.iter().any(|bit| bit.1)) {
            hints.prompt();
        }
    }

    fn demote(&mut self, room: Option<Bytes>) {
        let blocks = self.space.choose_demotions(self.now());
        if blocks.is_empty() {
            return;
        }
        self.update_hints(room);
        let Some(hints) = self.hints.as_ref().filter(|_| self.process.is_current()) else { return };
        // Demotion replaces whatever hint it finds, and only pagefit's own may go.
        let small = hints.standing.iter().filter(|hint| hint.size == self.pages.base);
        let small = Range::merge(small.map(|hint| hint.range));
        let blocks = blocks.into_iter().map(|at| Range::at(at, self.pages.huge));
        let ours: Vec<Range> =
            blocks.filter(|block| !block.overlapping(&small, |r| *r).is_empty()).collect();
        _ = hints.hinter.demote(&ours);
        let mut found = Vec::new();
        ours.iter().for_each(|&b| _ = self.process.scan(b, self.pages, &Vec::new, &mut found));
        for block in found.iter().filter(|block| block.huge == Some(false)) {
            self.space.declined(block.at, Reason::Cold, self.now());
            self.outcome.demoted += self.pages.huge;
        }
    }

    /// Ends a round of probes if it is due, and begins the next.
    pub fn redistribute(&mut self, demand: &mut Demand, room: Option<Bytes>) {
        if !self.is_hinting() || self.now() < self.round.ends {
            return;
        }
        demand.refresh(self.pages, self.now());
        self.read_probes(demand.idle.as_ref());
        if let Some(idle) = demand.idle.as_ref().filter(|_| demand.is_unmet) {
            self.learn_choices();
            self.demote(room);
            let blocks = self.space.choose_probes(self.now()).into_iter();
            let frames =
                blocks.filter_map(|at| Some((at, self.process.frame(at, self.pages.base)?)));
            let marks = |frame| idle.tracked(frame) == Some(frame) && idle.mark_idle(frame);
            self.round.probes = frames.filter(|&(_, frame)| marks(frame)).collect();
        }
        self.round.ends = self.now() + ROUND;
    }
}
