use pagefit_core::Bytes;
use pagefit_core::division::{Bid, Bidder, Share, did_not_help, divide};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn share(added: u64, huge: u64) -> Share {
    Share { added: Bytes::mib(added), huge: Bytes::mib(huge) }
}

fn bidder(gain: f64, cost: Share, is_held: bool) -> Bidder {
    Bidder { bids: vec![Bid { gain, cost, is_held }], cap: Share::ALL }
}

fn huge(bidders: &[Bidder], total: Share) -> Vec<u64> {
    divide(bidders, total).iter().map(|share| share.huge / Bytes::mib(1)).collect()
}

#[test]
fn the_gain_for_each_byte_decides_and_not_the_whole_gain() {
    let bidders = [bidder(1.0, share(0, 128), false), bidder(0.5, share(0, 32), false)];
    assert_eq!(huge(&bidders, share(0, 96)), [64, 32]);
    assert_eq!(huge(&bidders, share(0, 200)), [148, 52]);
}

#[test]
fn a_holder_yields_only_to_a_much_greater_gain() {
    let against = |gain| [bidder(1.0, share(0, 64), true), bidder(gain, share(0, 64), false)];
    assert_eq!(huge(&against(2.0), share(0, 64)), [64, 0]);
    assert_eq!(huge(&against(3.0), share(0, 64)), [0, 64]);
}

#[test]
fn holes_count_against_a_bid() {
    let bidders = [bidder(1.1, share(8, 64), false), bidder(1.0, share(0, 64), false)];
    assert_eq!(huge(&bidders, share(8, 64)), [0, 64]);
}

#[test]
fn only_a_share_of_waiting_that_could_have_fallen_and_did_not_is_a_verdict() {
    assert!(did_not_help(30.0, 31.0));
    assert!(!did_not_help(30.0, 24.0));
    assert!(!did_not_help(95.0, 96.0));
}

fn any_share() -> impl Strategy<Value = Share> {
    (0..40_u64, 0..400_u64).prop_map(|(added, huge)| share(added, huge))
}

fn any_bidder() -> impl Strategy<Value = Bidder> {
    let gain = prop_oneof![0.0..1.0, Just(0.0), Just(f64::MAX)];
    let bid = (gain, any_share(), any::<bool>());
    let bid = bid.prop_map(|(gain, cost, is_held)| Bid { gain, cost, is_held });
    let cap = prop_oneof![any_share(), Just(Share::ALL)];
    (prop::collection::vec(bid, 0..6), cap).prop_map(|(bids, cap)| Bidder { bids, cap })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn no_budget_is_exceeded(all in prop::collection::vec(any_bidder(), 0..6), total in any_share()) {
        let shares = divide(&all, total);
        prop_assert_eq!(shares.iter().copied().sum::<Share>().most(total), total);
        prop_assert!(shares.iter().zip(&all).all(|(share, own)| share.most(own.cap) == own.cap));
    }

    #[test]
    fn with_enough_for_all_each_gets_what_it_bid_for(mut all in prop::collection::vec(any_bidder(), 1..6)) {
        all.iter_mut().for_each(|own| own.cap = Share::ALL);
        let wanted = Vec::from_iter(all.iter().map(|own| own.bids.iter().map(|b| b.cost).sum::<Share>()));
        prop_assert_eq!(divide(&all, wanted.iter().copied().sum()), wanted);
    }
}
