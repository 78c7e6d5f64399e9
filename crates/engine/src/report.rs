//! What was done to each process, and why the rest was not. The fields are those of `--summary`.

use crate::{Identity, Memory, Pid};
use pagefit_types::code::{CodeMapping, CodeSkipReason};
use pagefit_types::hints::Hint;
use pagefit_types::memory::{Advice, SkipReason};
use pagefit_types::profile::{Name, ProcessId, Region};
use pagefit_types::text::file_name;
use pagefit_types::{Bytes, Range};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;

/// All that was learnt of a service.
#[derive(Default)]
pub struct Report {
    pub peak_resident: Bytes,
    /// All that it has grown by, and at least that peak.
    pub filled: Bytes,
    /// The CPU seconds that huge pages saved, or would have in the hot blocks that stayed small, outside files.
    pub gain: f64,
    /// Those that pagefit's own huge pages saved, in files too.
    pub saved: f64,
    /// The waste that it gave back.
    pub returned: Bytes,
    /// Largest first.
    pub processes: Vec<ProcessReport>,
    /// Whether an earlier run's gain stood in for samples.
    pub has_recalled: bool,
    /// Whether a large process was left alone for being brief.
    pub has_spared: bool,
    /// What a recording found.
    pub regions: Vec<Region>,
    pub code: Vec<CodeMapping>,
}

/// How a service stands at present.
#[derive(Clone, Debug, Default)]
pub struct Status {
    pub processes: usize,
    /// The name of its largest process.
    pub name: String,
    pub resident: Bytes,
    /// In huge pages, whoever made them.
    pub huge: Bytes,
    pub held: Memory,
    /// The part of its huge pages that pagefit could split again.
    pub returnable: Bytes,
    /// All the waste that it has given back.
    pub returned: Bytes,
    /// The CPU seconds in a second that pagefit's huge pages save, and that more of them would.
    pub gain: f64,
    pub unmet_gain: f64,
    /// The memory whose change has been chosen, and how long that should take.
    pub queued: Bytes,
    pub time_left: Duration,
    pub is_leaving: bool,
    /// Why a process of it cannot be sampled or tuned.
    pub obstacle: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Mapping")]
pub struct MappingReport {
    pub name: Name,
    pub range: Range,
    pub resident: Bytes,
    pub huge: Bytes,
    /// The memory in small pages, by reason.
    pub left_small: BTreeMap<SkipReason, Bytes>,
    /// Why a data file can have no huge pages at present. Its sizes are then not read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub barred: Option<SkipReason>,
}

/// Advice that stays on a mapping for as long as the mapping lives.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Sticky {
    pub range: Range,
    /// `MADV_HUGEPAGE` or `MADV_NOHUGEPAGE`.
    pub advice: &'static str,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct LeftSmall {
    pub reason: CodeSkipReason,
    /// Null for generated code, and for files that are smaller than a huge page.
    pub path: Option<String>,
    pub samples: u64,
}

#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
#[schemars(rename = "Code")]
pub struct CodeReport {
    /// The sampled or planned code that is on huge pages, whoever made them.
    pub huge: Bytes,
    /// What pagefit collapsed in files.
    pub collapsed: Bytes,
    /// The resident memory that this added.
    pub added: Bytes,
    /// The number of instruction samples.
    pub samples: u64,
    /// Those in regions that ended up huge.
    pub samples_on_huge: u64,
    /// The other samples, most first.
    pub left_small: Vec<LeftSmall>,
}

/// What became of the blocks that a plan names.
#[derive(Clone, Debug, Default)]
pub struct Planned {
    pub huge: Bytes,
    pub left_small: BTreeMap<SkipReason, Bytes>,
    /// The mappings that could be tuned, and whether the plan was taken at its own addresses.
    pub mappings: Vec<Range>,
    pub is_exact: bool,
}

#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
pub struct ProcessReport {
    pub pid: Pid,
    #[serde(skip)]
    pub instance: Option<String>,
    /// The path of its executable.
    pub program: String,
    pub name: String,
    /// The peak of its anonymous memory. Shared memory counts in one process only.
    pub resident: Bytes,
    /// The memory in huge pages, near that peak.
    pub huge: Bytes,
    /// The part of `huge` that pagefit did not make.
    pub huge_already: Bytes,
    /// The extra memory that pagefit's huge pages held, near that peak.
    pub added: Bytes,
    /// The memory in small pages by [reason](#reason), near that peak. The partial blocks at a mapping's ends have none.
    pub left_small: BTreeMap<SkipReason, Bytes>,
    /// Its 32 largest mappings.
    pub mappings: Vec<MappingReport>,
    /// Up to 32 mappings of data files that drew misses or are planned. `resident`, `huge` and `left_small` leave them out.
    pub files: Vec<MappingReport>,
    /// What happened to its code, if that was tuned and has room for a huge page.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<CodeReport>,
    /// All that was moved into huge pages, in data files too.
    pub collapsed: Bytes,
    /// All the memory that was made huge before its first use.
    pub filled_ahead: Bytes,
    /// All of pagefit's own huge pages that were split again.
    pub split: Bytes,
    /// The waste that was given back from huge pages which pagefit had not made.
    pub returned: Bytes,
    /// An estimate of the waste that remains.
    pub wasted: Bytes,
    /// All the memory that the pagefit kernel was asked to demote.
    pub demoted: Bytes,
    /// Whether it forks to save, so that huge pages would waste more than the budget once pagefit has left.
    pub forks: bool,
    #[serde(skip)]
    pub(crate) copied: Bytes,
    /// Advice that outlasts pagefit.
    pub sticky: Vec<Sticky>,
    /// The memory that has hints on the pagefit kernel, by page size.
    pub hinted: BTreeMap<Bytes, Bytes>,
    /// How many of its mappings the plan matched. Its code counts as one.
    pub planned_mappings: usize,
    /// The sampler that was in use at the end.
    pub sampler: Option<String>,
    /// How many samples of data accesses were taken.
    pub samples: u64,
    /// Whether many samples were lost, or busy threads could not be sampled.
    pub patchy: bool,
    /// Its CPU time while it was watched.
    pub cpu_seconds: f64,
    /// The part of that which the sampler could not attribute.
    pub unknown_seconds: f64,
    /// The percentage of its CPU time that would wait for memory on small pages. It is measured only in a large running service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stalled_before: Option<f64>,
    /// The percentage that waits now. Cache misses keep it above zero.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stalled_after: Option<f64>,
    /// Why it could not be tuned.
    pub obstacle: Option<String>,
    #[serde(skip)]
    pub planned: Planned,
    #[serde(skip)]
    pub has_planned_code: bool,
    #[serde(skip)]
    pub minor_faults: u64,
    /// An upper bound, since another process may already have had the pages that this one lacked.
    #[serde(skip)]
    pub(crate) added_to_shared: Bytes,
    /// The last trouble that made pagefit back off.
    #[serde(skip)]
    pub(crate) held_up: Option<SkipReason>,
    /// How often a batch failed for the moment, and why.
    #[serde(skip)]
    pub(crate) transient: (u32, String),
}

/// The kernel cuts a process's name to 15 bytes, so this is the program's own where they agree.
pub fn full_name<'a>(name: &'a str, program: &'a str) -> &'a str {
    Some(file_name(program)).filter(|file| file.starts_with(name)).unwrap_or(name)
}

impl ProcessReport {
    pub(crate) fn new(
        pid: Pid,
        Identity { program, name, instance }: Identity,
        resident: Bytes,
    ) -> Self {
        Self { pid, program, name, instance, resident, ..Self::default() }
    }

    pub fn id(&self) -> ProcessId<'_> {
        ProcessId {
            pid: self.pid as u32,
            program: &self.program,
            instance: self.instance.as_deref(),
        }
    }

    pub fn full_name(&self) -> &str {
        full_name(&self.name, &self.program)
    }

    pub fn is_untouched(&self) -> bool {
        self.collapsed + self.filled_ahead == Bytes::ZERO
            && self.sticky.is_empty()
            && self.hinted.is_empty()
    }

    pub(crate) fn note_transient(&mut self, cause: String) {
        self.transient = (self.transient.0 + 1, cause);
    }

    pub(crate) fn note_advice(&mut self, range: Range, advice: Advice) {
        let advice = if advice == Advice::Large { "MADV_HUGEPAGE" } else { "MADV_NOHUGEPAGE" };
        self.sticky.retain(|earlier| !earlier.range.overlaps(range));
        self.sticky.extend((self.sticky.len() < 1000).then_some(Sticky { range, advice }));
    }

    /// What the program sheds as it ends does not count.
    pub(crate) fn note_hints(&mut self, hints: &[Hint]) {
        if hints.iter().map(|hint| hint.range.size()).sum::<Bytes>() * 2
            >= self.hinted.values().copied().sum()
        {
            self.hinted.clear();
            hints
                .iter()
                .for_each(|hint| *self.hinted.entry(hint.size).or_default() += hint.range.size());
        }
    }
}
