//! The situations in which huge pages and profilers have hurt programs.

use crate::host::*;
use crate::machine::*;
use crate::tuning::{left_small, with_budget};
use pagefit_engine::*;
use pagefit_types::Bytes;
use pagefit_types::memory::{Advice, SkipReason};

fn tuned() -> Host {
    let mut host = Host::new(1);
    host.map(1, 32, FULL, 0.5);
    host.add(0, run());
    host.run(secs(1));
    assert_eq!(host.regions[0].huge(), 32);
    host
}

#[test]
fn a_sparse_hot_arena_stays_within_the_budget_for_an_hour() {
    let mut host = Host::new(1);
    let (arena, dense) = (host.map(1, 128, 32, 0.4), host.map(1, 128, FULL, 0.4));
    host.add(0, attach());
    host.run(secs(3600));
    assert_eq!((host.regions[arena].huge(), host.regions[dense].huge()), (2, 128));
    assert!(host.peak.added <= Bytes::mib(272).scale(0.02));
}

/// B6.
#[test]
fn a_huge_page_that_is_partly_freed_is_split_once_no_fork_shares_it() {
    for is_forked in [false, true] {
        let mut host = tuned();
        host.regions[0].is_forked = is_forked;
        host.regions[0].free(0..32, 32);
        host.run(ms(100));
        assert_eq!(host.regions[0].blocks.iter().all(|block| block.is_partial), is_forked);
        host.regions[0].is_forked = false;
        host.run(secs(60));
        assert!(host.regions[0].blocks.iter().all(|block| !block.is_partial && !block.huge));
    }
}

#[test]
fn so_is_one_whose_mapping_is_cut_up_while_the_split_waits() {
    let mut host = Host::new(1);
    host.map(1, 32, FULL, 0.5);
    (host.abilities.is_always, host.abilities.sees_freed) = (true, true);
    host.add(0, run());
    host.run(secs(1));
    (host.collapse_time, host.check_time) = (ms(80), ms(8));
    host.regions[0].free(0..32, 32);
    host.run(ms(100));
    host.regions[0].is_unsuitable = true;
    host.regions[0].free(0..32, 16);
    host.run(secs(60));
    assert!(host.regions[0].blocks.iter().all(|block| !block.is_partial));
}

#[test]
fn what_a_save_has_split_is_collapsed_again_when_its_child_ends_and_not_before() {
    let mut host = tuned();
    host.process(2);
    (host.regions[0].is_forked, host.regions[0].heat[0].1) = (true, 0.0);
    host.regions[0].blocks.iter_mut().for_each(|block| block.huge = false);
    host.run(secs(300));
    assert!(host.regions[0].huge() == 0 && host.tries < 32 * 13, "{}", host.tries);
    host.processes.remove(&2);
    host.regions[0].is_forked = false;
    host.run(secs(1));
    assert_eq!(host.regions[0].huge(), 32);
}

#[test]
fn memory_that_must_be_left_alone_is_tried_seldom_and_its_reason_is_told() {
    type Hazard = fn(&mut Host);
    let hazards: [(Hazard, SkipReason, usize); 5] = [
        (|host| host.regions[0].advice = Some(Advice::Small), SkipReason::OptedOut, 32),
        (|host| host.process(1).has_opted_out = true, SkipReason::OptedOut, 32),
        (|host| host.regions[0].has_lazy_free = true, SkipReason::LazilyFreed, 32 * 20),
        (|host| host.refusal = Some(SkipReason::Fragmented), SkipReason::Fragmented, 32 * 12),
        (|host| host.refusal = Some(SkipReason::MemoryLimit), SkipReason::MemoryLimit, 32 * 12),
    ];
    for (hazard, reason, most) in hazards {
        let mut host = Host::new(1);
        host.map(1, 32, FULL, 0.5);
        hazard(&mut host);
        host.add(0, run());
        host.run(secs(30));
        assert!(host.tries <= most, "{reason:?}: {}", host.tries);
        assert_eq!(left_small(&host.finish(0).processes[0]), [(reason, 64)]);
    }
}

#[test]
fn tuning_goes_on_when_memory_is_no_longer_fragmented() {
    let mut host = Host::new(1);
    host.map(1, 32, FULL, 0.5);
    host.refusal = Some(SkipReason::Fragmented);
    host.add(0, run());
    host.run(secs(10));
    assert!((5..=8).contains(&host.stalls.len()), "{}", host.stalls.len());
    host.refusal = None;
    host.run(secs(15));
    assert_eq!(host.regions[0].huge(), 32);
}

#[test]
fn a_collapse_that_waits_for_compaction_is_followed_by_a_long_rest() {
    let mut host = Host::new(1);
    host.map(1, 8, FULL, 0.8);
    host.collapse_time = ms(150);
    host.add(0, run());
    host.run(secs(5));
    assert_eq!(host.regions[0].huge(), 2);
    assert_eq!(left_small(&host.finish(0).processes[0]), [(SkipReason::Slow, 12)]);
}

#[test]
fn stacks_are_left_alone_and_what_was_added_stays_counted_when_a_mapping_is_closed() {
    let mut host = Host::new(1);
    let (stack, first) = (host.map(1, 32, FULL, 0.2), host.map(1, 16, 256, 0.3));
    host.regions[stack].is_unsuitable = true;
    host.add(0, with_budget(Bytes::mib(8), run()));
    host.run(secs(1));
    (host.regions[first].is_unsuitable, host.has_sampler) = (true, false);
    let second = host.map(1, 16, 480, 0.3);
    host.run(secs(5));
    assert_eq!([stack, first, second].map(|i| host.regions[i].huge()), [0, 8, 0]);
}

#[test]
fn memory_that_is_gone_at_a_later_try_keeps_the_reason_that_it_had() {
    let mut host = Host::new(1);
    host.map(1, 8, FULL, 0.8);
    host.refusal = Some(SkipReason::Userfaultfd);
    host.add(0, run());
    host.run(secs(1));
    let tries = host.tries;
    host.refusal = Some(SkipReason::Unsuitable);
    host.run(secs(30));
    assert!(host.tries > tries);
    assert_eq!(left_small(&host.finish(0).processes[0]), [(SkipReason::Userfaultfd, 16)]);
}

#[test]
fn slow_checks_are_followed_by_batches_that_are_worth_them() {
    let mut host = Host::new(1);
    host.map(1, 128, FULL, 0.8);
    (host.check_time, host.collapse_time) = (ms(100), ms(2));
    host.add(0, run());
    host.run(secs(6));
    assert_eq!(host.regions[0].huge(), 128);
}

#[test]
fn what_was_added_follows_its_blocks_when_mremap_moves_them() {
    let mut host = Host::new(1);
    host.map(1, 16, 256, 0.5);
    host.add(0, with_budget(Bytes::mib(8), run()));
    host.run(secs(1));
    host.regions[0].range = Region::new(5, 16).range;
    host.run(secs(10));
    assert_eq!((host.peak.added, host.status(0).held), (Bytes::mib(8), host.held()));
    host.regions[0].free(0..16, 0);
    host.run(secs(2));
    assert_eq!(host.status(0).held, Memory::NONE);
}

#[test]
fn advice_is_only_ever_for_a_whole_mapping_and_flags_are_not_polled() {
    let mut host = Host::new(1);
    host.abilities.is_always = true;
    (0..200).for_each(|_| _ = host.map(1, 8, 4, 0.0));
    host.add(0, attach());
    host.run(secs(120));
    assert!(host.regions.iter().all(|region| region.advice == Some(Advice::Small)));
    let is_whole =
        |change| !matches!(change, Change::Advise { range, .. } if range.size() != Bytes::mib(16));
    assert!(host.changes().all(is_whole));
    assert!(!host.requests().any(|(.., request)| matches!(
        request,
        Request::Flags | Request::MarkIdle(_) | Request::ReadIdle
    )));
}

#[test]
fn a_process_that_cannot_be_reached_is_tried_ever_more_rarely_and_the_reason_is_told() {
    for (is_transient, tries) in [(false, 5..9), (true, 1000..3000)] {
        let mut host = Host::new(1);
        host.map(1, 8, FULL, 0.5);
        host.collapse_time /= 10;
        host.failure = Some(Failure { cause: "a debugger is attached".into(), is_transient });
        host.add(0, run());
        host.run(secs(5));
        assert!(tries.contains(&host.stalls.len()), "{}", host.stalls.len());
        assert_eq!(host.finish(0).processes[0].obstacle.as_deref(), Some("a debugger is attached"));
    }
}

#[test]
fn a_closed_process_is_named_and_one_without_huge_pages_is_never_scanned() {
    let mut host = Host::new(1);
    host.abilities.collapse = false;
    (1..3).for_each(|pid| _ = host.map(pid, 8 * pid as usize, FULL, 0.5));
    host.process(2).is_closed = true;
    host.add(0, run());
    host.run(ms(2500));
    assert_eq!(Vec::from_iter(host.requests().map(|r| r.1)), [1, 2, 2, 2]);
    let told = Vec::from_iter(
        host.finish(0).processes.into_iter().map(|p| (p.resident.0 >> 20, p.obstacle)),
    );
    assert_eq!(told, [(32, Some("closed".into())), (16, None)]);
}

#[test]
fn nothing_of_a_program_carries_over_its_exec_and_the_service_ends_with_its_last_process() {
    let mut host = tuned();
    (host.regions[0], host.process(1).is_replaced) = (Region::new(0, 32), true);
    (0..32).for_each(|block| host.regions[0].touch(block, FULL, false));
    host.run(secs(5));
    assert_eq!((host.regions[0].huge(), host.status(0).held), (0, Memory::NONE));
    host.processes.clear();
    host.run(secs(1));
    assert_eq!(host.notices, [Action::Release { service: ServiceId(0), why: Departure::Ended }]);
    assert_eq!(
        (
            host.engine.next_timeout(),
            host.engine.take_report(ServiceId(0)).unwrap().processes.len()
        ),
        (None, 2)
    );
}

#[test]
fn a_forked_child_does_not_count_its_parents_huge_pages_against_the_cap_again() {
    let mut host = Host::new(1);
    let table = host.map(1, 32, FULL, 0.5);
    host.add(0, crate::tuning::capped(32, run()));
    host.run(secs(2));
    host.process(2).regions.push(table);
    (host.process(2).load, host.tries) = (0.0, 0);
    host.run(secs(10));
    assert_eq!((host.regions[table].huge(), host.tries), (16, 0));
}

#[test]
fn a_time_of_slow_collapses_does_not_end_all_tuning() {
    let mut host = Host::new(1);
    host.collapse_time = ms(95);
    host.map(1, 64, FULL, 0.8);
    let tepid = host.map(1, 256, FULL, 0.0);
    host.add(0, run());
    host.run(secs(10));
    (host.collapse_time, host.regions[tepid].heat[0].1) = (ms(1), 0.05);
    host.run(secs(400));
    assert_eq!(host.regions[tepid].huge(), 256);
}
