//! Which processes a rule selects, and what it gives them.

use crate::identity::Identity;
use crate::values::{budget, duration, stall_limit, threshold, user};
use pagefit_engine::full_name;
use pagefit_linux::cgroup;
use pagefit_linux::process::ProcDir;
use pagefit_trial::Metric;
use pagefit_types::Budget;
use pagefit_types::code::Threshold;
use serde::Deserialize;
use std::path::Path;
use std::time::Duration;
use wildmatch::WildMatch;

/// How long a guard measures after each switch, unless its rule says.
const PERIOD: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Mode {
    #[default]
    Tune,
    Observe,
    Ignore,
}

impl TryFrom<String> for Mode {
    type Error = &'static str;
    fn try_from(text: String) -> Result<Self, Self::Error> {
        match text.trim().to_ascii_lowercase().as_str() {
            "tune" => Ok(Self::Tune),
            "observe" => Ok(Self::Observe),
            "ignore" => Ok(Self::Ignore),
            _ => Err("a mode is \"tune\", \"observe\" or \"ignore\""),
        }
    }
}

/// What one service gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Treatment {
    pub mode: Mode,
    pub budget: Budget,
    pub huge_budget: Option<Budget>,
    pub code: Option<Threshold>,
    pub splits_vms: bool,
    /// None for the general one.
    pub stall_limit: Option<Duration>,
}

impl Treatment {
    pub fn new(mode: Mode) -> Self {
        let (huge_budget, code, splits_vms, stall_limit) = Default::default();
        Self { mode, budget: Budget::DEFAULT, huge_budget, code, splits_vms, stall_limit }
    }
}

/// What a process says of itself, which may be untrue.
pub trait Named {
    /// Whether this holds for its name, as `pagefit top` prints it.
    fn has_name(&self, matches: impl Fn(&str) -> bool) -> bool;
    fn has_arguments(&self, matches: impl Fn(&str) -> bool) -> bool;
}

/// A worker often renames itself, so what its forebears in the same service say counts too.
impl Named for (&Identity, &ProcDir) {
    fn has_name(&self, matches: impl Fn(&str) -> bool) -> bool {
        self.0
            .line(self.1)
            .filter_map(|dir| dir.stat())
            .any(|stat| matches(full_name(&stat.name, &self.0.program)))
    }

    fn has_arguments(&self, matches: impl Fn(&str) -> bool) -> bool {
        self.0.line(self.1).filter_map(|dir| dir.arguments()).any(|line| matches(&line))
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// Where it begins in its file.
    #[serde(skip)]
    pub line: u64,
    cgroup: Option<String>,
    unit: Option<String>,
    command: Option<String>,
    args: Option<String>,
    uid: Option<u32>,
    #[serde(default, deserialize_with = "user")]
    user: Option<u32>,
    #[serde(default)]
    mode: Mode,
    #[serde(default, deserialize_with = "budget")]
    budget: Option<Budget>,
    #[serde(default, deserialize_with = "budget")]
    huge_budget: Option<Budget>,
    #[serde(default, deserialize_with = "stall_limit")]
    stall_limit: Option<Duration>,
    #[serde(default, deserialize_with = "threshold")]
    code_threshold: Option<Threshold>,
    #[serde(default)]
    split_vm_memory: bool,
    metric: Option<String>,
    counter: Option<String>,
    #[serde(default, deserialize_with = "duration")]
    period: Option<Duration>,
}

impl Rule {
    /// Why it cannot be what was meant.
    pub(crate) fn fault(&self) -> Option<&'static str> {
        let patterns =
            || [&self.cgroup, &self.unit, &self.command, &self.args].into_iter().flatten();
        let is_relative = |path: &String| path.contains('/') && !path.starts_with(['/', '*']);
        if patterns().next().is_none() && self.uid.or(self.user).is_none() {
            Some("this rule names no unit, cgroup, command, args, user or uid; for all, set others")
        } else if patterns().any(|p| p.trim().is_empty() || p.starts_with('^')) {
            Some("a pattern in this rule is empty, or a regular expression; use * and ?")
        } else if self.cgroup.as_ref().is_some_and(|path| path.starts_with(cgroup::MOUNT)) {
            Some("this rule's cgroup begins with /sys/fs/cgroup; leave that out")
        } else if self.command.as_ref().is_some_and(|c| is_relative(c) || c.contains(" -")) {
            Some(
                "this rule's command must be a name or a file's whole path, without arguments; put those in args",
            )
        } else if self.metric.is_some() != self.counter.is_some()
            || self.period.is_some() && self.metric.is_none()
        {
            Some(
                "a guard needs both metric, which is a URL, and counter, which is a name on that page",
            )
        } else if let Some(fault) = self.guard().and_then(|(metric, _)| metric.fault()) {
            Some(fault)
        } else if self.metric.is_some() && self.mode != Mode::Tune {
            Some("only a rule that tunes can have a guard")
        } else if self.metric.is_some() && self.code_threshold.is_some() {
            Some(
                "a guard could not take back huge pages of code; leave out code_threshold or metric",
            )
        } else {
            None
        }
    }

    pub(crate) fn selects(&self, who: &Identity, process: &impl Named) -> bool {
        let is = |pattern: &str, text: &str| WildMatch::new(pattern).matches(text);
        let in_cgroup = |pattern: &str| {
            let pattern = format!("/{}", pattern.trim_matches('/'));
            Path::new(&who.cgroup).ancestors().any(|path| is(&pattern, &path.to_string_lossy()))
        };
        let in_unit = |pattern: &str| {
            cgroup::unit(&who.cgroup)
                .is_some_and(|unit| is(pattern, unit) || is(&format!("{pattern}.service"), unit))
        };
        let runs = |pattern: &str| match pattern.contains('/') {
            true => is(pattern, &who.program),
            false => is(pattern, who.program_name()) || process.has_name(|name| is(pattern, name)),
        };
        let has = |pattern: &str| process.has_arguments(|line| is(&format!("*{pattern}*"), line));
        self.cgroup.as_deref().is_none_or(in_cgroup)
            && self.unit.as_deref().is_none_or(in_unit)
            && [self.uid, self.user].into_iter().flatten().all(|uid| who.users == (uid, uid))
            && self.command.as_deref().is_none_or(runs)
            && self.args.as_deref().is_none_or(has)
    }

    pub(crate) fn treatment(&self) -> Treatment {
        Treatment {
            mode: self.mode,
            budget: self.budget.unwrap_or(Budget::DEFAULT),
            huge_budget: self.huge_budget,
            code: self.code_threshold,
            splits_vms: self.split_vm_memory,
            stall_limit: self.stall_limit,
        }
    }

    /// The metric that guards its services, and the period of each measurement.
    pub(crate) fn guard(&self) -> Option<(Metric, Duration)> {
        let (url, name) = self.metric.clone().zip(self.counter.clone())?;
        Some((Metric { url, name }, self.period.unwrap_or(PERIOD)))
    }
}
