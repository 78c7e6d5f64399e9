//! `pagefit trial`

mod judge;
mod measure;

use crate::cli;
use crate::interrupts::{Interrupted, Interrupts};
use crate::output::{self, VERSION, failure};
use crate::statistics::{Estimate, USUAL_CONFIDENCE};
use anyhow::Result;
use judge::{Pair, Period, Verdict};
use measure::{Kind, Measure};
use pagefit_engine::{Goal, Start};
use pagefit_linux::{Pid, process, remote, signals};
use pagefit_runtime::switch::Switch;
use pagefit_runtime::{Runtime, calibration};
use pagefit_types::Bytes;
use serde::Serialize;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// With fewer pairs an interval says little, so these are run however long they take.
const LEAST_PAIRS: usize = 4;
/// A period counts only if this share of the hot memory is in the pages that it is meant to show.
const SWITCHED: f64 = 0.75;

#[derive(Serialize)]
struct Report {
    version: u32,
    verdict: Verdict,
    measure: Kind,
    /// From small pages to huge ones, in percent.
    change: Option<Estimate>,
    change_per_cpu_second: Option<Estimate>,
    /// The memory that was switched, and what its huge pages add.
    hot: Bytes,
    added: Bytes,
    /// It cannot be split, and so was left alone.
    shared: Bytes,
    seconds: f64,
    pairs: Vec<Pair>,
}

fn cpu_times(switch: &Switch) -> BTreeMap<Pid, Duration> {
    let pids = switch.processes().into_iter().map(|process| process.pid);
    pids.filter_map(|pid| Some((pid, process::cpu_time(pid)?))).collect()
}

fn set(switch: &mut Switch, huge: bool) -> Result<()> {
    let share = switch
        .set(huge)
        .map_err(|error| failure(format!("cannot split its huge pages: {error}"), "use sudo"))?;
    let (pages, fix) = match huge {
        _ if switch.has_ended() => {
            return Err(failure("the process has ended", "try it while it runs"));
        }
        true => (
            "huge",
            "pagefit attach says why; memory may be fragmented, or the service may have freed it",
        ),
        false => {
            ("small", "try when no forked child shares its memory; locked memory cannot be split")
        }
    };
    let cause =
        format!("only {:.0}% of the hot memory could be put on {pages} pages", 100.0 * share);
    if share >= SWITCHED { Ok(()) } else { Err(failure(cause, fix)) }
}

fn period(switch: &mut Switch, measure: &Measure, huge: bool) -> Result<Period> {
    set(switch, huge)?;
    measure.settle()?;
    let (before, began) = (cpu_times(switch), Instant::now());
    let value = measure.over_a_period()?;
    let used = |(pid, now): (Pid, Duration)| {
        now.saturating_sub(before.get(&pid).copied().unwrap_or_default())
    };
    let cores =
        cpu_times(switch).into_iter().map(used).sum::<Duration>().div_duration_f64(began.elapsed());
    Ok(Period {
        value: value.own,
        per_cpu_second: value.work.filter(|_| cores > 0.0).map(|work| work / cores),
    })
}

fn experiment(
    options: &cli::Trial,
    switch: &mut Switch,
    interrupts: &Interrupts,
) -> Result<Report> {
    let (began, measure) = (Instant::now(), Measure::new(options, interrupts)?);
    // A measure that cannot serve is found before anything is changed.
    measure.over_a_period()?;
    output::note(&format!(
        "finding the hot memory of process {}; Ctrl-C puts it back as it was",
        options.pid
    ));
    switch.learn(options.duration / 3, |time| interrupts.pause(time))?;
    let (hot, added) = (switch.hot(), switch.held().added);
    let shared =
        switch.processes().iter().map(|process| process.shared()).max().unwrap_or_default();
    if hot == Bytes::ZERO {
        let cause = "there is nothing to switch: its own memory is cold, sparse or huge already, and shared memory cannot be switched back";
        let fix =
            format!("keep it under load; sudo pagefit attach {} --dry-run says more", options.pid);
        return Err(failure(cause, fix));
    }
    output::note(&format!(
        "switching {hot} between small and huge pages, for {:?} in all",
        options.duration
    ));
    let progress = indicatif::ProgressBar::new(options.duration.as_secs());
    let mut pairs = Vec::new();
    while pairs.len() < LEAST_PAIRS || began.elapsed() < options.duration {
        let is_huge_first = fastrand::bool();
        let first = period(switch, &measure, is_huge_first)?;
        let second = period(switch, &measure, !is_huge_first)?;
        let (small, huge) = if is_huge_first { (second, first) } else { (first, second) };
        tracing::debug!(small = small.value, huge = huge.value, "a pair of periods");
        pairs.push(Pair { small, huge });
        progress.set_position(began.elapsed().as_secs());
    }
    progress.finish_and_clear();
    let first = pairs[0].small.value;
    if pairs.iter().all(|pair| pair.small.value == first && pair.huge.value == first) {
        let fix = "have it measure the service afresh each time; for a running total, add --total";
        return Err(failure(format!("the probe gave {first} every time"), fix));
    }
    let verdict = judge::judge(&pairs, measure.kind);
    if verdict == Verdict::Better {
        set(switch, true)?;
    }
    Ok(Report {
        version: VERSION,
        verdict,
        measure: measure.kind,
        change: judge::change(&pairs, |period| Some(period.value), USUAL_CONFIDENCE),
        change_per_cpu_second: judge::change(
            &pairs,
            |period| period.per_cpu_second,
            USUAL_CONFIDENCE,
        ),
        hot,
        added,
        shared,
        seconds: began.elapsed().as_secs_f64(),
        pairs,
    })
}

fn describe(report: &Report, options: &cli::Trial) -> String {
    let name = match report.measure {
        Kind::Rate => "work in each second",
        Kind::Latency => "mean latency",
        Kind::Score | Kind::Cost => "the probe's number",
    };
    let row = |(name, change): (&str, Option<Estimate>)| {
        let Estimate { mean, low, high } = change?;
        Some(vec![name.into(), format!("{mean:+.1}%"), format!("{low:+.1} to {high:+.1}")])
    };
    let rows = [(name, report.change), ("work for each CPU second", report.change_per_cpu_second)];
    let Report { hot, added, shared, pairs, .. } = report;
    let mut text = format!(
        "{hot} on huge pages, with at most {added} added, in {} pairs of periods:\n",
        pairs.len()
    );
    text +=
        &output::table(&["measure", ">change", ">95% interval"], rows.into_iter().filter_map(row));
    if shared > hot {
        text +=
            &format!("{shared} of shared memory was left out, since it cannot be switched back.\n");
    }
    let flag = if options.pauses.pause_threads { " --pause-threads" } else { "" };
    text + &match report.verdict {
        Verdict::Better => format!("Huge pages are better, and they stay. To take them back: pagefit attach {} --undo{flag}\n", options.pid),
        Verdict::Worse => "Huge pages are worse. The service is back on small pages.\n".into(),
        Verdict::NotShown => "No difference was shown. The service is back on small pages. A longer --for narrows the intervals.\n".into(),
    }
}

pub fn trial(options: cli::Trial) -> Result<()> {
    remote::prepare();
    let (pid, process) = (options.pid, super::open(options.pid)?);
    let runtime = Runtime::new(calibration::cached().unwrap_or_default(), options.pauses.consent());
    if let Some((cause, fix)) = runtime.capabilities().obstacle() {
        return Err(failure(format!("cannot tune process {pid}: {cause}"), fix));
    }
    super::attach::check_access(&process, runtime.capabilities())?;
    let no_code = cli::Code { code_threshold: None };
    let mut limits =
        super::settings(Goal::Tune, Start::Running, options.budgets, no_code, None).limits;
    limits.stall_limit = Some(options.stall_limit);
    let mut switch = Switch::new(runtime, process.dir, limits)?;
    let undo = format!("pagefit attach {pid} --undo");
    if switch.held().huge > Bytes::ZERO {
        return Err(failure(
            format!("process {pid} is tuned already"),
            format!("take that back first: {undo}"),
        ));
    }
    let interrupts = Interrupts::block();
    let result = experiment(&options, &mut switch, &interrupts);
    if !result.as_ref().is_ok_and(|report| report.verdict == Verdict::Better) {
        _ = switch.set(false);
        if let left @ Bytes(1..) = switch.held().huge {
            output::note(&format!(
                "warning: {left} could not be put back on small pages\n  fix: later, run {undo}"
            ));
        }
    }
    drop((switch, interrupts));
    if let Some(Interrupted(number)) = result.as_ref().err().and_then(|error| error.downcast_ref())
    {
        output::note("interrupted, so there is no verdict");
        signals::send(Pid::this(), *number, None);
    }
    let report = result?;
    output::print(&if options.output.json {
        output::json(&report)?
    } else {
        describe(&report, &options)
    })
}
