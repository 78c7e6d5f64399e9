//! `pagefit attach`

use super::progress::Progress;
use super::record::{self, Answer};
use super::selection::Selection;
use crate::files::{self, Destination};
use crate::output::{self, VERSION, failure};
use crate::summary::Summary;
use crate::{allocations, cli};
use anyhow::Result;
use pagefit_engine::{Goal, HOLD_BACK, Start, WORTH_WATCHING, verdict};
use pagefit_linux::remote::{self, RemoteError};
use pagefit_linux::signals::SignalSet;
use pagefit_linux::waste::{Estimator, SAMPLES};
use pagefit_linux::{Capabilities, Process, root};
use pagefit_runtime::END_THE_OTHER;
use pagefit_runtime::journal::{ATTACHED, Journals};
use pagefit_runtime::undo::Undo;
use pagefit_runtime::{Journaling, Runtime, Service, calibration};
use pagefit_sample::sampler::Source;
use pagefit_types::Bytes;
use std::fmt::Display;
use std::rc::Rc;
use std::time::Duration;

const DRY_RUN: Duration = Duration::from_secs(10);

/// Fails if it can be told at once that nothing could be changed.
pub fn check_access(process: &Process, capabilities: &Capabilities) -> Result<()> {
    if process.dir.has_lost_its_main_thread() && !capabilities.may_pause {
        let cause = "its main thread has exited, and the kernel takes changes from outside only through that one";
        let fix = "give --pause-threads, with which a system call can be cut short, or start it with pagefit run";
        return Err(failure(format!("cannot change process {}: {cause}", process.pid()), fix));
    } else if capabilities.acts_from_outside() {
        return Ok(());
    }
    let foreseen =
        if capabilities.ptrace { remote::foreseen(process) } else { Err(RemoteError::Denied) };
    let Err(error) = foreseen else {
        // Hints are given from outside by anyone.
        let cause = format!("cannot change process {}: {}", process.pid(), RemoteError::NoHelper);
        let fix = "use sudo, which pauses no thread, or give --pause-threads, with which a system call can be cut short";
        return if capabilities.may_pause || capabilities.hints {
            Ok(())
        } else {
            Err(failure(cause, fix))
        };
    };
    let cause = match capabilities.yama_ptrace_scope {
        Some(scope @ 1..) if error == RemoteError::Denied => {
            format!("{error} (kernel.yama.ptrace_scope is {scope})")
        }
        _ => error.to_string(),
    };
    let fix =
        "use sudo, which needs no ptrace; in a container, add CAP_SYS_NICE and CAP_SYS_PTRACE";
    Err(failure(format!("cannot change process {}: {cause}", process.pid()), fix))
}

/// The command by which this user can tune a running process.
pub fn command(pid: impl Display, capabilities: &Capabilities) -> String {
    match (capabilities.acts_from_outside(), capabilities.may_pause) {
        (true, _) => format!("pagefit attach {pid}"),
        (_, true) => format!("pagefit attach {pid} --pause-threads"),
        _ => format!("sudo pagefit attach {pid}"),
    }
}

fn dry_run(options: &cli::Attach) -> Result<()> {
    let (selection, duration) = (Selection::of(options)?, options.duration.unwrap_or(DRY_RUN));
    let Selection { top: process, name, argument: pid, .. } = &selection;
    output::note(&format!("sampling {name} for {duration:?}; nothing will be changed"));
    let profile = record::watch(selection.tree()?, Source::Auto, Some(duration), options.pauses)?;
    let verdict = verdict::judge(&profile, &super::plan::request(None, options.budgets));
    let capabilities = Capabilities::probe(root()).with(options.overrides.consent(options.pauses));
    if let Some((cause, fix)) = capabilities.obstacle() {
        output::note(&format!("warning: attach could not tune it: {cause}\n  fix: {fix}"));
    } else if let Some(error) =
        check_access(process, &capabilities).err().filter(|_| process.is_current())
    {
        output::note(&format!("warning: attach {error}"));
    }
    let estimator = Estimator::new(&capabilities.thp);
    let wasted = selection
        .processes()
        .into_iter()
        .filter_map(|process| estimator.process(&process, SAMPLES))
        .reduce(|a, b| a + b);
    if options.output.json {
        return output::print(&output::json(&Answer {
            version: VERSION,
            verdict: &verdict,
            wasted,
            allocations: &allocations::rows(&profile, Some(&verdict)),
        })?);
    }
    let mut text = record::sentence(&verdict);
    if let Some(wasted) = wasted.filter(|&wasted| wasted >= WORTH_WATCHING) {
        text += &format!(
            "Apart from speed, huge pages waste about {wasted} in it. To give that back: {}\n",
            command(pid, &capabilities)
        );
    }
    if verdict.would_help {
        let cli::Budgets { budget, huge_budget } = options.budgets;
        let flags: String = [("budget", budget), ("huge-budget", huge_budget)]
            .into_iter()
            .filter_map(|(flag, value)| Some(format!(" --{flag} {}", String::from(value?))))
            .collect();
        text += &format!(
            "It would put about {} of {} on huge pages.\nnext: {}{flags}\n",
            verdict.hot,
            verdict.resident,
            command(pid, &capabilities)
        );
    }
    output::print(&text)
}

pub fn attach(options: cli::Attach) -> Result<()> {
    if options.dry_run {
        return dry_run(&options);
    }
    let plan = options.plan.as_deref().map(files::load_plan).transpose()?;
    let saving = |path| Destination::new(path)?.spares(options.plan.as_deref());
    let destination = options.summary.as_deref().map(saving).transpose()?;
    let trace = options.tracing.trace.as_deref();
    super::check_trace(
        trace,
        options.plan.as_deref().into_iter().chain(options.summary.as_deref()),
    )?;
    remote::prepare();
    let (selection, journals) = (Selection::of(&options)?, Rc::new(Journals::open()?));
    let Selection { top: process, name, argument, .. } = &selection;
    let top = Rc::new(journals.take_or_explain(&process.dir)?);
    if let Some(user) = journals.other_user(&process.dir) {
        output::note(&format!(
            "warning: user {user} has tuned it before; your budgets and --undo leave that out"
        ));
    }
    let mut runtime = Runtime::new(
        calibration::cached().unwrap_or_default(),
        options.overrides.consent(options.pauses),
    );
    let capabilities = runtime.capabilities();
    if let Some((cause, fix)) = capabilities.obstacle() {
        return Err(failure(format!("cannot tune {name}: {cause}"), fix));
    }
    check_access(process, capabilities)?;
    let capabilities = capabilities.clone();
    if options.duration.is_none() {
        output::note(&format!("tuning {name} until it ends; Ctrl-C detaches"));
    }

    runtime.trace(super::open_trace(trace)?);
    runtime.publish_as("attach");
    let mut settings =
        super::settings(Goal::Tune, Start::Running, options.budgets, options.code, plan.clone());
    settings.limits.stall_limit = Some(options.stall_limit);
    settings.limits.splits_vms = options.overrides.split_vm_memory;
    settings.hold_back = Some(options.duration.map_or(HOLD_BACK, |all| HOLD_BACK.min(all / 4)));
    let journaling = Journaling { journals: journals.clone(), top };
    let id = runtime
        .add(Service::new(selection.tree()?, Some(Source::Auto), Some(journaling)), settings);
    let mut progress = Progress::default();
    runtime.watch(id, options.duration, |runtime| {
        progress.line(&runtime.status(id), runtime.now()).inspect(|line| output::note(line));
    });

    let any_stay = runtime.status(id).huge > Bytes::ZERO;
    let summary = Summary::new(runtime.finish(id), plan.as_ref(), None, false);
    let any_stay =
        any_stay || summary.processes.iter().any(|p| !p.hinted.is_empty() || !p.sticky.is_empty());
    let is_running = |pid| selection.processes().iter().any(|process| process.pid().0 == pid);
    let forks =
        !options.keep.keep && summary.processes.iter().any(|p| p.forks && is_running(p.pid));
    let changed = summary.processes.iter().any(|outcome| !outcome.is_untouched());
    let result = if options.output.json {
        output::json(&summary)?
    } else if changed && any_stay && !forks && process.is_current() {
        let flag = if options.pauses.pause_threads { " --pause-threads" } else { "" };
        format!(
            "{summary}\nThe huge pages stay. To take them back: pagefit attach {argument} --undo{flag}\n"
        )
    } else {
        format!("{summary}\n")
    };
    // A terminal that has closed is no reason to leave waste behind.
    let told = destination
        .map_or(Ok(()), |destination| destination.save_json(&summary))
        .and(output::print(&result));
    if forks {
        output::note(
            "It forks and then writes, so each fork would waste memory in huge pages once pagefit has left. They are being split.\nTo have them safely, stay attached or use the daemon; --keep leaves them all the same.",
        );
        // A second Ctrl-C leaves the rest to --undo.
        SignalSet::all().unblock();
        let mut undo = Undo::new(&capabilities, options.stall_limit);
        undo.leave_forking(&summary.processes, &journals);
        let stay = super::undo::describe(&undo.undone, &capabilities);
        output::note(format!("{} is back in small pages\n{stay}", undo.undone.split).trim_end());
    }
    told?;
    let obstacles = summary.processes.iter().map(|p| Some((p.pid, p.obstacle.as_ref()?)));
    match obstacles.collect::<Option<Vec<_>>>().as_deref() {
        Some([(pid, cause), ..]) if !changed => Err(failure(
            format!("cannot tune process {pid}: {cause}"),
            if *cause == ATTACHED { END_THE_OTHER } else { "use sudo, or see pagefit doctor" },
        )),
        _ => Ok(()),
    }
}
