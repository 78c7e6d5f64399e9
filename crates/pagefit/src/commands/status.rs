//! `pagefit status`

use crate::cli;
use crate::output::{self, VERSION, text};
use anyhow::Result;
use pagefit_linux::{Pid, users};
use pagefit_runtime::status::{self, LeftAlone, LeftSmall, State, Tuned, Tuner};
use pagefit_types::Bytes;
use pagefit_types::memory::SkipReason;
use schemars::JsonSchema;
use serde::Serialize;

#[derive(Serialize, JsonSchema)]
pub struct Report {
    version: u32,
    tuners: Vec<Tuner>,
    /// Whether other users' tuners are hidden from this one.
    closed: bool,
}

fn title(name: &str, pids: &[Pid]) -> String {
    let name = text(name);
    match pids {
        [] => name,
        [pid] => format!("{name} ({pid})"),
        [pid, others @ ..] => format!("{name} ({pid} and {} more)", others.len()),
    }
}

fn describe(service: &Tuned) -> Vec<String> {
    let Tuned { resident, huge, added, returned, queued, .. } = *service;
    if service.name.is_empty() {
        return vec!["no process of it is large enough to tune yet".into()];
    }
    let is_held_back =
        service.left_small.as_ref().is_some_and(|left| left.reason == SkipReason::Waiting);
    let state = match service.state {
        State::Tuning if service.obstacle.is_some() => "held up",
        State::Tuning if queued > Bytes::ZERO || is_held_back => "being tuned",
        State::Tuning => "settled",
        State::Observing => "only observed",
        State::Measuring => "being switched between small and huge pages, to measure the gain",
        State::GivingBack => "giving its huge pages back",
    };
    let (gain, unmet) = (100.0 * service.gain_cores, 100.0 * service.unmet_gain_cores);
    let details = [
        Some(format!("{huge} of {resident} is on huge pages, {}", output::extra_memory(added))),
        (returned > Bytes::ZERO).then(|| format!("{returned} of waste was given back")),
        (gain >= 0.5)
            .then(|| format!("pagefit's huge pages save about {gain:.0}% of a core (estimated)")),
        (unmet >= 0.5)
            .then(|| format!("more huge pages could save about {unmet:.0}% of a core (estimated)")),
        service.measured.map(|outcome| format!("measured, with 95% intervals: {outcome}")),
        (queued > Bytes::ZERO).then(|| {
            format!(
                "{queued} is still to be changed, which takes at least {:.0} s",
                service.seconds_left.ceil()
            )
        }),
        service.left_small.as_ref().filter(|left| left.size.share_of(resident) >= 0.02).map(
            |LeftSmall { reason, size }| {
                format!("{size} stays in small pages: {}", reason.describe())
            },
        ),
        service.obstacle.as_deref().map(text),
    ];
    let heading = format!("{}: {state}", title(&service.name, &service.pids));
    [heading]
        .into_iter()
        .chain(details.into_iter().flatten().map(|line| format!("  {line}")))
        .collect()
}

fn describe_tuner(tuner: &Tuner) -> String {
    let user = users::find(|user| user.id == tuner.uid)
        .map_or(format!("user {}", tuner.uid), |user| text(&user.name));
    let mut lines = Vec::from_iter(tuner.services.iter().flat_map(describe));
    for LeftAlone { name, pids, reason } in &tuner.left_alone {
        lines.push(format!("{}: left alone", title(name, pids)));
        lines.extend(reason.lines().map(|line| format!("  {}", text(line))));
    }
    if lines.is_empty() {
        lines.push("it has found no busy process with 8 MiB or more".into());
    }
    format!(
        "pagefit {} ({}), run by {user}:\n  {}\n",
        text(&tuner.command),
        tuner.pid,
        lines.join("\n  ")
    )
}

pub fn status(options: cli::Output) -> Result<()> {
    super::check_proc()?;
    let (tuners, closed) = status::tuners();
    if options.json {
        return output::print(&output::json(&Report { version: VERSION, tuners, closed })?);
    }
    let mut parts = Vec::from_iter(tuners.iter().map(describe_tuner));
    if closed {
        parts.push("Another user runs pagefit too; sudo pagefit status shows that.\n".into());
    } else if parts.is_empty() {
        parts.push("No pagefit run, attach or daemon is at work. Huge pages that an earlier one left stay as they are.\nTo see which processes would gain: sudo pagefit top\n".into());
    }
    output::print(&parts.join("\n"))
}
