//! Reads the operator's own measure of a service over one period.

use crate::cli;
use crate::interrupts::Interrupts;
use crate::output::failure;
use anyhow::Result;
use pagefit_types::{Bytes, text};
use std::io::Seek;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const MOST_TEXT: Bytes = Bytes::mib(16);
/// A reading that takes longer than this, beyond its period, has hung.
const PATIENCE: Duration = Duration::from_secs(10);

/// What the numbers are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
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
    pub fn is_better_high(self) -> bool {
        matches!(self, Self::Rate | Self::Score)
    }
}

/// The measure in one period, and the work that was done in each second of it.
pub struct Value {
    pub own: f64,
    pub work: Option<f64>,
}

pub struct Measure<'a> {
    options: &'a cli::Trial,
    interrupts: &'a Interrupts,
    pub kind: Kind,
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

impl<'a> Measure<'a> {
    /// Only the page of metrics can tell a counter from a histogram.
    pub fn new(options: &'a cli::Trial, interrupts: &'a Interrupts) -> Result<Self> {
        let mut measure = Self { options, interrupts, kind: Kind::Rate };
        if let Some((url, name)) = options.metric.as_ref().zip(options.counter.as_ref()) {
            let page = measure.fetch(url)?;
            if total(&page, name, "").is_none() && total(&page, name, "_sum").is_some() {
                measure.kind = Kind::Latency;
            }
        } else if !options.total {
            measure.kind = if options.lower_is_better { Kind::Cost } else { Kind::Score };
        }
        Ok(measure)
    }

    fn fetch(&self, url: &str) -> Result<String> {
        let refused = |cause: &dyn std::fmt::Display| {
            let fix = "give the http:// address of its metrics; for https or a password, use --probe with curl, and --total";
            failure(format!("cannot read {url}: {cause}"), fix)
        };
        if !url.starts_with("http://") {
            return Err(refused(&"it does not begin with http://"));
        }
        let config = ureq::Agent::config_builder().proxy(None).max_redirects(0);
        let agent: ureq::Agent = config.timeout_global(Some(PATIENCE)).build().into();
        let body = agent.get(url).call().map_err(|error| refused(&error))?.into_body();
        text::read_to_string(body.into_reader(), MOST_TEXT).map_err(|error| refused(&error))
    }

    fn probe(&self, script: &std::ffi::OsStr) -> Result<f64> {
        let (mut file, mut command) = (tempfile::tempfile()?, Command::new("sh"));
        command
            .arg("-c")
            .arg(script)
            .stdin(Stdio::null())
            .stdout(file.try_clone()?)
            .process_group(0);
        let mut child = self.interrupts.spawn(&mut command)?;
        let end = Instant::now() + self.options.period + PATIENCE;
        let mut waited = Ok(());
        while waited.is_ok() && child.try_wait()?.is_none() {
            waited = match end.checked_duration_since(Instant::now()) {
                Some(left) => self.interrupts.pause(left),
                None => Err(failure(
                    "the probe has not ended in time",
                    "make it shorter, or raise --period",
                )),
            };
        }
        if waited.is_err() {
            pagefit_linux::signals::send(
                pagefit_linux::Pid(-(child.id() as i32)),
                libc::SIGKILL,
                None,
            );
        }
        let status = child.wait()?;
        waited?;
        file.rewind()?;
        let printed = text::read_to_string(file, MOST_TEXT).unwrap_or_default();
        let last =
            printed.lines().map(str::trim).rfind(|line| !line.is_empty()).unwrap_or_default();
        let fix = "run it by hand; it must end with 0, and its last line must be one number";
        match last.parse::<f64>() {
            _ if !status.success() => Err(failure(format!("the probe failed ({status})"), fix)),
            Ok(number) if number.is_finite() => Ok(number),
            _ => Err(failure(format!("the probe printed {last:?}, which is no number"), fix)),
        }
    }

    /// The number, and for a histogram the count of its observations too.
    fn read(&self) -> Result<(f64, f64)> {
        let cli::Trial { metric: Some(url), counter: Some(name), .. } = self.options else {
            return self.probe(self.options.probe.as_deref().unwrap_or_default()).map(|n| (n, n));
        };
        let page = self.fetch(url)?;
        let suffixes = if self.kind == Kind::Latency { ["_sum", "_count"] } else { ["", ""] };
        let [sum, count] = suffixes.map(|suffix| total(&page, name, suffix));
        let fix = "give a counter or a histogram from that page, such as requests_total or 'requests_total{code=\"200\"}', where labels take only = and quotes";
        sum.zip(count).ok_or_else(|| failure(format!("{url} has no metric {name}"), fix))
    }

    pub fn over_a_period(&self) -> Result<Value> {
        let (period, began) = (self.options.period, Instant::now());
        if matches!(self.kind, Kind::Score | Kind::Cost) {
            let mut all = Vec::new();
            while all.is_empty() || began.elapsed() < period {
                all.push(self.read()?.0);
            }
            let own = all.iter().sum::<f64>() / all.len() as f64;
            let fix = "have it print a rate or a time, and keep the service under load";
            anyhow::ensure!(
                own > 0.0,
                failure(
                    format!("the probe gave {own}, and only numbers above 0 can be compared"),
                    fix
                )
            );
            return Ok(Value { own, work: None });
        }
        let before = self.read()?;
        let (reading, start) = (began.elapsed(), Instant::now());
        self.interrupts.sleep(period)?;
        let after = self.read()?;
        let reading = reading.min(start.elapsed().saturating_sub(period));
        if reading * 4 > period {
            let cause = format!(
                "reading the metric took {reading:.1?}, which would blur a period of {period:?}"
            );
            return Err(failure(cause, "raise --period to four times that, or more"));
        }
        let (sum, count) = (after.0 - before.0, after.1 - before.1);
        if sum < 0.0 || count < 0.0 {
            let fix = "try again if the service restarted; a gauge cannot be used";
            return Err(failure("the metric fell, so it was reset or is no counter", fix));
        } else if sum == 0.0 || count == 0.0 {
            let fix = "keep the service under load, and count all its workers; if the metric is updated seldom, raise --period to several times that";
            return Err(failure(format!("the metric stayed the same for {period:?}"), fix));
        }
        let rate = count / start.elapsed().as_secs_f64();
        Ok(Value {
            own: if self.kind == Kind::Latency { sum / count } else { rate },
            work: Some(rate),
        })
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
