use pagefit_types::Bytes;
use pagefit_types::working_set::{LONGEST_RUN, Run, Stamp, WorkingSet, digest, group};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use std::collections::BTreeSet;

const PAGE: Bytes = Bytes(4096);
const STAMP: Stamp = Stamp { size: Bytes(1024 * 4096 - 100), modified: (1_700_000_000, 5) };

fn saved(runs: Vec<Run>) -> Vec<u8> {
    serde_json::to_vec(&WorkingSet::new(STAMP, digest([]), PAGE, runs)).unwrap()
}

fn uses() -> impl Strategy<Value = Vec<u64>> {
    prop::collection::vec(0..1024u64, 0..2000)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn runs_hold_each_page_once_and_come_in_the_order_of_first_use(pages in uses()) {
        let runs = group(&pages, PAGE);
        let mut held: Vec<u64> = runs.iter().flat_map(|r| r.first..r.first + r.count).collect();
        held.sort_unstable();
        let distinct = BTreeSet::from_iter(pages.iter().copied());
        prop_assert_eq!(held, Vec::from_iter(distinct.iter().copied()));
        let turn = |r: &Run| pages.iter().position(|p| (r.first..r.first + r.count).contains(p));
        prop_assert!(runs.iter().map(turn).is_sorted());
        for run in &runs {
            prop_assert!(PAGE * run.count <= LONGEST_RUN);
            prop_assert!(run.first % 256 == 0 || !distinct.contains(&(run.first - 1)));
        }
    }

    #[test]
    fn a_changed_byte_never_gives_other_runs(pages in uses(), at: prop::sample::Index, byte: u8) {
        let runs = group(&pages, PAGE);
        let mut json = saved(runs.clone());
        prop_assert_eq!(&WorkingSet::from_json(&json).unwrap().runs, &runs);
        *at.get_mut(&mut json) = byte;
        prop_assert!(WorkingSet::from_json(&json).ok().is_none_or(|set| set.runs == runs));
    }
}

#[test]
fn impossible_runs_are_refused_even_with_their_checksum() {
    for runs in [[(0, 2), (1, 1)], [(0, 1), (5, 0)], [(0, 1), (1023, 2)], [(0, 1), (u64::MAX, 2)]] {
        let error = WorkingSet::from_json(&saved(runs.map(Run::from).into())).unwrap_err();
        assert!(error.to_string().contains("overlap"), "{runs:?}");
    }
}

#[test]
fn the_last_run_ends_with_the_file() {
    let set = WorkingSet::from_json(&saved(vec![(1022, 2).into()])).unwrap();
    assert_eq!(set.bytes(), Bytes(2 * 4096 - 100));
}

#[test]
fn a_set_of_version_1_opens_whole() {
    let json = include_bytes!("../../pagefit/tests/data/working-set-v1.json");
    let set = WorkingSet::from_json(json).unwrap();
    assert_eq!((set.bytes(), set.runs.len()), (PAGE * 600, 202));
    assert_eq!(serde_json::to_vec(&set).unwrap(), json.trim_ascii_end());
}

#[test]
fn the_digest_is_fnv_1a() {
    assert_eq!(digest(*b"foobar"), "85944171f73967e8");
}
