//! The daemon's settings, and what they say about one service.

use crate::identity::Identity;
use crate::rules::{Mode, Named, Rule, Treatment};
use crate::values::{address, budget, duration, interval, pressure, services, stall_limit};
use pagefit_engine::full_name;
use pagefit_linux::process::{self, ProcDir};
use pagefit_linux::{Pid, root};
use pagefit_types::{Budget, Bytes, Percent, text};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::fmt::Display;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::net::SocketAddr;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::time::Duration;
use toml::Spanned;

pub const DEFAULT_PATH: &str = "/etc/pagefit/daemon.toml";
/// Every setting, with its meaning and its default.
pub const SHIPPED: &str = include_str!("defaults.toml");
const MAX_SIZE: Bytes = Bytes::kib(256);
const UNREADABLE: &str = "name a file that you may read";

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

/// For a line that was refused, by what the shipped file says of its key.
fn fix_for(line: &str, cause: &str) -> String {
    let key = line.split('=').next().unwrap_or("").trim().to_ascii_lowercase();
    let mut shown = SHIPPED.lines().filter_map(|line| line.strip_prefix('#'));
    match shown.find(|shown| shown.split(" = ").next() == Some(&key)) {
        _ if key.contains("rule") => "begin each rule with the line [[rule]]".into(),
        Some(_) if cause.starts_with(&format!("unknown field `{key}`")) => {
            "put the general settings first, and a rule's keys below its [[rule]]".into()
        }
        Some(example) if cause.starts_with("duplicate") => {
            format!("give it once, as in: {example}")
        }
        Some(example) => format!("give it one value, as in: {example}"),
        None => "mend that line, or put # before it".into(),
    }
}

fn refusal(path: Option<&Path>, cause: impl Display, fix: &str) -> crate::Error {
    let (path, cause) =
        (path.unwrap_or(Path::new(DEFAULT_PATH)).into(), text::shorten(&cause.to_string(), 2000));
    crate::Error::Settings { path, cause, fix: fix.into() }
}

/// The live processes that one rule selects, and no earlier one does.
#[derive(Serialize, JsonSchema)]
pub struct Selection {
    /// Where the rule begins in the file.
    pub line: u64,
    /// The live processes that it selects, and no earlier rule does.
    pub processes: Vec<Selected>,
}

#[derive(Serialize, JsonSchema)]
pub struct Selected {
    pub pid: Pid,
    pub name: String,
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
        let mut config: Self = text::from_toml(&text).map_err(|error| {
            let fix = match &error {
                text::Error::Line { line, cause } => {
                    fix_for(text.lines().nth(*line as usize - 1).unwrap_or(""), cause)
                }
                _ => UNREADABLE.into(),
            };
            (error, fix)
        })?;
        for rule in &mut config.rules {
            let line = text::line_at(&text, rule.span().start);
            rule.get_mut().line = line;
            if let Some(cause) = rule.get_ref().fault() {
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

    fn first_rule(&self, who: &Identity, process: &impl Named) -> Option<usize> {
        self.rules.iter().position(|rule| rule.get_ref().selects(who, process))
    }

    /// None for a kernel thread, or a process that has ended or is closed to the daemon.
    pub(crate) fn identify(&self, process: &ProcDir) -> Option<Identity> {
        let who = Identity::of(process)?;
        Some(Identity { rule: self.first_rule(&who, &(&who, process)), ..who })
    }

    /// Whether a process is of this service, under the same rule.
    pub(crate) fn is_of(&self, who: &Identity, process: &ProcDir) -> bool {
        who.is_of(process) && self.first_rule(who, &(who, process)) == who.rule
    }

    pub(crate) fn rule(&self, who: &Identity) -> Option<&Rule> {
        self.rules.get(who.rule?).map(Spanned::get_ref)
    }

    /// What each rule selects at present, and whether any process is closed to this user.
    pub fn selections(&self) -> (Vec<Selection>, bool) {
        let empty =
            |rule: &Spanned<Rule>| Selection { line: rule.get_ref().line, processes: Vec::new() };
        let (mut all, mut any_closed) = (Vec::from_iter(self.rules.iter().map(empty)), false);
        for dir in
            process::everyone(root()).filter(|dir| dir.pid != Pid::this() && !self.rules.is_empty())
        {
            let Some((who, stat)) = self.identify(&dir).zip(dir.stat()) else {
                any_closed |= dir.anonymous().is_ok_and(|size| size > Bytes::ZERO);
                continue;
            };
            if let Some(rule) = who.rule {
                all[rule].processes.push(Selected {
                    pid: dir.pid,
                    name: full_name(&stat.name, &who.program).into(),
                });
            }
        }
        (all, any_closed)
    }

    /// Its rule decides, and else its pod's own wish.
    pub(crate) fn treatment(&self, who: &Identity, wish: Option<Treatment>) -> Treatment {
        let ruled = self.rule(who).map(Rule::treatment);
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
        let who = Identity { users: (0, 0), cgroup, program, file: (0, 0), rule: None };
        let config = Config::read(format!("others = 'ignore'\n[[rule]]\n{rules}").as_bytes());
        let config = config.unwrap();
        config.treatment(&Identity { rule: config.first_rule(&who, &Postmaster), ..who }, None).mode
    }

    struct Postmaster;

    impl Named for Postmaster {
        fn has_name(&self, matches: impl Fn(&str) -> bool) -> bool {
            matches("postmaster")
        }

        fn has_arguments(&self, matches: impl Fn(&str) -> bool) -> bool {
            matches("postgres -D /data/main -p 5432")
        }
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
    fn rules_select_by_cgroup_unit_command_arguments_and_user() {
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
            ("command = 'postmaster'", true),
            ("args = '-D */main'", true),
            ("args = '/data/other'", false),
            ("user = 'root'", true),
            ("user = 'daemon'", false),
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
            ("[[rule]]\nuser = 'no one'", 2, "no such user"),
            ("[[rule]]\nuid = 1\nmetric = 'http://a'", 1, "needs both"),
            ("[[rule]]\nuid = 1\nmetric = 'a:1'\ncounter = 'b'", 1, "http://"),
            ("[[rule]]\nuid = 1\nmetric = 'http://a'\ncounter = 'a{'", 1, "labels in braces"),
            ("[[rule]]\nuid = 1\nstall_limit = '1s'", 3, "250ms"),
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
