//! The waste in huge pages that the kernel makes unasked, or that the program asks for.

use crate::host::*;
use crate::machine::*;
use crate::tuning::with_budget;
use pagefit_engine::Event;
use pagefit_types::Bytes;
use pagefit_types::memory::{Advice, SkipReason};

fn always() -> Host {
    let mut host = Host::new(1);
    host.abilities.is_always = true;
    host.map(1, 8, FULL, 0.0);
    host
}

#[test]
fn a_sparse_arena_is_stopped_as_it_grows_and_gets_its_memory_back() {
    for split_frees in [true, false] {
        let mut host = always();
        host.abilities.split_frees = split_frees;
        let arena = host.map(1, 256, 0, 0.0);
        host.add(0, run());
        host.run(ms(100));
        for block in 0..256 {
            host.regions[arena].touch(block, 8, true);
            host.run(ms(2));
        }
        let faulted =
            host.regions[arena].blocks.iter().take_while(|block| block.resident == FULL).count();
        assert!(faulted < 32 && host.regions[arena].advice == Some(Advice::Small), "{faulted}");
        host.run(secs(2));
        assert_eq!(host.regions[arena].resident() == Bytes::mib(8), split_frees);
        assert_eq!(
            (host.regions[0].huge(), host.finish(0).processes[0].sticky[0].advice),
            (8, "MADV_NOHUGEPAGE")
        );
    }
}

/// B2.
#[test]
fn a_dense_table_that_holds_zeros_keeps_its_huge_pages() {
    for (blocks, zeros, stall) in
        [(0..256, 300, 0.5), (0..60, 500, 0.5), (0..256, 100, 0.5), (0..256, FULL, 0.0)]
    {
        let mut host = always();
        let table = host.map(1, 256, FULL, stall);
        host.regions[table].blocks[blocks].iter_mut().for_each(|block| block.zeros = zeros);
        host.add(0, run());
        host.run(secs(60));
        assert_eq!(host.changes().count(), 0, "{zeros}");
    }
}

#[test]
fn a_slow_fill_in_order_is_not_taken_for_bloat() {
    let mut host = always();
    let table = host.map(1, 64, 0, 0.0);
    host.regions[table].fill = Some(Fill { pages_per_second: 20_000.0, ..Fill::new(secs(0)) });
    host.add(0, run());
    host.run(secs(5));
    assert_eq!((host.regions[table].huge(), host.changes().count()), (64, 0));
}

/// What it holds, as a share of what it would on small pages.
fn bloat(host: &Host) -> f64 {
    let total = |pages: fn(&Block) -> u64| host.regions.iter().map(|r| r.sum(pages)).sum::<Bytes>();
    total(|block| block.resident).share_of(total(|block| block.touched))
}

fn is_within_budget(host: &Host) -> bool {
    bloat(host) <= 1.02
}

fn root() -> Host {
    let mut host = always();
    (host.abilities.advise, host.abilities.sees_freed) = (false, true);
    host.process(1).age = secs(3600);
    host
}

#[test]
fn half_used_memory_is_given_back_if_it_is_cold_or_its_samples_avoid_the_zeros() {
    for (has_sampler, stall) in [(true, 0.0), (true, 0.5), (false, 0.0)] {
        let mut host = root();
        host.has_sampler = has_sampler;
        let arena = host.map(1, 256, 256, stall);
        host.add(0, attach());
        host.run(secs(30));
        assert_eq!(is_within_budget(&host), has_sampler, "{stall}");
        // The budget keeps four, and nothing is stopped that is half in use.
        assert_eq!(host.regions[arena].huge(), if has_sampler { 4 } else { 256 });
        let returned = host.finish(0).processes[0].returned;
        assert_eq!(returned, Bytes::mib(252) * has_sampler.into());
    }
}

#[test]
fn the_budget_goes_to_the_waste_that_pays_most() {
    let mut host = root();
    let (hot, cold) = (host.map(1, 32, 256, 0.5), host.map(1, 32, 256, 0.0));
    host.add(0, with_budget(Bytes::mib(24), attach()));
    host.run(secs(30));
    assert_eq!((host.regions[hot].huge(), host.regions[cold].huge()), (24, 0));
}

#[test]
fn a_program_that_advised_its_own_bloat_is_stopped_where_thp_is_on_madvise() {
    let mut host = Host::new(1);
    let arena = host.map(1, 256, 0, 0.0);
    host.regions[arena].advice = Some(Advice::Large);
    host.add(0, run());
    for block in 0..256 {
        host.regions[arena].touch(block, 8, false);
        host.run(ms(2));
    }
    assert!(host.regions[arena].huge() < 32);
    host.run(secs(1));
    assert!(is_within_budget(&host) && host.regions[arena].advice == Some(Advice::Small));
}

#[test]
fn a_stopped_mapping_is_opened_again_once_it_is_mostly_full() {
    let mut host = always();
    let arena = host.map(1, 128, 0, 0.0);
    (112..128).for_each(|block| host.regions[arena].touch(block, 8, true));
    host.add(0, run());
    host.run(secs(1));
    host.regions[arena].fill = Some(Fill { pages_per_second: 50_000.0, ..Fill::new(secs(1)) });
    host.run(ms(150));
    assert_eq!(host.regions[arena].advice, Some(Advice::Small));
    host.run(secs(1));
    assert!(host.regions[arena].huge_in(24..112) == 88);
    assert_eq!(host.finish(0).processes[0].sticky.len(), 1);
}

#[test]
fn so_is_one_that_is_filled_at_random_and_its_hot_zeros_then_stay() {
    let mut host = always();
    let table = host.map(1, 64, 8, 0.5);
    host.add(0, run());
    host.run(ms(100));
    assert_eq!(host.regions[table].advice, Some(Advice::Small));
    host.regions[table]
        .blocks
        .iter_mut()
        .for_each(|block| (block.touched, block.zeros) = (FULL, 200));
    host.run(secs(20));
    assert_eq!((host.regions[table].advice, host.regions[table].huge()), (Some(Advice::Large), 64));
}

#[test]
fn a_table_that_is_still_being_filled_is_not_split() {
    let mut host = root();
    let table = host.map(1, 64, 140, 0.0);
    host.add(0, attach());
    for pages in (140..=FULL).step_by(4) {
        (0..64).for_each(|block| host.regions[table].touch(block, pages, true));
        host.run(ms(200));
    }
    assert_eq!(host.changes().count(), 0);
}

#[test]
fn without_advice_the_daemon_keeps_down_for_an_hour_what_khugepaged_brings_back() {
    let mut host = root();
    let arena = host.map(1, 512, 64, 0.0);
    host.map(1, 1024, FULL, 0.0);
    host.send(Event::Reconfigured(scheduling(Bytes::MAX)));
    host.add(0, daemon());
    host.run(secs(60));
    for turn in 0..360 {
        // New waste passes the budget until it has been seen.
        assert!(bloat(&host) < 1.05, "{turn}");
        for block in host.regions[arena].blocks.iter_mut().skip(turn * 8 % 512).take(8) {
            (block.huge, block.resident) = (true, FULL);
        }
        host.run(secs(10));
    }
    assert_eq!(host.regions[arena + 1].huge(), 1024);
}

#[test]
fn what_was_freed_of_a_huge_page_is_given_back_on_any_kernel() {
    // Root finds it afterwards, and anyone who is watching sees it happen.
    for sees_freed in [true, false] {
        let mut host = root();
        (host.abilities.sees_freed, host.abilities.split_frees) = (sees_freed, !sees_freed);
        let heap = host.map(1, 64, FULL, 0.0);
        host.add(0, if sees_freed { attach() } else { run() });
        host.run(secs(u64::from(!sees_freed)));
        host.regions[heap].free(0..48, 64);
        host.run(secs(10));
        assert!(host.regions[heap].blocks.iter().all(|block| !block.is_partial));
        assert_eq!((host.tries, host.status(0).returned), (48, Bytes::mib(84)));
        assert!(host.process(1).journal.is_empty());
    }
}

#[test]
fn near_a_limit_waste_goes_at_once_but_for_the_few_zeros_of_a_hot_table() {
    let mut host = root();
    host.map(1, 512, 300, 0.5);
    host.map(1, 32, 480, 0.3);
    (host.has_sampler, host.refusal) = (false, Some(SkipReason::MemoryLimit));
    host.add(0, attach());
    host.run(secs(1));
    assert_eq!((host.regions[1].huge(), host.regions[2].huge()), (0, 32));
}

#[test]
fn a_running_vm_keeps_its_waste_unless_that_is_asked_for() {
    for splits_vms in [false, true] {
        let (mut host, mut settings) = (root(), attach());
        host.map(1, 64, 8, 0.0);
        (host.process(1).runs_a_vm, settings.limits.splits_vms) = (true, splits_vms);
        host.add(0, settings);
        host.run(secs(10));
        assert_eq!(is_within_budget(&host), splits_vms);
    }
}

#[test]
fn watching_100_gib_of_dense_huge_pages_takes_under_a_hundredth_of_a_core() {
    let mut host = root();
    host.map(1, 51_200, FULL, 0.1);
    host.add(0, attach());
    host.run(secs(120));
    let spent = host.events.iter().map(|(_, event)| match event {
        Event::Done { cpu, .. } | Event::Polled { cpu, .. } => *cpu,
        _ => secs(0),
    });
    assert!(spent.sum::<std::time::Duration>() < ms(1200) && host.tries == 0);
}

#[test]
fn hot_blocks_in_a_stopped_mapping_are_collapsed_also_by_a_later_pagefit() {
    let mut host = always();
    let arena = host.map(1, 64, 8, 0.0);
    host.add(0, attach());
    host.run(secs(10));
    host.restart();
    (0..8).for_each(|block| host.regions[arena].touch(block, FULL, true));
    host.regions[arena].heat = vec![(0..8, 0.5)];
    host.add(0, attach());
    host.run(secs(20));
    assert_eq!((host.regions[arena].huge(), host.regions[arena].advice), (8, Some(Advice::Small)));
}

/// B8.
#[test]
fn a_mapping_that_takes_anothers_address_starts_afresh() {
    // The new one is seen while it is still empty, or only once it has bloated.
    for wait in [secs(1), secs(0)] {
        let mut host = always();
        let arena = host.map(1, 64, 8, 0.0);
        host.add(0, run());
        host.run(secs(2));
        assert_eq!(host.regions[arena].huge(), 0);
        host.regions[arena] = Region::new(arena, 64);
        host.run(wait);
        (0..64).for_each(|block| host.regions[arena].touch(block, 8, true));
        host.run(secs(3));
        assert_eq!(
            (host.regions[arena].advice, host.regions[arena].huge()),
            (Some(Advice::Small), 0)
        );
    }
}

#[test]
fn advice_that_was_left_lifted_is_given_again_and_a_purge_does_not_make_it_the_programs() {
    let mut host = always();
    let arena = host.map(1, 64, 8, 0.0);
    host.add(0, run());
    host.run(secs(2));
    host.regions[arena].free(0..48, 0);
    host.run(secs(1));
    (48..52).for_each(|block| host.regions[arena].touch(block, FULL, true));
    host.regions[arena].heat = vec![(48..52, 0.5)];
    host.run(secs(2));
    assert_eq!(host.regions[arena].huge(), 4);
    host.regions[arena].advice = Some(Advice::Large);
    (0..48).for_each(|block| host.regions[arena].touch(block, 8, true));
    host.run(secs(3));
    assert_eq!((host.regions[arena].advice, host.regions[arena].huge()), (Some(Advice::Small), 4));
}

#[test]
fn a_heap_that_is_mostly_freed_is_stopped_before_khugepaged_fills_it_again() {
    for (freed, advice) in [(0..48, Some(Advice::Small)), (0..16, None)] {
        let mut host = always();
        let heap = host.map(1, 64, FULL, 0.0);
        host.add(0, run());
        host.run(secs(1));
        host.regions[heap].free(freed, 64);
        host.run(secs(5));
        assert_eq!(host.regions[heap].advice, advice);
    }
}
