//! What becomes huge under `run`.

use crate::host::*;
use crate::machine::*;
use pagefit_engine::*;
use pagefit_types::memory::SkipReason;
use pagefit_types::{Budget, Bytes};
use std::time::Duration;

pub fn capped(huge: u64, settings: Settings) -> Settings {
    let huge_budget = Some(Budget::Fixed(Bytes::mib(huge)));
    Settings { limits: Limits { huge_budget, ..settings.limits }, ..settings }
}

pub fn with_budget(added: Bytes, settings: Settings) -> Settings {
    Settings { limits: Limits { budget: Budget::Fixed(added), ..settings.limits }, ..settings }
}

pub fn left_small(report: &ProcessReport) -> Vec<(SkipReason, u64)> {
    report.left_small.iter().map(|(&reason, size)| (reason, size.0 >> 20)).collect()
}

#[test]
fn hot_memory_becomes_huge_at_once_and_cold_memory_never() {
    for is_inexact in [false, true] {
        let mut host = Host::new(1);
        let (hot, cold) = (host.map(1, 128, FULL, 0.5), host.map(1, 64, FULL, 0.0));
        host.regions[hot].is_inexact = is_inexact;
        host.add(0, run());
        host.run(ms(600));
        assert_eq!(host.regions[hot].huge(), 128);
        host.run(secs(600));
        assert_eq!(host.regions[cold].huge(), 0);
        let report = host.finish(0);
        let [process] = &report.processes[..] else { panic!() };
        let sizes = [
            report.peak_resident,
            process.resident,
            process.huge,
            process.collapsed,
            process.added,
            process.huge_already,
        ];
        assert_eq!(sizes.map(|size| size.0 >> 20), [384, 384, 256, 256, 0, 0]);
        assert_eq!(left_small(process), [(SkipReason::Cold, 128)]);
        assert_eq!(
            Vec::from_iter(process.mappings.iter().map(|m| (m.resident.0 >> 20, m.huge.0 >> 20))),
            [(256, 256), (128, 0)]
        );
        assert!(
            process.samples > 1000
                && (599.0..601.0).contains(&process.cpu_seconds)
                && !process.is_untouched()
        );
    }
}

/// Each block loses 0.65 ms a second. At 4 ms a collapse, 0.5% of three seconds pays for four.
#[test]
fn where_no_core_is_idle_collapses_come_as_fast_as_they_repay_themselves() {
    let huge = |is_crowded, collapse_time| {
        let mut host = Host::new(1);
        (host.is_crowded, host.collapse_time) = (is_crowded, collapse_time);
        let table = host.map(1, 256, FULL, 0.5);
        host.add(0, run());
        [secs(3), secs(57)].map(|time| {
            host.run(time);
            host.regions[table].huge()
        })
    };
    assert_eq!([huge(false, ms(4)), huge(true, ms(1) / 8)], [[256; 2]; 2]);
    assert!(matches!(huge(true, ms(4)), [4..12, 256]), "{:?}", huge(true, ms(4)));
}

/// Without samples no huge page seems to save anything, so only the first share of the budget pays.
#[test]
fn where_no_core_is_idle_collapses_and_their_checks_take_half_a_percent() {
    let mut host = Host::new(1);
    (host.is_crowded, host.has_sampler, host.check_time) = (true, false, ms(4));
    host.map(1, 1024, FULL, 0.0);
    host.add(0, run());
    host.run(secs(40));
    let lost: Duration = host.stalls.iter().map(|stall| stall.1 + host.check_time).sum();
    // It may be one batch in debt.
    assert!((ms(190)..ms(212)).contains(&lost), "{lost:?}");
}

/// Making 8 GiB huge holds every thread up for 2 s, and then saves them a tenth of their time.
#[test]
fn many_threads_are_not_held_up_for_more_than_a_short_run_can_repay() {
    for has_sampler in [true, false] {
        let mut host = Host::new(1);
        (host.has_sampler, host.is_logging, host.collapse_time) = (has_sampler, false, ms(1) / 2);
        host.map(1, 4096, FULL, 0.3);
        host.process(1).load = 32.0;
        host.add(0, run());
        let huge = [secs(2), secs(28)].map(|time| {
            host.run(time);
            host.regions[0].huge()
        });
        assert!(matches!(huge, [..128, 4000..=4096]), "{huge:?}, {has_sampler}");
    }
}

#[test]
fn where_no_core_is_idle_a_command_is_sampled_far_less() {
    let samples = [false, true].map(|is_crowded| {
        let mut host = Host::new(1);
        (host.is_crowded, host.collapse_time) = (is_crowded, ms(4));
        host.map(1, 16, FULL, 0.5);
        host.map(1, 256, FULL, 0.0);
        host.add(0, run());
        host.run(secs(1));
        host.finish(0).processes[0].samples
    });
    assert!(samples[1] > 0 && samples[1] * 4 < samples[0], "{samples:?}");
}

#[test]
fn the_report_says_what_was_still_queued_on_a_busy_machine() {
    let mut host = Host::new(1);
    (host.is_crowded, host.collapse_time) = (true, ms(4));
    host.map(1, 256, FULL, 0.5);
    host.add(0, run());
    host.run(secs(3));
    let left = left_small(&host.finish(0).processes[0]);
    assert!(matches!(left[..], [(SkipReason::Waiting, 464..)]), "{left:?}");
}

#[test]
fn one_hot_block_does_not_make_its_neighbours_huge() {
    let mut host = Host::new(1);
    let heap = host.map(1, 128, FULL, 0.0);
    host.regions[heap].heat = vec![(40..41, 0.5)];
    host.add(0, run());
    host.run(secs(60));
    assert_eq!((host.regions[heap].huge(), host.regions[heap].huge_in(40..41)), (1, 1));
}

#[test]
fn a_block_is_collapsed_only_once_its_gain_repays_the_time_that_collapses_take() {
    let huge_after = |collapse_time, time| {
        let mut host = Host::new(1);
        host.collapse_time = collapse_time;
        host.map(1, 64, FULL, 0.6);
        let tepid = host.map(1, 64, FULL, 0.0);
        host.add(0, run());
        host.run(secs(8));
        // Each block gains 0.5 ms a second, and the program is expected to run for another minute.
        host.regions[tepid].heat[0].1 = 0.1;
        host.run(time);
        host.regions[tepid].huge()
    };
    assert_eq!(huge_after(ms(2), secs(10)), 64);
    assert_eq!(huge_after(ms(90), secs(10)), 0);
    assert_eq!(huge_after(ms(90), secs(120)), 64);
}

/// B4.
#[test]
fn a_stray_sample_in_an_old_service_is_no_evidence() {
    for is_inexact in [false, true] {
        let mut host = Host::new(2);
        let heap = host.map(1, 2048, FULL, 0.0001);
        host.regions[heap].is_inexact = is_inexact;
        host.process(1).age = secs(30 * 86_400);
        host.add(0, attach());
        host.run(secs(600));
        assert!(host.finish(0).processes[0].samples > 0);
        assert_eq!(host.regions[heap].huge(), 0);
    }
}

#[test]
fn an_old_service_is_expected_to_run_on() {
    let huge = |age| {
        let mut host = Host::new(1);
        host.collapse_time = ms(5);
        host.map(1, 2048, FULL, 0.1);
        host.process(1).age = age;
        host.add(0, attach());
        host.run(secs(5));
        host.regions[0].huge()
    };
    assert!(huge(secs(0)) == 0 && huge(secs(600)) > 8);
}

#[test]
fn a_new_phase_is_followed_however_long_the_calm_was() {
    let mut host = Host::new(1);
    let (first, second) = (host.map(1, 32, FULL, 0.5), host.map(1, 32, FULL, 0.0));
    host.add(0, run());
    host.run(secs(300));
    (host.regions[first].heat[0].1, host.regions[second].heat[0].1) = (0.0, 0.5);
    host.run(secs(2));
    assert_eq!(host.regions[second].huge(), 32);
}

#[test]
fn scarce_huge_pages_go_to_the_hottest_blocks_and_move_with_them() {
    let mut host = Host::new(1);
    let heap = host.map(1, 64, FULL, 0.0);
    host.regions[heap].heat = vec![(8..16, 0.6), (0..64, 0.05)];
    host.add(0, capped(16, run()));
    host.run(secs(10));
    assert_eq!((host.regions[heap].huge(), host.regions[heap].huge_in(8..16)), (8, 8));
    host.regions[heap].heat[0].0 = 40..48;
    host.run(secs(20));
    assert_eq!((host.regions[heap].huge_in(40..48), host.peak.huge), (8, Bytes::mib(16)));
    let process = &host.finish(0).processes[0];
    assert!(
        process.split >= Bytes::mib(16) && process.left_small.contains_key(&SkipReason::HugeBudget)
    );
}

/// A fifth of the blocks, in no order, draws 95% of the misses.
#[test]
fn scarce_huge_pages_find_hot_blocks_that_lie_among_cold_ones() {
    for (blocks, cap, time) in [(375, 37, secs(1)), (375, 93, secs(4)), (4000, 1000, secs(8))] {
        let mut host = Host::new(1);
        let heap = host.map(1, blocks, FULL, 0.03);
        let mut hot = Vec::from_iter(0..blocks);
        fastrand::Rng::with_seed(1).shuffle(&mut hot);
        hot.truncate(blocks / 5);
        let stall = 0.57 / hot.len() as f64;
        host.regions[heap].heat.extend(hot.iter().map(|&i| (i..i + 1, stall)));
        host.add(0, capped(2 * cap as u64, run()));
        host.run(time);
        let found = hot.iter().filter(|&&i| host.regions[heap].blocks[i].huge).count();
        assert!(found * 100 >= cap.min(hot.len()) * 85, "{found} of {blocks}, with room for {cap}");
    }
}

#[test]
fn blocks_of_equal_heat_do_not_take_turns() {
    for (blocks, seed) in [(32, 1), (512, 2)] {
        let mut host = Host::new(seed);
        host.map(1, blocks, FULL, 0.5);
        host.add(0, capped(blocks as u64, run()));
        host.run(secs(900));
        assert_eq!(
            (host.regions[0].huge(), host.finish(0).processes[0].split),
            (blocks / 2, Bytes::ZERO)
        );
    }
}

#[test]
fn equally_hot_blocks_among_cold_ones_seldom_take_turns() {
    let mut host = Host::new(1);
    let heap = host.map(1, 2000, FULL, 0.0);
    host.regions[heap].heat = (0..400).map(|i| (5 * i..5 * i + 1, 0.6 / 400.0)).collect();
    host.add(0, capped(400, run()));
    host.run(secs(300));
    let split = host.finish(0).processes[0].split;
    assert!(split < Bytes::mib(200), "{split}");
}

#[test]
fn without_samples_an_old_service_need_not_show_that_its_memory_lasts() {
    let mut host = Host::new(1);
    host.has_sampler = false;
    host.map(1, 16, FULL, 0.5);
    (host.process(1).load, host.process(1).age) = (128.0, secs(3600));
    host.add(0, attach());
    host.run(secs(3));
    assert_eq!(host.regions[0].huge(), 16);
}

#[test]
fn huge_pages_that_others_made_count_against_the_cap_and_are_not_taken_for_ours() {
    let mut host = Host::new(1);
    let (own, other) = (host.map(1, 16, FULL, 0.1), host.map(1, 32, FULL, 0.5));
    host.regions[own].blocks.iter_mut().for_each(|block| block.huge = true);
    host.add(0, capped(48, run()));
    host.run(secs(5));
    assert_eq!((host.regions[own].huge(), host.regions[other].huge()), (16, 8));
    let process = &host.finish(0).processes[0];
    assert_eq!((process.huge, process.huge_already), (Bytes::mib(48), Bytes::mib(32)));
}

#[test]
fn without_samples_only_dense_memory_becomes_huge() {
    let mut host = Host::new(1);
    host.has_sampler = false;
    let [full, dense, thin] = [FULL, 448, 447].map(|pages| host.map(1, 16, pages, 0.0));
    host.add(0, with_budget(Bytes::mib(64), run()));
    host.run(secs(5));
    assert_eq!([full, dense, thin].map(|i| host.regions[i].huge()), [16, 16, 0]);
    let process = &host.finish(0).processes[0];
    assert_eq!(
        (left_small(process), process.added),
        (vec![(SkipReason::Sparse, 27)], Bytes::mib(4))
    );
}

#[test]
fn the_budget_goes_first_to_the_blocks_that_add_least() {
    let mut host = Host::new(1);
    let [half, nearly] = [256, 480].map(|pages| host.map(1, 32, pages, 0.3));
    host.add(0, with_budget(Bytes::mib(7), run()));
    host.run(secs(30));
    assert_eq!([half, nearly].map(|i| host.regions[i].huge()), [3, 32]);
    assert_eq!(host.status(0).held.added, Bytes::mib(7));
}

#[test]
fn added_memory_that_comes_into_use_is_charged_no_longer() {
    let mut host = Host::new(1);
    let table = host.map(1, 32, 256, 0.5);
    host.add(0, with_budget(Bytes::mib(8), run()));
    host.run(secs(1));
    assert_eq!(host.regions[table].huge(), 8);
    host.regions[table].blocks.iter_mut().filter(|b| b.huge).for_each(|block| block.touched = FULL);
    host.run(secs(3));
    assert_eq!((host.regions[table].huge(), host.held().added), (16, Bytes::mib(8)));
}

#[test]
fn a_program_that_shrinks_gets_back_what_its_budget_no_longer_covers() {
    for split_frees in [true, false] {
        let mut host = Host::new(1);
        host.abilities.split_frees = split_frees;
        let (large, _) = (host.map(1, 512, FULL, 0.0), host.map(1, 32, 256, 0.5));
        host.add(0, run());
        host.run(secs(2));
        assert_eq!(host.held().added, Bytes::mib(19));
        host.regions[large].free(0..384, 0);
        host.run(secs(2));
        // Where a split would free nothing, the huge pages may as well stay.
        assert_eq!(host.held().huge, Bytes::mib(if split_frees { 10 } else { 38 }));
        assert_eq!(host.finish(0).processes[0].added, Bytes::mib(19), "it is from near the peak");
    }
}

/// B1.
#[test]
fn a_forked_child_adds_only_its_own_memory_to_the_budget() {
    let mut host = Host::new(1);
    let inherited = host.map(1, 256, FULL, 0.0);
    (2..6).for_each(|pid| host.process(pid).regions.push(inherited));
    host.add(0, run());
    host.run(secs(1));
    assert_eq!(host.status(0).resident, Bytes::mib(512));
    host.regions[inherited].free(0..256, 0);
    host.run(secs(1));
    (2..6).for_each(|pid| _ = host.map(pid, 8, FULL, 0.0));
    host.run(secs(1));
    assert_eq!((host.status(0).resident, host.status(0).processes), (Bytes::mib(64), 5));
}

#[test]
fn small_and_brief_processes_are_not_watched() {
    let mut host = Host::new(1);
    host.map(1, 3, FULL, 0.5);
    host.add(0, run());
    for (pid, blocks, time) in [(2, 8, 900), (3, 8, 1300), (4, 32, 300)] {
        host.map(pid, blocks, FULL, 0.5);
        host.process(pid).is_job = true;
        host.run(ms(time));
        assert_eq!(host.processes.remove(&pid).unwrap().watches, u32::from(pid > 2));
    }
    host.run(secs(1));
    let report = host.finish(0);
    assert_eq!(
        (Vec::from_iter(report.processes.iter().map(|p| p.pid)), report.has_spared),
        (vec![4, 3], true)
    );
}

#[test]
fn ever_fewer_of_a_stream_of_brief_programs_are_watched() {
    let mut host = Host::new(1);
    host.process(1);
    host.add(0, run());
    let mut watched = Vec::new();
    for pid in 2..130 {
        host.map(pid, 8, FULL, 0.0);
        host.run(ms(300));
        watched.extend((host.processes.remove(&pid).unwrap().watches > 0).then_some(pid));
    }
    assert_eq!(watched, [2, 3, 11, 27, 59, 123]);
}

#[test]
fn a_settled_program_costs_little_and_a_growing_one_is_watched_closely() {
    let count = |settings: Settings, blocks| {
        let mut host = Host::new(1);
        host.map(1, blocks, FULL, 0.5);
        host.add(0, settings);
        host.run(secs(600));
        host.log.clear();
        host.run(secs(100));
        let polls =
            host.log.iter().filter(|(_, action)| matches!(action, Action::Poll { .. })).count();
        let count = |is_it: fn(&Request) -> bool| host.requests().filter(|r| is_it(r.2)).count();
        [
            polls,
            count(|r| matches!(r, Request::Sample { .. })),
            count(|r| matches!(r, Request::Scan { .. })),
            count(|_| true),
        ]
    };
    let is_near = |found: [usize; 4], wanted: [usize; 4]| {
        found.iter().zip(wanted).all(|(f, w)| f.abs_diff(w) <= 1 + w / 50)
    };
    for (settings, blocks, wanted) in [
        (run(), 32, [4000, 156, 250, 406]),
        (attach(), 32, [156, 156, 16, 172]),
        (attach(), 1024, [39, 10, 1, 11]),
    ] {
        let found = count(settings, blocks);
        assert!(is_near(found, wanted), "{found:?} for {wanted:?}");
    }
}

#[test]
fn a_recording_changes_nothing_and_keeps_each_block_at_its_fullest() {
    let mut host = Host::new(1);
    let [hot, out] = [0.3, 0.3].map(|stall| host.map(1, 16, FULL, stall));
    host.regions[out].advice = Some(pagefit_types::memory::Advice::Small);
    host.regions[hot].blocks[0].huge = true;
    host.process(1).text.regions = vec![(9, 0.5)];
    host.add(0, Settings { goal: Goal::Record, ..run() });
    host.run(secs(2));
    host.regions[hot].free(0..4, 0);
    host.regions[hot].heat[0].1 = 0.0;
    host.run(secs(1));
    let Report { regions, code, .. } = host.finish(0);
    assert_eq!(host.changes().count(), 0);
    let [opted_out, region] = &regions[..] else { panic!("{}", regions.len()) };
    assert_eq!(opted_out.barred, Some(pagefit_types::memory::SkipReason::OptedOut));
    assert_eq!(
        (region.range, region.resident(), region.huge, region.pid),
        (host.regions[hot].range, Bytes::mib(32), Bytes::mib(2), 1)
    );
    assert!(
        (500..700).contains(&region.samples.len()) && (1400..1600).contains(&code[0].samples.len())
    );
    assert_eq!(
        (code[0].regions[&TEXT].clusters, code[0].path.as_deref()),
        (9, Some("/bin/program"))
    );
}
