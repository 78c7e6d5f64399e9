//! What was done to each process, and why the rest was not.

use super::{CodeOutcome, Findings, WORTH_WATCHING, root};
use crate::output::{VERSION, text};
use pagefit_core::hints::Hint;
use pagefit_core::plan::Plan;
use pagefit_core::policy::{Advice, Reason, Space};
use pagefit_core::profile::{Name, ProcessId, file_name};
use pagefit_core::verdict::ALIGN_SHARED;
use pagefit_core::{Bytes, Range};
use pagefit_linux::Pid;
use pagefit_linux::process::Folder;
use pagefit_linux::remote::RemoteError;
use pagefit_linux::signals::Status;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt::{self, Display};

/// The text lists this many processes. The JSON has them all.
const LISTED: usize = 4;

const NOT_STARTED_BY_US: &str = "without pausing threads, an ordinary user can tune only the programs that pagefit or a short shell script starts
  fix: put pagefit run directly before that program, or use sudo, or give --pause-threads";

/// The JSON describes this many mappings of each.
const MAPPINGS: usize = 32;

/// The kernel cuts a process's name to 15 bytes, so this is the program's own where they agree.
pub fn full_name<'a>(name: &'a str, program: &'a str) -> &'a str {
    Some(file_name(program)).filter(|file| file.starts_with(name)).unwrap_or(name)
}

/// What became of one mapping.
#[derive(Clone, Serialize, Deserialize)]
pub struct MappingOutcome {
    pub name: Name,
    pub range: Range,
    pub resident: Bytes,
    pub huge: Bytes,
    pub left_small: BTreeMap<Reason, Bytes>,
}

/// Advice that stays on a mapping for as long as the mapping lives.
#[derive(Clone, Serialize)]
pub struct Sticky {
    range: Range,
    advice: &'static str,
}

#[derive(Clone, Serialize)]
pub struct Outcome {
    pub pid: Pid,
    #[serde(skip)]
    pub instance: Option<String>,
    pub program: String,
    /// As `ps` shows it, which differs where the program is a script or was reached by a link.
    pub name: String,
    /// The peak of its anonymous memory, with any shared memory that it keeps. The next five are from near that peak.
    pub resident: Bytes,
    pub huge: Bytes,
    /// The part of that which the program or the kernel made huge, without pagefit.
    pub huge_already: Bytes,
    pub added: Bytes,
    pub left_small: BTreeMap<Reason, Bytes>,
    pub mappings: Vec<MappingOutcome>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<CodeOutcome>,
    /// Totals over its life.
    pub collapsed: Bytes,
    pub filled_ahead: Bytes,
    pub split: Bytes,
    pub demoted: Bytes,
    pub sticky: Vec<Sticky>,
    /// The memory that has hints on the pagefit kernel, by translation size.
    pub hinted: BTreeMap<Bytes, Bytes>,
    pub planned_mappings: usize,
    #[serde(skip)]
    pub has_planned_code: bool,
    pub sampler: Option<&'static str>,
    pub samples: u64,
    /// Whether many samples were lost, or busy threads could not be sampled.
    pub patchy: bool,
    pub cpu_seconds: f64,
    /// The part of that which the sampler could not see into.
    pub unknown_seconds: f64,
    #[serde(skip)]
    pub minor_faults: u64,
    /// Under `attach`, the percentage of its CPU time that waited for scattered memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stalled_before: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stalled_after: Option<f64>,
    /// Why it could not be tuned.
    pub obstacle: Option<String>,
    /// The last trouble that made pagefit back off.
    #[serde(skip)]
    pub held_back: Option<Reason>,
    /// What last limited the room for huge hints.
    #[serde(skip)]
    pub scarcity: Reason,
    /// How often a change found no thread to make it.
    #[serde(skip)]
    pub unreachable: u32,
}

impl Outcome {
    pub fn new(folder: &Folder) -> Self {
        Self {
            pid: folder.pid,
            instance: folder.instance(),
            name: folder.stat().map(|stat| stat.name).unwrap_or_default(),
            program: folder.program().or_else(|| Some(folder.stat()?.name)).unwrap_or_default(),
            resident: Bytes::ZERO,
            huge: Bytes::ZERO,
            huge_already: Bytes::ZERO,
            added: Bytes::ZERO,
            left_small: BTreeMap::new(),
            mappings: Vec::new(),
            code: None,
            collapsed: Bytes::ZERO,
            filled_ahead: Bytes::ZERO,
            split: Bytes::ZERO,
            demoted: Bytes::ZERO,
            sticky: Vec::new(),
            hinted: BTreeMap::new(),
            planned_mappings: 0,
            has_planned_code: false,
            sampler: None,
            samples: 0,
            patchy: false,
            cpu_seconds: 0.0,
            unknown_seconds: 0.0,
            minor_faults: 0,
            stalled_before: None,
            stalled_after: None,
            obstacle: None,
            held_back: None,
            scarcity: Reason::HugeBudget,
            unreachable: 0,
        }
    }

    pub fn id(&self) -> ProcessId<'_> {
        ProcessId {
            pid: self.pid.0 as u32,
            program: &self.program,
            instance: self.instance.as_deref(),
        }
    }

    /// For a process that was never looked into.
    pub fn skipped(folder: &Folder, resident: Bytes, why: &str) -> Self {
        Self { resident, obstacle: Some(why.into()), ..Self::new(folder) }
    }

    pub fn full_name(&self) -> &str {
        full_name(&self.name, &self.program)
    }

    pub fn note_advice(&mut self, range: Range, advice: Advice) {
        let advice = if advice == Advice::Large { "MADV_HUGEPAGE" } else { "MADV_NOHUGEPAGE" };
        self.sticky.extend((self.sticky.len() < 1000).then_some(Sticky { range, advice }));
    }

    /// Sorts the memory into huge, and small by reason.
    pub fn describe(&mut self, space: &Space, added_to_shared: Bytes) {
        self.mappings.clear();
        for area in space.areas().iter().filter(|area| !space.blocks_in(area.range).is_empty()) {
            let (mut resident, mut huge, mut left_small) =
                (Bytes::ZERO, Bytes::ZERO, BTreeMap::new());
            let barred = area.barred(space.pages().huge);
            for block in space.blocks_in(area.range) {
                resident += block.resident;
                // A hot block has no reason of its own while it waits its turn.
                let own = block.reason.or(self.held_back);
                // A hint explains such a wait, but must not hide trouble such as fragmentation.
                let is_waiting = own.is_none_or(|reason| reason == Reason::Waiting);
                let hinted = space.reason_from_hints(block.at, self.scarcity);
                let hinted = hinted.filter(|&reason| is_waiting || reason != Reason::Hinted);
                match barred.or(hinted).or(own) {
                    _ if block.huge => huge += block.resident,
                    Some(reason) => *left_small.entry(reason).or_default() += block.resident,
                    None => {}
                }
            }
            let (name, range) = (area.name.clone(), area.range);
            self.mappings.push(MappingOutcome { name, range, resident, huge, left_small });
        }
        self.huge = self.mappings.iter().map(|mapping| mapping.huge).sum();
        let unadvised = space.areas().iter().filter(|area| area.advice != Some(Advice::Large));
        let blocks = unadvised.flat_map(|area| space.blocks_in(area.range));
        self.huge_already = blocks.filter(|b| b.huge && !b.ours).map(|b| b.resident).sum();
        // The kernel's count of resident memory lags behind the page tables.
        self.resident = self.resident.max(self.huge);
        self.added = space.debt() + added_to_shared;
        self.left_small.clear();
        for (&reason, &size) in self.mappings.iter().flat_map(|mapping| &mapping.left_small) {
            *self.left_small.entry(reason).or_default() += size;
        }
        self.mappings.sort_by_key(|mapping| std::cmp::Reverse(mapping.resident));
        self.mappings.truncate(MAPPINGS);
    }

    /// Says that its samples understate its waiting, if they do.
    pub fn warning(&self) -> Option<String> {
        self.patchy.then(|| {
            format!(
                "many samples of process {} were lost, so its waiting is understated\n  fix: use sudo, or raise kernel.perf_event_mlock_kb",
                self.pid
            )
        })
    }

    pub fn is_untouched(&self) -> bool {
        self.collapsed + self.filled_ahead == Bytes::ZERO
            && self.sticky.is_empty()
            && self.hinted.is_empty()
    }

    pub fn note_hints<'a>(&mut self, hints: impl IntoIterator<Item = &'a Hint>) {
        self.hinted.clear();
        for hint in hints {
            *self.hinted.entry(hint.size).or_default() += hint.range.size();
        }
    }

    /// A line for the hints, if there are any.
    pub fn describe_hints(&self) -> Option<String> {
        let sizes = self.hinted.iter().rev().map(|(size, memory)| format!("{memory} as {size}"));
        let sizes: Vec<String> = sizes.collect();
        (!sizes.is_empty()).then(|| format!("hinted {}", sizes.join(", ")))
    }

    /// What kept pagefit from making any change at all.
    pub fn obstacle_if_untouched(&self) -> Option<String> {
        // A few times can be chance.
        let unreachable = (self.unreachable >= 8).then(|| RemoteError::NotNow.to_string());
        self.obstacle.clone().or(unreachable).filter(|_| self.is_untouched())
    }
}

impl Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pagefit: {} ({}): ", text(self.full_name()), self.pid)?;
        if let Some(obstacle) = self.obstacle.as_ref().filter(|_| self.huge == Bytes::ZERO) {
            return write!(f, "not tuned: {obstacle}");
        }
        let share = 100.0 * self.huge.share_of(self.resident).min(1.0);
        write!(
            f,
            "{} of {} on huge pages ({share:.0}%), at most {} added",
            self.huge, self.resident, self.added
        )?;
        if self.huge_already > Bytes::ZERO {
            let own = self.huge.saturating_sub(self.huge_already);
            write!(
                f,
                "\n  pagefit made {own} of them; {} would be huge without it",
                self.huge_already
            )?;
        }
        for (reason, size) in
            self.left_small.iter().filter(|(_, size)| size.share_of(self.resident) >= 0.02)
        {
            write!(f, "\n  {size} left in small pages: {}", reason.describe())?;
            if *reason == Reason::Misaligned {
                write!(f, "\n    fix: {ALIGN_SHARED}")?;
            }
        }
        if let Some(code) = &self.code {
            write!(f, "\n  {code}")?;
        }
        if let Some((before, after)) = self.stalled_before.zip(self.stalled_after) {
            write!(
                f,
                "\n  it waited for scattered memory {before:.0}% of the time before, and {after:.0}% after"
            )?;
        }
        if let Some(hints) = self.describe_hints() {
            write!(f, "\n  {hints}")?;
        }
        if self.demoted > Bytes::ZERO {
            write!(f, "\n  {} went cold, and gave its huge pages to other memory", self.demoted)?;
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
    /// As a shell would give it. Only `run` has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    exit_status: Option<i32>,
    seconds: f64,
    /// Sums over the processes.
    resident: Bytes,
    huge: Bytes,
    added: Bytes,
    /// The peak resident memory of the tuner itself.
    tuner_resident: Option<Bytes>,
    tuner_cpu_seconds: f64,
    /// Whether the pagefit kernel's 64 KiB and 32 MiB translations were on for the program.
    coalescing: bool,
    /// Why nothing could be tuned, or what limited it.
    notes: Vec<String>,
    pub processes: Vec<Outcome>,
}

/// What of a plan was not found in any process.
fn mismatch(plan: &Plan, processes: &[Outcome]) -> Option<&'static str> {
    if processes.iter().all(|p| p.planned_mappings == 0) {
        return Some("the plan matched no mapping of this program, so it was tuned online");
    }
    let names_code = plan.code.as_ref().is_some_and(|code| !code.regions.is_empty());
    (names_code && !processes.iter().any(|p| p.has_planned_code))
        .then_some("the plan's code is of another build, or is not aligned here")
}

impl Summary {
    pub fn new(mut findings: Findings, status: Option<Status>, coalescing: bool) -> Self {
        for outcome in &mut findings.outcomes {
            outcome.obstacle = outcome.obstacle_if_untouched().or(outcome.obstacle.take());
        }
        let (processes, mut notes) = (findings.outcomes, Vec::new());
        if processes.is_empty() && findings.has_spared {
            notes
                .push("nothing to tune: its processes were too brief and too small to gain".into());
        } else if processes.is_empty() {
            notes.push(format!("nothing to tune: no process was seen with over {WORTH_WATCHING} of anonymous or shared memory"));
        } else if let Some((cause, fix)) = findings.capabilities.obstacle() {
            notes.push(format!("not tuned: {cause}\n  fix: {fix}"));
        } else {
            let no_helper = Some(RemoteError::NoHelper.to_string());
            if processes.iter().any(|p| p.obstacle == no_helper) {
                let note = match (findings.capabilities.ptrace, findings.is_launched) {
                    (false, _) => "ptrace is denied here\n  fix: see pagefit doctor",
                    (true, true) => NOT_STARTED_BY_US,
                    (true, false) => {
                        "a paused thread can see a system call cut short\n  fix: accept that with --pause-threads"
                    }
                };
                notes.push(note.into());
            }
            if findings.capabilities.thp.is_always() && !findings.capabilities.pagemap_scan {
                notes.push("before Linux 6.7, the huge pages that the kernel made by itself are not counted".into());
            }
            notes
                .extend(findings.plan.and_then(|plan| mismatch(&plan, &processes)).map(Into::into));
        }
        notes.extend(processes.iter().find_map(Outcome::warning));
        Self {
            version: VERSION,
            exit_status: status.map(Status::code),
            seconds: findings.elapsed.as_secs_f64(),
            resident: processes.iter().map(|p| p.resident).sum(),
            huge: processes.iter().map(|p| p.huge).sum(),
            added: processes.iter().map(|p| p.added).sum(),
            tuner_resident: Folder::open(root(), Pid::this())
                .ok()
                .and_then(|own| own.peak_resident()),
            tuner_cpu_seconds: pagefit_linux::process::own_cpu_time().as_secs_f64(),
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
