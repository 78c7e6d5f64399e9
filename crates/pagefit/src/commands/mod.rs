//! One module for each command.

pub mod align;
pub mod apply;
pub mod attach;
pub mod bench;
pub mod daemon;
pub mod doctor;
pub mod export;
pub mod plan;
pub mod record;
pub mod report;
pub mod run;
pub mod show;
pub mod sim;
pub mod snapshot;
pub mod top;
pub mod undo;

use crate::cli::{Budgets, Code};
use crate::output::{self, failure};
use crate::tuner::Goal;
use anyhow::Result;
use pagefit_core::Budget;
use pagefit_core::code::Threshold;
use pagefit_core::plan::Plan;
use pagefit_linux::launch::LaunchError;
use pagefit_linux::process::Folder;
use pagefit_linux::{Pid, Process};
use std::io::ErrorKind;

fn check_proc() -> Result<()> {
    pagefit_linux::process::check_namespace(crate::tuner::root())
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
    let folder = Folder::open(crate::tuner::root(), pid);
    if let Some(leader) = folder.as_ref().ok().and_then(Folder::leader).filter(|&own| own != pid) {
        let cause = format!("{pid} is a thread of process {leader}");
        return Err(failure(cause, format!("give the process's pid, {leader}")));
    }
    folder.and_then(Process::open).map_err(|error| match error.kind() {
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
fn goal(Budgets { budget, huge_budget }: Budgets, code: Code, plan: Option<Plan>) -> Goal {
    Goal::Fit {
        code_threshold: code
            .code_threshold
            .or(plan.as_ref().and_then(|p| {
                Some(p.code.as_ref().filter(|code| !code.regions.is_empty())?.threshold)
            }))
            .or(Some(Threshold::OFF)),
        budget: budget.or(plan.as_ref().and_then(|p| p.budget)).unwrap_or(Budget::DEFAULT),
        huge_budget: huge_budget.or(plan.as_ref().and_then(|p| p.huge_budget)),
        plan: plan.map(Box::new),
    }
}
