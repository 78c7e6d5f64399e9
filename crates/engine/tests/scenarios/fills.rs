//! Huge pages ahead of a fill.

use crate::host::*;
use crate::machine::*;
use crate::tuning::{capped, with_budget};
use pagefit_engine::*;
use pagefit_types::Bytes;
use pagefit_types::memory::{Advice, SkipReason};

fn filled(settings: Settings, shape: impl FnOnce(&mut Host, &mut Fill)) -> Host {
    let mut host = Host::new(1);
    host.map(1, 8, FULL, 0.0);
    let (table, mut fill) = (host.map(1, 256, 0, 0.0), Fill::new(ms(100)));
    shape(&mut host, &mut fill);
    host.add(0, settings);
    host.run(ms(100));
    host.regions[table].fill = Some(fill);
    host.run(secs(1));
    host
}

#[test]
fn a_fill_in_order_is_met_by_huge_pages_in_either_direction() {
    for descending in [false, true] {
        let mut host =
            filled(with_budget(Bytes::mib(16), run()), |_, fill| fill.descending = descending);
        let (huge, process) = (host.regions[1].huge(), &host.finish(0).processes[0]);
        assert!((245..256).contains(&huge), "{huge}");
        assert_eq!(
            (process.filled_ahead, process.collapsed),
            (PAGES.huge * huge as u64, Bytes::ZERO)
        );
        assert_eq!(process.added, Bytes::ZERO);
        assert!(host.peak.added > Bytes::mib(14) && host.peak.added <= Bytes::mib(16));
        assert!(host.stalls.len() < 40, "the window did not grow");
    }
}

/// A11.
#[test]
fn a_fill_that_skips_ahead_stays_within_the_budget() {
    for (length, gap, writes_zeros) in
        (1..8).flat_map(|gap| [(3, gap, true), (9, gap, true), (9, gap, false), (40, gap, true)])
    {
        let settings = with_budget(Bytes::mib(8), run());
        let host =
            filled(settings, |_, fill| *fill = Fill { run: length, gap, writes_zeros, ..*fill });
        assert!(host.peak.added <= Bytes::mib(8), "{length} and {gap}: {}", host.peak.added);
        assert!(length < 9 || host.regions[1].huge() > 0);
    }
}

#[test]
fn nothing_is_prefaulted_for_a_running_service_under_a_cap_or_where_the_kernel_cannot() {
    let ample = |settings| with_budget(Bytes::mib(16), settings);
    let hosts = [
        filled(ample(attach()), |_, _| {}),
        filled(ample(capped(512, run())), |_, _| {}),
        filled(ample(run()), |host, _| host.abilities.prefault = false),
        filled(ample(run()), |host, _| host.regions[1].share()),
        filled(with_budget(Bytes::ZERO, run()), |_, _| {}),
    ];
    assert_eq!(hosts.map(|host| host.changes().count()), [0; 5]);
}

#[test]
fn prefaulting_that_takes_longer_than_the_faults_is_tried_only_now_and_then() {
    let host = filled(with_budget(Bytes::mib(16), run()), |host, _| host.collapse_time = ms(70));
    let stalled: std::time::Duration = host.stalls.iter().map(|stall| stall.1).sum();
    assert!(stalled > ms(7) && stalled < ms(100), "{stalled:?}");
}

#[test]
fn a_sentinel_that_was_faulted_in_but_not_collapsed_is_charged() {
    let host = filled(with_budget(Bytes::mib(8), run()), |host, fill| {
        (host.refusal, fill.writes_zeros) = (Some(SkipReason::Busy), true)
    });
    assert!(host.tries < 30 && host.status(0).held.added > Bytes::mib(6), "{}", host.tries);
}

#[test]
fn below_its_earlier_peak_a_program_may_borrow_the_difference_for_a_moment() {
    for (split_frees, gap) in [(true, 0), (true, 24), (false, 0)] {
        let mut host = filled(run(), |host, _| host.abilities.split_frees = split_frees);
        let (first, peak) = (host.regions[1].huge(), host.status(0).resident);
        host.regions[1].free(0..256, 0);
        host.run(ms(100));
        host.regions[1].fill =
            Some(Fill { run: 40, gap, writes_zeros: false, ..Fill::new(host.now) });
        for _ in 0..400 {
            host.run(ms(10));
            assert!(host.regions[0].resident() + host.regions[1].resident() <= peak.scale(1.02));
        }
        assert!(host.held().added <= host.status(0).resident.scale(0.02));
        assert_eq!(host.peak.added > Bytes::mib(16), split_frees);
        assert!(gap > 0 || (host.regions[1].huge() > first + 10) == split_frees);
    }
}

#[test]
fn a_refusal_ends_a_fill_until_the_next_scan_finds_it() {
    let host = filled(with_budget(Bytes::mib(16), run()), |host, _| {
        host.regions[1].advice = Some(Advice::Small)
    });
    assert_eq!((host.regions[1].huge(), host.changes().count()), (0, 1));
}

#[test]
fn where_only_advice_brings_large_pages_a_mapping_that_fills_gets_it() {
    let host = filled(run(), |host, _| {
        (host.abilities.needs_advice, host.abilities.collapse, host.abilities.prefault) =
            (true, false, false)
    });
    assert_eq!(
        (host.regions[0].advice, host.regions[1].advice, host.changes().count()),
        (None, Some(Advice::Large), 1)
    );
}
