//! `pagefit record`

use crate::cli;
use crate::files::Destination;
use crate::output::{self, VERSION, failure};
use crate::tuner::{Family, Findings, Goal, Outcome, Tuner, root};
use anyhow::Result;
use pagefit_core::planner::Request;
use pagefit_core::profile::Profile;
use pagefit_core::verdict::{self, Verdict};
use pagefit_linux::launch::{self, Options};
use pagefit_linux::pmu::Unit;
use pagefit_linux::signals::{self, Status};
use pagefit_linux::{Capabilities, Pid, faults, remote};
use pagefit_sample::sampler::{Refusal, Source};
use serde::Serialize;
use std::time::Duration;

#[derive(Serialize)]
pub struct Answer<'a> {
    pub version: u32,
    #[serde(flatten)]
    pub verdict: &'a Verdict,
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
fn profile(findings: Findings, source: Source) -> Result<Profile> {
    source.check(&findings.capabilities).map_err(refused)?;
    if let Some(warning) = findings.outcomes.iter().find_map(Outcome::warning) {
        output::note(&format!("warning: {warning}"));
    }
    let unsampled = findings.outcomes.iter().all(|outcome| outcome.samples == 0);
    match findings.outcomes.iter().find_map(|outcome| outcome.obstacle.clone()) {
        Some(cause) if unsampled => Err(refused((cause, "see pagefit doctor, or use sudo"))),
        _ => Ok(findings.into_profile(source)),
    }
}

/// Records a running process and its descendants.
pub fn watch(
    pid: Pid,
    source: Source,
    duration: Option<Duration>,
    pauses: cli::Pauses,
) -> Result<Profile> {
    remote::prepare();
    let mut tuner = Tuner::new(Goal::Record(source), Family::Of(super::open(pid)?.folder))
        .with_pauses(pauses.pause_threads);
    source.check(tuner.capabilities()).map_err(refused)?;
    if duration.is_none() {
        output::note(&format!("recording process {pid} until it ends; Ctrl-C stops and saves"));
    }
    tuner.watch(duration, |_| {});
    profile(tuner.finish(), source)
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
    let capabilities = Capabilities::probe(root()).with_pauses(pauses);
    source.check(&capabilities).map_err(refused)?;
    signals::set_ignored(libc::SIGCHLD, ignored);
    if source == Source::Access {
        output::note(
            "warning: this clears the access bits of up to 10,000 pages a second. The kernel keeps a copy for reclaim, but other users of idle page tracking lose them",
        );
    }
    let mut profile = if let Some(pid) = options.pid {
        watch(pid, source, options.duration, options.pauses)?
    } else {
        let launching = Options { diverts_output: options.output.json, ..Options::WATCHED };
        let job = launch::start(&options.command, launching)?;
        let mut tuner =
            Tuner::new(Goal::Record(source), Family::Launched(job.into())).with_pauses(pauses);
        let failed = tuner.follow().map(Status::code).filter(|&code| code != 0);
        let findings = tuner.finish();
        let taken: u64 = findings.outcomes.iter().map(|outcome| outcome.minor_faults).sum();
        let mut profile = profile(findings, source)?;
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
    if options.output.json {
        return output::print(&output::json(&Answer { version: VERSION, verdict: &verdict })?);
    }
    let path = output::text(&options.path.to_string_lossy());
    let mut report = sentence(&verdict);
    let samples = profile.basis.plural();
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
        report += &format!("next: pagefit report PROFILE -o FILE.html shows them; {then}\n");
    }
    output::print(&report)
}
