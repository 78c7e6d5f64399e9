//! What an earlier run of the same command changes.

use crate::host::*;
use crate::machine::*;
use crate::tuning::{capped, left_small};
use pagefit_engine::*;
use pagefit_types::Bytes;
use pagefit_types::memory::SkipReason;
use std::time::Duration;

/// A table of 512 MiB, with so many pages touched in each block, that is not yet read.
fn before_the_reads(earlier: Option<EarlierRun>, pages: u64) -> Host {
    let mut host = Host::new(1);
    host.map(1, 256, pages, 0.0);
    host.add(0, Settings { earlier, ..run() });
    host.run(secs(1));
    host
}

fn first_run(stall: f64) -> EarlierRun {
    let mut host = before_the_reads(None, FULL);
    assert_eq!(host.regions[0].huge(), 0);
    host.regions[0].heat = vec![(0..256, stall)];
    host.run(secs(9));
    let Report { gain, filled, .. } = host.finish(0);
    EarlierRun { length: secs(10), gain, filled }
}

#[test]
fn memory_that_was_hot_later_on_is_huge_before_its_first_miss() {
    let earlier = first_run(0.5);
    assert!((1.0..2.5).contains(&earlier.gain), "{earlier:?}");
    assert_eq!(before_the_reads(Some(earlier), FULL).regions[0].huge(), 256);
}

#[test]
fn a_run_that_gained_little_or_ended_soon_brings_no_huge_page() {
    for earlier in [first_run(0.001), EarlierRun { length: ms(1), gain: 1e-4, ..first_run(0.5) }] {
        assert!(before_the_reads(Some(earlier), FULL).regions[0].huge() == 0, "{earlier:?}");
    }
}

#[test]
fn a_wrong_guess_keeps_to_the_budget() {
    let earlier = EarlierRun { length: secs(10), gain: 1e9, filled: Bytes::mib(512) };
    for pages in [1, 32, 256, 450] {
        let host = before_the_reads(Some(earlier), pages);
        assert!(host.peak.added <= (PAGES.base * pages * 256).scale(0.02), "{pages}");
    }
}

#[test]
fn a_long_earlier_run_lets_collapses_take_a_busy_core_sooner() {
    let huge = [secs(2), secs(600)].map(|length| {
        let mut host = Host::new(1);
        (host.is_crowded, host.collapse_time) = (true, ms(4));
        let table = host.map(1, 256, FULL, 0.5);
        let earlier = Some(EarlierRun { length, gain: 0.0, filled: Bytes::mib(512) });
        host.add(0, Settings { earlier, ..run() });
        host.run(secs(5));
        host.regions[table].huge()
    });
    assert!(matches!(huge, [..12, 40..=256]), "{huge:?}");
}

#[test]
fn a_long_earlier_run_does_not_slow_a_short_one_much() {
    let mut host = Host::new(1);
    (host.is_crowded, host.collapse_time) = (true, ms(4));
    host.map(1, 256, FULL, 0.0);
    let earlier = Some(EarlierRun { length: secs(600), gain: 300.0, filled: Bytes::mib(512) });
    host.add(0, Settings { earlier, ..run() });
    host.run(secs(1));
    let stalled: Duration = host.stalls.iter().map(|stall| stall.1).sum();
    assert!((ms(10)..ms(200)).contains(&stalled), "{stalled:?}");
}

/// 512 MiB turns hot at 8 s. Each block would gain 0.65 ms a second, and takes 2 ms to collapse.
fn turning_hot(settings: Settings, time: Duration) -> (usize, Vec<(SkipReason, u64)>) {
    let mut host = Host::new(1);
    host.collapse_time = ms(2);
    host.map(1, 64, FULL, 0.4);
    let late = host.map(1, 256, FULL, 0.0);
    host.add(0, settings);
    host.run(secs(8));
    host.regions[late].heat[0].1 = 0.5;
    host.run(time);
    (host.regions[late].huge(), left_small(&host.finish(0).processes[0]))
}

fn after(length: Duration) -> Settings {
    Settings { earlier: Some(EarlierRun { length, gain: 0.0, filled: Bytes::mib(640) }), ..run() }
}

#[test]
fn no_collapse_is_made_that_the_rest_of_the_earlier_run_would_not_repay() {
    assert_eq!(turning_hot(run(), secs(3)).0, 256);
    let (huge, left) = turning_hot(after(secs(11)), secs(3));
    assert!(huge < 32 && matches!(left[..], [(SkipReason::Late, _)]), "{huge} {left:?}");
}

#[test]
fn a_run_that_outlasts_the_earlier_one_soon_catches_up() {
    assert_eq!([secs(1), secs(10)].map(|length| turning_hot(after(length), secs(4)).0), [256; 2]);
}

#[test]
fn the_expected_end_changes_neither_a_budgets_choice_nor_its_reason() {
    let mut host = Host::new(1);
    host.map(1, 256, FULL, 0.5);
    host.add(0, capped(64, after(secs(2))));
    host.run(ms(1990));
    let process = &host.finish(0).processes[0];
    assert_eq!((process.huge, process.split), (Bytes::mib(64), Bytes::ZERO));
    assert_eq!(left_small(process), [(SkipReason::HugeBudget, 448)]);
}

#[test]
fn what_a_forked_child_inherits_was_filled_only_once() {
    let mut host = Host::new(1);
    let table = host.map(1, 256, FULL, 0.5);
    host.add(0, run());
    host.run(secs(1));
    (2..10).for_each(|pid| host.process(pid).regions.push(table));
    host.run(secs(1));
    assert_eq!(host.finish(0).filled, Bytes::mib(512));
}

/// Maps and reads 128 MiB for a tenth of a second at a time.
fn churn(earlier: Option<EarlierRun>, has_sampler: bool) -> Report {
    let mut host = Host::new(1);
    (host.has_sampler, host.collapse_time) = (has_sampler, ms(1) / 2);
    host.map(1, 8, FULL, 0.0);
    host.add(0, Settings { earlier, ..run() });
    for _ in 0..40 {
        let table = host.map(1, 64, FULL, 0.0);
        host.run(ms(100));
        host.regions[table].free(0..64, 0);
        host.run(ms(50));
    }
    host.finish(0)
}

#[test]
fn memory_that_is_soon_freed_again_is_not_collapsed_on_a_guess() {
    let Report { filled, processes, .. } = churn(None, false);
    assert_eq!((filled, processes[0].collapsed), (Bytes::mib(16 + 40 * 128), Bytes::mib(16)));
    let earlier = EarlierRun { length: secs(6), gain: 0.5, filled };
    assert_eq!(churn(Some(earlier), true).processes[0].collapsed, Bytes::ZERO);
}
