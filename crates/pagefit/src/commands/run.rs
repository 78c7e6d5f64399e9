//! `pagefit run`

use crate::files::{self, Destination};
use crate::summary::Summary;
use crate::{cli, output};
use anyhow::Result;
use pagefit_engine::{EarlierRun, Goal, Report, Start};
use pagefit_linux::coalesce::{self, Coalescing};
use pagefit_linux::launch::{self, Options, Verdict};
use pagefit_linux::root;
use pagefit_linux::signals::Status;
use pagefit_runtime::{History, Runtime, Service, Tree, calibration};
use pagefit_sample::sampler::Source;
use pagefit_types::Bytes;
use std::path::Path;

pub fn run(options: cli::Run, is_logging: bool) -> Result<()> {
    let plan = options.plan.as_deref().map(files::load_plan).transpose()?;
    let inputs = options.command.iter().map(Path::new).chain(options.plan.as_deref());
    super::check_trace(
        options.tracing.trace.as_deref(),
        inputs.clone().chain(options.summary.as_deref()),
    )?;
    let destination = options
        .summary
        .as_deref()
        .map(|path| Destination::new(path)?.spares(inputs))
        .transpose()?;
    let mut settings =
        super::settings(Goal::Tune, Start::Launched, options.budgets, options.code, plan.clone());

    settings.limits.splits_vms = options.overrides.split_vm_memory;

    let coalescing = Coalescing::read(root()).is_some_and(Coalescing::request);
    if settings.code.is_some() {
        coalesce::request_alignment(root());
    }
    let keep: &[i32] = if options.quiet && !is_logging { &[] } else { &[2] };
    let launching = Options { verdict: Verdict::Program, keep, helpers: true, ..Options::WATCHED };
    let job =
        launch::start(&options.command, launching).unwrap_or_else(|error| super::exit_for(&error));
    // The program is running by now, so nothing may keep the tuner from following it.
    let trace = super::open_trace(options.tracing.trace.as_deref())
        .inspect_err(|error| tracing::warn!("{error}"));
    let calibration = calibration::cached().unwrap_or_default();
    let mut runtime = Runtime::new(calibration, options.overrides.consent(options.pauses));
    runtime.trace(trace.ok().flatten());
    runtime.publish_as("run");
    let history = (!options.no_history).then(|| History::of(&options.command)).flatten();
    settings.earlier = history.as_ref().and_then(History::load);
    let has_gained = settings.earlier.is_some_and(|run| run.gain > 0.0);
    // Such a program is known to be large, and the probes are quickest before it is busy.
    if plan.is_some() || has_gained {
        runtime.capabilities();
    }
    let id =
        runtime.add(Service::new(Tree::Launched(job.into()), Some(Source::Auto), None), settings);
    let status = runtime.follow(id);
    let findings = runtime.finish(id);
    // A run that a signal has cut short says little about the next.
    let was_killed = matches!(status, Some(Status::Killed(_)));
    let has_recalled = findings.report.has_recalled
        && findings.report.processes.iter().any(|p| p.collapsed > Bytes::ZERO);
    if let Some(history) = history.filter(|_| !was_killed && !findings.report.processes.is_empty())
    {
        let Report { gain, filled, .. } = findings.report;
        history.save(EarlierRun { length: findings.elapsed, gain, filled });
    }
    let mut summary = Summary::new(findings, plan.as_ref(), status, coalescing);
    let note = "this command's last run also decided which memory was worth huge pages; --no-history turns that off";
    summary.notes.extend(has_recalled.then(|| note.into()));
    if options.json {
        output::note(output::json(&summary)?.trim_end());
    } else if !options.quiet {
        output::note(&summary.to_string());
    }
    destination.map_or(Ok(()), |destination| destination.save_json(&summary))
}
