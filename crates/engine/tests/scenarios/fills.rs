//! Huge pages ahead of a fill.

use crate::host::*;
use crate::machine::*;
use crate::plans::named;
use crate::tuning::{capped, with_budget};
use pagefit_engine::*;
use pagefit_types::memory::{Advice, SkipReason};
use pagefit_types::{Bytes, Range};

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
        assert!(host.peak.added <= Bytes::mib(4), "a lead of two blocks is enough");
    }
}

#[test]
fn a_fill_that_overtakes_its_lead_gets_a_longer_one() {
    let host = filled(with_budget(Bytes::mib(32), run()), |host, fill| {
        (host.delay, fill.pages_per_second) = (ms(2), 500_000.0)
    });
    assert!(host.peak.added > Bytes::mib(8) && host.peak.added <= Bytes::mib(32));
    assert!(host.regions[1].huge() > 220, "{}", host.regions[1].huge());
}

#[test]
fn under_the_default_budget_a_small_program_has_room_for_a_lead() {
    let huge = [Bytes::ZERO, LEAST_FOR_PREFAULT].map(|least_for_prefault| {
        let limits = Limits { least_for_prefault, ..run().limits };
        let host = filled(Settings { limits, ..run() }, |_, _| {});
        assert!(host.peak.added <= host.status(0).resident.scale(0.02));
        host.regions[1].huge_in(0..50)
    });
    assert!(huge[0] < 3 && huge[1] > 40, "{huge:?}");
}

#[test]
fn a_fill_that_ends_early_leaves_the_budget_to_the_next() {
    let mut host =
        filled(with_budget(Bytes::mib(4), run()), |_, fill| (fill.run, fill.gap) = (20, 999));
    assert!(host.regions[1].huge() > 10);
    assert_eq!(host.held().added, Bytes::ZERO);
    let second = host.map(1, 64, 0, 0.0);
    host.regions[second].fill = Some(Fill::new(host.now));
    host.run(secs(1));
    assert!(host.regions[second].huge() > 45, "{}", host.regions[second].huge());
}

#[test]
fn a_lead_that_was_given_back_is_reported_if_it_raised_the_peak() {
    let mut host =
        filled(with_budget(Bytes::mib(4), run()), |_, fill| (fill.run, fill.gap) = (60, 999));
    assert_eq!(host.held().added, Bytes::ZERO);
    assert_eq!(host.finish(0).processes[0].added.to_string(), "2.0 MiB");
}

#[test]
fn slow_new_pages_hold_prefaulting_back_only_where_no_core_is_idle() {
    let huge = [false, true].map(|is_crowded| {
        let slow = |host: &mut Host, _: &mut Fill| {
            (host.is_crowded, host.warming_time) = (is_crowded, ms(20))
        };
        filled(with_budget(Bytes::mib(16), run()), slow).regions[1].huge()
    });
    assert!(huge[0] > 240 && huge[1] < 40, "{huge:?}");
}

/// A11.
#[test]
fn a_fill_that_skips_ahead_stays_within_the_budget() {
    for (length, gap, writes_zeros) in
        (1..8).flat_map(|gap| [(3, gap, true), (9, gap, true), (9, gap, false), (40, gap, true)])
    {
        for is_counted in [false, true] {
            let host = filled(with_budget(Bytes::mib(8), run()), |_, fill| {
                *fill = Fill { run: length, gap, writes_zeros, is_counted, ..*fill }
            });
            assert!(host.peak.added <= Bytes::mib(8), "{length} and {gap}: {}", host.peak.added);
            assert!(length < 9 || (host.regions[1].huge() > 0) == (!writes_zeros || is_counted));
        }
    }
}

/// One loop that clears the whole table.
fn clears(fill: &mut Fill) {
    (fill.run, fill.writes_zeros, fill.is_counted) = (256, true, true);
}

#[test]
fn a_loop_that_clears_a_table_is_met_by_huge_pages_in_either_direction() {
    for descending in [false, true] {
        let mut host = filled(with_budget(Bytes::mib(4), run()), |_, fill| {
            clears(fill);
            fill.descending = descending
        });
        assert!(host.regions[1].huge() > 200, "{}", host.regions[1].huge());
        assert!(host.peak.added == Bytes::ZERO && host.finish(0).processes[0].added == Bytes::ZERO);
    }
}

#[test]
fn a_loop_that_has_ended_when_its_bounds_arrive_cannot_break_the_budget() {
    for earlier in [0, 12] {
        let mut host = Host::new(1);
        host.map(1, 8, FULL, 0.0);
        let (table, mut fill) = (host.map(1, 256, 0, 0.0), Fill::new(ms(0)));
        clears(&mut fill);
        host.regions[table].fill = Some(fill);
        host.add(0, with_budget(Bytes::mib(8), run()));
        while host.changes().count() <= earlier {
            host.run(std::time::Duration::from_micros(10));
        }
        host.regions[table].fill = None;
        host.regions[table].free(0..256, 0);
        host.run(secs(1));
        assert_eq!([host.peak.added, host.status(0).held.added], [Bytes::mib(8); 2]);
    }
}

#[test]
fn a_batch_that_the_loop_has_overtaken_is_released_too() {
    for seed in 0..8 {
        let mut host = filled(with_budget(Bytes::mib(8), run()), |host, fill| {
            (host.rng, host.delay) = (fastrand::Rng::with_seed(seed), ms(12));
            clears(fill)
        });
        assert!(host.regions[1].huge() > 60, "{}", host.regions[1].huge());
        assert_eq!(host.finish(0).processes[0].added, Bytes::ZERO);
    }
}

#[test]
fn loops_are_not_sampled_without_a_budget() {
    let host = filled(with_budget(Bytes::ZERO, run()), |_, fill| clears(fill));
    assert!(host.requests().all(|(.., request)| *request != Request::Loops));
}

#[test]
fn nor_under_a_cap_where_a_plan_has_the_fill_followed() {
    let planned = Settings { plan: Some(named(256, &[0..128, 128..256], true)), ..run() };
    let host = filled(with_budget(Bytes::mib(4), capped(512, planned)), |_, fill| {
        (fill.run, fill.gap, fill.is_counted) = (40, 12, true)
    });
    assert!(host.changes().any(|change| matches!(change, Change::Prefault(_))));
    assert!(host.requests().all(|(.., request)| *request != Request::Loops));
}

#[test]
fn zeros_leave_the_budget_to_a_later_fill() {
    let mut host = filled(with_budget(Bytes::mib(4), run()), |_, fill| fill.writes_zeros = true);
    let second = host.map(1, 64, 0, 0.0);
    host.regions[second].fill = Some(Fill::new(host.now));
    host.run(ms(200));
    assert!(host.regions[second].huge() > 45, "{}", host.regions[second].huge());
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
        filled(ample(capped(512, run())), |_, fill| clears(fill)),
        filled(with_budget(Bytes::ZERO, run()), |_, fill| clears(fill)),
    ];
    assert_eq!(hosts.map(|host| host.changes().count()), [0; 7]);
}

#[test]
fn prefaulting_that_takes_longer_than_the_faults_keeps_to_the_time_budget() {
    let host = filled(with_budget(Bytes::mib(16), run()), |host, _| host.collapse_time = ms(70));
    let stalled: std::time::Duration = host.stalls.iter().map(|stall| stall.1).sum();
    assert!((ms(7)..ms(20)).contains(&stalled), "{stalled:?}");
}

#[test]
fn a_fill_is_given_up_where_no_block_can_be_prefaulted() {
    let host =
        filled(with_budget(Bytes::mib(8), run()), |host, _| host.refusal = Some(SkipReason::Busy));
    assert!((8..80).contains(&host.tries), "{}", host.tries);
}

#[test]
fn memory_that_a_program_has_freed_does_not_raise_its_budget() {
    let mut host = filled(run(), |_, fill| fill.writes_zeros = true);
    let peak = host.status(0).resident;
    host.regions[1].free(0..256, 0);
    host.run(ms(100));
    host.regions[1].fill =
        Some(Fill { run: 40, gap: 24, writes_zeros: true, ..Fill::new(host.now) });
    host.run(secs(4));
    assert!(host.peak.added <= peak.scale(0.02), "{}", host.peak.added);
}

#[test]
fn a_refusal_ends_a_fill_until_the_next_scan_finds_it() {
    let host = filled(with_budget(Bytes::mib(16), run()), |host, _| {
        host.regions[1].advice = Some(Advice::Small)
    });
    assert_eq!((host.regions[1].huge(), host.stalls.len()), (0, 1));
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

#[test]
fn a_fast_fill_does_not_hold_up_the_split_of_what_is_freed_behind_it() {
    let mut host = Host::new(1);
    host.map(1, 8, FULL, 0.0);
    let table = host.map(1, 256, 0, 0.0);
    host.regions[table].fill = Some(Fill::new(host.now));
    host.add(0, with_budget(Bytes::mib(16), run()));
    host.run(ms(150));
    assert!(host.regions[1].huge_in(0..40) > 25 && host.regions[1].fill.is_some());
    host.regions[1].free(0..40, 1);
    host.run(ms(50));
    assert!(host.regions[1].fill.is_some());
    assert!(host.regions[1].blocks.iter().all(|block| !block.is_partial));
}

#[test]
fn a_fill_does_not_go_on_into_shared_memory() {
    let host = filled(with_budget(Bytes::mib(16), run()), |host, _| {
        let next = host.map(1, 16, 0, 0.0);
        host.regions[next].range = Range::at(host.regions[1].range.end, PAGES.huge * 16);
        host.regions[next].share();
        host.regions[next].touch(0, 1, false);
    });
    assert!(host.regions[1].huge() > 240 && host.regions[2].huge() == 0);
}

#[test]
fn a_fill_that_has_moved_far_since_the_scan_that_found_it_is_caught_up_with() {
    let mut host = Host::new(1);
    let table = host.map(1, 4096, 0, 0.0);
    (host.regions[table].fill, host.scan_delay) = (Some(Fill::new(host.now)), ms(40));
    host.add(0, with_budget(Bytes::mib(64), run()));
    host.run(secs(2));
    assert!(host.regions[table].huge() > 700, "{}", host.regions[table].huge());
}

#[test]
fn the_faults_that_prefaults_have_spared_pay_for_one_that_is_slow() {
    let mut host = filled(with_budget(Bytes::mib(16), run()), |_, _| {});
    let (second, usual) = (host.map(1, 256, 0, 0.0), host.collapse_time);
    host.regions[second].fill = Some(Fill::new(host.now));
    host.run(ms(50));
    let before = host.stalls.len();
    host.collapse_time = ms(250);
    while host.stalls.len() == before {
        host.run(ms(1));
    }
    host.collapse_time = usual;
    host.run(secs(1));
    assert!(host.regions[second].huge() > 150, "{}", host.regions[second].huge());
}

/// Threads that begin to fill a table each, at these times.
fn threads(starts: &[u64], budget: Bytes, shape: impl FnOnce(&mut Host, &mut Fill)) -> Host {
    let (mut host, mut fill) = (Host::new(1), Fill::new(ms(0)));
    let tables = Vec::from_iter(starts.iter().map(|_| host.map(1, 256, 0, 0.0)));
    shape(&mut host, &mut fill);
    host.add(0, with_budget(budget, run()));
    for (table, &start) in tables.into_iter().zip(starts) {
        host.run(ms(start) - host.now);
        host.regions[table].fill = Some(Fill { since: host.now, ..fill });
    }
    host.run(secs(1));
    assert!(host.peak.added <= budget);
    host
}

fn looks(host: &Host) -> usize {
    host.requests().filter(|(.., request)| matches!(request, Request::Peek(_))).count()
}

#[test]
fn a_fill_that_came_first_leaves_another_its_share_of_the_budget() {
    let host = threads(&[0, 150], Bytes::mib(24), |host, _| host.delay = ms(6));
    let huge = Vec::from_iter(host.regions.iter().map(Region::huge));
    assert!(huge.iter().all(|&huge| huge > 90), "{huge:?}");
}

#[test]
fn no_fill_goes_without_where_the_budget_does_not_divide_evenly() {
    let host = threads(&[0, 20, 40], Bytes::mib(8), |_, fill| fill.pages_per_second /= 2.0);
    let huge = Vec::from_iter(host.regions.iter().map(Region::huge));
    assert!(huge.iter().all(|&huge| huge > 100), "{huge:?}");
}

#[test]
fn the_loops_of_all_threads_are_served_alike() {
    let host = threads(&[0; 4], Bytes::mib(8), |_, fill| clears(fill));
    let huge = Vec::from_iter(host.regions.iter().map(Region::huge));
    assert!(huge.iter().all(|&huge| huge > 150), "{huge:?}");
}

#[test]
fn fills_of_zeros_cost_few_looks_where_no_core_is_idle() {
    let host = threads(&[0; 4], Bytes::mib(8), |host, fill| {
        (host.is_crowded, fill.writes_zeros) = (true, true)
    });
    assert!(looks(&host) < 100, "{}", looks(&host));
}

#[test]
fn with_an_idle_core_a_fill_of_zeros_gets_one_look_for_each_scan() {
    let host = threads(&[0; 4], Bytes::mib(8), |_, fill| fill.writes_zeros = true);
    let scans = host.requests().filter(|(.., request)| matches!(request, Request::Scan { .. }));
    let (looks, scans) = (looks(&host), scans.count());
    assert!(looks > 0 && looks <= 4 * scans, "{looks} looks and {scans} scans");
}

#[test]
fn a_fill_with_a_long_lead_is_not_looked_at_in_each_block() {
    // Late scans let the fill overtake its lead, which then grows.
    let host = threads(&[0], Bytes::mib(64), |host, _| host.scan_delay = ms(20));
    let (huge, looks) = (host.regions[0].huge(), looks(&host));
    assert!(huge > 200 && looks < huge / 2, "{looks} looks for {huge} blocks");
}
