//! The table of allocations: what each costs, and the change that would make it huge without pagefit.

use crate::output::{self, text};
use pagefit_engine::WORTH_WATCHING;
use pagefit_engine::verdict::{self, Miss, Verdict};
use pagefit_planner::Request;
use pagefit_types::Bytes;
use pagefit_types::allocation::{self, Allocation, Frame, Maker, Provider};
use pagefit_types::memory::SkipReason;
use pagefit_types::profile::Profile;
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::BTreeMap;

/// The terminal gets this many rows, and a row this many functions.
const LISTED: usize = 6;
const FUNCTIONS: usize = 3;
/// A smaller gain, in percent of the CPU time, is not worth a change.
const LEAST_GAIN: f64 = 1.0;
/// Nor is a smaller percentage of the stalls, in memory whose gain is not known.
const LEAST_SHARE: f64 = 5.0;
/// Huge pages throughout would add more than a ninth to memory that is less dense.
const DENSE: f64 = 90.0;
/// With this percentage of its stalls in huge pages, something asks for them there already.
const PARTLY: f64 = 10.0;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Allocation")]
pub struct Row {
    /// What named the memory: a variable, a mapping, a runtime or the code that first wrote to it.
    pub name: String,
    /// The name of its process.
    pub program: String,
    /// What hands the memory out.
    pub provider: Provider,
    /// The code that first wrote to it, innermost first.
    pub stack: Vec<Frame>,
    /// How many of those the name gives.
    #[serde(skip)]
    named_frames: usize,
    /// The whole huge pages that it lies in.
    pub size: Bytes,
    pub resident: Bytes,
    /// The percentage of `size` that is in use, if the profile says.
    pub density: Option<f64>,
    pub samples: usize,
    /// Its percentage of all the time that the program waits for memory.
    pub share: f64,
    /// The percentage of that which is in huge pages already.
    pub huge_already: f64,
    /// The three functions that wait most in it, each with its percentage.
    pub functions: Vec<(String, f64)>,
    /// Its part of the estimated gain, in percent of the CPU time.
    pub gain: Option<f64>,
    /// The memory that huge pages throughout it would add.
    pub added: Bytes,
    /// Why it can have no huge pages, if so.
    pub barred: Option<SkipReason>,
    /// What would give it huge pages.
    pub change: Option<String>,
}

fn change(row: &Row, maker: &Maker) -> String {
    const TUNABLE: &str = "GLIBC_TUNABLES=glibc.malloc.hugetlb=1";
    let before = match maker.stack.first() {
        Some(_) if row.named_frames > 0 => format!("{} first writes to it", row.name),
        Some(frame) => format!("{frame} first writes to it"),
        None => "its first use".into(),
    };
    let advise = format!(
        "call madvise(start, length, MADV_HUGEPAGE), with start rounded down to a page, before {before}"
    );
    match maker.provider {
        Provider::Shared => "use pagefit run or attach, since no allocator's setting reaches it".into(),
        _ if row.density.is_some_and(|density| density < DENSE) && row.added >= WORTH_WATCHING => {
            format!("pack it more densely, or use pagefit run, since huge pages throughout would add {}", row.added)
        }
        Provider::Mapping | Provider::Malloc if row.huge_already >= PARTLY => {
            "allocate its whole size at once, or use pagefit run: only part of it is huge, as when memory grows by realloc or in small steps".into()
        }
        Provider::Generated => "use pagefit run, since its runtime has no known setting for huge pages".into(),
        Provider::Mapping => format!("{advise}; if it comes from malloc or new, {TUNABLE} does that"),
        Provider::Static => advise,
        Provider::Malloc => format!("run it with {TUNABLE}:glibc.malloc.top_pad=0x4000000, so that the heap grows in huge pages"),
        Provider::Jemalloc => "run it with MALLOC_CONF=thp:always".into(),
        Provider::Mimalloc => "run it with MIMALLOC_LARGE_OS_PAGES=1, or MIMALLOC_ALLOW_LARGE_OS_PAGES=1 from version 2.1.2".into(),
        Provider::Jvm => "give java the flag -XX:+UseTransparentHugePages".into(),
        Provider::Python => format!("run it with PYTHONMALLOC=malloc {TUNABLE}:glibc.malloc.top_pad=0x4000000"),
        Provider::Numpy => format!("run it with {TUNABLE}; NumPy itself asks for huge pages only in some arrays of 4 MiB or more"),
        Provider::Go => format!("Go has no flag for it; for a slice, call syscall.Madvise with MADV_HUGEPAGE on a part that starts at a page, before {before}, and otherwise use pagefit run"),
    }
}

#[derive(Clone, Default)]
struct Sums {
    samples: usize,
    /// In samples of the mean weight.
    stalled: f64,
    huge: f64,
    by_function: BTreeMap<u32, f64>,
    /// The seconds of stalls that huge pages would remove.
    removable: f64,
    barred: Option<SkipReason>,
}

/// Only pagefit's own recordings know the time and the memory that a verdict needs.
pub fn verdict(profile: &Profile, request: &Request) -> Option<Verdict> {
    (profile.peak_resident > Bytes::ZERO).then(|| verdict::judge(profile, request))
}

/// Most stalled first.
pub fn rows(profile: &Profile, verdict: Option<&Verdict>) -> Vec<Row> {
    let (mut all, weigh) = (vec![Sums::default(); profile.allocations.len()], profile.weigher());
    let reach = verdict.map_or(Bytes::ZERO, |verdict| verdict.tlb_reach);
    for Miss { region, sample, small, removable } in verdict::misses(profile, reach) {
        let Some(sums) = sample.allocation.map(|i| &mut all[i as usize]) else { continue };
        let weight = weigh(sample);
        (sums.samples, sums.barred) = (sums.samples + 1, region.barred);
        (sums.stalled, sums.huge) = (sums.stalled + weight, sums.huge + weight * (1.0 - small));
        sums.removable += if region.barred.is_none() { removable } else { 0.0 };
        sample.function.into_iter().for_each(|i| *sums.by_function.entry(i).or_default() += weight);
    }
    let total = |part: fn(&Sums) -> f64| all.iter().map(part).sum::<f64>().max(f64::MIN_POSITIVE);
    let (stalled, removable) = (total(|sums| sums.stalled), total(|sums| sums.removable));
    // Faults go by the memory that was filled in small pages.
    let filled = |own: &Allocation| own.small.0 as f64 * own.resident.share_of(own.size);
    let all_filled = profile.allocations.iter().map(filled).sum::<f64>().max(1.0);
    let row = |((own, sums), (title, named_frames)): ((&Allocation, &Sums), (String, usize))| {
        let name = |(&i, &weight): (&u32, &f64)| {
            (profile.functions[i as usize].name.clone(), 100.0 * weight / sums.stalled)
        };
        let mut functions = Vec::from_iter(sums.by_function.iter().map(name));
        functions.sort_by(|a, b| b.1.total_cmp(&a.1));
        functions.truncate(FUNCTIONS);
        let gain = |verdict: &Verdict| {
            let by_faults = verdict.gain_by_faults();
            (verdict.gain - by_faults) * sums.removable / removable
                + by_faults * filled(own) / all_filled
        };
        let mut row = Row {
            name: title,
            named_frames,
            program: own.maker.program.clone(),
            provider: own.maker.provider,
            stack: own.maker.stack.clone(),
            size: own.size,
            resident: own.resident,
            density: (own.resident > Bytes::ZERO).then(|| 100.0 * own.resident.share_of(own.size)),
            samples: sums.samples,
            share: 100.0 * sums.stalled / stalled,
            huge_already: 100.0 * sums.huge / sums.stalled.max(1e-9),
            functions,
            gain: verdict.map(gain),
            added: own.size.saturating_sub(own.resident) * (own.resident > Bytes::ZERO).into(),
            barred: sums.barred,
            change: None,
        };
        row.change = match row.barred {
            Some(reason) => reason.fix().filter(|_| row.share >= LEAST_SHARE).map(Into::into),
            None => {
                row.gain.is_some_and(|gain| gain >= LEAST_GAIN).then(|| change(&row, &own.maker))
            }
        };
        row
    };
    let mut rows = Vec::from_iter(
        profile.allocations.iter().zip(&all).zip(allocation::names(&profile.allocations)).map(row),
    );
    rows.retain(|row| row.samples > 0 || row.size > Bytes::ZERO);
    rows.sort_by(|a, b| b.share.total_cmp(&a.share).then(b.size.cmp(&a.size)));
    rows
}

/// The listed rows that have a change, with their numbers.
pub fn advised(rows: &[Row]) -> impl Iterator<Item = (usize, &Row, &str)> {
    let numbered = rows.iter().zip(1..).take(LISTED);
    numbered.filter_map(|(row, number)| Some((number, row, row.change.as_deref()?)))
}

pub fn percent(value: Option<f64>) -> String {
    value.map_or("?".into(), |value| format!("{value:.1}%"))
}

/// The frames that its name leaves out.
pub fn callers(row: &Row) -> Option<String> {
    let frames = Vec::from_iter(row.stack[row.named_frames..].iter().map(Frame::to_string));
    let lead = if row.named_frames == 0 { "first written by" } else { "from" };
    (!frames.is_empty()).then(|| format!("{lead} {}", frames.join(" from ")))
}

/// Why the memory has coarser names than it could have, if so.
pub fn limits(profile: &Profile, rows: &[Row]) -> Option<&'static str> {
    if !profile.has_stacks {
        Some(
            "Only variables and mappings have names here. To name memory by the code that made it, record a command from its start, where perf events are allowed and ulimit -l gives 128 KiB for each CPU.",
        )
    } else if rows
        .iter()
        .filter(|row| row.share >= LEAST_SHARE && row.provider != Provider::Generated)
        .filter_map(|row| row.stack.first())
        .any(|frame| frame.source.is_none())
    {
        Some(
            "For function names and source lines, build the program with -g or install its debug symbols, and record again.",
        )
    } else {
        None
    }
}

/// The table and the changes, for a terminal.
pub fn describe(profile: &Profile, all: &[Row]) -> String {
    let count = all.iter().rposition(|row| row.share >= 1.0 || row.size >= WORTH_WATCHING);
    let rows = &all[..count.map_or(0, |last| last + 1).min(LISTED)];
    if rows.is_empty() {
        return "No allocation is large or has samples.\n".into();
    }
    let has_several = rows.windows(2).any(|pair| pair[0].program != pair[1].program);
    let lines = |(row, number): (&Row, usize)| {
        let name =
            if has_several { format!("{}: {}", row.program, row.name) } else { row.name.clone() };
        let figures = [Some(row.share), Some(row.huge_already), row.gain].map(percent);
        let sizes = [
            number.to_string(),
            row.size.to_string(),
            row.density.map_or("?".into(), |d| format!("{d:.0}%")),
        ];
        let first = [&sizes[..], &figures, &[row.added.to_string(), name]].concat();
        let stalled =
            row.functions.first().map(|(function, _)| format!("waited for in {function}"));
        let more = callers(row).into_iter().chain(stalled);
        let indented = |note| [vec![String::new(); 7], vec![format!("  {note}")]].concat();
        Vec::from_iter([first].into_iter().chain(more.map(indented)))
    };
    let noun = format!(">{}", profile.noun());
    let headers =
        [">#", ">size", ">in use", &noun, ">huge already", ">gain", ">adds", "allocation"];
    let mut result = output::table(&headers, rows.iter().zip(1..).flat_map(lines));
    if all.len() > rows.len() {
        result += &format!("and {} more, which --json lists\n", all.len() - rows.len());
    }
    if advised(rows).next().is_some() {
        result += "\nTo get huge pages by a change of your own:\n";
    }
    result
        .extend(advised(rows).map(|(number, _, change)| format!("  {number}: {}\n", text(change))));
    result.extend(limits(profile, rows).map(|note| format!("{note}\n")));
    result
}
