//! One module for each command.

pub mod align;
pub mod apply;
pub mod attach;
pub mod bench;
pub mod daemon;
pub mod diff;
pub mod doctor;
pub mod export;
pub mod plan;
mod progress;
pub mod record;
pub mod replay;
pub mod report;
pub mod run;
mod selection;
pub mod show;
pub mod sim;
pub mod snapshot;
pub mod status;
pub mod top;
pub mod trial;
pub mod undo;

use crate::cli::{Budgets, Code};
use crate::files::Destination;
use crate::output::{self, failure};
use anyhow::Result;
use pagefit_engine::{Goal, LEAST_FOR_PREFAULT, Limits, Settings, Start};
use pagefit_linux::launch::LaunchError;
use pagefit_linux::process::ProcDir;
use pagefit_linux::{Pid, Process, root};
use pagefit_runtime::trace;
use pagefit_types::Budget;
use pagefit_types::code::Threshold;
use pagefit_types::plan::Plan;
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

fn check_proc() -> Result<()> {
    pagefit_linux::process::check_namespace(root())
        .map_err(|error| failure(error, "mount -t proc proc /proc"))
}

/// Ends with the status that `env` gives when it cannot run a program.
fn exit_for(error: &LaunchError) -> ! {
    output::note(&format!("error: {error}"));
    std::process::exit(error.code())
}

/// Opens a process that the user named.
fn open(pid: Pid) -> Result<Process> {
    check_proc()?;
    let dir = ProcDir::open(root(), pid);
    if let Some(leader) = dir.as_ref().ok().and_then(ProcDir::leader).filter(|&own| own != pid) {
        let cause = format!("{pid} is a thread of process {leader}");
        return Err(failure(cause, format!("give the process's pid, {leader}")));
    }
    dir.and_then(Process::open).map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => failure(
            format!("cannot read process {pid}: it is another user's, setuid or undumpable"),
            "run pagefit as its owner, or with sudo",
        ),
        _ => failure(
            format!("there is no running program with pid {pid}"),
            "find its pid with ps or pgrep",
        ),
    })
}

/// A flag overrides the budget or the threshold that a plan was made with.
fn settings(
    goal: Goal,
    start: Start,
    budgets: Budgets,
    code: Code,
    plan: Option<Plan>,
) -> Settings {
    let planned_code =
        plan.as_ref().and_then(|plan| plan.code.as_ref()).filter(|code| !code.regions.is_empty());
    let budget = budgets.budget.or(plan.as_ref().and_then(|p| p.budget));
    let limits = Limits {
        budget: budget.unwrap_or(Budget::DEFAULT),
        least_for_prefault: LEAST_FOR_PREFAULT * budget.is_none().into(),
        huge_budget: budgets.huge_budget.or(plan.as_ref().and_then(|p| p.huge_budget)),
        ..Limits::default()
    };
    let code = code
        .code_threshold
        .or(planned_code.map(|code| code.threshold))
        .filter(|&t| t < Threshold::OFF);
    Settings { code, plan, ..Settings::new(goal, start, limits) }
}

/// Fails now if a trace could not be saved there, or would replace one of `inputs`.
fn check_trace<'a>(path: Option<&Path>, inputs: impl IntoIterator<Item = &'a Path>) -> Result<()> {
    path.map_or(Ok(()), |path| Destination::new(path)?.spares(inputs).map(drop))
}

/// A trace holds addresses, which are for its owner alone.
fn open_trace(path: Option<&Path>) -> Result<Option<trace::Writer>> {
    let open = |path: &Path| {
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
        let unwritable = |error| {
            failure(
                format!("cannot write {}: {error}", path.display()),
                "name a file that you may write to",
            )
        };
        file.and_then(trace::Writer::new).map_err(unwritable)
    };
    path.map(open).transpose()
}
