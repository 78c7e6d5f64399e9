//! `pagefit apply`

use crate::cli;
use crate::files::{self, Input};
use crate::journal::Journals;
use crate::output::{self, VERSION, failure};
use crate::tuner::{Changer, Code, CodeOutcome, Journaling, Throttle, root};
use anyhow::Result;
use pagefit_core::plan::{Plan, Translation};
use pagefit_core::policy::{Allowance, Reason};
use pagefit_core::{Address, Budget, Bytes, Range};
use pagefit_linux::backend::Starter;
use pagefit_linux::{Capabilities, remote};
use pagefit_sample::text::{Content, Import};
use serde::Serialize;
use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

/// It gives up after this long without progress.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default, Serialize)]
struct Report {
    version: u32,
    /// Read back from the kernel, over the ranges that were asked for.
    huge: Bytes,
    collapsed: Bytes,
    added: Bytes,
    left_small: BTreeMap<Reason, Bytes>,
    /// By translation size, on the pagefit kernel.
    hinted: BTreeMap<Bytes, Bytes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    code: Option<CodeOutcome>,
    /// Counts of ranges.
    skipped_kernel: u64,
    skipped_unmapped: u64,
    skipped_small: u64,
}

/// The plan's ranges in this process, best first.
fn locate(plan: &Plan, changer: &mut Changer, has_code: bool) -> Vec<Range> {
    let is_still_there =
        |range: Range| changer.space.areas().iter().any(|area| area.range.overlaps(range));
    let is_its_own = plan.is_for(changer.outcome.id(), is_still_there);
    let found = changer.space.follow(plan, changer.outcome.id());
    if is_its_own {
        let least = if changer.is_hinting() { changer.space.pages().huge } else { Bytes::ZERO };
        return plan.large().filter(|t| t.size >= least).map(Translation::range).collect();
    } else if found == 0 && !has_code {
        output::note("warning: the plan matches no mapping of this program");
    }
    changer.space.areas().iter().flat_map(|area| area.planned.clone()).collect()
}

/// The blocks that hold memory and lie wholly within the ranges, in the ranges' order.
fn blocks(
    ranges: &[Range],
    changer: &Changer,
    size: Bytes,
    report: &mut Report,
) -> Result<Vec<Address>> {
    let (merged, mappings) = (Range::merge(ranges.iter().copied()), changer.process.mappings()?);
    let (mut blocks, mut seen) = (Vec::new(), HashSet::new());
    for &range in ranges {
        // Small ranges count where together they make up a block.
        let whole = range
            .overlapping(&merged, |r| *r)
            .first()
            .map_or(range, |m| m.inner(size))
            .intersect(range.outer(size));
        if range.overlapping(&mappings, |m| m.range).is_empty() {
            report.skipped_unmapped += 1;
        } else if whole.is_empty() {
            report.skipped_small += 1;
        } else if whole.overlapping(changer.space.areas(), |a| a.range).is_empty() {
            *report.left_small.entry(Reason::Unsuitable).or_default() += range.size();
        }
        blocks.extend(
            changer.space.blocks_in(whole).iter().map(|b| b.at).filter(|&at| seen.insert(at)),
        );
    }
    Ok(blocks)
}

fn barred(changer: &Changer, at: Address) -> Option<Reason> {
    changer.space.area_at(at)?.barred(changer.space.pages().huge)
}

/// Makes one batch of changes when the stall limit allows. Returns how many it dealt with.
fn in_turn(
    changer: &mut Changer,
    throttle: &mut Throttle,
    batch: impl FnOnce(&mut Changer) -> usize,
) -> usize {
    std::thread::sleep(throttle.next.saturating_sub(changer.now()));
    remote::release_strays();
    let (began, aside) = (changer.now(), changer.aside);
    let handled = batch(changer);
    if handled > 0 {
        throttle.done(began + (changer.aside - aside), changer.now());
    }
    handled
}

fn collapse(
    blocks: &[Address],
    changer: &mut Changer,
    throttle: &mut Throttle,
    mut allowance: Allowance,
) {
    let small: Vec<Address> = blocks
        .iter()
        .copied()
        .filter(|&at| {
            changer.space.block(at).is_some_and(|b| !b.huge) && barred(changer, at).is_none()
        })
        .collect();
    let (mut rest, mut progress) = (&small[..], Instant::now());
    while !rest.is_empty() && progress.elapsed() < PATIENCE && changer.outcome.obstacle.is_none() {
        let handled = in_turn(changer, throttle, |changer| changer.promote(rest, &mut allowance));
        if handled > 0 {
            (rest, progress) = (&rest[handled..], Instant::now());
        }
        let pause = changer.resting_until().saturating_sub(changer.now());
        std::thread::sleep(pause.clamp(Duration::from_millis(2), PATIENCE));
    }
}

pub fn apply(options: cli::Apply) -> Result<()> {
    let (input, pid) = (files::load_plan_or_hints(&options.plan)?, options.pid);
    remote::prepare();
    let (process, capabilities) =
        (super::open(pid)?, Capabilities::probe(root()).with_pauses(options.pauses.pause_threads));
    if !capabilities.makes_huge_pages() {
        let (cause, fix) = capabilities.obstacle().unwrap_or((
            "this kernel's huge page size is off or cannot be collapsed",
            "see pagefit doctor",
        ));
        return Err(failure(format!("cannot change process {pid}: {cause}"), fix));
    }
    super::attach::check_access(&process, &capabilities)?;
    let ended = || failure(format!("process {pid} has ended"), "apply the plan while it runs");
    let gone = |_| ended();
    let resident = process.folder.anonymous().map_err(gone)? + process.folder.shared();
    let own = Journals::open()?.take_or_explain(&process.folder);
    let own = Rc::new(own.map_err(|error| if process.is_current() { error } else { ended() })?);
    let mut changer = Changer::new(process, &capabilities, Starter::Other, Instant::now());
    let mut throttle = Throttle::new(options.stall_limit);
    changer.batch = throttle.limit;
    let shared_debt: Bytes = own.shared_debts().iter().map(|debt| debt.1).sum();
    changer.keep(Journaling { family: own.clone(), own });
    changer.start_hinting(&capabilities);
    let (mut code, huge) = (Code::default(), capabilities.thp.pages.huge);
    code.observe(changer.scan().map_err(gone)?, huge);

    let mut benefits = Vec::new();
    let mut report = Report { version: VERSION, ..Report::default() };
    let cli::Budgets { mut budget, mut huge_budget } = options.budgets;
    let ranges = match input {
        Input::Saved(plan) => {
            (budget, huge_budget) = (budget.or(plan.budget), huge_budget.or(plan.huge_budget));
            benefits = plan.benefits(capabilities.thp.pages);
            let has_code = plan.code.as_ref().is_some_and(|plan| code.follow(plan, huge) > 0);
            if !has_code && plan.code.as_ref().is_some_and(|code| !code.regions.is_empty()) {
                output::note(
                    "warning: the plan's code is of another build, or is not aligned here",
                );
            }
            locate(&plan, &mut changer, has_code)
        }
        Input::Text(Import { content: Content::Hints(hints), skipped }) => {
            report.skipped_kernel = skipped;
            changer.space.follow_ranges(&hints);
            hints
        }
        Input::Text(_) | Input::Perf(_) => {
            let what = format!(
                "cannot read {}: line 1: these are samples, not a plan or hints",
                options.plan.display()
            );
            return Err(failure(what, "plan from them first: pagefit plan FILE -o PLAN"));
        }
    };
    let blocks = blocks(&ranges, &changer, huge, &mut report)?;
    let already = huge * changer.space.blocks().iter().filter(|b| b.huge).count() as u64;
    let debt = changer.space.debt() + shared_debt;
    let budget = budget.unwrap_or(Budget::DEFAULT).of(resident.saturating_sub(debt));
    let room = huge_budget.map(|cap| cap.of(resident).saturating_sub(already));
    if let Some(map) = &options.bpf {
        changer.delegate(map, &benefits, room)?;
    } else {
        let (added, none) = (budget.saturating_sub(debt), Bytes::ZERO);
        let mut allowance = Allowance { budget, added, excess: none, slack: none, huge: room };
        if !options.output.json {
            output::note(&format!(
                "changing process {pid} at the pace of --stall-limit; if this is cut short, run it again"
            ));
        }
        let mut progress = Instant::now();
        while code.is_pending() && progress.elapsed() < PATIENCE {
            let batch = |changer: &mut Changer| code.promote(changer, None, &mut allowance).into();
            if in_turn(&mut changer, &mut throttle, batch) > 0 {
                progress = Instant::now();
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        let room = allowance.huge;
        collapse(&blocks, &mut changer, &mut throttle, allowance);
        changer.update_hints(room.map(|room| room.saturating_sub(changer.outcome.collapsed)));
    }
    if !changer.process.is_current() {
        return Err(ended());
    } else if let Some(obstacle) = changer.outcome.obstacle_if_untouched() {
        return Err(failure(
            format!("cannot change process {pid}: {obstacle}"),
            "run this with sudo, which needs no ptrace, or start the program with pagefit run",
        ));
    }

    changer.scan().map_err(gone)?;
    (report.collapsed, report.added) =
        (changer.outcome.collapsed, changer.space.debt() + changer.added_to_shared);
    report.added += code.spent(huge).0;
    report.code = code.outcome(huge);
    for block in blocks.iter().filter_map(|&at| changer.space.block(at)) {
        let hinted = changer.space.reason_from_hints(block.at, changer.outcome.scarcity);
        let reason =
            barred(&changer, block.at).or(hinted).or(block.reason).or(changer.outcome.held_back);
        *if block.huge {
            &mut report.huge
        } else {
            report.left_small.entry(reason.unwrap_or(Reason::Busy)).or_default()
        } += block.resident;
    }
    report.hinted = changer.outcome.hinted.clone();
    if !report.hinted.is_empty() {
        // The kernel has smaller translations for these.
        report.skipped_small = 0;
    }
    if options.output.json {
        return output::print(&output::json(&report)?);
    }
    let mut text = format!(
        "process {pid}: {}{} on huge pages ({} new), {} added\n",
        report.huge,
        if report.code.is_some() { " of data" } else { "" },
        report.collapsed,
        report.added
    );
    text.extend(
        report
            .left_small
            .iter()
            .map(|(reason, size)| format!("  {size} left in small pages: {}\n", reason.describe())),
    );
    text.extend(report.code.iter().map(|code| format!("  {code}\n")));
    text.extend(changer.outcome.describe_hints().map(|hints| format!("  {hints}\n")));
    let skipped = [
        (report.skipped_kernel, "in the kernel"),
        (report.skipped_unmapped, "not mapped"),
        (report.skipped_small, "smaller than an aligned huge page"),
    ];
    text.extend(
        skipped
            .iter()
            .filter(|s| s.0 > 0)
            .map(|(count, why)| format!("  ranges skipped, {why}: {count}\n")),
    );
    output::print(&text)
}
