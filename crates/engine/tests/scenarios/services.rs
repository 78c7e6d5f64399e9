//! `attach`: the stall limit, the measured gain, the journal and shared memory.

use crate::host::*;
use crate::machine::*;
use crate::tuning::{capped, left_small, with_budget};
use pagefit_engine::*;
use pagefit_types::Bytes;
use pagefit_types::memory::SkipReason;

#[test]
fn changes_take_the_stall_limit_in_each_quarter_of_a_second() {
    let mut host = Host::new(1);
    (1..3).for_each(|pid| _ = host.map(pid, 512, FULL, 0.5));
    host.add(0, attach());
    host.run(secs(30));
    let (first, last) = (host.stalls[0].0, host.stalls.last().unwrap().0);
    let share = host
        .stalls
        .iter()
        .map(|stall| stall.1)
        .sum::<std::time::Duration>()
        .div_duration_f64(last - first);
    assert!(
        (0.018..0.0205).contains(&share) && host.stalls.iter().all(|stall| stall.1 <= ms(5)),
        "{share}"
    );
    assert!(
        host.finish(0)
            .processes
            .iter()
            .all(|p| left_small(p).iter().any(|part| part.0 == SkipReason::Waiting))
    );
}

#[test]
fn an_eighth_is_held_back_until_the_gain_is_measured() {
    let measure = |seed, removed| {
        let mut host = Host::new(seed);
        (host.removed, host.collapse_time) = (removed, ms(1) / 10);
        host.map(1, 128, FULL, 0.5);
        host.add(0, attach());
        host.run(ms(500));
        let size = |(.., request): (_, _, &Request)| {
            if let Request::Change { changes, .. } = request { Some(changes.len()) } else { None }
        };
        assert!(
            host.requests().filter_map(size).last() <= Some(7)
                && (7..=112).contains(&host.regions[0].huge())
        );
        host.run(secs(60));
        assert_eq!(host.regions[0].huge(), 128);
        // The model's stalls do not shorten its CPU time, so a share of 0.5 is what remains of a longer one.
        let ProcessReport { stalled_before: Some(before), stalled_after: Some(after), .. } =
            host.finish(0).processes[0]
        else {
            panic!()
        };
        (after, 1.0 - after / before * (100.0 - before) / (100.0 - after))
    };
    for removed in [0.35, 0.6] {
        let runs = (1..=8).map(|seed| measure(seed, removed));
        let (after, found) =
            runs.fold((0.0, 0.0), |mean, run| (mean.0 + run.0 / 8.0, mean.1 + run.1 / 8.0));
        let left = 50.0 * (1.0 - removed);
        assert!((after - left).abs() < 5.0 && (found - removed).abs() < 0.07, "{after}, {found}");
    }
}

#[test]
fn too_few_blocks_for_a_comparison_are_not_held_back() {
    let mut host = Host::new(1);
    host.map(1, 16, FULL, 0.5);
    host.add(0, attach());
    host.run(secs(4));
    assert_eq!((host.regions[0].huge(), host.finish(0).processes[0].stalled_before), (16, None));
}

#[test]
fn a_later_pagefit_counts_what_an_earlier_one_left_and_undo_takes_it_all_back() {
    let mut host = Host::new(1);
    let (gappy, dense) = (host.map(1, 32, 384, 0.4), host.map(1, 8, FULL, 0.2));
    let mut tries = Vec::new();
    for _ in 0..3 {
        host.restart();
        host.add(0, capped(32, with_budget(Bytes::mib(4), attach())));
        host.run(secs(20));
        tries.push(host.tries);
        assert_eq!(
            ([gappy, dense].map(|i| host.regions[i].huge()), host.status(0).held),
            ([8, 8], host.held())
        );
    }
    assert_eq!(tries[0], tries[2]);
    host.undo();
    assert_eq!(host.held(), Memory::NONE);
}

#[test]
fn the_journal_forgets_a_block_that_is_freed() {
    let mut host = Host::new(1);
    host.map(1, 8, FULL, 0.5);
    host.add(0, attach());
    host.run(secs(5));
    host.regions[0].free(0..3, 0);
    host.run(secs(5));
    host.finish(0);
    assert_eq!(
        Vec::from_iter(
            host.process(1)
                .journal
                .clone()
                .iter()
                .map(|entry| host.regions[0].index(entry.block().unwrap()))
        ),
        [3, 4, 5, 6, 7]
    );
}

fn with_workers(pages: u64) -> Host {
    let mut host = Host::new(1);
    let segment = host.map(1, 32, pages, 0.5);
    host.regions[segment].share();
    (2..5).for_each(|pid| host.process(pid).regions.push(segment));
    host.process(1).load = 0.0;
    host
}

#[test]
fn shared_memory_is_tuned_once_by_the_samples_of_all_its_processes() {
    for remaps in [true, false] {
        let mut host = with_workers(FULL);
        host.abilities.remaps = remaps;
        host.add(0, attach());
        host.run(secs(30));
        assert!(host.regions[0].blocks.iter().all(|block| block.collapses == 1));
        assert_eq!(host.changes().any(|change| matches!(change, Change::Remap(_))), !remaps);
        let pids = |wanted: fn(&Change) -> bool| {
            std::collections::BTreeSet::from_iter(host.requests().filter(|(.., request)| matches!(request, Request::Change { changes, .. } if changes.iter().any(wanted))).map(|request| request.1))
        };
        assert!(
            pids(|c| matches!(c, Change::Remap(_)))
                .is_disjoint(&pids(|c| matches!(c, Change::Collapse { .. })))
        );
        assert_eq!(
            (host.status(0).resident, host.status(0).held.huge),
            (Bytes::mib(64), Bytes::mib(64))
        );
        let processes = host.finish(0).processes;
        let sum =
            |size: fn(&ProcessReport) -> Bytes| processes.iter().map(size).sum::<Bytes>().0 >> 20;
        assert_eq!([sum(|p| p.huge), sum(|p| p.resident), sum(|p| p.huge_already)], [64, 64, 0]);
    }
}

#[test]
fn what_was_added_to_shared_memory_counts_until_no_process_maps_it() {
    let mut host = with_workers(384);
    host.add(0, with_budget(Bytes::mib(4), attach()));
    host.run(secs(20));
    let journal = host.processes.remove(&1).unwrap().journal;
    host.run(secs(20));
    assert_eq!((host.regions[0].huge(), host.status(0).held.added), (8, Bytes::mib(4)));
    host.process(2).journal = journal;
    host.restart();
    host.add(0, with_budget(Bytes::mib(4), attach()));
    host.run(secs(20));
    assert_eq!((host.regions[0].huge(), host.status(0).held), (8, host.held()));
    host.processes.values_mut().for_each(|process| process.regions.clear());
    host.run(secs(10));
    assert_eq!(host.status(0).held, Memory::NONE);
}

#[test]
fn a_service_that_is_woken_is_polled_at_once() {
    let mut host = Host::new(1);
    host.map(1, 8, FULL, 0.0);
    host.add(0, attach());
    host.run(ms(60_100));
    host.log.clear();
    host.send(Event::Woken(ServiceId(0)));
    assert!(matches!(
        host.log[..],
        [(_, Action::Poll { extras: Extras { shared: true, .. }, .. })]
    ));
}

#[test]
fn a_trial_leaves_alone_what_it_could_not_take_back() {
    let mut host = with_workers(FULL);
    host.abilities.is_always = true;
    let waste = host.map(1, 64, 8, 0.0);
    host.add(0, Settings { is_reversible: true, ..attach() });
    host.run(secs(30));
    assert_eq!((host.tries, host.regions[waste].huge()), (0, 64));
}

#[test]
fn work_that_holds_no_thread_up_counts_only_where_it_takes_a_busy_core() {
    let huge = |is_crowded| {
        let mut host = Host::new(1);
        (host.is_crowded, host.collapse_time, host.warming_time) = (is_crowded, ms(1), ms(12));
        host.run_delay = ms(6);
        let table = host.map(1, 2048, FULL, 0.5);
        host.process(1).age = secs(3600);
        host.add(0, Settings { hold_back: None, ..attach() });
        host.run(secs(60));
        host.regions[table].huge()
    };
    // A fiftieth of a minute, at 1 ms for each block, and then with the 12 ms too, once the crowd is seen.
    // The 6 ms in which the service has the core never count.
    assert!(
        (1100..1210).contains(&huge(false)) && (100..130).contains(&huge(true)),
        "{} {}",
        huge(false),
        huge(true)
    );
}

#[test]
fn the_status_foresees_how_long_the_rest_will_take() {
    let mut host = Host::new(1);
    let table = host.map(1, 512, FULL, 0.9);
    host.process(1).age = secs(3600);
    host.add(0, Settings { hold_back: None, ..attach() });
    host.run(secs(10));
    let status = host.status(0);
    assert!(
        status.queued > Bytes::mib(512) && status.gain > 0.0 && status.unmet_gain > status.gain
    );
    host.run(status.time_left.mul_f64(0.9));
    assert!(host.regions[table].huge() < 512);
    host.run(status.time_left.mul_f64(0.2));
    assert_eq!((host.regions[table].huge(), host.status(0).queued), (512, Bytes::ZERO));
}

#[test]
fn a_process_is_known_to_fork_once_writes_have_split_more_than_its_budget() {
    for (split, forks) in [(4, false), (32, true)] {
        let mut host = Host::new(1);
        let table = host.map(1, 256, FULL, 0.5);
        host.add(0, attach());
        host.run(secs(60));
        host.regions[table].blocks[..split].iter_mut().for_each(|block| block.huge = false);
        host.run(secs(60));
        assert_eq!((host.regions[table].huge(), host.finish(0).processes[0].forks), (256, forks));
    }
}

#[test]
fn a_terabyte_under_256_busy_threads_has_its_hot_part_tuned_first() {
    let mut host = Host::new(1);
    (host.is_logging, host.collapse_time) = (false, std::time::Duration::from_micros(50));
    let table = host.map(1, 1 << 19, FULL, 0.0);
    host.regions[table].heat = vec![(1 << 18..(1 << 18) + 16384, 0.4)];
    (host.process(1).age, host.process(1).load) = (secs(3600), 256.0);
    host.add(0, attach());
    host.run(secs(60));
    let (hot, all) =
        (host.regions[table].huge_in(1 << 18..(1 << 18) + 16384), host.regions[table].huge());
    assert!(hot == 16384 && all <= hot + 4096, "{hot} {all}");
}

#[test]
fn workers_that_each_run_too_little_to_be_judged_pool_their_samples() {
    let mut host = Host::new(1);
    for pid in 1..=200 {
        host.map(pid, 8, FULL, 0.5);
        (host.process(pid).load, host.process(pid).age) =
            (if pid == 1 { 0.0 } else { 0.004 }, secs(3600));
    }
    // A busy one is judged by its own.
    let (hot, cold) = (host.map(201, 8, FULL, 0.5), host.map(201, 8, FULL, 0.0));
    host.add(
        0,
        Settings { limits: Limits { stall_limit: Some(ms(50)), ..attach().limits }, ..attach() },
    );
    host.run(secs(30));
    assert_eq!([0, hot, cold].map(|i| host.regions[i].huge()), [0, 8, 0]);
    assert_eq!(host.held().huge, Bytes::mib(200 * 16));
}

#[test]
fn thin_samples_count_together_where_most_of_a_large_mapping_draws_them() {
    let mut host = Host::new(1);
    let (table, cold) = (host.map(1, 4096, FULL, 0.03), host.map(1, 1024, FULL, 0.0));
    host.process(1).age = secs(600);
    host.add(0, Settings { hold_back: None, ..attach() });
    // The stall limit alone takes 310 s.
    host.run(secs(340));
    let huge = [table, cold].map(|region| host.regions[region].huge());
    assert!(huge[0] > 3900 && huge[1] == 0, "{huge:?}");
}
