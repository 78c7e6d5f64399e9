//! `pagefit attach --undo`

use super::selection::Selection;
use crate::cli;
use crate::output::{self, VERSION, failure};
use anyhow::Result;
use pagefit_linux::remote::RemoteError;
use pagefit_linux::{Capabilities, remote, root};
use pagefit_runtime::journal::Journals;
use pagefit_runtime::undo::{Undo, Undone};
use pagefit_types::Bytes;
use schemars::JsonSchema;
use serde::Serialize;

#[derive(Serialize, JsonSchema)]
pub struct Report {
    version: u32,
    #[serde(flatten)]
    undone: Undone,
}

pub fn describe(report: &Undone, capabilities: &Capabilities) -> String {
    let if_split = |holds: bool| if holds { report.split } else { Bytes::ZERO };
    let lines = [
        (report.unhinted, "has lost its size hints"),
        (report.gone, "was in small pages again already, or has been freed or moved"),
        (
            report.forked,
            "stays huge while a forked process shares it; undo again when that has ended",
        ),
        (report.wanted, "stays huge: the program itself has asked for huge pages there"),
        (report.pinned, "stays huge: it is locked in memory, or pinned by a device"),
        (
            report.shared,
            "of shared memory and files was made huge, and stays so while it is in memory: pagefit cannot split it",
        ),
        (
            report.readvised,
            "of mappings got the opposite of pagefit's advice: the kernel cannot remove advice",
        ),
        (
            if_split(!capabilities.split_frees),
            "keeps the memory that was added to it: only Linux 6.12 and later free that",
        ),
        (
            if_split(capabilities.thp.is_always()),
            "may be made huge again by the kernel itself: huge pages are set to always",
        ),
    ];
    let listed = lines.iter().filter(|line| line.0 > Bytes::ZERO);
    listed.map(|(size, why)| format!("  {size} {why}\n")).collect()
}

pub fn undo(options: cli::Attach) -> Result<()> {
    remote::prepare();
    let (selection, journals) = (Selection::of(&options)?, Journals::open()?);
    let (Selection { top, name, argument, .. }, pid) = (&selection, selection.top.pid());
    let capabilities = Capabilities::probe(root()).with(options.pauses.consent());
    let (mut undo, mut found, mut other) =
        (Undo::new(&capabilities, options.stall_limit), false, None);
    // The named process stays locked, so that no attach begins meanwhile.
    let lock = journals.take_or_explain(&top.dir)?;
    for mut process in selection.processes() {
        let member = process.pid();
        other = other.or_else(|| journals.other_user(&process.dir));
        let has_own =
            member != pid && journals.path(&process.dir).is_some_and(|path| path.exists());
        let own = has_own.then(|| journals.take_or_explain(&process.dir)).transpose()?;
        let Some(journal) =
            own.as_ref().or((member == pid).then_some(&lock)).filter(|j| !j.entries().is_empty())
        else {
            continue;
        };
        if !std::mem::replace(&mut found, true) && !options.output.json {
            output::note(&format!(
                "undoing {name} at the pace of --stall-limit; if this is cut short, run it again"
            ));
        }
        super::attach::check_access(&process, &capabilities)?;
        let failed = undo.take_back(&mut process, journal).err();
        if let Some(error) = failed.filter(|_| !process.dir.has_ended()) {
            let fix = match error {
                RemoteError::NoHelper => "undo again with --pause-threads; your journal is kept",
                _ => "undo again while it is at work; your journal is kept",
            };
            return Err(failure(format!("cannot change process {member}: {error}"), fix));
        }
    }
    let report = undo.undone;
    if options.output.json {
        output::print(&output::json(&Report { version: VERSION, undone: report })?)?;
    } else if found {
        let rest = describe(&report, &capabilities);
        output::print(&format!("{name}: {} is back in small pages\n{rest}", report.split))?;
    } else if other.is_none() {
        output::print(&format!(
            "{name}: nothing to undo: your journals in {} hold no huge pages that attach or apply made in it\n",
            output::text(&journals.folder().to_string_lossy())
        ))?;
    }
    match other {
        Some(user) => Err(failure(
            format!("what user {user} did to {name} is not undone"),
            format!("sudo -u '#{user}' pagefit attach {argument} --undo"),
        )),
        None => Ok(()),
    }
}
