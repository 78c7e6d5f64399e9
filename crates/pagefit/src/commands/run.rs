//! `pagefit run`

use crate::files::{self, Destination};
use crate::tuner::{Family, Goal, Summary, Tuner, root};
use crate::{cli, output};
use anyhow::Result;
use pagefit_core::code::Threshold;
use pagefit_linux::coalesce::{self, Coalescing};
use pagefit_linux::launch::{self, Options, Verdict};
use std::path::Path;

pub fn run(options: cli::Run) -> Result<()> {
    let plan = options.plan.as_deref().map(files::load_plan).transpose()?;
    let inputs = options.command.iter().map(Path::new).chain(options.plan.as_deref());
    let destination = options
        .summary
        .as_deref()
        .map(|path| Destination::new(path)?.spares(inputs))
        .transpose()?;
    let goal = if options.everywhere {
        Goal::Everywhere
    } else {
        super::goal(options.budgets, options.code, plan)
    };

    let coalescing =
        !options.everywhere && Coalescing::read(root()).is_some_and(Coalescing::request);
    if matches!(goal, Goal::Fit { code_threshold, .. } if code_threshold != Some(Threshold::OFF)) {
        coalesce::request_alignment(root());
    }
    let keep: &[i32] = if options.quiet { &[] } else { &[2] };
    let launching = Options { verdict: Verdict::Program, keep, helpers: true, ..Options::WATCHED };
    let job =
        launch::start(&options.command, launching).unwrap_or_else(|error| super::exit_for(&error));
    let mut tuner =
        Tuner::new(goal, Family::Launched(job.into())).with_pauses(options.pauses.pause_threads);
    let status = tuner.follow();
    let summary = Summary::new(tuner.finish(), status, coalescing);
    if options.json {
        output::note(output::json(&summary)?.trim_end());
    } else if !options.quiet {
        output::note(&summary.to_string());
    }
    destination.map_or(Ok(()), |destination| destination.save_json(&summary))
}
