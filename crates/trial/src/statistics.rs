//! Means with 95% confidence intervals.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use statrs::distribution::{ContinuousCDF, StudentsT};

pub const USUAL_CONFIDENCE: f64 = 0.95;

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Estimate {
    pub mean: f64,
    /// The lower end of the 95% interval.
    pub low: f64,
    /// The upper end.
    pub high: f64,
}

impl Estimate {
    /// Student's interval for the mean. Fewer than two values give an unbounded one.
    pub fn of(values: &[f64]) -> Self {
        Self::with(USUAL_CONFIDENCE, values)
    }

    fn with(confidence: f64, values: &[f64]) -> Self {
        let n = values.len() as f64;
        let mean = values.iter().sum::<f64>() / n;
        let variance = values.iter().map(|v| (v - mean).powi(2)).sum::<f64>() / (n - 1.0);
        let margin = StudentsT::new(0.0, 1.0, n - 1.0).map_or(f64::INFINITY, |t| {
            t.inverse_cdf(0.5 + confidence / 2.0) * (variance / n).sqrt()
        });
        Self { mean, low: mean - margin, high: mean + margin }
    }

    /// The change from `base` to `other` in percent, from the ratio within each pair.
    pub fn change(base: &[f64], other: &[f64]) -> Self {
        Self::change_with(USUAL_CONFIDENCE, base, other)
    }

    pub fn change_with(confidence: f64, base: &[f64], other: &[f64]) -> Self {
        let logs: Vec<f64> =
            base.iter().zip(other).map(|(base, other)| (other / base).ln()).collect();
        let (Self { mean, low, high }, percent) =
            (Self::with(confidence, &logs), |log: f64| 100.0 * log.exp_m1());
        Self { mean: percent(mean), low: percent(low), high: percent(high) }
    }

    pub fn excludes_zero(self) -> bool {
        self.low > 0.0 || self.high < 0.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_matches_the_t_table() {
        // The deviation is 1.5811, and t is 2.7764 for four degrees of freedom.
        let estimate = Estimate::of(&[1.0, 2.0, 3.0, 4.0, 5.0]);
        assert!((estimate.high - 4.9632).abs() < 1e-3 && (estimate.low - 1.0368).abs() < 1e-3);
    }

    #[test]
    fn pairing_sees_a_small_change_through_drift() {
        let base = [10.0, 20.0, 30.0];
        assert!(Estimate::change(&base, &[9.0, 18.1, 26.9]).excludes_zero());
        assert!(!Estimate::change(&base, &[9.0, 22.0, 30.0]).excludes_zero());
    }
}
