//! What a space bids for, evicts, splits and fills ahead, and the daemon's verdict on the result.

use pagefit_core::division::{Share, did_not_help};
use pagefit_core::policy::{
    Advice, Allowance, Fill, Frontier, Origin, Reason, Residency, Space, Step,
};
use pagefit_core::profile::{Kind, Sample};
use pagefit_core::{Address, Bytes, PageSizes, Range};
use std::ops;
use std::time::Duration;

const PAGE: Bytes = Bytes::kib(4);
const BLOCK: Bytes = Bytes::mib(2);
const HALF: Bytes = Bytes::mib(1);
const START: Duration = Duration::ZERO;
const LATER: Duration = Duration::from_secs(10);

fn block(n: u64) -> Address {
    Address(1 << 40) + BLOCK * n
}

fn blocks(numbers: impl IntoIterator<Item = u64>) -> Vec<Address> {
    numbers.into_iter().map(block).collect()
}

/// One mapping of 128 blocks, of which these hold so much in small pages and have stopped growing.
fn space(resident: &[(ops::Range<u64>, Bytes)]) -> Space {
    let mut space = Space::new(PageSizes::for_base(PAGE), START);
    space.observe_mappings(vec![(Range::new(block(0), block(128)), Origin::Anonymous)]);
    scan(&mut space, resident, false);
    scan(&mut space, resident, false);
    space.observe_samples(&[], START);
    space
}

fn scan(space: &mut Space, resident: &[(ops::Range<u64>, Bytes)], huge: bool) {
    let seen = resident.iter().cloned().flat_map(|(numbers, resident)| {
        numbers.map(move |n| Residency { at: block(n), resident, huge: Some(huge) })
    });
    space.observe_blocks(&seen.collect::<Vec<_>>(), START);
}

/// Gives each block so many misses of a millisecond.
fn miss(space: &mut Space, numbers: ops::Range<u64>, each: usize) {
    let sample = |n| Sample { weight_ns: Some(1_000_000), ..Sample::new(block(n), 0, Kind::Miss) };
    let samples: Vec<Sample> = numbers.flat_map(|n| vec![sample(n); each]).collect();
    space.observe_samples(&samples, LATER);
}

fn promote(space: &mut Space, numbers: ops::Range<u64>) {
    numbers.for_each(|n| space.promoted(block(n), BLOCK, Bytes::ZERO, START));
}

#[test]
fn a_block_keeps_the_reason_of_its_refusal_while_it_waits_for_another_try() {
    let mut space = space(&[(0..1, BLOCK)]);
    miss(&mut space, 0..1, 100);
    space.declined(block(0), Reason::LazilyFreed, START);
    let (budget, none) = (BLOCK, Bytes::ZERO);
    let allowance = Allowance { budget, added: budget, excess: none, slack: none, huge: None };
    assert_eq!(space.choose(allowance, LATER), blocks([0]));
    assert_eq!(space.blocks()[0].reason, Some(Reason::LazilyFreed));
}

mod bidding {
    use super::*;

    fn costs(space: &Space) -> Vec<Share> {
        space.bids(LATER).iter().map(|bid| bid.cost).collect()
    }

    fn share(added: Bytes, huge_pages: u64) -> Share {
        Share { added, huge: BLOCK * huge_pages }
    }

    #[test]
    fn only_hot_memory_bids_and_the_gain_grows_with_its_misses() {
        let mut space = space(&[(0..64, BLOCK)]);
        assert_eq!(costs(&space), []);
        miss(&mut space, 0..32, 10);
        assert_eq!(costs(&space), [share(Bytes::ZERO, 32)]);
        let before = space.bids(LATER)[0].gain;
        miss(&mut space, 0..32, 10);
        let ratio = space.bids(LATER)[0].gain / before;
        assert!((1.9..2.1).contains(&ratio), "{ratio}");
    }

    #[test]
    fn full_blocks_bid_apart_from_those_that_would_add_memory() {
        let mut space = space(&[(0..24, BLOCK), (24..32, HALF)]);
        miss(&mut space, 0..32, 10);
        assert_eq!(costs(&space), [share(Bytes::ZERO, 24), share(HALF * 8, 8)]);
    }

    #[test]
    fn memory_that_no_budget_could_make_huge_does_not_bid() {
        let mut space = space(&[(0..32, BLOCK)]);
        miss(&mut space, 0..32, 10);
        space.declined(block(0), Reason::Shared, LATER);
        space.declined(block(1), Reason::Fragmented, LATER);
        assert_eq!(costs(&space), [share(Bytes::ZERO, 31)]);
        space.area_at_mut(block(0)).unwrap().own_choice = Some(Advice::Small);
        assert_eq!(costs(&space), []);
    }

    #[test]
    fn a_page_that_is_held_bids_for_what_it_cost_even_when_cold() {
        let mut space = space(&[(0..32, HALF)]);
        space.promoted(block(3), HALF, HALF, START);
        assert_eq!(costs(&space), [share(HALF, 1)]);
        assert!(space.bids(LATER)[0].is_held);
    }
}

mod eviction {
    use super::*;

    /// Blocks 0 and 1 hold all of `--huge-budget`, with 2 and 1 misses. Block 64 wants a page.
    fn evicted_for(misses: usize) -> Vec<Address> {
        let mut space = space(&[(0..2, BLOCK), (64..65, BLOCK)]);
        promote(&mut space, 0..2);
        miss(&mut space, 0..1, 2);
        miss(&mut space, 1..2, 1);
        miss(&mut space, 64..65, misses);
        let (budget, none) = (Bytes::mib(8), Bytes::ZERO);
        let spent =
            Allowance { budget, added: budget, excess: none, slack: none, huge: Some(none) };
        assert_eq!(space.choose(spent, LATER), []);
        assert_eq!(space.block(block(64)).unwrap().reason, Some(Reason::HugeBudget));
        space.choose_evictions()
    }

    #[test]
    fn the_coldest_page_makes_way_but_only_for_a_far_hotter_block() {
        assert_eq!(evicted_for(100), [block(1)]);
        assert_eq!(evicted_for(8), []);
    }

    /// All its pages are pagefit's, and only the lower half is in use.
    fn half_cold() -> Space {
        let mut space = space(&[(0..64, BLOCK)]);
        promote(&mut space, 0..64);
        miss(&mut space, 0..32, 10);
        space
    }

    #[test]
    fn a_smaller_share_is_met_from_the_coldest_pages_rounded_up() {
        assert_eq!(half_cold().choose_returns(Bytes::ZERO, START, LATER), []);
        assert_eq!(half_cold().choose_returns(BLOCK + PAGE, START, LATER), blocks(32..34));
    }

    #[test]
    fn pages_that_have_gone_cold_are_returned_unasked() {
        assert_eq!(half_cold().choose_returns(Bytes::ZERO, LATER / 2, LATER), blocks(32..64));
    }

    #[test]
    fn a_page_that_would_not_split_is_passed_over_for_a_while() {
        let mut space = half_cold();
        space.stays_huge(block(32), LATER);
        assert_eq!(space.choose_returns(BLOCK, START, LATER), [block(33)]);
        assert_eq!(space.choose_returns(BLOCK, START, LATER * 2), [block(32)]);
    }
}

mod splitting {
    use super::*;

    /// Three of pagefit's pages, which added a quarter, three quarters and a half of a block.
    fn in_debt() -> Space {
        let mut space = space(&[]);
        for (n, added) in (0..).zip([512, 1536, 1024].map(Bytes::kib)) {
            space.promoted(block(n), BLOCK.saturating_sub(added), added, START);
        }
        space
    }

    fn look(space: &mut Space, waste: [Bytes; 3]) {
        (0..).zip(waste).for_each(|(n, waste)| space.observe_waste(block(n), Some(waste), LATER));
    }

    #[test]
    fn an_overdrawn_budget_is_repaid_by_the_fewest_pages_once_they_have_been_read() {
        let mut space = in_debt();
        assert_eq!(space.choose_splits(BLOCK), []);
        look(&mut space, [BLOCK; 3]);
        assert_eq!(space.choose_splits(Bytes::ZERO), []);
        assert_eq!(space.choose_splits(HALF), [block(1)]);
        assert_eq!(space.choose_splits(BLOCK), blocks([1, 2]));
    }

    #[test]
    fn a_page_that_the_program_has_since_filled_is_kept() {
        let mut space = in_debt();
        look(&mut space, [BLOCK, Bytes::ZERO, BLOCK]);
        assert_eq!(space.choose_splits(BLOCK * 3), blocks([2, 0]));
    }

    #[test]
    fn the_kernels_pages_are_split_only_if_twice_seen_sparse_in_a_stopped_mapping() {
        let splits = |advice, looks| {
            let mut space = space(&[]);
            scan(&mut space, &[(0..3, BLOCK)], true);
            space.area_at_mut(block(0)).unwrap().advice = advice;
            // One is dense, one sparse, and one was cleared by the program.
            (0..looks).for_each(|_| look(&mut space, [PAGE, HALF, BLOCK]));
            space.choose_splits(Bytes::ZERO)
        };
        assert_eq!(splits(Some(Advice::Small), 2), [block(1)]);
        assert_eq!(splits(Some(Advice::Small), 1), []);
        assert_eq!(splits(None, 2), []);
    }
}

mod filling_ahead {
    use super::*;

    /// A space that has just grown from nothing to this, and its only frontier.
    fn filling(resident: &[(ops::Range<u64>, Bytes)]) -> (Space, Frontier) {
        let mut space = space(&[]);
        scan(&mut space, resident, false);
        let [frontier] = space.frontiers(START).try_into().unwrap();
        (space, frontier)
    }

    fn upwards() -> (Space, Frontier) {
        filling(&[(0..1, BLOCK), (1..2, HALF)])
    }

    fn from_below(run: Bytes) -> Fill {
        Fill { own: run, low: run, ..Fill::default() }
    }

    #[test]
    fn a_fill_is_found_in_either_direction_but_only_while_it_grows() {
        let (up, down) = (upwards().1, filling(&[(126..127, HALF), (127..128, BLOCK)]).1);
        assert_eq!((up.witness, up.descending), (block(1), false));
        assert_eq!((down.witness, down.descending), (block(126), true));
        assert_eq!(space(&[(0..1, BLOCK), (1..2, HALF)]).frontiers(START), []);
    }

    #[test]
    fn only_a_fill_that_arrives_in_order_is_followed() {
        let step = |fill| {
            let (space, mut frontier) = upwards();
            (frontier.step(fill, &space), frontier.witness)
        };
        assert_eq!(step(from_below(PAGE)), (Step::Wait, block(1)));
        assert_eq!(step(from_below(HALF)), (Step::Arrived, block(1)));
        assert_eq!(step(from_below(BLOCK)), (Step::Overtaken, block(2)));
        assert_eq!(step(Fill { own: HALF, ..from_below(PAGE * 4) }).0, Step::Abandon);
        assert_eq!(step(Fill { swapped: PAGE, ..from_below(HALF) }).0, Step::Abandon);
    }

    /// The blocks in each of eight windows, which the fill passes `pace` apart.
    fn windows(unspent: Bytes, free: Bytes, pace: Duration) -> [usize; 8] {
        let (space, mut frontier) = upwards();
        std::array::from_fn(|i| {
            space.advance(&mut frontier, Fill::default(), unspent, free, pace * i as u32);
            frontier.window.len()
        })
    }

    #[test]
    fn the_window_doubles_for_a_brisk_fill_up_to_64_mib() {
        let ample = Bytes::mib(1024);
        assert_eq!(windows(ample, ample, START), [1, 2, 4, 8, 16, 32, 32, 31]);
        assert_eq!(windows(ample, ample, LATER), [1; 8]);
    }

    #[test]
    fn the_window_exceeds_neither_the_budget_nor_the_free_memory() {
        let (ample, three) = (Bytes::mib(1024), BLOCK * 3);
        assert_eq!(windows(three, ample, START), [1, 2, 3, 3, 3, 3, 3, 3]);
        assert_eq!(windows(ample, three, START), [1, 2, 3, 3, 3, 3, 3, 3]);
        assert_eq!(windows(HALF, ample, START), [0; 8]);
    }

    #[test]
    fn the_credit_is_repaid_once_for_the_window_that_the_fill_has_passed() {
        let mut space = space(&[]);
        (0..3).for_each(|n| space.promoted(block(n), Bytes::ZERO, BLOCK, START));
        assert_eq!((space.repay(&blocks(0..2)), space.debt()), (BLOCK * 2, BLOCK));
        assert_eq!(space.repay(&blocks(0..2)), Bytes::ZERO);
    }
}

mod verdict {
    use super::*;

    #[test]
    fn an_unchanged_share_of_waiting_is_no_help_but_any_fall_is() {
        assert!(did_not_help(30.0, 30.0));
        assert!(!did_not_help(30.0, 29.9));
    }

    #[test]
    fn a_process_that_does_little_but_wait_is_not_judged() {
        assert!(did_not_help(60.0, 70.0));
        assert!(!did_not_help(60.1, 70.0));
    }
}
