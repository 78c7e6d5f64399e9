//! Spaces out a chore by what it costs, so that a vast process is looked at less often.

use pagefit_linux::process::own_cpu_time;
use std::time::Duration;

/// Times a chore. A service's is followed by a rest of up to thousands of times its cost, so only
/// CPU time counts there: on a full machine, one wait for a core would blind the tuner for minutes.
#[derive(Clone, Copy)]
pub struct Stopwatch {
    began: Duration,
    cpu: Option<Duration>,
}

impl Stopwatch {
    pub fn start(now: Duration, is_service: bool) -> Self {
        Self { began: now, cpu: is_service.then(own_cpu_time) }
    }

    pub fn stop(self, ended: Duration) -> Chore {
        let cpu = self.cpu.map_or(Duration::MAX, |cpu| own_cpu_time().saturating_sub(cpu));
        Chore { cost: cpu.min(ended - self.began), ended }
    }
}

#[derive(Clone, Copy)]
pub struct Chore {
    cost: Duration,
    ended: Duration,
}

impl Chore {
    /// One whose waits count too.
    pub fn between(began: Duration, ended: Duration) -> Self {
        Self { cost: ended - began, ended }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Pace {
    pub next: Duration,
}

impl Pace {
    pub fn is_due(self, now: Duration) -> bool {
        now >= self.next
    }

    /// Rests for `least`, or for `ratio` times the chore's cost.
    pub fn done(&mut self, Chore { cost, ended }: Chore, least: Duration, ratio: u32) {
        self.next = ended + least.max(cost * ratio);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_lengthens_the_rest_only_for_a_launched_program() {
        let day = Duration::from_secs(86_400);
        let rest = |is_service| {
            let mut pace = Pace::default();
            pace.done(Stopwatch::start(Duration::ZERO, is_service).stop(day), Duration::ZERO, 100);
            pace.next - day
        };
        assert_eq!(rest(false), 100 * day);
        assert!(rest(true) < day);
    }
}
