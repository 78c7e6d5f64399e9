//! When a target's chores are next due. A service's are spaced far wider than a launched program's.

use super::pace::{Chore, Pace, Stopwatch};
use super::service::on_the_beat;
use std::time::Duration;

const MILLISECOND: Duration = Duration::from_millis(1);
const DECIDE: Duration = Duration::from_millis(40);

#[derive(Default)]
pub struct Schedule {
    pub is_service: bool,
    /// When a scan may follow a change in size, and when one is due without any.
    pub scan: Pace,
    pub routine_scan: Pace,
    pub decide: Pace,
    pub review: Pace,
    pub hint: Pace,
}

impl Schedule {
    pub fn begin(&self, now: Duration) -> Stopwatch {
        Stopwatch::start(now, self.is_service)
    }

    /// `explained` says that filling ahead accounts for the growth.
    pub fn scanned(&mut self, chore: Chore, slowdown: u32, explained: bool) {
        if self.is_service {
            self.scan.done(chore, 100 * MILLISECOND, 100);
            self.routine_scan.done(chore, 400 * MILLISECOND * slowdown, 2000);
        } else {
            self.scan.done(chore, if explained { 10 * MILLISECOND } else { MILLISECOND }, 8);
            self.routine_scan.done(chore, 400 * MILLISECOND, 200);
        }
    }

    /// `fruitful` says that reviews are finding waste.
    pub fn reviewed(&mut self, chore: Chore, slowdown: u32, fruitful: bool) {
        let (least, ratio) = match (self.is_service, fruitful) {
            (true, false) => (4 * slowdown, 500),
            (true, true) => (4, 25),
            (false, _) => (2, 20),
        };
        self.review.done(chore, DECIDE * least, ratio);
    }

    pub fn hinted(&mut self, chore: Chore) {
        let (least, ratio) = if self.is_service { (250, 200) } else { (10, 20) };
        self.hint.done(chore, MILLISECOND * least, ratio);
    }

    /// The chore leaves out the changes that followed, which lasted until `now`.
    pub fn decided(&mut self, chore: Chore, slowdown: u32, now: Duration) {
        if self.is_service {
            self.decide.done(chore, MILLISECOND, 25 * slowdown);
            self.decide.next = on_the_beat(self.decide.next.max(now), DECIDE * slowdown);
        } else {
            self.decide.done(chore, DECIDE, 50);
        }
    }

    /// Chosen blocks are left over. A service's must wait for its `turn`.
    pub fn hurry(&mut self, now: Duration, turn: Option<Duration>) {
        self.decide.next = match turn {
            Some(turn) => self.decide.next.min(turn.max(now + DECIDE)),
            None => now + 2 * MILLISECOND,
        };
    }
}
