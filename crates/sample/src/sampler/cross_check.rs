//! Decides whether a hardware sampler may stand in for the timer.
//!
//! Both sample the process at once for a while. They agree if they find about as much stalled
//! time, in the same places. The check is then repeated at intervals.
//!
//! This catches events that never fire, as under some hypervisors. It is tested only on generated
//! samples.

use pagefit_types::{Address, Range};
use std::time::Duration;

/// A check that has too little evidence after this long changes nothing. At the full rate.
const LONGEST: Duration = Duration::from_secs(10);
/// From one check's end to the next one's start, so that both samplers seldom run. At the full rate.
const INTERVAL: Duration = Duration::from_secs(60);
/// The timer's misses that a verdict needs. A thread that always stalls gives them in 0.2 s.
const TIMER_MISSES: usize = 200;
/// The hardware's misses that are needed to say where they fall. IBS gives few.
const HARDWARE_MISSES: usize = 20;
/// The stalled times may differ by this factor, since the cost of a walk is only assumed.
const TIME_FACTOR: f64 = 3.0;
/// The share of the time that may lie elsewhere, beyond chance: the timer also sees cache misses.
const DISTANCE: f64 = 0.2;
/// The coefficient of the Kolmogorov-Smirnov test at a significance of 1%.
const CHANCE: f64 = 1.63;

/// A sampled miss in small pages.
#[derive(Clone, Copy, Debug)]
pub struct Miss {
    /// Where it may have fallen. The timer sometimes knows only where the array starts.
    pub within: Range,
    pub seconds: f64,
}

fn total(misses: &[Miss]) -> f64 {
    misses.iter().map(|miss| miss.seconds).sum()
}

/// The most by which the share of `a` that is surely below some address exceeds the share of `b`
/// that may be.
fn lead(a: &[Miss], b: &[Miss]) -> f64 {
    let (of_a, of_b) = (total(a), total(b));
    let a = a.iter().map(|miss| (miss.within.end, miss.seconds / of_a));
    let mut steps: Vec<(Address, f64)> =
        b.iter().map(|miss| (miss.within.start, -miss.seconds / of_b)).chain(a).collect();
    steps.sort_by_key(|step| step.0);
    steps
        .iter()
        .fold((0.0, 0.0), |(sum, most), step| (sum + step.1, f64::max(most, sum + step.1)))
        .1
}

/// Whether the two samplers agree, if there is enough evidence to say.
fn agree(timer: &[Miss], hardware: &[Miss]) -> Option<bool> {
    if timer.len() < TIMER_MISSES {
        return None;
    } else if !(1.0 / TIME_FACTOR..=TIME_FACTOR).contains(&(total(hardware) / total(timer))) {
        return Some(false);
    }
    let chance = CHANCE * (1.0 / timer.len() as f64 + 1.0 / hardware.len() as f64).sqrt();
    let distance = || lead(timer, hardware).max(lead(hardware, timer));
    (hardware.len() >= HARDWARE_MISSES).then(|| distance() <= DISTANCE + chance)
}

pub struct CrossCheck {
    trusted: bool,
    /// When the check that is under way began, or else when the last one ended.
    since: Duration,
    /// The timer's misses and the hardware's, while a check is under way.
    misses: Option<[Vec<Miss>; 2]>,
}

impl CrossCheck {
    /// It starts with a check, and without trust.
    pub fn new(now: Duration) -> Self {
        Self { trusted: false, since: now, misses: Some(Default::default()) }
    }

    pub fn trusts_hardware(&self) -> bool {
        self.trusted
    }

    /// Whether both samplers must run.
    pub fn is_under_way(&self) -> bool {
        self.misses.is_some()
    }

    pub fn add(&mut self, from_hardware: bool, miss: Miss) {
        self.misses.iter_mut().for_each(|misses| misses[usize::from(from_hardware)].push(miss));
    }

    /// Ends a check, or starts the next, if it is time to.
    pub fn advance(&mut self, now: Duration, slowdown: u32) {
        let elapsed = now.saturating_sub(self.since) / slowdown.max(1);
        match self.misses.as_ref().map(|[timer, hardware]| agree(timer, hardware)) {
            None if elapsed >= INTERVAL => *self = Self { trusted: self.trusted, ..Self::new(now) },
            Some(verdict) if verdict.is_some() || elapsed >= LONGEST => {
                *self = Self { trusted: verdict.unwrap_or(self.trusted), since: now, misses: None };
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use pagefit_types::Bytes;

    /// `count` misses that stand for `seconds`, spread evenly over these MiB.
    fn spread(count: u64, seconds: f64, (from, to): (u64, u64)) -> Vec<Miss> {
        let at = |i: u64| Address((from << 20) + ((to - from) << 20) * i / count);
        let seconds = seconds / count as f64;
        (0..count).map(|i| Miss { within: Range::at(at(i), Bytes(1)), seconds }).collect()
    }

    #[test]
    fn samplers_agree_on_the_same_time_in_the_same_places() {
        let timer = spread(400, 0.4, (100, 200));
        for (count, seconds, mib, verdict) in [
            (300, 0.4, (100, 200), Some(true)),
            (25, 0.2, (105, 205), Some(true)),
            (300, 0.4, (300, 400), Some(false)),
            (300, 0.4, (100, 140), Some(false)),
            (300, 0.4, (160, 200), Some(false)),
            (300, 4.0, (100, 200), Some(false)),
            (300, 0.04, (100, 200), Some(false)),
            (0, 0.0, (100, 200), Some(false)),
            (5, 0.4, (100, 200), None),
        ] {
            let hardware = spread(count, seconds, mib);
            assert_eq!(agree(&timer, &hardware), verdict, "{count} {seconds} {mib:?}");
        }
        assert_eq!(agree(&timer[..50], &timer[..50]), None);
    }

    #[test]
    fn a_miss_that_is_only_known_by_its_array_matches_any_address_in_it() {
        let within = Range::new(Address(100 << 20), Address(200 << 20));
        let timer = [Miss { within, seconds: 0.001 }; 400];
        assert_eq!(agree(&timer, &spread(300, 0.4, (180, 200))), Some(true));
        assert_eq!(agree(&timer, &spread(300, 0.4, (200, 220))), Some(false));
    }

    #[test]
    fn the_hardware_is_trusted_from_a_check_that_agrees_until_one_that_does_not() {
        let mut check = CrossCheck::new(Duration::ZERO);
        let mut step = |second: u64, hardware: Option<(u64, u64)>| {
            if let Some(mib) = hardware {
                spread(300, 0.3, (0, 64)).into_iter().for_each(|miss| check.add(false, miss));
                spread(300, 0.3, mib).into_iter().for_each(|miss| check.add(true, miss));
            }
            check.advance(Duration::from_secs(second), 1);
            (check.trusts_hardware(), check.is_under_way())
        };
        assert_eq!(step(1, None), (false, true));
        assert_eq!(step(2, Some((0, 64))), (true, false));
        assert_eq!(step(61, None), (true, false));
        assert_eq!(step(62, None), (true, true));
        // An idle process tells nothing either way.
        assert_eq!(step(72, None), (true, false));
        assert_eq!(step(132, None), (true, true));
        assert_eq!(step(133, Some((64, 128))), (false, false));
    }
}
