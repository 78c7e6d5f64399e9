//! Measures a service in periods on small pages and on huge ones.

use crate::error::Error;
use crate::judge::{LEAST_PAIRS, Pair, Period};
use crate::metric::{Kind, Reading};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// A period counts only if this share of the hot memory is in the pages that it is meant to show.
const SWITCHED: f64 = 0.75;

/// A service that can be measured, and moved between the two sizes of pages.
pub trait Subject {
    type Error: From<Error>;

    /// Returns the share of its hot memory that is then on huge pages.
    fn switch(&mut self, huge: bool) -> Result<f64, Self::Error>;
    fn read(&mut self) -> Result<Reading, Self::Error>;
    /// Of each of its processes, by pid.
    fn cpu_times(&self) -> BTreeMap<i32, Duration>;
    fn sleep(&mut self, time: Duration) -> Result<(), Self::Error>;
}

pub struct Experiment<S> {
    pub subject: S,
    pub kind: Kind,
    period: Duration,
    /// Those of all periods, in their order.
    values: Vec<f64>,
}

impl<S: Subject> Experiment<S> {
    /// A measure that cannot serve is found here, before anything is changed.
    pub fn new(subject: S, kind: Kind, period: Duration) -> Result<Self, S::Error> {
        let mut experiment = Self { subject, kind, period, values: Vec::new() };
        experiment.measure().map(|_| experiment)
    }

    /// The mean of what a probe prints during one period.
    fn score(&mut self) -> Result<f64, S::Error> {
        let (began, mut all) = (Instant::now(), Vec::new());
        while all.is_empty() || began.elapsed() < self.period {
            all.push(self.subject.read()?.sum);
        }
        let mean = all.iter().sum::<f64>() / all.len() as f64;
        if mean > 0.0 { Ok(mean) } else { Err(Error::NotPositive(mean).into()) }
    }

    /// The measure in one period, and the work that was done in each second of it.
    fn growth(&mut self) -> Result<(f64, f64), S::Error> {
        let (period, began, before) = (self.period, Instant::now(), self.subject.read()?);
        let (reading, start) = (began.elapsed(), Instant::now());
        self.subject.sleep(period)?;
        let after = self.subject.read()?;
        let reading = reading.min(start.elapsed().saturating_sub(period));
        let (sum, count) = (after.sum - before.sum, after.count - before.count);
        if reading * 4 > period {
            return Err(Error::Slow(reading, period).into());
        } else if sum < 0.0 || count < 0.0 {
            return Err(Error::Reset.into());
        } else if sum == 0.0 || count == 0.0 {
            return Err(Error::Constant(period).into());
        }
        let rate = count / start.elapsed().as_secs_f64();
        Ok((if self.kind == Kind::Latency { sum / count } else { rate }, rate))
    }

    fn measure(&mut self) -> Result<Period, S::Error> {
        if self.kind.is_a_score() {
            let value = self.score()?;
            self.values.push(value);
            if self.values.len() > 2 * LEAST_PAIRS && self.values.is_sorted() {
                return Err(Error::Rising.into());
            }
            return Ok(Period { value, per_cpu_second: None });
        }
        // The CPU time leaves out processes that start and end within the period.
        let (before, began) = (self.subject.cpu_times(), Instant::now());
        let (value, work) = self.growth()?;
        let (after, elapsed) = (self.subject.cpu_times(), began.elapsed());
        let used = after.values().sum::<Duration>().saturating_sub(before.values().sum());
        let is_known = before.keys().eq(after.keys()) && !used.is_zero();
        Ok(Period {
            value,
            per_cpu_second: is_known.then(|| work / used.div_duration_f64(elapsed)),
        })
    }

    /// None if the memory could not be switched, as while a forked child shares it.
    fn period(&mut self, huge: bool) -> Result<Option<Period>, S::Error> {
        let (began, share) = (Instant::now(), self.subject.switch(huge)?);
        if if huge { share } else { 1.0 - share } < SWITCHED {
            return self.subject.sleep(self.period).map(|()| None);
        }
        // The service first works off what the switch has held up.
        self.subject.sleep(began.elapsed().clamp(self.period / 8, self.period))?;
        self.measure().map(Some)
    }

    fn pair(&mut self) -> Result<Option<Pair>, S::Error> {
        let is_huge_first = fastrand::bool();
        let Some(first) = self.period(is_huge_first)? else { return Ok(None) };
        let Some(second) = self.period(!is_huge_first)? else { return Ok(None) };
        let (small, huge) = if is_huge_first { (second, first) } else { (first, second) };
        tracing::debug!(small = small.value, huge = huge.value, "a pair of periods");
        Ok(Some(Pair { small, huge }))
    }

    /// Each pair is in random order, so a load that drifts is not taken for a gain. It goes on until
    /// `end`, and beyond that until it has `least` pairs, or as many have failed.
    pub fn randomised(&mut self, end: Instant, least: usize) -> Result<Vec<Pair>, S::Error> {
        let (mut pairs, mut failures) = (Vec::new(), 0);
        while Instant::now() < end || pairs.len() < least && failures < least {
            match self.pair()? {
                Some(pair) => pairs.push(pair),
                None => failures += 1,
            }
        }
        if pairs.len() < LEAST_PAIRS { Err(Error::Stuck.into()) } else { Ok(pairs) }
    }

    /// Measures for `time` before `tune`, and as long after it. A change of load looks the same as a gain.
    pub fn before_and_after(
        &mut self,
        time: Duration,
        tune: impl FnOnce(&mut S) -> Result<(), S::Error>,
    ) -> Result<Vec<Pair>, S::Error> {
        let count = (time.div_duration_f64(self.period) as usize).max(LEAST_PAIRS);
        let before: Vec<Period> = (0..count).map(|_| self.measure()).collect::<Result<_, _>>()?;
        tune(&mut self.subject)?;
        // Mirrored pairs let a steady drift widen the interval, where pairs in order would hide it.
        before.into_iter().rev().map(|small| Ok(Pair { small, huge: self.measure()? })).collect()
    }
}
