//! `pagefit diff`

use crate::cli;
use crate::output::{self, VERSION, failure, text};
use crate::samples::Samples;
use anyhow::Result;
use pagefit_engine::WORTH_WATCHING;
use pagefit_types::allocation::{self, Frame, Maker};
use pagefit_types::profile::{Kind, Profile, Sample};
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::BTreeMap;
use std::path::Path;

/// The exit status for a rise past the threshold. An error gives 1, and a wrong call 2.
const ROSE: i32 = 3;
/// A change must be so many standard deviations of the sampling, in seconds and as a share of the CPU time.
/// The second rules out a machine that was slower throughout.
const DEVIATIONS: (f64, f64) = (3.0, 2.0);
/// What stalls for a smaller share of the CPU time in both profiles is left out.
const LEAST_SHARE: f64 = 0.01;
/// The terminal gets this many rows of each table.
const LISTED: usize = 12;
const UNNAMED: &str = "memory without a name";

#[derive(Clone, Copy, Default)]
struct Stall {
    seconds: f64,
    /// The sum of the squares of its samples' seconds.
    variance: f64,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Difference")]
struct Row {
    name: String,
    /// The seconds that the program waited for it in the first profile.
    old: f64,
    /// The same in the second.
    new: f64,
    /// In percent. Null for one that is new.
    change: Option<f64>,
    /// Whether it counts as worse or better.
    is_beyond_noise: bool,
    /// Whether its wait changed, but only as the rest of the program's time did.
    is_like_the_rest: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct Report {
    version: u32,
    total: Row,
    allocations: Vec<Row>,
    functions: Vec<Row>,
    /// How the circumstances of the two recordings differ.
    differences: Vec<String>,
    exceeds_threshold: bool,
}

impl Row {
    fn of(name: String, [old, new]: [Stall; 2], cpu: [f64; 2]) -> Self {
        let rise = (new.seconds - old.seconds) / (old.variance + new.variance).sqrt();
        // Each tick of the timer either falls in it or does not.
        let share = |stall: Stall, cpu: f64| {
            let share = (stall.seconds / cpu).min(1.0);
            (share, stall.variance / cpu.powi(2) * (1.0 - share))
        };
        let (before, after) = (share(old, cpu[0]), share(new, cpu[1]));
        let shift = (after.0 - before.0) / (before.1 + after.1).sqrt();
        Self {
            name,
            old: old.seconds,
            new: new.seconds,
            change: (old.seconds > 0.0).then(|| 100.0 * (new.seconds / old.seconds - 1.0)),
            is_like_the_rest: rise.abs() >= DEVIATIONS.0 && shift * rise.signum() < DEVIATIONS.1,
            is_beyond_noise: rise.abs() >= DEVIATIONS.0 && shift * rise.signum() >= DEVIATIONS.1,
        }
    }

    fn cells(&self) -> Vec<String> {
        let change = self.change.map_or("new".into(), |change| format!("{change:+.0}%"));
        let verdict = match self.is_beyond_noise {
            true if self.new > self.old => "worse",
            true => "better",
            false if self.is_like_the_rest => "like the rest",
            false => "noise",
        };
        vec![
            format!("{:.2} s", self.old),
            format!("{:.2} s", self.new),
            change,
            verdict.into(),
            self.name.clone(),
        ]
    }
}

/// What an allocation is known by in another build, where lines have moved: its functions, and its order among
/// their others. Memory with no better name than its mapping's is all one, since those numbers change by chance.
fn keys(profile: &Profile) -> Vec<(Maker, usize)> {
    let mut order = Vec::from_iter(0..profile.allocations.len());
    order.sort_by_key(|&i| &profile.allocations[i].maker.stack);
    let (mut keys, mut counts) = (vec![Default::default(); order.len()], BTreeMap::new());
    for i in order {
        let Maker { name, stack, .. } = &profile.allocations[i].maker;
        let is_unnamed = name == "heap" || name.starts_with("anonymous #");
        let mut key =
            Maker { name: if is_unnamed { UNNAMED } else { name }.into(), ..Maker::default() };
        let function =
            |frame: &Frame| Frame { function: frame.function.clone(), ..Frame::default() };
        key.stack.extend(stack.iter().filter(|_| name.is_empty()).map(function));
        let count = counts.entry(key.clone()).or_insert(0);
        // A few samples come and go by chance, and must not shift the others' places.
        let is_large = name.is_empty() && profile.allocations[i].size >= WORTH_WATCHING;
        *count += usize::from(is_large);
        keys[i] = (key, if is_large { *count } else { 0 });
    }
    keys
}

/// Adds the samples up by `key`, which also gives a name. The largest change comes first.
fn compare<K: Ord>(
    profiles: &[Profile; 2],
    key: impl Fn(usize, &Sample) -> Option<(K, String)>,
) -> Vec<Row> {
    let (mut sums, cpu) =
        (BTreeMap::<K, (String, [Stall; 2])>::new(), profiles.each_ref().map(|p| p.cpu_seconds));
    for (side, profile) in profiles.iter().enumerate() {
        for (_, sample) in profile.regions.iter().flat_map(|region| profile.placed_in(region)) {
            let Some((key, name)) = key(side, sample) else { continue };
            let (known_as, stalls) = sums.entry(key).or_default();
            *known_as = name;
            stalls[side].seconds += sample.seconds();
            stalls[side].variance += sample.seconds().powi(2);
        }
    }
    let mut rows =
        Vec::from_iter(sums.into_values().map(|(name, stalls)| Row::of(name, stalls, cpu)));

    rows.sort_by(|a, b| (b.new - b.old).abs().total_cmp(&(a.new - a.old).abs()));
    rows
}

fn differences([old, new]: &[Profile; 2]) -> Vec<String> {
    let facts = |profile: &Profile| {
        let own = profile.circumstances.clone().unwrap_or_default();
        let day = own.date.split('T').next().unwrap_or_default().to_owned();
        [
            own.cpu,
            own.kernel,
            own.thp,
            own.pagefit,
            day,
            profile.source.clone(),
            profile.command.join(" "),
        ]
    };
    let names =
        ["CPU", "kernel", "THP setting", "version of pagefit", "date", "sampler", "command"];
    let known = |fact: String| if fact.is_empty() { "unknown".into() } else { fact };
    let pairs =
        names.into_iter().zip(facts(old).into_iter().zip(facts(new))).filter(|(_, (a, b))| a != b);
    pairs
        .map(|(name, (a, b))| format!("the {name} differs: {}, and then {}", known(a), known(b)))
        .collect()
}

fn load(path: &Path) -> Result<Profile> {
    let (profile, _) = Samples::load(path, None)?.into_parts();
    let cause = format!(
        "cannot compare {}: it does not say how long the program ran and waited",
        path.display()
    );
    (profile.cpu_seconds > 0.0 && profile.basis == Kind::Miss)
        .then_some(profile)
        .ok_or_else(|| failure(cause, "give two profiles from pagefit record"))
}

pub fn diff(options: cli::Diff) -> Result<()> {
    let profiles = [load(&options.old)?, load(&options.new)?];
    let keys = profiles.each_ref().map(keys);
    let names = profiles.each_ref().map(|profile| allocation::names(&profile.allocations));
    let mut allocations = compare(&profiles, |side, sample| {
        let i = sample.allocation? as usize;
        let key = &keys[side][i];
        Some((key, if key.0.name.is_empty() { &names[side][i].0 } else { &key.0.name }.clone()))
    });
    let mut functions = compare(&profiles, |side, sample| {
        let name = &profiles[side].functions[sample.function? as usize].name;
        Some((name, name.clone()))
    });
    let total = compare(&profiles, |_, _| Some(((), "all memory".into()))).pop();
    let total = total.unwrap_or_else(|| Row::of("all memory".into(), Default::default(), [1.0; 2]));
    let cpu = profiles.each_ref().map(|profile| profile.cpu_seconds);
    for rows in [&mut allocations, &mut functions] {
        rows.retain(|row| row.old >= LEAST_SHARE * cpu[0] || row.new >= LEAST_SHARE * cpu[1]);
    }
    // Functions are inlined and renamed from one build to the next, so they decide nothing. Memory is
    // renamed too, and that leaves the total as it was.
    // So a rise counts only beside the rest of the program, and if half of it shows in the total.
    let exceeds_threshold = options.threshold.is_some_and(|threshold| {
        let rose = |row: &Row| {
            let slowdown = ((cpu[1] - row.new) / (cpu[0] - row.old)).max(1.0);
            row.is_beyond_noise
                && row.new > row.old * slowdown * (1.0 + threshold.fraction())
                && 2.0 * (total.new - total.old) >= row.new - row.old
        };
        allocations.iter().chain([&total]).any(rose)
    });
    let report = Report {
        version: VERSION,
        total,
        allocations,
        functions,
        differences: differences(&profiles),
        exceeds_threshold,
    };
    if options.output.json {
        output::print(&output::json(&report)?)?;
    } else {
        let table = |what, rows: &mut dyn Iterator<Item = &Row>| {
            output::table(
                &[">old", ">new", ">change", "is", what],
                rows.take(LISTED).map(Row::cells),
            )
        };
        let mut result = String::from_iter(
            report.differences.iter().map(|note| format!("note: {}\n", text(note))),
        );
        result += &format!(
            "The program used {:.2} s of CPU time, and then {:.2} s. It waited for memory:\n",
            profiles[0].cpu_seconds, profiles[1].cpu_seconds
        );
        result +=
            &table("by allocation", &mut [&report.total].into_iter().chain(&report.allocations));
        result += &format!("\n{}", table("by function", &mut report.functions.iter()));
        let mut rows = [&report.total].into_iter().chain(&report.allocations);
        result.extend(rows.any(|row| row.is_like_the_rest).then_some(
            "\n\"like the rest\" is a real change, but the whole program changed with it, as a faster or slower machine would also cause.\nTo rule that out, time both versions in turns.\n",
        ));
        result.extend(
            exceeds_threshold.then_some("\nA rise is beyond both the noise and --threshold.\n"),
        );
        output::print(&result)?;
    }
    if exceeds_threshold {
        std::process::exit(ROSE);
    }
    Ok(())
}
