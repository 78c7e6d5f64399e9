//! Reads one of a service's Prometheus metrics.

use crate::error::Error;
use pagefit_types::{Bytes, text};
use schemars::JsonSchema;
use std::time::Duration;

pub const MOST_TEXT: Bytes = Bytes::mib(16);
/// A reading that takes longer than this, beyond its period, has hung.
pub const PATIENCE: Duration = Duration::from_secs(10);

/// What the numbers are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// The growth of a counter in each second.
    Rate,
    /// The mean of a histogram's new observations.
    Latency,
    /// What a probe printed.
    Score,
    Cost,
}

impl Kind {
    pub(crate) fn is_better_high(self) -> bool {
        matches!(self, Self::Rate | Self::Score)
    }

    /// Whether each reading is a measurement, and no running total.
    pub(crate) fn is_a_score(self) -> bool {
        matches!(self, Self::Score | Self::Cost)
    }

    pub fn describe(self) -> &'static str {
        match self {
            Self::Rate => "work in each second",
            Self::Latency => "mean latency",
            Self::Score | Self::Cost => "the probe's number",
        }
    }
}

/// A histogram's sum and count. Any other number stands for both.
#[derive(Clone, Copy)]
pub struct Reading {
    pub sum: f64,
    pub count: f64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Metric {
    pub url: String,
    pub name: String,
}

/// The sum of the series that `wanted` selects: a name, with any labels in braces. `suffix` follows the name.
fn total(page: &str, wanted: &str, suffix: &str) -> Option<f64> {
    let (name, labels) =
        wanted.trim().trim_end_matches('}').split_once('{').unwrap_or((wanted.trim(), ""));
    let value = |line: &str| {
        let rest = line.trim_start().strip_prefix(name)?.strip_prefix(suffix)?;
        let (own, rest) = match rest.strip_prefix('{') {
            Some(labelled) => labelled.split(" # ").next()?.rsplit_once('}')?,
            None => ("", rest.strip_prefix([' ', '\t'])?),
        };
        let has = |label: &str| label.is_empty() || own.split(',').any(|own| own.trim() == label);
        labels.split(',').map(str::trim).all(has).then_some(())?;
        rest.split_whitespace().next()?.parse::<f64>().ok()
    };
    page.lines().filter_map(value).reduce(|sum, value| sum + value).filter(|sum| sum.is_finite())
}

impl Metric {
    /// Why it could never be read.
    pub fn fault(&self) -> Option<&'static str> {
        let (name, labels) = self.name.trim().split_once('{').unwrap_or((self.name.trim(), "}"));
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "_:".contains(c);
        if !self.url.starts_with("http://") || self.url.parse::<ureq::http::Uri>().is_err() {
            Some("the metric must be a URL that begins with http://")
        } else if name.is_empty() || !name.chars().all(is_plain) || !labels.ends_with('}') {
            Some("the counter must be a metric's name, with any labels in braces")
        } else {
            None
        }
    }
    fn fetch(&self) -> Result<String, Error> {
        let refused = |cause: &dyn ToString| Error::Unreadable(self.url.clone(), cause.to_string());
        if !self.url.starts_with("http://") {
            return Err(refused(&"it does not begin with http://"));
        }
        let config = ureq::Agent::config_builder().proxy(None).max_redirects(0);
        let agent: ureq::Agent = config.timeout_global(Some(PATIENCE)).build().into();
        let body = agent.get(&self.url).call().map_err(|error| refused(&error))?.into_body();
        text::read_to_string(body.into_reader(), MOST_TEXT).map_err(|error| refused(&error))
    }

    /// Only the page of metrics can tell a counter from a histogram.
    pub fn kind(&self) -> Result<Kind, Error> {
        let page = self.fetch()?;
        let has = |suffix| total(&page, &self.name, suffix).is_some();
        Ok(if !has("") && has("_sum") { Kind::Latency } else { Kind::Rate })
    }

    pub fn read(&self, kind: Kind) -> Result<Reading, Error> {
        let page = self.fetch()?;
        let suffixes = if kind == Kind::Latency { ["_sum", "_count"] } else { ["", ""] };
        match suffixes.map(|suffix| total(&page, &self.name, suffix)) {
            [Some(sum), Some(count)] => Ok(Reading { sum, count }),
            _ => Err(Error::Missing(self.url.clone(), self.name.clone())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn a_name_selects_its_own_series_and_labels_narrow_those() {
        let page = "# TYPE hits counter\r\nhits{code=\"200\",path=\"/a} b\"} 5 1700000000\r\n\r\n\
            hits{code=\"500\"} 2e1 # {trace=\"x\"} 1\nhits_created 9\nwait_sum 1.5\nwait_count 3\nodd NaN\n";
        for (wanted, suffix, sum) in [
            ("hits", "", Some(25.0)),
            ("hits{code=\"200\"}", "", Some(5.0)),
            ("hits{code=\"404\"}", "", None),
            ("hit", "", None),
            ("wait", "", None),
            ("wait", "_count", Some(3.0)),
            ("odd", "", None),
        ] {
            assert_eq!(total(page, wanted, suffix), sum, "{wanted}{suffix}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn other_lines_do_not_change_a_total(others in "([b-z#{}\" é][a-z_{}\"= 0-9é]{0,20}\n){0,8}", value in 0..1000_u32) {
            prop_assert_eq!(total(&format!("{others}a {value}\n{others}"), "a", "").map(|sum| sum >= value.into()), Some(true));
        }
    }
}
