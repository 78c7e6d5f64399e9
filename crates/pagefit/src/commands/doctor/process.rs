//! `pagefit doctor PID`: what keeps a running process off huge pages.

use super::checks::{self, Check, check};
use crate::cli;
use crate::commands::{attach, open};
use crate::output::{self, VERSION};
use anyhow::Result;
use pagefit_engine::WORTH_WATCHING;
use pagefit_linux::maps::Mapping;
use pagefit_linux::process::everyone;
use pagefit_linux::{Capabilities, Pid, Process, cgroup, data_file, remote, root, thp};
use pagefit_runtime::status;
use pagefit_types::Bytes;
use pagefit_types::memory::{Advice, SkipReason};
use pagefit_types::text::file_name;
use schemars::JsonSchema;
use serde::Serialize;
use std::time::Duration;

#[derive(Serialize, JsonSchema)]
pub struct Report {
    version: u32,
    pid: Pid,
    /// Whether `attach` can tune all its memory as it is, files aside.
    ready: bool,
    checks: Vec<Check>,
    /// The ways to get huge pages for shared memory that is misaligned.
    ways: Vec<Way>,
}

#[derive(Serialize, JsonSchema)]
struct Way {
    title: &'static str,
    /// Shell commands, and comments for what has none.
    steps: Vec<String>,
    /// What it gains and costs.
    effect: String,
}

/// Shared memory that the kernel placed, and whose address and offset disagree.
fn is_misaligned(mapping: &Mapping, huge: Bytes) -> bool {
    mapping.range.size() >= WORTH_WATCHING
        && mapping.is_shared_memory()
        && mapping.segment().is_some_and(|segment| segment.barred(huge).is_some())
}

/// The system's service that it is, as a word of a command. One such as cron only started it.
fn unit(process: &Process) -> Option<String> {
    let path = process.dir.cgroup();
    let unit = cgroup::unit(&path).filter(|unit| unit.ends_with(".service"))?;
    let members = everyone(root()).filter(|dir| cgroup::unit(&dir.cgroup()) == Some(unit));
    let eldest = members.min_by_key(|dir| dir.stat().map_or(Duration::MAX, |stat| stat.started))?;
    (eldest.program() == process.dir.program()).then(|| output::word(unit))
}

fn restart(process: &Process) -> String {
    unit(process)
        .map_or("# restart the service".into(), |unit| format!("sudo systemctl restart {unit}"))
}

fn by_pagefit(process: &Process) -> Way {
    let mut steps = Vec::new();
    if !thp::aligns_shared_memory(root()) {
        let line = format!("w /{} - - - - advise", thp::SHARED_SETTING);
        steps.push(format!("echo '{line}' | sudo tee /etc/tmpfiles.d/pagefit.conf"));
        steps.push("sudo systemd-tmpfiles --create /etc/tmpfiles.d/pagefit.conf".into());
    }
    steps.push(restart(process));
    steps.push(format!(
        "sudo pagefit attach {}",
        unit(process).map_or("NEW_PID".into(), |unit| format!("--unit {unit}"))
    ));
    let effect = "The setting aligns new shared memory on the whole machine, and makes huge only what a program asks for. Nothing is reserved. \
        The hot memory becomes huge over some minutes after each start, so let the daemon do it, and some stays small if memory is fragmented.";
    Way { title: "With pagefit", steps, effect: effect.into() }
}

fn by_hugetlb(process: &Process, size: Bytes) -> Option<Way> {
    // PostgreSQL rounds its request up to whole pages.
    let (reserved, page) = thp::hugetlb_pool(root())?;
    let pages = reserved + size.0.div_ceil(page.0) + 1;
    let size = page * (pages - reserved);
    let steps = vec![
        format!("echo 'vm.nr_hugepages = {pages}' | sudo tee /etc/sysctl.d/60-hugepages.conf"),
        "sudo sysctl -p /etc/sysctl.d/60-hugepages.conf".into(),
        format!(
            "grep HugePages_Total /proc/meminfo   # it must be {pages}; if it is less, reboot first"
        ),
        "# set huge_pages = on in its postgresql.conf".into(),
        restart(process),
    ];
    let effect = format!(
        "This gives all of the gain from the first query, and needs no pagefit. It reserves {size} that nothing else can use, and PostgreSQL \
        will not start if the reserve is too small, as after shared_buffers is raised. On a machine that is for this database, it is the better way."
    );
    Some(Way { title: "With PostgreSQL's own huge_pages = on", steps, effect })
}

fn checks(process: &Process, mappings: &[Mapping], capabilities: &Capabilities) -> Vec<Check> {
    let total = |is_counted: &dyn Fn(&Mapping) -> bool, size: fn(&Mapping) -> Bytes| {
        mappings.iter().filter(|mapping| is_counted(mapping)).map(size).sum::<Bytes>()
    };
    let (cause, fix) = capabilities.obstacle().unwrap_or_default();
    let denial = attach::check_access(process, capabilities)
        .err()
        .map(|error| error.to_string())
        .unwrap_or_default();
    let (refusal, remedy) = denial.split_once("\n  fix: ").unwrap_or_default();
    let (own, own_huge) =
        (total(&Mapping::is_anonymous, |m| m.resident), total(&Mapping::is_anonymous, |m| m.huge));
    let opted_out = match process.has_opted_out() {
        true => own,
        false => total(&|m| m.is_anonymous() && m.advice == Some(Advice::Small), |m| m.resident),
    };
    let mut all = vec![
        check("huge pages", cause.is_empty(), "this machine has them", cause, fix),
        check("access", denial.is_empty(), "you may change its pages", refusal, remedy),
        check(
            "own memory",
            opted_out * 2 <= own || own < WORTH_WATCHING,
            &format!("{own_huge} of {own} is on huge pages"),
            &format!(
                "{opted_out} of {own} is closed to huge pages, by the program or by an earlier pagefit that found it sparse"
            ),
            "look for its setting, such as Redis's disable-thp or systemd's MemoryTHP",
        ),
    ];
    let huge = capabilities.thp.pages.huge;
    let (shared, hugetlb) = (
        total(&Mapping::is_shared_memory, |m| m.range.size()),
        total(&|m| m.kernel_page >= huge, |m| m.range.size()),
    );
    if hugetlb > Bytes::ZERO {
        all.push(check(
            "HugeTLB",
            true,
            &format!("{hugetlb} is in reserved huge pages, and needs nothing"),
            "",
            "",
        ));
    }
    if shared >= WORTH_WATCHING {
        let in_files = total(&|m| is_misaligned(m, huge) && m.has_quota(), |m| m.range.size());
        let misaligned = total(&|m| is_misaligned(m, huge), |m| m.range.size());
        all.push(check(
            "shared memory",
            misaligned == Bytes::ZERO,
            &format!("{shared} is aligned for huge pages"),
            &format!("{misaligned} does not begin on a {huge} boundary, and a running program's memory cannot be moved"),
            if in_files == misaligned { "mount its tmpfs with huge=advise, as by sudo mount -o remount,huge=advise /dev/shm, and restart it" } else { "take one of the ways below" },
        ));
    }
    all
}

fn file_check(process: &Process, mapping: &Mapping, huge: Bytes) -> Check {
    let Mapping { name, resident, .. } = mapping;
    let refusal = data_file::check(&process.dir, mapping, huge, true).err();
    check(
        "mapped file",
        refusal.is_none() || mapping.huge * 2 > *resident,
        &format!("{name}: {} of {resident} is on huge pages", mapping.huge),
        &format!("{name}: {}", refusal.map_or("", SkipReason::describe)),
        refusal.and_then(SkipReason::fix).unwrap_or("try again"),
    )
}

pub fn diagnose(pid: Pid, options: cli::Output) -> Result<()> {
    remote::prepare();
    let (process, capabilities) = (open(pid)?, Capabilities::probe(root()));
    let (mappings, huge) = (process.detailed_mappings()?, capabilities.thp.pages.huge);
    let misaligned =
        mappings.iter().filter(|mapping| is_misaligned(mapping, huge) && !mapping.has_quota());
    let mut ways = Vec::new();
    if let size @ Bytes(1..) = misaligned.map(|mapping| mapping.range.size()).sum() {
        let is_postgres = process.dir.program().is_some_and(|path| file_name(&path) == "postgres");
        ways.push(by_pagefit(&process));
        ways.extend(is_postgres.then(|| by_hugetlb(&process, size)).flatten());
    }
    let mut checks = checks(&process, &mappings, &capabilities);
    let ready = checks.iter().all(|check| check.ok);
    let files = mappings.iter().filter(|m| m.is_data_file() && m.resident >= WORTH_WATCHING);
    checks.extend(files.map(|mapping| file_check(&process, mapping, huge)));
    let report = Report { version: VERSION, pid, ready, checks, ways };
    if options.json {
        return output::print(&output::json(&report)?);
    }
    let mut text = checks::list(&report.checks);
    for Way { title, steps, effect } in &report.ways {
        text += &format!("\n{title}:\n  {}\n{effect}\n", steps.join("\n  "));
    }
    if let Some(tuner) = status::tuner_of(&status::tuners().0, pid) {
        text += &format!(
            "\npagefit {} is tuning it. Next: pagefit status\n",
            output::text(&tuner.command)
        );
    } else if report.ready {
        text += &format!(
            "\nNothing is in the way of its own memory. Next: {} --dry-run\n",
            attach::command(pid, &capabilities)
        );
    }
    output::print(&text)
}
