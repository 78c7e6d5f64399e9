//! The daemon's settings, and what they say about one service.

use crate::identity::Identity;
use pagefit_linux::cgroup;
use pagefit_types::code::Threshold;
use pagefit_types::{Budget, Bytes, Percent, parse_duration, parse_stall_limit, text};
use serde::{Deserialize, Deserializer, de::Error};
use std::fmt::Display;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::net::SocketAddr;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;
use toml::Spanned;
use wildmatch::WildMatch;

pub const DEFAULT_PATH: &str = "/etc/pagefit/daemon.toml";
const SHIPPED: &str = include_str!("defaults.toml");
const MAX_SIZE: Bytes = Bytes::kib(256);
const UNREADABLE: &str = "name a file that you may read";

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
}

impl Treatment {
    pub fn new(mode: Mode) -> Self {
        Self { mode, budget: Budget::DEFAULT, huge_budget: None, code: None, splits_vms: false }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    cgroup: Option<String>,
    unit: Option<String>,
    command: Option<String>,
    uid: Option<u32>,
    #[serde(default)]
    mode: Mode,
    #[serde(default, deserialize_with = "budget")]
    budget: Option<Budget>,
    #[serde(default, deserialize_with = "budget")]
    huge_budget: Option<Budget>,
    #[serde(default, deserialize_with = "threshold")]
    code_threshold: Option<Threshold>,
    #[serde(default)]
    split_vm_memory: bool,
}

impl Rule {
    /// Why it cannot be what was meant.
    fn fault(&self) -> Option<&'static str> {
        let patterns = || [&self.cgroup, &self.unit, &self.command].into_iter().flatten();
        let is_relative = |path: &String| path.contains('/') && !path.starts_with(['/', '*']);
        if patterns().next().is_none() && self.uid.is_none() {
            Some("this rule names no unit, cgroup, command or uid; for all, set others")
        } else if patterns().any(|p| p.trim().is_empty() || p.starts_with('^')) {
            Some("a pattern in this rule is empty, or a regular expression; use * and ?")
        } else if self.cgroup.as_ref().is_some_and(|path| path.starts_with(cgroup::MOUNT)) {
            Some("this rule's cgroup begins with /sys/fs/cgroup; leave that out")
        } else if self.command.as_ref().is_some_and(|c| is_relative(c) || c.contains(" -")) {
            Some("this rule's command must be a file's name or whole path, without arguments")
        } else {
            None
        }
    }

    fn selects(&self, who: &Identity) -> bool {
        let is = |pattern: &str, text: &str| WildMatch::new(pattern).matches(text);
        let in_cgroup = |pattern: &str| {
            let pattern = format!("/{}", pattern.trim_matches('/'));
            Path::new(&who.cgroup).ancestors().any(|path| is(&pattern, &path.to_string_lossy()))
        };
        let in_unit = |pattern: &str| {
            cgroup::unit(&who.cgroup)
                .is_some_and(|unit| is(pattern, unit) || is(&format!("{pattern}.service"), unit))
        };
        let runs = |pattern: &str| {
            is(pattern, if pattern.contains('/') { &who.program } else { who.program_name() })
        };
        self.cgroup.as_deref().is_none_or(in_cgroup)
            && self.unit.as_deref().is_none_or(in_unit)
            && self.command.as_deref().is_none_or(runs)
            && self.uid.is_none_or(|uid| who.users == (uid, uid))
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Config {
    /// For all services together. A percentage is of the machine's memory.
    #[serde(deserialize_with = "budget")]
    pub budget: Budget,
    #[serde(deserialize_with = "budget")]
    pub huge_budget: Budget,
    pub observe_only: bool,
    /// For processes that no rule selects.
    pub others: Mode,
    #[serde(deserialize_with = "services")]
    pub services: usize,
    #[serde(deserialize_with = "stall_limit")]
    pub stall_limit: Duration,
    #[serde(deserialize_with = "interval")]
    pub interval: Duration,
    #[serde(deserialize_with = "duration")]
    pub cold_after: Duration,
    #[serde(deserialize_with = "pressure")]
    pub pressure: Percent,
    #[serde(deserialize_with = "address")]
    pub listen: Option<SocketAddr>,
    #[serde(rename = "rule")]
    pub rules: Vec<Spanned<Rule>>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            budget: Budget::DEFAULT,
            huge_budget: Budget::Share(Percent::whole(100)),
            observe_only: false,
            others: Mode::Tune,
            services: 16,
            stall_limit: Duration::from_millis(5),
            interval: Duration::from_secs(5),
            cold_after: Duration::from_secs(3600),
            pressure: Percent::whole(10),
            listen: Some(([127, 0, 0, 1], 9477).into()),
            rules: Vec::new(),
        }
    }
}

fn parsed<'de, D: Deserializer<'de>, T, E: Display>(
    from: D,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<T, D::Error> {
    parse(&String::deserialize(from)?).map_err(D::Error::custom)
}

fn budget<'de, D: Deserializer<'de>, T: From<Budget>>(from: D) -> Result<T, D::Error> {
    match parsed(from, Budget::from_str)? {
        Budget::Fixed(Bytes(1..4096)) => Err(D::Error::custom("that is in bytes; add M, G or %")),
        budget => Ok(budget.into()),
    }
}

fn threshold<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Threshold>, D::Error> {
    let text = match toml::Value::deserialize(from)? {
        toml::Value::String(text) => text,
        number => number.to_string(),
    };
    let threshold: Threshold = text.trim().parse().map_err(D::Error::custom)?;
    Ok((threshold < Threshold::OFF).then_some(threshold))
}

fn duration<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    parsed(from, parse_duration)
}

fn stall_limit<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    parsed(from, parse_stall_limit)
}

fn interval<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    let is_fit = |time: &Duration| (100..=3_600_000).contains(&time.as_millis());
    Some(duration(from)?).filter(is_fit).ok_or(D::Error::custom("give from 100ms to 1h"))
}

fn pressure<'de, D: Deserializer<'de>>(from: D) -> Result<Percent, D::Error> {
    let is_fit = |share: &Percent| *share <= Percent::whole(100);
    Some(parsed(from, Percent::from_str)?).filter(is_fit).ok_or(D::Error::custom("give up to 100%"))
}

fn services<'de, D: Deserializer<'de>>(from: D) -> Result<usize, D::Error> {
    let count = Some(usize::deserialize(from)?).filter(|count| (1..=128).contains(count));
    count.ok_or(D::Error::custom("give from 1 to 128"))
}

fn address<'de, D: Deserializer<'de>>(from: D) -> Result<Option<SocketAddr>, D::Error> {
    parsed(from, |text| match text.trim() {
        off if off.eq_ignore_ascii_case("off") => Ok(None),
        text => text
            .parse()
            .map(Some)
            .or(Err("give an IP address and a port such as 127.0.0.1:9477, or off")),
    })
}

/// For a line that was refused, by what the shipped file says of its key.
fn fix_for(line: &str, cause: &str) -> String {
    let key = line.split('=').next().unwrap_or("").trim().to_ascii_lowercase();
    let mut shown = SHIPPED.lines().filter_map(|line| line.strip_prefix('#'));
    match shown.find(|shown| shown.split(" = ").next() == Some(&key)) {
        _ if key.contains("rule") => "begin each rule with the line [[rule]]".into(),
        Some(_) if cause.starts_with(&format!("unknown field `{key}`")) => {
            "put the general settings first, and a rule's keys below its [[rule]]".into()
        }
        Some(example) => format!("give it once, with one value, as in: {example}"),
        None => "mend that line, or put # before it".into(),
    }
}

fn refusal(path: Option<&Path>, cause: impl Display, fix: &str) -> crate::Error {
    let (path, cause) =
        (path.unwrap_or(Path::new(DEFAULT_PATH)).into(), text::shorten(&cause.to_string(), 2000));
    crate::Error::Settings { path, cause, fix: fix.into() }
}

/// What is wrong with a file, and the fix.
type Fault = (text::Error, String);

impl Config {
    fn read(source: impl Read) -> Result<Self, Fault> {
        let text = text::read_to_string(source, MAX_SIZE).map_err(|error| {
            let fix = match error {
                text::Error::Read(_) => UNREADABLE,
                text::Error::TooLarge(_) => "join rules by using *",
                text::Error::Line { .. } => "save the file as UTF-8",
            };
            (error, fix.into())
        })?;
        let config: Self = text::from_toml(&text).map_err(|error| {
            let fix = match &error {
                text::Error::Line { line, cause } => {
                    fix_for(text.lines().nth(*line as usize - 1).unwrap_or(""), cause)
                }
                _ => UNREADABLE.into(),
            };
            (error, fix)
        })?;
        for rule in &config.rules {
            if let Some(cause) = rule.get_ref().fault() {
                let line = text::line_at(&text, rule.span().start);
                let error = text::Error::Line { line, cause: cause.into() };
                return Err((error, "mend that rule, or remove it".into()));
            }
        }
        Ok(config)
    }

    /// Without a path it reads the usual one, which need not exist. It waits for a pipe's writer.
    pub fn load(path: Option<&Path>) -> Result<Self, crate::Error> {
        let file = match File::open(path.unwrap_or(Path::new(DEFAULT_PATH))) {
            Err(error) if error.kind() == ErrorKind::NotFound && path.is_none() => {
                return Ok(Self::default());
            }
            opened => opened.map_err(|error| refusal(path, error, UNREADABLE))?,
        };
        let is_pipe = file.metadata()?.file_type().is_fifo();
        let mut counted = file.take(u64::MAX);
        let config = Self::read(&mut counted).map_err(|(error, fix)| refusal(path, error, &fix))?;
        if is_pipe && counted.limit() == u64::MAX {
            let cause = "the pipe was closed with nothing in it";
            return Err(refusal(path, cause, "check the command that writes the settings"));
        }
        Ok(config)
    }

    /// As [`Self::load`], for a daemon that is running and so must not wait.
    pub fn load_again(path: Option<&Path>) -> Result<Self, crate::Error> {
        if path.unwrap_or(Path::new(DEFAULT_PATH)).metadata().is_ok_and(|found| !found.is_file()) {
            let fix = "restart the daemon, or keep its settings in a file";
            return Err(refusal(path, "only a regular file can be read again", fix));
        }
        Self::load(path)
    }

    /// The first rule that selects it decides, and else its pod's own wish.
    pub fn treatment(&self, who: &Identity, wish: Option<Treatment>) -> Treatment {
        let ruled =
            self.rules.iter().map(Spanned::get_ref).find(|rule| rule.selects(who)).map(|rule| {
                Treatment {
                    mode: rule.mode,
                    budget: rule.budget.unwrap_or(Budget::DEFAULT),
                    huge_budget: rule.huge_budget,
                    code: rule.code_threshold,
                    splits_vms: rule.split_vm_memory,
                }
            });
        let mut treatment = ruled.or(wish).unwrap_or(Treatment::new(self.others));
        if self.observe_only && treatment.mode == Mode::Tune {
            treatment.mode = Mode::Observe;
        }
        treatment
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    /// The line at fault, and all that is said of it.
    fn fault(bytes: &[u8]) -> Option<(u64, String)> {
        match Config::read(bytes).err()? {
            (text::Error::Line { line, cause }, fix) => Some((line, cause + &fix)),
            other => panic!("{other:?}"),
        }
    }

    fn mode(rules: &str, cgroup: &str, program: &str) -> Mode {
        let (cgroup, program) = (cgroup.into(), program.into());
        let who = Identity { users: (7, 7), cgroup, program, file: (0, 0) };
        let config = Config::read(format!("others = 'ignore'\n[[rule]]\n{rules}").as_bytes());
        config.unwrap().treatment(&who, None).mode
    }

    #[test]
    fn the_shipped_file_shows_the_defaults() {
        let settings = SHIPPED.split("[[rule]]").next().unwrap().replace("\n#", "\n");
        let settings = settings.lines().filter(|line| line.starts_with(char::is_alphabetic));
        let settings = settings.collect::<Vec<_>>();
        assert_eq!(settings.len(), 10);
        assert_eq!(Config::read(settings.join("\n").as_bytes()).unwrap(), Config::default());
        assert_eq!(Config::read(SHIPPED.as_bytes()).unwrap(), Config::default());
    }

    #[test]
    fn rules_select_by_cgroup_unit_command_and_user() {
        for (rule, selects) in [
            ("cgroup = '/system.slice'", true),
            ("cgroup = 'system.slice/d*/'", true),
            ("cgroup = '/system'", false),
            ("unit = 'db@*'", true),
            ("unit = 'db@1'", true),
            ("unit = 'db'", false),
            ("command = 'post*'", true),
            ("command = '/usr/*/postgres'", true),
            ("command = 'usr*'", false),
            ("command = 'postgres'\nuid = 8", false),
        ] {
            let found = mode(rule, "/system.slice/db@1.service", "/usr/bin/postgres");
            assert_eq!(found == Mode::Tune, selects, "{rule}");
        }
    }

    #[test]
    fn a_fault_is_given_with_its_line() {
        for bad in ["budget = 'much'", "budgte = '1G'", "services = 0", "listen = 'x'", "others"] {
            let text = format!("\u{feff}# é\r\n\r\ninterval = '1s'\r\n{bad}\r\n");
            assert_eq!(fault(text.as_bytes()).unwrap().0, 4, "{bad}");
        }
        assert_eq!(fault(b"[[rule]]\nuid = 1\n[[rule]]\nmode = 'x'").unwrap().0, 4);
    }

    #[test]
    fn a_common_mistake_gets_its_own_fix() {
        for (text, line, words) in [
            ("\n[[rule]]\nmode = 'tune'", 2, "names no unit"),
            ("[[rule]]\nuid = 1\n[[rule]]\ncommand = 'java -jar x'", 3, "without arguments"),
            ("[rule]\nuid = 1", 1, "[[rule]]"),
            ("[[rule]]\nuid = 1\nothers = 'tune'", 3, "general settings first"),
            ("Interval = 5", 1, "interval = \"5s\""),
            ("huge_budget = '16'", 1, "in bytes"),
            ("[[rule]]\nuid = 1\ncode_threshold = 33", 3, "from 1 to 32, or off"),
        ] {
            let found = fault(text.as_bytes()).unwrap();
            assert!(found.0 == line && found.1.contains(words), "{found:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn a_damaged_file_is_read_or_refused_at_one_of_its_lines(at in 0..SHIPPED.len(), byte: u8) {
            let mut bytes = SHIPPED.replace("\n#", "\n").replace("\n ", "\n#").into_bytes();
            let at = at % bytes.len();
            bytes[at] = byte;
            let lines = bytes.split(|&byte| byte == b'\n').count();
            prop_assert!(fault(&bytes).is_none_or(|(line, _)| line <= lines as u64));
        }
    }
}
