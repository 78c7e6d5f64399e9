//! What the pairs of periods show.

use crate::metric::Kind;
use crate::statistics::{Estimate, USUAL_CONFIDENCE};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// With fewer pairs an interval says little.
pub const LEAST_PAIRS: usize = 4;
/// Two measures are judged, so each must be surer than its 95% interval alone would ask.
const CONFIDENCE: f64 = 0.99;
/// A smaller percentage is no reason for a verdict.
const NEGLIGIBLE: f64 = 1.0;

#[derive(Clone, Copy, Debug, Default, Serialize, JsonSchema)]
pub struct Period {
    /// The service's own number.
    pub value: f64,
    /// Null for a measure that is no amount of work, or where the CPU time is not known.
    pub per_cpu_second: Option<f64>,
}

#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
pub struct Pair {
    pub small: Period,
    pub huge: Period,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Better,
    Worse,
    NotShown,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Outcome {
    pub verdict: Verdict,
    /// `rate` is a counter's growth, and `latency` a histogram's mean. A probe prints a `score` or a `cost`.
    pub measure: Kind,
    /// From small pages to huge ones, in percent.
    pub change: Option<Estimate>,
    /// The same for the work in each CPU second.
    pub change_per_cpu_second: Option<Estimate>,
}

impl Outcome {
    pub fn of(pairs: &[Pair], kind: Kind) -> Self {
        Self {
            verdict: judge(pairs, kind),
            measure: kind,
            change: change(pairs, |period| Some(period.value), USUAL_CONFIDENCE),
            change_per_cpu_second: change(pairs, |period| period.per_cpu_second, USUAL_CONFIDENCE),
        }
    }

    /// Those that are known, each with its name.
    pub fn changes(&self) -> impl Iterator<Item = (&'static str, Estimate)> {
        let all = [
            (self.measure.describe(), self.change),
            ("work for each CPU second", self.change_per_cpu_second),
        ];
        all.into_iter().filter_map(|(name, change)| Some((name, change?)))
    }
}

impl std::fmt::Display for Outcome {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let part = |(name, Estimate { mean, low, high })| {
            format!("{name} {mean:+.1}% ({low:+.1} to {high:+.1})")
        };
        f.write_str(&Vec::from_iter(self.changes().map(part)).join(", "))
    }
}

fn change(pairs: &[Pair], figure: fn(&Period) -> Option<f64>, confidence: f64) -> Option<Estimate> {
    let both = pairs.iter().filter_map(|pair| figure(&pair.small).zip(figure(&pair.huge)));
    let (small, huge): (Vec<_>, Vec<_>) = both.unzip();
    (small.len() >= LEAST_PAIRS).then(|| Estimate::change_with(confidence, &small, &huge))
}

/// The service's own measure decides. Under a fixed load that cannot move, and the CPU time then does.
fn judge(pairs: &[Pair], kind: Kind) -> Verdict {
    let verdict = |figure, is_better_high: bool| {
        let change = change(pairs, figure, CONFIDENCE)?;
        (change.excludes_zero() && change.mean.abs() >= NEGLIGIBLE).then_some(())?;
        Some(if (change.mean > 0.0) == is_better_high { Verdict::Better } else { Verdict::Worse })
    };
    let own = verdict(|period| Some(period.value), kind.is_better_high());
    own.or_else(|| verdict(|period| period.per_cpu_second, true)).unwrap_or(Verdict::NotShown)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The load drifts by a tenth in each period, and the order within each pair is random.
    fn drifting(seed: u64, value: f64, per_cpu: f64) -> Vec<Pair> {
        let (mut random, mut load) = (fastrand::Rng::with_seed(seed), 1000.0);
        let pair = |_| {
            let [first, second] = [(); 2].map(|()| {
                load *= 1.0 + 0.1 * (random.f64() - 0.3);
                Period { value: load, per_cpu_second: Some(1.0 + 0.1 * random.f64()) }
            });
            let (small, huge) = if random.bool() { (first, second) } else { (second, first) };
            let per_cpu_second = huge.per_cpu_second.map(|own| own * per_cpu);
            Pair { small, huge: Period { value: huge.value * value, per_cpu_second } }
        };
        (0..20).map(pair).collect()
    }

    #[test]
    fn a_load_that_drifts_seldom_gives_a_verdict() {
        let is_false =
            |seed: &u64| judge(&drifting(*seed, 1.0, 1.0), Kind::Rate) != Verdict::NotShown;
        assert!((0..1000).filter(is_false).count() < 35);
    }

    #[test]
    fn the_own_measure_comes_before_the_cpu_time() {
        for (kind, value, per_cpu, verdict) in [
            (Kind::Rate, 1.1, 1.0, Verdict::Better),
            (Kind::Rate, 1.0, 1.1, Verdict::Better),
            (Kind::Rate, 0.9, 1.1, Verdict::Worse),
            (Kind::Latency, 0.9, 1.0, Verdict::Better),
            (Kind::Cost, 1.1, 1.0, Verdict::Worse),
        ] {
            assert_eq!(judge(&drifting(1, value, per_cpu), kind), verdict, "{kind:?} {value}");
        }
    }
}
