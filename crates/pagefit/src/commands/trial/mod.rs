//! `pagefit trial`

mod judge;
mod measure;

use crate::cli;
use crate::interrupts::{Interrupted, Interrupts};
use crate::output::{self, VERSION, failure};
use crate::statistics::{Estimate, USUAL_CONFIDENCE};
use anyhow::Result;
use judge::{LEAST_PAIRS, Pair, Period, Verdict};
use measure::{Kind, Measure};
use pagefit_engine::{Goal, Start};
use pagefit_linux::{Pid, process, remote, signals};
use pagefit_runtime::switch::Switch;
use pagefit_runtime::{Runtime, calibration};
use pagefit_types::Bytes;
use serde::Serialize;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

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
    resident: Bytes,
    /// It cannot be split, and so was left alone.
    shared: Bytes,
    seconds: f64,
    pairs: Vec<Pair>,
}

fn cpu_times(switch: &Switch) -> BTreeMap<Pid, Duration> {
    let pids = switch.processes().into_iter().map(|process| process.pid);
    pids.filter_map(|pid| Some((pid, process::cpu_time(pid)?))).collect()
}

struct Experiment<'a> {
    options: &'a cli::Trial,
    switch: &'a mut Switch,
    interrupts: &'a Interrupts,
    measure: Measure<'a>,
    /// Those of all periods, in their order.
    values: Vec<f64>,
}

impl Experiment<'_> {
    /// Returns whether enough of the hot memory is then in those pages.
    fn set(&mut self, huge: bool) -> Result<bool> {
        if huge && self.switch.huge_share() < 1.0 {
            self.switch.make_huge(|time| self.interrupts.pause(time))?;
        } else if !huge {
            let refused =
                |error| failure(format!("cannot split its huge pages: {error}"), "use sudo");
            self.switch.make_small().map_err(refused)?;
        }
        let share = self.switch.huge_share();
        Ok(if huge { share } else { 1.0 - share } >= SWITCHED)
    }

    /// None if the memory could not be switched, as while a forked child shares it.
    fn period(&mut self, huge: bool) -> Result<Option<Period>> {
        let (began, length) = (Instant::now(), self.options.period);
        if !self.set(huge)? {
            return self.interrupts.sleep(length).map(|()| None);
        }
        // The service first works off what the switch has held up.
        self.interrupts.sleep(began.elapsed().clamp(length / 8, length))?;
        let (before, began) = (cpu_times(self.switch), Instant::now());
        let value = self.measure.over_a_period()?;
        let (after, elapsed) = (cpu_times(self.switch), began.elapsed());
        let used = after.values().sum::<Duration>().saturating_sub(before.values().sum());
        let is_known = before.keys().eq(after.keys()) && !used.is_zero();
        let per_cpu_second =
            value.work.filter(|_| is_known).map(|work| work / used.div_duration_f64(elapsed));
        self.values.push(value.own);
        Ok(Some(Period { value: value.own, per_cpu_second }))
    }

    fn pair(&mut self) -> Result<Option<Pair>> {
        let is_huge_first = fastrand::bool();
        let Some(first) = self.period(is_huge_first)? else { return Ok(None) };
        let Some(second) = self.period(!is_huge_first)? else { return Ok(None) };
        let (small, huge) = if is_huge_first { (second, first) } else { (first, second) };
        tracing::debug!(small = small.value, huge = huge.value, "a pair of periods");
        if self.values.len() >= 2 * LEAST_PAIRS
            && matches!(self.measure.kind, Kind::Score | Kind::Cost)
            && self.values.is_sorted()
        {
            let fix =
                "have it measure the service afresh each time; for a running total, add --total";
            return Err(failure("the probe's number stays the same, or only rises", fix));
        }
        Ok(Some(Pair { small, huge }))
    }

    /// Goes on until `end`, and beyond that for as long as it lacks pairs and gets them.
    fn pairs(&mut self, end: Instant) -> Result<Vec<Pair>> {
        let (began, mut pairs, mut is_getting_them) = (Instant::now(), Vec::new(), true);
        let progress = indicatif::ProgressBar::new(end.saturating_duration_since(began).as_secs());
        while Instant::now() < end || pairs.len() < LEAST_PAIRS && is_getting_them {
            is_getting_them = self.pair()?.map(|pair| pairs.push(pair)).is_some();
            anyhow::ensure!(!self.switch.has_ended());
            progress.set_position(began.elapsed().as_secs());
        }
        progress.finish_and_clear();
        let cause = "its hot memory could too seldom be switched: a forked child may share it, or memory may be fragmented";
        anyhow::ensure!(
            pairs.len() >= LEAST_PAIRS,
            failure(cause, "try when it does not fork to save; -v says why each change failed")
        );
        Ok(pairs)
    }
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
    let resident =
        switch.processes().iter().flat_map(|process| process.anonymous()).max().unwrap_or_default();
    switch.learn(options.duration / 2, |time| interrupts.pause(time))?;
    let (hot, added) = (switch.hot(), switch.held().added);
    let shared =
        switch.processes().iter().map(|process| process.shared()).max().unwrap_or_default();
    if hot == Bytes::ZERO {
        let cause = "there is nothing to switch: its own memory is cold, sparse, huge already or shared with a forked child, and shared memory cannot be switched back";
        let fix =
            format!("keep it under load; sudo pagefit attach {} --dry-run says more", options.pid);
        return Err(failure(cause, fix));
    }
    output::note(&format!(
        "switching {hot} of {resident} between small and huge pages, for {:?} in all",
        options.duration
    ));
    let kind = measure.kind;
    let mut experiment = Experiment { options, switch, interrupts, measure, values: Vec::new() };
    let pairs = experiment.pairs(began + options.duration)?;
    let verdict = judge::judge(&pairs, kind);
    if verdict == Verdict::Better {
        experiment.set(true)?;
    }
    Ok(Report {
        version: VERSION,
        verdict,
        measure: kind,
        change: judge::change(&pairs, |period| Some(period.value), USUAL_CONFIDENCE),
        change_per_cpu_second: judge::change(
            &pairs,
            |period| period.per_cpu_second,
            USUAL_CONFIDENCE,
        ),
        hot,
        added,
        resident,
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
    let Report { hot, added, resident, shared, pairs, .. } = report;
    let mut text = format!(
        "{hot} of {resident} on huge pages, with at most {added} added, in {} pairs of periods:\n",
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
        _ = switch.make_small();
        if let left @ Bytes(1..) = switch.held().huge {
            output::note(&format!(
                "warning: {left} could not be put back on small pages\n  fix: later, run {undo}"
            ));
        }
    }
    let has_ended = switch.has_ended();
    drop((switch, interrupts));
    if let Some(Interrupted(number)) = result.as_ref().err().and_then(|error| error.downcast_ref())
    {
        output::note("interrupted, so there is no verdict");
        signals::send(Pid::this(), *number, None);
    }
    let ended = || {
        failure(format!("process {pid} has ended, so there is no verdict"), "try it while it runs")
    };
    let report = result.map_err(|error| if has_ended { ended() } else { error })?;
    output::print(&if options.output.json {
        output::json(&report)?
    } else {
        describe(&report, &options)
    })
}
