//! `pagefit bench`

use crate::output::{self, VERSION, failure};
use crate::statistics::Estimate;
use crate::{cli, files};
use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use pagefit_core::Bytes;
use pagefit_linux::signals;
use serde::{Deserialize, Serialize};
use std::io::{Read, Seek};
use std::process::{Command, Stdio};
use std::time::Instant;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Variant {
    Default,
    HugeEverywhere,
    Pagefit,
}

impl Variant {
    const ALL: [Self; 3] = [Self::Default, Self::HugeEverywhere, Self::Pagefit];

    fn name(self) -> &'static str {
        ["default", "huge everywhere", "pagefit"][self as usize]
    }
}

#[derive(Clone, Copy, Serialize)]
struct Trial {
    seconds: f64,
    peak_resident: Bytes,
    /// The percentage of the anonymous memory that was in huge pages, where a tuner saw it.
    huge: Option<f64>,
}

#[derive(Serialize)]
struct Row {
    name: Variant,
    seconds: Estimate,
    peak_resident: Estimate,
    /// Percentages against the default, paired by round.
    time_change: Estimate,
    memory_change: Estimate,
    huge: Option<f64>,
    runs: Vec<Trial>,
}

#[derive(Serialize)]
struct Report {
    version: u32,
    runs: u32,
    verdict: String,
    variants: Vec<Row>,
}

/// Every variant starts the program through `env`, so that they differ in nothing else.
fn command(variant: Variant, options: &cli::Bench) -> Result<Command> {
    let mut command = Command::new(if variant == Variant::Default {
        "env".into()
    } else {
        std::env::current_exe()?
    });
    match variant {
        Variant::Default => {}
        Variant::HugeEverywhere => {
            // This has glibc grow its heap by whole huge pages, which nothing outside can do.
            let others = std::env::var("GLIBC_TUNABLES").map(|set| set + ":").unwrap_or_default();
            command.args(["run", "--json", "--everywhere", "--", "env"]);
            command.arg(format!("GLIBC_TUNABLES={others}glibc.malloc.hugetlb=1"));
        }
        Variant::Pagefit => {
            command.args(["run", "--json"]);
            command
                .args(options.plan.iter().flat_map(|plan| ["--plan".as_ref(), plan.as_os_str()]));
            command.args(options.budgets.budget.map(|b| format!("--budget={}", String::from(b))));
            command.args(
                options.budgets.huge_budget.map(|b| format!("--huge-budget={}", String::from(b))),
            );
            command.args(["--", "env"]);
        }
    }
    command.args(&options.command);
    Ok(command)
}

/// The huge share in the summary that ends a tuned run's messages.
fn huge_share(messages: &str) -> Option<f64> {
    #[derive(Deserialize)]
    struct Summary {
        resident: Bytes,
        huge: Bytes,
    }
    let summary: Summary =
        serde_json::from_str(messages[messages.rfind("{\"version\"")?..].lines().next()?).ok()?;
    Some(100.0 * summary.huge.share_of(summary.resident).min(1.0))
}

/// Runs the program once. It must end as it did the `first` time: solvers succeed with 10 or 20.
fn trial(variant: Variant, options: &cli::Bench, first: &mut Option<i32>) -> Result<Trial> {
    let mut log = tempfile::tempfile().map_err(|e| {
        failure(
            format!("cannot make a temporary file: {e}"),
            "set TMPDIR to a folder that you may write to",
        )
    })?;
    let (mut command, name) = (command(variant, options)?, &options.command[0]);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log.try_clone()?);
    let start = Instant::now();
    let child = command.spawn().map_err(|e| {
        failure(format!("cannot run {name:?}: {e}"), "check the name, PATH and its permissions")
    })?;
    let (status, peak_resident) = signals::wait_and_measure(child)?;
    let seconds = start.elapsed().as_secs_f64();
    let mut tail = Vec::new();
    log.seek(std::io::SeekFrom::Start(log.metadata()?.len().saturating_sub(1 << 20)))?;
    log.read_to_end(&mut tail)?;
    let messages = String::from_utf8_lossy(&tail);
    if status
        .code()
        .is_none_or(|code| ![0, 10, 20].contains(&code) || code != *first.get_or_insert(code))
    {
        let last = messages
            .lines()
            .rfind(|line| !line.starts_with("{\"version\""))
            .map(|line| format!(": {line:.200}"));
        let what = format!(
            "{name:?} failed in the {} run ({status}){}",
            variant.name(),
            last.unwrap_or_default()
        );
        return Err(failure(
            what,
            "give a command that succeeds every time, with no input; wrap it in sh -c if need be",
        ));
    }
    Ok(Trial {
        seconds,
        peak_resident,
        huge: huge_share(&messages).filter(|_| variant != Variant::Default),
    })
}

fn row(name: Variant, runs: &[Trial], default: &[Trial]) -> Row {
    let seconds = |runs: &[Trial]| runs.iter().map(|r| r.seconds).collect::<Vec<_>>();
    let memory = |runs: &[Trial]| runs.iter().map(|r| r.peak_resident.0 as f64).collect::<Vec<_>>();
    Row {
        name,
        seconds: Estimate::of(&seconds(runs)),
        peak_resident: Estimate::of(&memory(runs)),
        time_change: Estimate::change(&seconds(default), &seconds(runs)),
        memory_change: Estimate::change(&memory(default), &memory(runs)),
        huge: runs.iter().map(|r| r.huge).sum::<Option<f64>>().map(|sum| sum / runs.len() as f64),
        runs: runs.to_vec(),
    }
}

fn verdict(pagefit: &Row) -> String {
    let (time, memory) = (pagefit.time_change, pagefit.memory_change);
    let memory = match memory.excludes_zero() && memory.mean.abs() >= 0.05 {
        true => format!(
            "{:.1}% {} memory",
            memory.mean.abs(),
            if memory.mean > 0.0 { "more" } else { "less" }
        ),
        false => "no difference in memory".into(),
    };
    if time.excludes_zero() {
        format!(
            "pagefit takes {:.1}% {} time, with {memory}",
            time.mean.abs(),
            if time.mean > 0.0 { "more" } else { "less" }
        )
    } else {
        format!(
            "no difference in time shows between pagefit and the default, with {memory}; more --runs narrow the interval"
        )
    }
}

fn table(report: &Report) -> String {
    let cells = |row: &Row| {
        let change = |e: Estimate| {
            if row.name == Variant::Default {
                String::new()
            } else {
                format!("{:+.1}% ({:+.1} to {:+.1})", e.mean, e.low, e.high)
            }
        };
        let (time, memory) = (row.seconds, row.peak_resident);
        let digits = if time.mean < 1.0 { 4 } else { 2 };
        vec![
            row.name.name().into(),
            format!("{:.digits$} ± {:.digits$} s", time.mean, time.high - time.mean),
            change(row.time_change),
            Bytes(memory.mean as u64).to_string(),
            change(row.memory_change),
            row.huge.map_or(String::new(), |share| format!("{share:.0}%")),
        ]
    };
    let table = output::table(
        &["", ">time", "change", ">peak memory", "change", ">huge"],
        report.variants.iter().map(cells),
    );
    format!(
        "{table}\n{} interleaved runs each, with 95% intervals: {}.\n",
        report.runs, report.verdict
    )
}

pub fn bench(options: cli::Bench) -> Result<()> {
    options.plan.as_deref().map(files::load_plan).transpose()?;
    signals::set_ignored(libc::SIGCHLD, false);
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} runs, {eta} left: {msg}")?;
    let bar = ProgressBar::new(u64::from(3 * options.runs + 1))
        .with_style(style)
        .with_finish(indicatif::ProgressFinish::AndClear);
    let mut first = None;
    let mut run = |variant: Variant, label: &'static str| {
        bar.set_message(label);
        trial(variant, &options, &mut first).inspect(|_| bar.inc(1))
    };
    run(Variant::Default, "warming up")?;
    let mut trials = [const { Vec::new() }; 3];
    for round in 0..options.runs as usize {
        // The order rotates, so that no variant always follows the same other.
        let step = 1 + round / 3 % 2;
        for variant in (0..3).map(|i| Variant::ALL[(round + i * step) % 3]) {
            trials[variant as usize].push(run(variant, variant.name())?);
        }
    }
    bar.finish_and_clear();
    let variants: Vec<Row> =
        Variant::ALL.iter().map(|&v| row(v, &trials[v as usize], &trials[0])).collect();
    let report = Report {
        version: VERSION,
        runs: options.runs,
        verdict: verdict(&variants[Variant::Pagefit as usize]),
        variants,
    };
    output::print(&if options.output.json { output::json(&report)? } else { table(&report) })
}
