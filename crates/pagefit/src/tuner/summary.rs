//! What was done to each process, and why the rest was not.

use super::{Findings, WORTH_WATCHING, root};
use crate::output::{VERSION, text};
use pagefit_core::policy::{Advice, Reason, Space};
use pagefit_core::profile::file_name;
use pagefit_core::{Bytes, Range};
use pagefit_linux::Pid;
use pagefit_linux::process::Folder;
use pagefit_linux::remote::RemoteError;
use pagefit_linux::signals::Status;
use serde::Serialize;
use std::collections::BTreeMap;
use std::fmt::{self, Display};

/// The text lists this many processes. The JSON has them all.
const LISTED: usize = 4;

/// Advice that stays on a mapping for as long as the mapping lives.
#[derive(Clone, Serialize)]
pub struct Sticky {
    range: Range,
    advice: &'static str,
}

#[derive(Clone, Serialize)]
pub struct Outcome {
    pub pid: Pid,
    pub program: String,
    /// As `ps` shows it, which differs where the program is a script or was reached by a link.
    pub name: String,
    /// The peak of its anonymous memory. The next three are from near that peak.
    pub resident: Bytes,
    pub huge: Bytes,
    pub added: Bytes,
    pub left_small: BTreeMap<Reason, Bytes>,
    /// Totals over its life.
    pub collapsed: Bytes,
    pub filled_ahead: Bytes,
    pub split: Bytes,
    pub sticky: Vec<Sticky>,
    pub planned_mappings: usize,
    pub sampler: Option<&'static str>,
    pub samples: u64,
    pub cpu_seconds: f64,
    /// Why it could not be tuned.
    pub obstacle: Option<String>,
    /// The last trouble that made pagefit back off.
    #[serde(skip)]
    pub held_back: Option<Reason>,
    /// Whether a change ever found no thread to make it.
    #[serde(skip)]
    pub unreachable: bool,
}

impl Outcome {
    pub fn new(folder: &Folder) -> Self {
        Self {
            pid: folder.pid,
            name: folder.stat().map(|stat| stat.name).unwrap_or_default(),
            program: folder.program().or_else(|| Some(folder.stat()?.name)).unwrap_or_default(),
            resident: Bytes::ZERO,
            huge: Bytes::ZERO,
            added: Bytes::ZERO,
            left_small: BTreeMap::new(),
            collapsed: Bytes::ZERO,
            filled_ahead: Bytes::ZERO,
            split: Bytes::ZERO,
            sticky: Vec::new(),
            planned_mappings: 0,
            sampler: None,
            samples: 0,
            cpu_seconds: 0.0,
            obstacle: None,
            held_back: None,
            unreachable: false,
        }
    }

    pub fn denied(folder: &Folder, resident: Bytes) -> Self {
        let obstacle = "its memory is closed to you: it is setuid, undumpable or another user's";
        Self { resident, obstacle: Some(obstacle.into()), ..Self::new(folder) }
    }

    pub fn note_advice(&mut self, range: Range, advice: Advice) {
        let advice = if advice == Advice::Large { "MADV_HUGEPAGE" } else { "MADV_NOHUGEPAGE" };
        self.sticky.extend((self.sticky.len() < 1000).then_some(Sticky { range, advice }));
    }

    /// Sorts the memory into huge, and small by reason.
    pub fn describe(&mut self, space: &Space) {
        (self.huge, self.added) = (Bytes::ZERO, space.debt());
        self.left_small.clear();
        for area in space.areas() {
            for block in space.blocks_in(area.range) {
                // A hot block has no reason of its own while it waits its turn.
                let reason = match area.own_choice {
                    Some(Advice::Small) => Some(Reason::OptedOut),
                    _ => block.reason.or(self.held_back),
                };
                match reason {
                    _ if block.huge => self.huge += block.resident,
                    Some(reason) => *self.left_small.entry(reason).or_default() += block.resident,
                    None => {}
                }
            }
        }
    }

    /// What kept pagefit from making any change at all.
    pub fn obstacle_if_untouched(&self) -> Option<String> {
        let untouched = self.collapsed + self.filled_ahead == Bytes::ZERO && self.sticky.is_empty();
        let unreachable = self.unreachable.then(|| RemoteError::NotNow.to_string());
        self.obstacle.clone().or(unreachable).filter(|_| untouched)
    }
}

impl Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The kernel cuts a name to 15 bytes.
        let name = Some(file_name(&self.program))
            .filter(|file| file.starts_with(&self.name))
            .unwrap_or(&self.name);
        write!(f, "pagefit: {} ({}): ", text(name), self.pid)?;
        if let Some(obstacle) = self.obstacle.as_ref().filter(|_| self.huge == Bytes::ZERO) {
            return write!(f, "not tuned: {obstacle}");
        }
        let share = 100.0 * self.huge.share_of(self.resident).min(1.0);
        write!(
            f,
            "{} of {} on huge pages ({share:.0}%), at most {} added",
            self.huge, self.resident, self.added
        )?;
        for (reason, size) in
            self.left_small.iter().filter(|(_, size)| size.share_of(self.resident) >= 0.02)
        {
            write!(f, "\n  {size} left in small pages: {}", reason.describe())?;
        }
        if let Some(obstacle) = &self.obstacle {
            write!(f, "\n  tuning stopped: {obstacle}")?;
        }
        for (advice, what) in [
            ("MADV_HUGEPAGE", "advised to take large pages"),
            ("MADV_NOHUGEPAGE", "kept from huge pages, to stop bloat"),
        ] {
            let size: Bytes =
                self.sticky.iter().filter(|s| s.advice == advice).map(|s| s.range.size()).sum();
            if size > Bytes::ZERO {
                write!(f, "\n  {size} of mappings {what}")?;
            }
        }
        Ok(())
    }
}

#[derive(Serialize)]
pub struct Summary {
    version: u32,
    /// As a shell would give it.
    exit_status: i32,
    seconds: f64,
    /// Sums over the processes.
    resident: Bytes,
    huge: Bytes,
    added: Bytes,
    /// The peak resident memory of the tuner itself.
    tuner_resident: Option<Bytes>,
    /// Whether the pagefit kernel's 64 KiB and 32 MiB translations were on for the program.
    coalescing: bool,
    /// Why nothing could be tuned, or what limited it.
    notes: Vec<String>,
    processes: Vec<Outcome>,
}

impl Summary {
    pub fn new(mut findings: Findings, status: Status, with_plan: bool, coalescing: bool) -> Self {
        for outcome in &mut findings.outcomes {
            outcome.obstacle = outcome.obstacle_if_untouched().or(outcome.obstacle.take());
        }
        let (processes, mut notes) = (findings.outcomes, Vec::new());
        if processes.is_empty() {
            notes.push(format!("nothing to tune: no process was seen with over {WORTH_WATCHING} of anonymous memory"));
        } else if let Some((cause, fix)) = findings.capabilities.obstacle() {
            notes.push(format!("not tuned: {cause}\n  fix: {fix}"));
        } else {
            if !findings.capabilities.ptrace
                && processes.iter().any(|p| p.obstacle.is_some() || p.huge == Bytes::ZERO)
            {
                notes.push("ptrace is denied here\n  fix: see pagefit doctor".into());
            }
            if findings.capabilities.thp.is_always() && !findings.capabilities.pagemap_scan {
                notes.push("before Linux 6.7, the huge pages that the kernel made by itself are not counted".into());
            }
            if with_plan && processes.iter().all(|p| p.planned_mappings == 0) {
                notes.push(
                    "the plan matched no mapping of this program, so it was tuned online".into(),
                );
            }
        }
        Self {
            version: VERSION,
            exit_status: status.code(),
            seconds: findings.elapsed.as_secs_f64(),
            resident: processes.iter().map(|p| p.resident).sum(),
            huge: processes.iter().map(|p| p.huge).sum(),
            added: processes.iter().map(|p| p.added).sum(),
            tuner_resident: Folder::open(root(), Pid::this())
                .ok()
                .and_then(|own| own.peak_resident()),
            coalescing,
            notes,
            processes,
        }
    }
}

impl Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines: Vec<String> =
            self.processes.iter().take(LISTED).map(Outcome::to_string).collect();
        if self.processes.len() > LISTED {
            lines.push(format!(
                "pagefit: and {} smaller processes; --summary FILE lists them",
                self.processes.len() - LISTED
            ));
        }
        if self.coalescing {
            lines.push("pagefit: the kernel's 64 KiB and 32 MiB translations were on".into());
        }
        lines.extend(self.notes.iter().map(|note| format!("pagefit: {note}")));
        f.write_str(&lines.join("\n"))
    }
}
