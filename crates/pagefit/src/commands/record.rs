//! `pagefit record`

use crate::cli::{self, Source};
use crate::files::Destination;
use crate::output::{self, VERSION, failure};
use crate::tuner::{Family, Findings, Goal, Tuner};
use anyhow::Result;
use pagefit_core::planner::{self, Request};
use pagefit_core::profile::{self, Kind, Profile};
use pagefit_core::{Bytes, Tlb};
use pagefit_linux::launch::{self, Verdict};
use pagefit_linux::signals::{SignalSet, Status};
use pagefit_linux::{Pid, remote};
use pagefit_sample::timer::Method;
use serde::Serialize;
use std::time::{Duration, Instant};

/// Huge pages remove a third or so of a stall, so this share of the time is worth about 5%.
const WORTHWHILE: f64 = 15.0;

#[derive(Serialize)]
struct Answer {
    version: u32,
    would_help: bool,
    reason: String,
    source: String,
    seconds: f64,
    misses: usize,
    /// The percentage of CPU time spent waiting for scattered memory in small pages.
    stalled: f64,
    resident: Bytes,
    /// The memory that a plan would put in huge pages.
    hot: Bytes,
    tlb_reach: Bytes,
}

fn answer(profile: &Profile, tlb: Tlb) -> Answer {
    let sizes = vec![profile.pages.base, profile.pages.huge];
    let plan = planner::plan_profile(profile, &Request { sizes, ..Request::for_tlb(tlb) });
    let hot: Bytes = plan.large().map(|t| t.size).sum();
    let (mut all, mut small) = (0.0, 0.0);
    for region in &profile.regions {
        let misses = region.samples.iter().filter(|s| s.kind == Kind::Miss);
        let seconds = misses.map(|s| f64::from(s.weight_ns.unwrap_or(0)) * 1e-9).sum::<f64>();
        all += seconds;
        small += seconds * (1.0 - region.huge.share_of(region.resident()));
    }
    let percent = |seconds: f64| (100.0 * seconds / profile.cpu_seconds.max(0.01)).min(100.0);
    let (stalled, tlb_reach) = (percent(small), profile.pages.base * tlb.entries.into());
    let (would_help, reason) = if profile.regions.is_empty() {
        (
            false,
            "too little of its memory can be tuned; shared, file and opted-out memory cannot"
                .to_owned(),
        )
    } else if stalled < WORTHWHILE && percent(all) >= WORTHWHILE {
        (false, "the memory that it waits for is in huge pages already".to_owned())
    } else if stalled < WORTHWHILE {
        (false, format!("only {stalled:.0}% of its time waits for scattered memory"))
    } else if plan.coverage >= 50.0 && hot <= tlb_reach {
        (false, format!("its hot memory fits the {tlb_reach} that the TLB reaches"))
    } else if stalled * plan.coverage / 100.0 < WORTHWHILE {
        (
            false,
            format!(
                "{stalled:.0}% of its time waits for memory, but that is too sparse for the default budget"
            ),
        )
    } else {
        (
            true,
            format!(
                "{stalled:.0}% of its time waits for {hot} of scattered memory, and the TLB reaches {tlb_reach}"
            ),
        )
    };
    let (source, seconds, resident) =
        (profile.source.clone(), profile.seconds, profile.peak_resident);
    Answer {
        version: VERSION,
        would_help,
        reason,
        source,
        seconds,
        misses: profile.miss_count(),
        stalled,
        resident,
        hot,
        tlb_reach,
    }
}

fn watch(pid: Pid, duration: Option<Duration>) -> Result<Findings> {
    let mut tuner = Tuner::new(Goal::Record, Family::Of(super::open(pid)?.folder));
    let (stop, start) =
        (SignalSet::of(&[libc::SIGINT, libc::SIGTERM, libc::SIGHUP]), Instant::now());
    stop.block();
    if duration.is_none() {
        output::note(&format!("recording process {pid} until it ends; Ctrl-C stops and saves"));
    }
    while stop.take(tuner.tick()).is_none()
        && tuner.has_members()
        && duration.is_none_or(|d| start.elapsed() < d)
    {}
    Ok(tuner.finish())
}

pub fn record(options: cli::Record) -> Result<()> {
    if !matches!(options.source, Source::Auto | Source::Timer) {
        return Err(failure(
            "this version has no hardware or access-bit sampler",
            "use --source timer, which needs no PMU",
        ));
    }
    let destination = Destination::new(&options.path)?
        .spares(options.command.iter().map(std::path::Path::new))?;
    super::check_proc()?;
    let mut job = None;
    let findings = if let Some(pid) = options.pid {
        remote::prepare();
        watch(pid, options.duration)?
    } else {
        let job = job.insert(launch::start(&options.command, Verdict::Tuner, &[1, 2])?);
        let mut tuner = Tuner::new(Goal::Record, Family::Launched);
        let status = tuner.follow(job);
        if status != Status::Exited(0) {
            output::note(&format!(
                "warning: the program ended with status {}, so this may not be a whole run",
                status.code()
            ));
        }
        tuner.finish()
    };
    let Findings { capabilities, elapsed, peak_resident, outcomes, regions } = findings;
    let denied = || "neither perf events nor ptrace is permitted".to_owned();
    let unsampled = outcomes
        .iter()
        .all(|o| o.samples == 0)
        .then(|| outcomes.iter().find_map(|o| o.obstacle.clone()))
        .flatten();
    if let Some(cause) = Method::best(&capabilities).is_none().then(denied).or(unsampled) {
        return Err(failure(
            format!("cannot sample the program: {cause}"),
            "see pagefit doctor, or record with sudo",
        ));
    }
    let profile = Profile {
        format: profile::FORMAT.into(),
        version: profile::VERSION,
        source: outcomes.iter().find_map(|o| o.sampler).unwrap_or("timer").into(),
        command: options.command.iter().map(|a| a.to_string_lossy().into_owned()).collect(),
        pages: capabilities.thp.pages,
        seconds: elapsed.as_secs_f64(),
        cpu_seconds: outcomes.iter().map(|o| o.cpu_seconds).sum(),
        peak_resident,
        regions,
    };
    destination.save_json(&profile)?;
    let answer = answer(&profile, capabilities.tlb);
    if options.output.json {
        return output::print(&output::json(&answer)?);
    }
    let path = output::text(&options.path.to_string_lossy());
    let verdict = if answer.would_help { "would probably help" } else { "would probably not help" };
    let mut report = format!(
        "pagefit {verdict}: {}.\n{} misses in {:.1} s, saved in {path}\n",
        answer.reason, answer.misses, answer.seconds
    );
    if answer.would_help {
        report += "next: pagefit bench -- CMD measures the gain; pagefit plan PROFILE -o PLAN saves a plan\n";
    }
    output::print(&report)
}
