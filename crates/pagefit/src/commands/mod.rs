//! One module for each command.

pub mod apply;
pub mod bench;
pub mod doctor;
pub mod plan;
pub mod record;
pub mod run;
pub mod show;

use crate::output::failure;
use anyhow::Result;
use pagefit_linux::process::Folder;
use pagefit_linux::{Pid, Process};
use std::io::ErrorKind;

fn check_proc() -> Result<()> {
    pagefit_linux::process::check_namespace(crate::tuner::root())
        .map_err(|error| failure(error, "mount -t proc proc /proc"))
}

/// Opens a process that the user named.
fn open(pid: Pid) -> Result<Process> {
    check_proc()?;
    Folder::open(crate::tuner::root(), pid).and_then(Process::open).map_err(|error| {
        match error.kind() {
            ErrorKind::PermissionDenied => failure(
                format!("cannot read process {pid}: it is another user's, setuid or undumpable"),
                "run pagefit as its owner, or with sudo",
            ),
            _ => failure(
                format!("there is no running program with pid {pid}"),
                "find its pid with ps or pgrep",
            ),
        }
    })
}
