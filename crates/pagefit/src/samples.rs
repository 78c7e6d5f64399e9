//! The samples in a file, whatever its format.

use crate::files::{self, Input};
use crate::output::{self, failure};
use anyhow::Result;
use pagefit_import::perf_data::{Recording, Tally};
use pagefit_import::text::Content;
use pagefit_import::unnamed;
use pagefit_linux::Pid;
use pagefit_planner::{self as planner, Request};
use pagefit_types::histogram::{GRAIN, Histogram, MAX_PAGES};
use pagefit_types::memory::SkipReason;
use pagefit_types::plan::Plan;
use pagefit_types::profile::{Kind, Profile};
use std::collections::BTreeSet;
use std::path::Path;

const FIX: &str =
    "give a profile from `pagefit record`, perf.data, a miss list, access counts or hints";

pub struct Samples {
    /// None for bare addresses. From a large `perf.data`, it holds only a share of the samples.
    profile: Option<Profile>,
    /// All of them.
    pub counts: Histogram,
    /// The entries that no process can map.
    pub skipped: u64,
    /// Whether they are hints, whose counts only stand for their order.
    pub are_ranks: bool,
}

fn describe(Recording { profile, counts, tally }: &Recording) {
    let Tally { all, without_address, of_others, in_kernel, no_miss, .. } = *tally;
    let Tally { lost, cut, collided, unsigned, .. } = *tally;
    let parts = [
        (no_miss, "no TLB miss"),
        (in_kernel, "at kernel addresses"),
        (without_address, "without a data address"),
        (of_others, "of other processes"),
    ];
    let rest: String =
        parts.iter().filter(|p| p.0 > 0).map(|(n, why)| format!("; {n} {why}")).collect();
    output::note(&format!("perf.data: using {} of {all} samples{rest}", counts.total()));
    if lost > 0 {
        output::note(&format!(
            "warning: perf lost at least {lost} more; a larger buffer (-m) loses fewer"
        ));
    }
    if cut > 0 {
        output::note(&format!(
            "warning: its trace is cut short in {cut} of its pieces; a larger AUX buffer (-m ,SIZE) loses fewer"
        ));
    }
    if collided > 0 {
        output::note(&format!(
            "warning: SPE dropped colliding samples in {collided} of the trace's pieces; a longer period (-c) drops fewer"
        ));
    }
    if unsigned > 0 {
        output::note(&format!(
            "warning: {unsigned} samples name no thread, and may be put down to the wrong process\n  fix: record as root on a kernel with CONFIG_PID_IN_CONTEXTIDR, or one process with --per-thread"
        ));
    }
    if profile.basis == Kind::Access {
        output::note("warning: its samples do not say whether they missed the TLB, so all count");
    }
    let programs: BTreeSet<&str> = profile.regions.iter().map(|region| &*region.program).collect();
    if programs.len() > 1 {
        output::note(&format!("they are of {} programs; --pid picks one process", programs.len()));
    }
}

impl Samples {
    /// Reads a file, and says what in it was left out.
    pub fn load(path: &Path, only: Option<Pid>) -> Result<Self> {
        let (name, pid) = (path.display(), only.map(|pid| pid.0 as u32));
        let lacks = |pid: u32, why| {
            failure(format!("cannot pick process {pid} from {name}: {why}"), "leave out --pid")
        };
        let progress = output::working("reading the samples");
        let input = files::load(path, pid, Profile::from_json, FIX)?;
        drop(progress);
        let samples = match (input, pid) {
            (Input::Saved(profile), Some(pid)) if profile.regions.iter().all(|r| r.pid != pid) => {
                return Err(lacks(pid, "it was not recorded"));
            }
            (Input::Saved(mut profile), _) => {
                profile.regions.retain(|region| pid.is_none_or(|pid| pid == region.pid));
                profile.code.retain(|code| pid.is_none_or(|pid| pid == code.pid));
                let samples = profile.regions.iter().flat_map(|region| &region.samples);
                let own = BTreeSet::from_iter(samples.filter_map(|sample| sample.allocation));
                for (allocation, i) in profile.allocations.iter_mut().zip(0..) {
                    if pid.is_some() && !own.contains(&i) {
                        *allocation = Default::default();
                    }
                }
                Self {
                    counts: profile.histogram(),
                    profile: Some(profile),
                    skipped: 0,
                    are_ranks: false,
                }
            }
            (Input::Perf(recording), _) => {
                describe(&recording);
                let Recording { profile, counts, tally } = *recording;
                Self {
                    profile: Some(profile),
                    counts,
                    skipped: tally.in_kernel + tally.without_address,
                    are_ranks: false,
                }
            }
            (Input::Text(_), Some(pid)) => return Err(lacks(pid, "it holds bare addresses")),
            (Input::Text(import), None) => {
                let are_ranks = matches!(import.content, Content::Hints(_));
                let counts = import.content.into_histogram().map_err(|error| {
                    failure(
                        format!("cannot plan from {name}: {error}"),
                        "use the hints as they are, with pagefit apply",
                    )
                })?;
                if import.skipped > 0 {
                    output::note(&format!("skipped {} kernel or null addresses", import.skipped));
                }
                Self { profile: None, counts, skipped: import.skipped, are_ranks }
            }
        };
        if samples.counts.is_coarse() {
            output::note(&format!(
                "over {MAX_PAGES} pages were sampled, so the least sampled count only towards their {GRAIN}"
            ));
        }
        Ok(samples)
    }

    pub fn plan(&self, request: &Request) -> Plan {
        match &self.profile {
            Some(profile) => planner::plan_counted(profile, &self.counts, request),
            None => planner::plan_addresses(
                &self.counts,
                &Request { are_ranks: self.are_ranks, ..request.clone() },
            ),
        }
    }

    /// Why most of them can have no huge page, if so.
    pub fn mostly_barred(&self) -> Option<SkipReason> {
        let profile = self.profile.as_ref()?;
        let barred = profile.regions.iter().filter(|region| region.barred.is_some());
        let counts = Vec::from_iter(barred.map(|r| (profile.misses_in(r).count(), r.barred)));
        let are_most = 2 * counts.iter().map(|c| c.0).sum::<usize>() > profile.miss_count();
        counts.into_iter().max().filter(|_| are_most)?.1
    }

    /// The percentage of them that a plan covers: by name where both have names, else by address.
    pub fn coverage_by(&self, plan: &Plan) -> Option<f64> {
        if let Some(profile) = self.profile.as_ref().filter(|_| plan.has_names()) {
            return plan.coverage_of(profile);
        }
        let covered: u64 = plan.translations.iter().map(|t| self.counts.within(t.range())).sum();
        (self.counts.total() > 0).then(|| 100.0 * covered as f64 / self.counts.total() as f64)
    }

    /// The profile and the counts. Bare addresses get a profile that has no times and no names.
    pub fn into_parts(self) -> (Profile, Histogram) {
        let mut profile =
            self.profile.unwrap_or_else(|| unnamed::profile("a list of addresses", &self.counts));
        if profile.allocations.is_empty() {
            profile.name_memory(|_, region, _, _| region.maker());
        }
        (profile, self.counts)
    }
}
