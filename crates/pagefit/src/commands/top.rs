//! `pagefit top`

use crate::cli;
use crate::output::{self, VERSION};
use anyhow::Result;
use pagefit_engine::verdict::{self, Finding};
use pagefit_engine::{ProcessReport, WORTH_WATCHING};
use pagefit_linux::process::{self, ProcDir};
use pagefit_linux::thp::{self, Thp};
use pagefit_linux::waste::{Estimator, SAMPLES};
use pagefit_linux::{Pid, Process, remote, root};
use pagefit_planner::Request;
use pagefit_runtime::{Tree, status};
use pagefit_sample::sampler::Source;
use pagefit_types::Bytes;
use pagefit_types::memory::SkipReason;
use pagefit_types::profile::{Name, Profile, Region};
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// How long the CPU times are watched, to choose whom to sample.
const GLANCE: Duration = Duration::from_millis(300);

/// The blocks that are sampled for waste over the whole machine, and the fewest in one process.
const SAMPLED_BLOCKS: (usize, usize) = (16 * SAMPLES, 8);
/// The text lists this many cgroups, and files of a process.
const LISTED: usize = 8;

#[derive(Serialize, JsonSchema)]
struct Row {
    pid: Pid,
    name: String,
    /// Its anonymous and shared memory.
    resident: Bytes,
    huge: Bytes,
    /// An estimate. Null if its memory may not be read.
    wasted: Option<Bytes>,
    /// In percent of one core.
    cpu: f64,
    /// The percentage of its CPU time that waits for random accesses to small pages. Null if it could not be sampled.
    stalled: Option<f64>,
    /// An estimate of the percentage that huge pages save.
    gain: Option<f64>,
    /// The verdict of `record`. Null if the samples give none.
    would_help: Option<bool>,
    /// The command that tunes it: `run`, `attach` or `daemon`.
    tuned_by: Option<String>,
    /// Why, in a sentence.
    reason: String,
    /// The data files that take 1% of its time. Its own sizes leave them out.
    files: Vec<DataFile>,
}

#[derive(Serialize, JsonSchema)]
struct DataFile {
    path: String,
    resident: Bytes,
    huge: Bytes,
    /// In percent of the process's CPU time.
    stalled: f64,
    /// Why it can have no huge pages, if so.
    barred: Option<SkipReason>,
}

/// The large processes of one container, unit or other cgroup.
#[derive(Default, Serialize, JsonSchema)]
struct Cgroup {
    path: String,
    resident: Bytes,
    wasted: Bytes,
    /// The process that wastes most.
    pid: Option<Pid>,
}

#[derive(Serialize, JsonSchema)]
pub struct Report {
    version: u32,
    seconds: f64,
    /// The total over all the processes of 8 MiB or more whose memory may be read.
    wasted: Bytes,
    /// Most waste first.
    cgroups: Vec<Cgroup>,
    /// Most to gain first.
    processes: Vec<Row>,
    /// The number of large processes that you may not inspect.
    closed: usize,
    /// The number beyond `--limit`.
    omitted: usize,
}

/// The large processes, those with the most memory and CPU time first, and how many are closed.
fn candidates() -> (Vec<ProcDir>, usize) {
    let (mut open, mut closed) = (Vec::new(), 0);
    for dir in process::everyone(root()).filter(|dir| dir.pid != Pid::this()) {
        let size = pagefit_runtime::tunable_size(&dir);
        let Some(stat) = dir.stat().filter(|_| size >= WORTH_WATCHING) else { continue };
        match dir.try_clone().and_then(Process::open) {
            Ok(_) => open.push((size, stat.cpu_time, dir)),
            Err(_) => closed += 1,
        }
    }
    std::thread::sleep(GLANCE);
    open.sort_by_cached_key(|(size, before, dir)| {
        let used = dir.stat().map_or(Duration::ZERO, |now| now.cpu_time.saturating_sub(*before));
        std::cmp::Reverse((used.as_millis() + 1) * u128::from(size.0))
    });
    (open.into_iter().map(|(_, _, dir)| dir).collect(), closed)
}

/// The waste in each process whose memory may be read, and in each cgroup.
fn survey(dirs: &[ProcDir]) -> (BTreeMap<Pid, Bytes>, Vec<Cgroup>) {
    let estimator = Estimator::new(&Thp::read(root(), thp::base_page()));
    let sizes = Vec::from_iter(dirs.iter().map(|dir| dir.anonymous().unwrap_or_default()));
    let total: Bytes = sizes.iter().copied().sum();
    let (mut wasted, mut cgroups) = (BTreeMap::new(), BTreeMap::<String, Cgroup>::new());
    for (dir, size) in dirs.iter().zip(sizes) {
        let samples = (SAMPLED_BLOCKS.0 as f64 * size.share_of(total)) as usize;
        let estimate =
            |process| estimator.process(&process, samples.clamp(SAMPLED_BLOCKS.1, SAMPLES));
        let Some(own) = dir.try_clone().and_then(Process::open).ok().and_then(estimate) else {
            continue;
        };
        let cgroup = cgroups.entry(dir.cgroup()).or_default();
        (cgroup.resident, cgroup.wasted) = (cgroup.resident + size, cgroup.wasted + own);
        wasted.insert(dir.pid, own);
        cgroup.pid = cgroup.pid.into_iter().chain([dir.pid]).max_by_key(|pid| wasted[pid]);
    }
    let mut cgroups = Vec::from_iter(cgroups.into_iter().map(|(path, own)| Cgroup { path, ..own }));
    cgroups.sort_by_key(|cgroup| std::cmp::Reverse(cgroup.wasted));
    (wasted, cgroups)
}

fn waste_table(report: &Report) -> String {
    let listed = report.cgroups.iter().filter(|c| c.wasted >= WORTH_WATCHING).take(LISTED);
    let Some(pid) = listed.clone().find_map(|cgroup| cgroup.pid) else { return String::new() };
    let cells = |c: &Cgroup| vec![c.resident.to_string(), c.wasted.to_string(), c.path.clone()];
    format!(
        "\nAbout {} is in use only because of huge pages. That includes freed memory which\nthe kernel still holds, so it can be more than the memory column:\n{}To give it back: sudo pagefit attach {pid}\n",
        report.wasted,
        output::table(&[">memory", ">wasted", "container or cgroup"], listed.map(cells))
    )
}

/// Those that take at least a hundredth of its time, most first.
fn data_files(profile: &Profile) -> Vec<DataFile> {
    let file = |region: &Region| {
        let Name::Other { name } = &region.name else { return None };
        let waited: f64 = profile.placed_in(region).map(|(_, sample)| sample.seconds()).sum();
        let (resident, huge) = (region.resident(), region.huge);
        let stalled =
            (100.0 * waited / profile.cpu_seconds).min(100.0) * (1.0 - huge.share_of(resident));
        (waited * 100.0 >= profile.cpu_seconds).then(|| DataFile {
            path: name.clone(),
            resident,
            huge,
            stalled,
            barred: region.barred,
        })
    };
    let mut files = Vec::from_iter(profile.regions.iter().filter_map(file));
    files.sort_by(|a, b| b.stalled.total_cmp(&a.stalled));
    files
}

fn row(outcome: &ProcessReport, all: &Profile, request: &Request, refusal: Option<&str>) -> Row {
    let own = all.regions.iter().filter(|region| region.pid == outcome.pid as u32);
    let profile = Profile {
        cpu_seconds: outcome.cpu_seconds,
        unknown_seconds: outcome.unknown_seconds,
        peak_resident: outcome.resident,
        calibration: all.calibration.clone(),
        regions: own.cloned().collect(),
        ..Profile::new(&all.source, all.pages)
    };
    let lost = outcome.patchy.then_some("too many of its samples were lost; use sudo");
    let obstacle = refusal.or(outcome.obstacle.as_deref()).or(lost);
    let verdict = obstacle.is_none().then(|| verdict::judge(&profile, request));
    Row {
        pid: Pid(outcome.pid),
        name: outcome.full_name().into(),
        resident: outcome.resident,
        huge: outcome.huge,
        wasted: None,
        tuned_by: None,
        cpu: 100.0 * outcome.cpu_seconds / all.seconds,
        stalled: verdict.as_ref().map(|verdict| verdict.stalled),
        gain: verdict.as_ref().map(|verdict| verdict.gain),
        would_help: verdict
            .as_ref()
            .filter(|v| v.finding != Finding::Unknown)
            .map(|v| v.would_help),
        reason: verdict.map_or(obstacle.unwrap_or_default().into(), |verdict| verdict.reason),
        files: data_files(&profile),
    }
}

fn table(report: &Report) -> String {
    let percent = |value: Option<f64>| value.map_or("?".into(), |value| format!("{value:.0}%"));
    let cells = |row: &Row| {
        let helps = row.would_help.map_or("?", |helps| if helps { "yes" } else { "no" });
        let sizes = [Some(row.resident), Some(row.huge), row.wasted]
            .map(|size| size.map_or("?".into(), |size| size.to_string()));
        let shares = [Some(row.cpu), row.stalled, row.gain].map(percent);
        [
            &[row.pid.to_string()][..],
            &sizes,
            &shares,
            &[
                row.tuned_by.as_ref().map_or(helps.into(), |by| format!("tuned: {by}")),
                row.name.clone(),
            ],
        ]
        .concat()
    };
    let file_cells = |DataFile { path, resident, huge, stalled, barred }: &DataFile| {
        let (sizes, waiting) = ([resident, huge].map(Bytes::to_string), percent(Some(*stalled)));
        let name =
            barred.map_or(format!("  {path}"), |why| format!("  {path}: {}", why.describe()));
        ["", &sizes[0], &sizes[1], "", "", &waiting, "", "", &name].map(String::from).to_vec()
    };
    let lines = |row: &Row| {
        Vec::from_iter(
            [cells(row)].into_iter().chain(row.files.iter().take(LISTED).map(file_cells)),
        )
    };
    let headers =
        [">pid", ">memory", ">huge", ">wasted", ">CPU", ">waiting", ">gain", "faster", "name"];
    let mut text = match report.processes.is_empty() {
        true => format!("no process that you may look into has over {WORTH_WATCHING} to tune\n"),
        false => output::table(&headers, report.processes.iter().flat_map(lines)),
    };
    if report.omitted > 0 {
        text += &format!(
            "smaller or idler processes not sampled: {}; --limit takes more\n",
            report.omitted
        );
    }
    if report.closed > 0 {
        text += &format!("large processes closed to you: {}; sudo shows them\n", report.closed);
    }
    if let Some(best) =
        report.processes.iter().find(|row| row.would_help == Some(true) && row.tuned_by.is_none())
    {
        text += &format!(
            "\nGain is the CPU time that huge pages should save, which is only a part of the time spent waiting.\nNext: pagefit attach {}\n",
            best.pid
        );
    }
    text + &waste_table(report)
}

pub fn top(options: cli::Top) -> Result<()> {
    super::check_proc()?;
    remote::prepare();
    process::raise_descriptor_limit();
    let (start, (mut dirs, closed)) = (Instant::now(), candidates());
    let (wasted, cgroups) = survey(&dirs);
    let omitted = dirs.len().saturating_sub(options.limit as usize);
    dirs.truncate(options.limit as usize);
    let (mut runtime, id) = super::record::begin(Tree::Only(dirs), Source::Auto, false);
    let refusal = Source::Auto.check(runtime.capabilities()).err();
    if let Some((cause, fix)) = &refusal {
        output::note(&format!(
            "warning: {cause}, so the order is only by CPU time and memory in small pages\n  fix: {fix}"
        ));
    }
    runtime.watch(id, Some(options.duration), |_| {});
    let findings = runtime.finish(id);
    let (outcomes, request) =
        (findings.report.processes.clone(), Request::for_tlb(findings.capabilities.tlb));
    let (profile, refusal) =
        (super::record::calibrated(findings, Source::Auto, None), refusal.map(|r| r.0));
    let (tuners, _) = status::tuners();
    let mut processes: Vec<Row> = outcomes
        .iter()
        .map(|outcome| row(outcome, &profile, &request, refusal.as_deref()))
        .map(|row| {
            let tuned_by = status::tuner_of(&tuners, row.pid).map(|tuner| tuner.command.clone());
            Row { wasted: wasted.get(&row.pid).copied(), tuned_by, ..row }
        })
        .collect();
    let worth = |row: &Row| {
        let small = row.resident.saturating_sub(row.huge).0 as f64;
        (
            row.gain.unwrap_or(0.0) * row.cpu,
            row.wasted.filter(|&size| size >= WORTH_WATCHING),
            (row.cpu + 0.1) * small,
        )
    };
    processes.sort_by(|a, b| worth(b).partial_cmp(&worth(a)).unwrap_or(std::cmp::Ordering::Equal));
    let seconds = start.elapsed().as_secs_f64();
    let wasted = wasted.into_values().sum();
    let report = Report { version: VERSION, seconds, wasted, cgroups, processes, closed, omitted };
    output::print(&if options.output.json { output::json(&report)? } else { table(&report) })
}
