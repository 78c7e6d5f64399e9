//! `pagefit daemon`

use crate::cli;
use crate::output::{self, VERSION, failure, note};
use anyhow::Result;
use pagefit_daemon::config::{Config, DEFAULT_PATH, Selection};
use pagefit_daemon::{Daemon, PRESSURE, pods::Pods};
use pagefit_linux::signals::{self, SignalSet};
use pagefit_linux::{Capabilities, cgroup, remote};
use pagefit_runtime::Runtime;
use pagefit_types::Budget;
use schemars::JsonSchema;
use sd_notify::NotifyState;
use serde::Serialize;
use std::path::Path;
use std::time::{Duration, Instant};

/// How often systemd is told that the loop still runs.
const ASSURE: Duration = Duration::from_secs(10);

/// `--check` names this many processes of each rule. Its JSON has them all.
const LISTED: usize = 8;

/// One unit and one DaemonSet must run on every kind of machine, so these are no failures.
fn warn_of_limits(able: &Capabilities) {
    let warn = |cause: &str, fix: &str| note(&format!("warning: {}", failure(cause, fix)));
    if let Some((cause, fix)) = able.obstacle() {
        warn(&format!("nothing can be tuned: {cause}"), fix);
    }
    if !able.perf {
        let fix = match able.perf_event_paranoid {
            Some(3..) => "give it CAP_SYS_ADMIN, or: sudo sysctl kernel.perf_event_paranoid=2",
            _ => "allow perf_event_open in its seccomp profile, and see pagefit doctor",
        };
        warn("nothing can be sampled: perf events are denied, so only saved plans are used", fix);
    }
    if !able.acts_from_outside() {
        warn("it can only observe: changing another process needs CAP_SYS_NICE", "use sudo");
    }
    if cgroup::pressure(Path::new(PRESSURE)).is_none() {
        warn("this kernel does not report memory pressure", "boot it with psi=1");
    }
}

/// What a rule selects. One that selects nothing gets a warning instead.
fn list(Selection { line, processes }: &Selection, any_closed: bool) -> Option<String> {
    if processes.is_empty() {
        let fix = match any_closed {
            true => "check with sudo, since some processes are closed to you",
            false => {
                "if its service runs, compare the rule with pagefit top, ps -ef and readlink /proc/PID/exe; an earlier rule may also select it"
            }
        };
        note(&format!(
            "warning: {}",
            failure(format!("the rule at line {line} selects no running process"), fix)
        ));
        return None;
    }
    let mut names = Vec::from_iter(
        processes
            .iter()
            .take(LISTED)
            .map(|own| format!("{} ({})", output::text(&own.name), own.pid)),
    );
    names.extend(
        (processes.len() > LISTED).then(|| format!("and {} more", processes.len() - LISTED)),
    );
    Some(format!("the rule at line {line} selects {}\n", names.join(", ")))
}

#[derive(Serialize, JsonSchema)]
pub struct Checked {
    version: u32,
    /// Null where there is no file of settings.
    file: Option<String>,
    rules: usize,
    budget: Budget,
    huge_budget: Budget,
    /// One for each rule.
    selected: Vec<Selection>,
}

pub fn daemon(options: cli::Daemon) -> Result<()> {
    let with_flags = |config: Config| Config {
        observe_only: config.observe_only || options.observe_only,
        ..config
    };
    let config = with_flags(Config::load(options.config.as_deref())?);
    let usual = Some(Path::new(DEFAULT_PATH)).filter(|path| path.exists());
    let file = options.config.as_deref().or(usual).map(|path| path.display().to_string());
    let (rules, budget, huge_budget) = (config.rules.len(), config.budget, config.huge_budget);
    let shown = |budget| match budget {
        Budget::Fixed(size) => size.to_string(),
        Budget::Share(share) => share.to_string(),
    };
    let summary = format!(
        "{}: budget {}, huge_budget {}, rules {rules}{}",
        file.as_deref().unwrap_or("no file of settings, so the defaults"),
        shown(budget),
        shown(huge_budget),
        if config.observe_only { ", observe only" } else { "" }
    );
    if options.check {
        let (selected, any_closed) = config.selections();
        let lists: String =
            selected.iter().filter_map(|selection| list(selection, any_closed)).collect();
        let answer = Checked { version: VERSION, file, rules, budget, huge_budget, selected };
        let valid = format!("valid: {}\n{lists}", output::text(&summary));
        return output::print(&if options.json { output::json(&answer)? } else { valid });
    }
    super::check_trace(options.tracing.trace.as_deref(), file.as_deref().map(Path::new))?;
    note(&summary);
    super::check_proc()?;
    // The threads inherit these.
    let requests = SignalSet::of(&[libc::SIGINT, libc::SIGTERM, libc::SIGHUP]);
    requests.block();
    remote::prepare();
    // Neither a log that nobody reads nor a limit on files' size is a reason to end.
    for signal in [libc::SIGPIPE, libc::SIGXFSZ] {
        signals::set_ignored(signal, true);
    }
    // The daemon measures the gain in each service, and so needs no calibration.
    let mut runtime = Runtime::new(Default::default(), Default::default());
    warn_of_limits(runtime.capabilities());
    runtime.trace(super::open_trace(options.tracing.trace.as_deref())?);
    let pods = options.node.as_deref().map(|node| Pods::follow(node, &options.service_account));
    let mut daemon = Daemon::new(config, &options.state, pods.transpose()?, runtime)?;
    _ = sd_notify::notify(&[NotifyState::Ready]);
    let mut assured = Instant::now();
    loop {
        match requests.take(daemon.step()).map(|signal| signal.number) {
            Some(libc::SIGHUP) => {
                daemon.reload(Config::load_again(options.config.as_deref()).map(with_flags));
            }
            Some(_) => {
                daemon.stop();
                return Ok(());
            }
            None if assured.elapsed() >= ASSURE => {
                _ = sd_notify::notify(&[NotifyState::Watchdog]);
                assured = Instant::now();
            }
            None => {}
        }
    }
}
