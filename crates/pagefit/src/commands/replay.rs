//! `pagefit replay`

use crate::cli;
use crate::output::{self, failure};
use anyhow::Result;
use pagefit_engine::{Action, Request};
use pagefit_runtime::trace::{self, Error};
use std::fs::File;

pub fn replay(options: cli::Replay) -> Result<()> {
    let (mut actions, mut changes, mut printed) = (0, 0, Ok(()));
    let replayed = File::open(&options.trace).map_err(Error::Read).and_then(|file| {
        trace::replay(&file, |now, action| {
            actions += 1;
            if let Action::Request { request: Request::Change { changes: batch, .. }, .. } = action
            {
                changes += usize::from(!batch.is_empty());
            }
            if options.actions && printed.is_ok() {
                printed = output::json(&(now.as_secs_f64(), action))
                    .and_then(|line| output::print(&line));
            }
        })
    });
    let events = replayed.map_err(|error| {
        failure(format!("cannot replay {}: {error}", options.trace.display()), error.fix())
    })?;
    let result = format!(
        "{events} events gave the same {actions} actions as before; {changes} of them are batches of changes"
    );
    if options.actions {
        printed.map(|()| output::note(&result))
    } else {
        output::print(&(result + "\n"))
    }
}
