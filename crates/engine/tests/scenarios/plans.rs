//! Saved plans, and `apply`.

use crate::host::*;
use crate::machine::*;
use crate::tuning::{capped, with_budget};
use pagefit_engine::*;
use pagefit_types::memory::SkipReason;
use pagefit_types::plan::{Plan, PlannedRegion, Translation};
use pagefit_types::profile::Name;
use pagefit_types::{Address, Bytes, Range};

/// A plan of bare addresses.
pub fn plan(sizes: &[u64], translations: &[Range]) -> Plan {
    let translation =
        |range: &Range| Translation { start: range.start, size: range.size(), samples: 9 };
    let plan = Plan::of_tuning(
        (String::new(), 9),
        PAGES,
        Vec::new(),
        translations.iter().map(translation).collect(),
    );
    Plan { sizes: sizes.iter().map(|&kib| Bytes::kib(kib)).collect(), ..plan }
}

/// One from another run, in which these parts of a mapping of so many blocks were hot.
pub fn named(blocks: usize, hot: &[std::ops::Range<usize>], fills: bool) -> Plan {
    let recorded = Region::new(77, blocks);
    let hot = Vec::from_iter(hot.iter().map(|blocks| recorded.span(blocks.clone())));
    let plan = plan(&[4, 64, 2048, 32768], &hot);
    let (program, name, range) = ("program".into(), Name::Anonymous { order: 1 }, recorded.range);
    Plan {
        regions: vec![PlannedRegion {
            program,
            pid: 9,
            instance: None,
            name,
            range,
            resident: range.size(),
            fills,
            hot,
        }],
        ..plan
    }
}

pub fn apply(ranges: Vec<Range>) -> Settings {
    Settings { goal: Goal::Apply, ranges, hold_back: None, ..attach() }
}

#[test]
fn a_plans_hot_part_needs_no_samples_and_is_stretched_to_a_larger_run() {
    let mut host = Host::new(1);
    host.map(1, 64, FULL, 0.0);
    host.add(0, Settings { plan: Some(named(32, &[8..16, 30..31], false)), ..run() });
    host.run(ms(100));
    let region = &host.regions[0];
    assert_eq!((region.huge(), region.huge_in(16..32), region.huge_in(60..62)), (18, 16, 2));
    assert_eq!(host.finish(0).processes[0].planned_mappings, 1);
}

/// A11.
#[test]
fn a_plan_from_a_dense_input_keeps_to_the_budget_on_a_sparse_one() {
    let mut host = Host::new(1);
    host.map(1, 8, FULL, 0.0);
    let table = host.map(1, 64, 0, 0.0);
    host.add(
        0,
        with_budget(
            Bytes::mib(4),
            Settings { plan: Some(named(64, &[0..32, 32..64], true)), ..run() },
        ),
    );
    for pages in 1..64 {
        (0..64).for_each(|block| host.regions[table].touch(block, pages, false));
        host.run(ms(20));
    }
    host.run(secs(5));
    assert!(host.peak.added <= Bytes::mib(4) && host.regions[table].huge() == 2);
}

#[test]
fn apply_collapses_whole_blocks_best_first_and_then_leaves() {
    let mut host = Host::new(1);
    host.has_sampler = false;
    host.map(1, 32, FULL, 0.0);
    let region = host.regions[0].clone();
    let halves = [0, 1].map(|half| Range::at(region.at(1) + Bytes::mib(half), Bytes::mib(1)));
    let ranges = vec![
        region.span(20..24),
        Range::at(region.at(9), Bytes::kib(2044)),
        halves[0],
        halves[1],
        region.span(4..8),
        Range::at(Address(4096), PAGES.huge),
    ];
    host.add(0, capped(12, apply(ranges)));
    host.run(secs(2));
    let huge = Vec::from_iter((0..32).filter(|&i| host.regions[0].blocks[i].huge));
    assert_eq!(
        (huge, &host.notices[..]),
        (
            vec![1, 4, 20, 21, 22, 23],
            &[Action::Release { service: ServiceId(0), why: Departure::Stopped }][..]
        )
    );
    let Planned { huge, left_small, mappings, .. } =
        host.engine.take_report(ServiceId(0)).unwrap().processes.remove(0).planned;
    assert_eq!(
        (huge, left_small, mappings),
        (Bytes::mib(12), [(SkipReason::HugeBudget, Bytes::mib(6))].into(), vec![region.range])
    );

    // A second one takes nothing away.
    host.add(0, capped(4, apply(vec![region.span(12..14)])));
    host.run(secs(2));
    assert_eq!((host.regions[0].huge(), host.notices.len()), (6, 2));
}

#[test]
fn apply_waits_for_its_stall_limit_but_not_for_fragmented_memory() {
    for (refusal, huge, time) in [(None, 8, 40), (Some(SkipReason::Fragmented), 0, 4)] {
        let mut host = Host::new(1);
        (host.has_sampler, host.refusal, host.collapse_time) = (false, refusal, ms(99));
        host.map(1, 8, FULL, 0.0);
        host.add(
            0,
            Settings {
                plan: Some(plan(&[4, 2048], &[host.regions[0].range])),
                ..apply(Vec::new())
            },
        );
        host.run(secs(time + 6));
        assert_eq!((host.regions[0].huge(), host.notices.len()), (huge, 1));
    }
}
