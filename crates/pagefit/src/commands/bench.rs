//! `pagefit bench`

use crate::interrupts::{Interrupted, Interrupts};
use crate::output::{self, VERSION, failure};
use crate::statistics::Estimate;
use crate::{cli, files};
use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use pagefit_linux::Pid;
use pagefit_linux::signals;
use pagefit_types::Bytes;
use rustix::fs::FileType;
use serde::{Deserialize, Serialize};
use std::ffi::OsStr;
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
    /// The whole rounds, which are fewer than were asked for after an interruption.
    runs: usize,
    /// What the program exited with, every time.
    status: i32,
    warnings: Vec<String>,
    verdict: String,
    variants: Vec<Row>,
}

/// Refuses what `env` would not run, or would take for a variable and time in its place.
fn check_program(name: &OsStr) -> Result<()> {
    let text = name.to_string_lossy();
    let is_found = which::which(name).is_ok();
    let (cause, fix) = if !is_found && text.contains(char::is_whitespace) {
        let quoted = text.replace('\'', r"'\''");
        ("bench starts no shell", format!("pagefit bench -- sh -c '{quoted}'"))
    } else if text.contains('=') {
        ("its name has =", "to set a variable, use: pagefit bench -- env NAME=VALUE CMD".into())
    } else if !is_found {
        let fix = "check the name, PATH and its permissions; a program in this folder needs ./";
        ("there is no such program", fix.into())
    } else {
        return Ok(());
    };
    Err(failure(format!("cannot run {name:?}: {cause}"), fix))
}

/// A script may have given bench its own input without meaning to, so this is no error.
fn unused_input() -> Option<String> {
    let kind = FileType::from_raw_mode(rustix::fs::fstat(std::io::stdin()).ok()?.st_mode);
    matches!(kind, FileType::RegularFile | FileType::Fifo).then(|| {
        let fix = "redirect it for each run: pagefit bench -- sh -c 'CMD <FILE'";
        failure("standard input is not passed on, so the program gets empty input", fix).to_string()
    })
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
fn trial(
    variant: Variant,
    options: &cli::Bench,
    interrupts: &Interrupts,
    first: &mut Option<i32>,
) -> Result<Trial> {
    let mut log = tempfile::tempfile().map_err(|e| {
        failure(
            format!("cannot make a temporary file: {e}"),
            "set TMPDIR to a folder that you may write to",
        )
    })?;
    let (mut command, name) = (command(variant, options)?, &options.command[0]);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log.try_clone()?);
    let start = Instant::now();
    let child = interrupts.spawn(&mut command).map_err(|e| {
        failure(format!("cannot run {name:?}: {e}"), "check the name, PATH and its permissions")
    })?;
    interrupts.wait_for(&child)?;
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
    let Report { runs, status, verdict, .. } = report;
    let failing = match status {
        0 => String::new(),
        _ => format!(
            "Every run exited with status {status}, which is a failure unless the program is a SAT solver.\n"
        ),
    };
    format!("{table}\n{runs} interleaved runs each, with 95% intervals: {verdict}.\n{failing}")
}

/// Adds each round once it is whole, since the runs are compared in pairs.
fn measure(
    options: &cli::Bench,
    interrupts: &Interrupts,
    status: &mut Option<i32>,
    rounds: &mut Vec<Vec<Trial>>,
) -> Result<()> {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} runs, {eta} left: {msg}")?;
    let bar = ProgressBar::new(u64::from(3 * options.runs + 1))
        .with_style(style)
        .with_finish(indicatif::ProgressFinish::AndClear);
    let mut run = |variant: Variant, label: &'static str| {
        bar.set_message(label);
        trial(variant, options, interrupts, status).inspect(|_| bar.inc(1))
    };
    run(Variant::Default, "warming up")?;
    for round in 0..options.runs as usize {
        // The order rotates, so that no variant always follows the same other.
        let step = 1 + round / 3 % 2;
        let mut trials = [None; 3];
        for variant in (0..3).map(|i| Variant::ALL[(round + i * step) % 3]) {
            trials[variant as usize] = Some(run(variant, variant.name())?);
        }
        rounds.push(trials.into_iter().flatten().collect());
    }
    Ok(())
}

fn report(rounds: &[Vec<Trial>], status: i32, warnings: Vec<String>) -> Report {
    let runs_of = |variant: Variant| Vec::from_iter(rounds.iter().map(|r| r[variant as usize]));
    let variants = Variant::ALL.map(|v| row(v, &runs_of(v), &runs_of(Variant::Default)));
    let verdict = verdict(&variants[Variant::Pagefit as usize]);
    let (runs, variants) = (rounds.len(), variants.into());
    Report { version: VERSION, runs, status, warnings, verdict, variants }
}

pub fn bench(options: cli::Bench) -> Result<()> {
    options.plan.as_deref().map(files::load_plan).transpose()?;
    check_program(&options.command[0])?;
    let mut warnings = Vec::new();
    let mut warn = |warning: String| {
        output::note(&format!("warning: {warning}"));
        warnings.push(warning);
    };
    unused_input().map(&mut warn);
    let (interrupts, mut status, mut rounds) = (Interrupts::block(), None, Vec::new());
    let stopped = measure(&options, &interrupts, &mut status, &mut rounds).err();
    let stopped = stopped.map(anyhow::Error::downcast::<Interrupted>).transpose()?;
    if let Some(cause) = &stopped {
        warn(format!("{cause} after {} of {} rounds", rounds.len(), options.runs));
    }
    if let Some(status) = status.filter(|_| !rounds.is_empty()) {
        let report = report(&rounds, status, warnings);
        output::print(&if options.output.json { output::json(&report)? } else { table(&report) })?;
    }
    // A shell ends its loop only if the signal has killed the command.
    stopped.inspect(|cause| signals::send(Pid::this(), cause.0, None));
    Ok(())
}
