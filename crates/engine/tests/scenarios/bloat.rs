//! THP on `always`, where the kernel makes huge pages unasked.

use crate::host::*;
use crate::machine::*;
use pagefit_types::Bytes;
use pagefit_types::memory::Advice;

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
        [(0..256, 300, 0.5), (0..60, 500, 0.5), (0..256, 100, 0.0), (0..256, FULL, 0.0)]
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

#[test]
fn half_used_memory_is_given_back_only_if_it_is_known_to_be_cold() {
    for (has_sampler, resident) in [(true, 64), (false, 128)] {
        let mut host = always();
        host.has_sampler = has_sampler;
        let arena = host.map(1, 64, 256, 0.0);
        host.add(0, attach());
        host.run(secs(30));
        assert_eq!(host.regions[arena].resident(), Bytes::mib(resident));
    }
}

#[test]
fn bloat_is_left_alone_where_the_program_advised_it_or_no_advice_can_be_given() {
    for (advice, settings) in [(Some(Advice::Large), attach()), (None, daemon())] {
        let mut host = always();
        host.abilities.advise = advice.is_some();
        let arena = host.map(1, 64, 8, 0.0);
        host.regions[arena].advice = advice;
        host.add(0, settings);
        host.run(secs(30));
        assert_eq!((host.regions[arena].huge(), host.regions[arena].advice), (64, advice));
        assert!(host.changes().count() <= 1);
    }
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
