//! What must be known of memory before it is collapsed. A check that cannot be made refuses.

use super::Changer;
use crate::tuner::pace::{Chore, Pace, Stopwatch};
use crate::tuner::root;
use pagefit_core::policy::{Advice, Space};
use pagefit_core::{Address, Bytes};
use pagefit_linux::{Process, process};
use std::time::Duration;

/// A walk of all the page tables is followed by a rest of this long at least.
const LEAST_REST: Duration = Duration::from_millis(20);
/// While collapses wait for such walks, those take one part in this many of a core.
const WALK_RATIO: u32 = 10;
/// A collapse may move this share of a block to another NUMA node, which keeps each node within 2%.
const MAY_MOVE: f64 = 1.0 / 64.0;

#[derive(Default)]
pub struct Checks {
    /// When `smaps` may be read again for a question that can wait, and how often it has been.
    pub smaps: (Pace, u32),
    /// When the page tables may be walked again for a collapse.
    walk: Pace,
    /// The machine's count of lazy frees when `smaps` last showed none in this process.
    lazy_frees: Option<u64>,
    /// Whether the whole process had opted out then.
    had_opted_out: bool,
    pub nodes: Nodes,
}

/// How to tell whether a block is on one NUMA node.
#[derive(Default)]
pub enum Nodes {
    #[default]
    OnlyOne,
    ByPage,
    /// With the starts of the mappings that are.
    ByMapping(Vec<Address>),
}

impl Nodes {
    pub fn would_move(&self, process: &Process, space: &Space, at: Address) -> bool {
        match self {
            Self::OnlyOne => false,
            Self::ByPage => !process.share_off_node(at, space.pages()).is_ok_and(|s| s <= MAY_MOVE),
            Self::ByMapping(whole) => {
                space.area_at(at).is_none_or(|area| !whole.contains(&area.range.start))
            }
        }
    }
}

impl Changer {
    pub(super) fn has_opted_out(&self) -> bool {
        self.process.has_opted_out() || self.backend.helper().is_some_and(|h| h.finds_opt_out())
    }

    fn read_choices(&mut self) -> bool {
        let (count, wholly) = (process::lazy_frees(root()), self.has_opted_out());
        let Ok(mappings) = self.process.detailed_mappings() else { return false };
        for mapping in &mappings {
            if let Some(area) = self.space.area_at_mut(mapping.range.start) {
                // Other advice than ours means a new mapping, or a choice made since.
                area.advice = area.advice.filter(|&ours| Some(ours) == mapping.advice);
                let own = mapping.advice.filter(|_| area.advice.is_none());
                let opted_out = wholly || mapping.is_exempt && self.is_always;
                area.own_choice = if opted_out { Some(Advice::Small) } else { own };
                area.lazily_freed = mapping.lazily_freed > Bytes::ZERO;
                area.has_userfaultfd = mapping.has_userfaultfd;
            }
        }
        let holds_none = mappings.iter().all(|mapping| mapping.lazily_freed == Bytes::ZERO);
        (self.checks.lazy_frees, self.checks.had_opted_out) =
            (count.filter(|_| holds_none), wholly);
        true
    }

    /// Nothing of a process that has opted out is chosen, so no collapse would find that it has
    /// opted in again.
    pub(super) fn notice_opt_in(&mut self) {
        if self.checks.had_opted_out && !self.has_opted_out() {
            self.read_choices();
        }
    }

    /// Learns which mappings carry the program's own advice or lazily freed memory. That takes
    /// `smaps`, so it is read only when the answer matters, and ever more rarely. Returns whether
    /// it was.
    pub fn learn_choices(&mut self) -> bool {
        let began = self.now();
        if !self.checks.smaps.0.is_due(began) {
            return false;
        }
        let is_read = self.read_choices();
        let (pace, times) = &mut self.checks.smaps;
        let least = LEAST_REST * (1 << (*times).min(12));
        pace.done(Chore::between(began, self.start.elapsed()), least, 100);
        *times += 1;
        is_read
    }

    /// Whether what is known of the mappings is fresh enough to collapse their pages now. It is if
    /// no process on the machine has called `MADV_FREE` since this one was found to hold none.
    pub(super) fn refresh_checks(&mut self) -> bool {
        let (began, known) = (self.now(), self.checks.lazy_frees);
        let is_fresh = known.is_some() && known == process::lazy_frees(root());
        if is_fresh && !matches!(self.checks.nodes, Nodes::ByMapping(_)) && !self.has_opted_out() {
            return true;
        } else if !self.checks.walk.is_due(began) {
            return false;
        }
        let watch = Stopwatch::start(began, true);
        if let Nodes::ByMapping(whole) = &mut self.checks.nodes {
            *whole = self.process.mappings_on_one_node();
        }
        let is_read = self.read_choices();
        self.checks.walk.done(watch.stop(self.start.elapsed()), LEAST_REST, WALK_RATIO);
        is_read
    }
}
