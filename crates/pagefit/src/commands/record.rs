//! `pagefit record`

use crate::allocations::{self, Row};
use crate::cli;
use crate::files::Destination;
use crate::output::{self, VERSION, failure};
use crate::summary;
use anyhow::Result;
use pagefit_engine::verdict::{self, Verdict};
use pagefit_engine::{Goal, Limits, ServiceId, Settings, Start};
use pagefit_import::perf_data::stacks::{Collector, Touches};
use pagefit_linux::launch::{self, Options};
use pagefit_linux::pmu::Unit;
use pagefit_linux::signals::{self, Status};
use pagefit_linux::{Capabilities, Consent, faults, remote, root};
use pagefit_planner::Request;
use pagefit_runtime::{Findings, Runtime, Service, Tree, calibration};
use pagefit_sample::sampler::{Refusal, Source};
use pagefit_types::profile::Profile;
use schemars::JsonSchema;
use serde::Serialize;
use std::time::Duration;

#[derive(Serialize, JsonSchema)]
pub struct Answer<'a> {
    pub version: u32,
    #[serde(flatten)]
    pub verdict: &'a Verdict,
    /// An estimate of its waste. Only `attach --dry-run` gives it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wasted: Option<pagefit_types::Bytes>,
    pub allocations: &'a [Row],
}

/// The verdict in a sentence, with its fix.
pub fn sentence(verdict: &Verdict) -> String {
    let fix = verdict.fix.map(|fix| format!("  fix: {fix}\n")).unwrap_or_default();
    format!("{}: {}.\n{fix}", verdict.headline(), verdict.reason)
}

fn refused((cause, fix): Refusal) -> anyhow::Error {
    failure(format!("cannot sample the program: {cause}"), fix)
}

/// The profile, unless nothing could be sampled.
fn profile(findings: Findings, source: Source, touches: Option<Touches>) -> Result<Profile> {
    source.check(&findings.capabilities).map_err(refused)?;
    if let Some(warning) = findings.report.processes.iter().find_map(summary::warning) {
        output::note(&format!("warning: {warning}"));
    }
    let unsampled = findings.report.processes.iter().all(|outcome| outcome.samples == 0);
    match findings.report.processes.iter().find_map(|outcome| outcome.obstacle.clone()) {
        Some(cause) if unsampled => Err(refused((cause, "see pagefit doctor, or use sudo"))),
        _ => Ok(calibrated(findings, source, touches)),
    }
}

/// Sets the engine to record these processes.
pub fn begin(tree: Tree, source: Source, may_pause: bool) -> (Runtime, ServiceId) {
    let start = if matches!(tree, Tree::Launched(_)) { Start::Launched } else { Start::Running };
    let mut runtime =
        Runtime::new(Default::default(), Consent { pauses: may_pause, ..Consent::default() });
    let id = runtime.add(
        Service::new(tree, Some(source), None),
        Settings::new(Goal::Record, start, Limits::default()),
    );
    (runtime, id)
}

/// The machine is calibrated afterwards, so that this takes no memory or time from the program.
pub fn calibrated(findings: Findings, source: Source, touches: Option<Touches>) -> Profile {
    let has_samples = findings.report.processes.iter().any(|process| process.samples > 0);
    let capabilities = findings.capabilities.clone();
    let progress = output::working("naming the samples");
    let profile = findings.into_profile(source, touches);
    drop(progress);
    Profile {
        calibration: has_samples.then(|| calibration::cached_or_measured(&capabilities)).flatten(),
        ..profile
    }
}

/// Records running processes.
pub fn watch(
    tree: Tree,
    source: Source,
    duration: Option<Duration>,
    pauses: cli::Pauses,
) -> Result<Profile> {
    remote::prepare();
    let (mut runtime, id) = begin(tree, source, pauses.pause_threads);
    source.check(runtime.capabilities()).map_err(refused)?;
    if duration.is_none() {
        output::note("recording until the process ends; Ctrl-C stops and saves");
    }
    runtime.watch(id, duration, |_| {});
    profile(runtime.finish(id), source, None)
}

pub fn record(options: cli::Record) -> Result<()> {
    let source = match options.source {
        cli::Source::Auto => Source::Auto,
        cli::Source::Spe => Source::Hardware(Unit::Spe),
        cli::Source::Pebs => Source::Hardware(Unit::Pebs),
        cli::Source::Ibs => Source::Hardware(Unit::Ibs),
        cli::Source::Timer => Source::Timer,
        cli::Source::Access => Source::Access,
    };
    let destination = Destination::new(&options.path)?
        .spares(options.command.iter().map(std::path::Path::new))?;
    super::check_proc()?;
    let pauses = options.pauses.pause_threads;
    // The probes need SIGCHLD, and the command must still get the signal state that pagefit got.
    let ignored = signals::set_ignored(libc::SIGCHLD, false);
    let capabilities = Capabilities::probe(root()).with(Consent { pauses, ..Consent::default() });
    source.check(&capabilities).map_err(refused)?;
    signals::set_ignored(libc::SIGCHLD, ignored);
    if source == Source::Access {
        output::note(
            "warning: this clears the access bits of up to 10,000 pages a second. The kernel keeps a copy for reclaim, but other users of idle page tracking lose them",
        );
    }
    let mut profile = if let Some(pid) = options.pid {
        watch(Tree::Below(super::open(pid)?.dir), source, options.duration, options.pauses)?
    } else {
        let launching = Options {
            diverts_output: options.output.json,
            samples_faults: capabilities.perf,
            ..Options::WATCHED
        };
        let mut job = launch::start(&options.command, launching)?;
        let collector = job.first_touches.take().and_then(Collector::start);
        let (mut runtime, id) = begin(Tree::Launched(job.into()), source, pauses);
        let failed = runtime.follow(id).map(Status::code).filter(|&code| code != 0);
        let findings = runtime.finish(id);
        let taken: u64 = findings.report.processes.iter().map(|outcome| outcome.minor_faults).sum();
        let mut profile = profile(findings, source, collector.map(Collector::finish))?;
        if let Some(code) = failed {
            let ended = format!("the program ended with status {code}");
            if profile.regions.iter().all(|region| region.samples.is_empty()) {
                let cause = format!("{ended} before it could be sampled, so nothing was saved");
                return Err(failure(cause, "check that the command works without pagefit"));
            }
            output::note(&format!("warning: {ended}, so this may not be a whole run"));
        }
        let avoidable = taken.min(profile.filled_small() / profile.pages.base);
        profile.fault_seconds = Some(avoidable as f64 * faults::cost().as_secs_f64());
        profile
    };
    profile.command = options.command.iter().map(|a| a.to_string_lossy().into_owned()).collect();
    destination.save_json(&profile)?;
    let verdict = verdict::judge(&profile, &Request::for_tlb(pagefit_linux::cpu::tlb()));
    let rows = allocations::rows(&profile, Some(&verdict));
    if options.output.json {
        return output::print(&output::json(&Answer {
            version: VERSION,
            verdict: &verdict,
            wasted: None,
            allocations: &rows,
        })?);
    }
    let path = output::text(&options.path.to_string_lossy());
    let mut report = sentence(&verdict);
    if verdict.misses > 0 {
        report += &format!("\n{}\n", allocations::describe(&profile, &rows));
    }
    let samples = profile.noun();
    report +=
        &format!("{} {samples} in {:.1} s, saved in {path}\n", verdict.misses, verdict.seconds);
    if verdict.would_help {
        let then = match options.pid {
            Some(pid) => format!("{} tunes it", super::attach::command(pid, &capabilities)),
            None => "pagefit bench -- CMD measures the gain".into(),
        };
        let has_children = profile.regions.windows(2).any(|pair| pair[0].pid != pair[1].pid);
        if has_children && options.pid.is_none() && !capabilities.acts_from_outside() {
            report += "To reach the processes that a program starts, pagefit run needs sudo or --pause-threads.\n";
        }
        report += &format!("next: pagefit report PROFILE -o FILE.html draws them; {then}\n");
    }
    output::print(&report)
}
