use pagefit_types::code::{self, CodeMapping, CodeSkipReason, Occupancy, Threshold};
use pagefit_types::profile::{Kind, Sample};
use pagefit_types::{Address, Bytes, Range, Tlb};
use proptest::prelude::*;

const HUGE: Bytes = Bytes::mib(2);

fn threshold(clusters: u32) -> Threshold {
    clusters.to_string().parse().unwrap()
}

/// Code from 2 MiB into its file, with these clusters and milliseconds in each region.
fn mapping(start: Bytes, regions: &[(u32, usize)]) -> CodeMapping {
    let range = Range::at(Address(start.0), HUGE * regions.len() as u64);
    let placed = || range.steps(HUGE).zip(regions);
    let sample =
        |at| Sample { weight_ns: Some(1_000_001), ..Sample::new(at, 0, Kind::Instruction) };
    let seen = |clusters| Occupancy { clusters, ..Occupancy::default() };
    CodeMapping {
        pid: 1,
        path: Some("/bin/x".into()),
        range,
        offset: HUGE,
        regions: placed().map(|(at, region)| (at, seen(region.0))).collect(),
        samples: placed().flat_map(|(at, region)| vec![sample(at); region.1]).collect(),
    }
}

/// The planned regions, by their places in the mapping.
fn planned(code: &[CodeMapping], tlb: &str, threshold: Threshold) -> Vec<u64> {
    let plan = code::plan(code, HUGE, Tlb::preset(tlb).unwrap().code, threshold).unwrap();
    plan.regions.iter().map(|region| region.offset / HUGE - 1).collect()
}

#[test]
fn a_region_needs_its_clusters_and_some_time() {
    let code = [mapping(HUGE, &[(16, 10), (15, 50), (32, 3), (17, 20)])];
    assert_eq!(planned(&code, "zen3", threshold(16)), [3, 0]);
    assert_eq!(planned(&code, "zen3", threshold(15)), [1, 3, 0]);
    assert_eq!(planned(&code, "zen3", Threshold::OFF), [0; 0]);
}

#[test]
fn beyond_skylakes_eight_entries_only_full_regions_are_taken() {
    let regions: Vec<_> = (0..12).map(|i| (if i == 10 { 28 } else { 27 }, 50 - i)).collect();
    let code = [mapping(HUGE, &regions)];
    assert_eq!(planned(&code, "skylake", threshold(8)), [0, 1, 2, 3, 4, 5, 6, 7, 10]);
    assert_eq!(planned(&code, "zen3", threshold(8)).len(), 12);
}

#[test]
fn processes_at_other_addresses_add_up_unless_they_are_out_of_step() {
    let one = |start| mapping(start, &[(32, 2), (32, 0)]);
    assert_eq!(planned(&[one(HUGE), one(HUGE * 9)], "zen3", threshold(8)), [0]);
    let shifted = one(HUGE * 9 + Bytes::kib(4));
    assert_eq!(planned(&[one(HUGE), shifted], "zen3", threshold(8)), [0; 0]);
}

#[test]
fn only_one_to_32_and_off_are_thresholds() {
    assert_eq!("OFF".parse(), Ok(Threshold::OFF));
    for wrong in ["0", "33", "-1", "", "8.5"] {
        assert!(wrong.parse::<Threshold>().is_err(), "{wrong}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_region_is_whole_and_in_step(start in 0..2048u64, size in 1..2048u64, offset in 0..4u64, into in 0.0..1.0) {
        let range = Range::at(Address(start << 16), Bytes(size << 16));
        let (at, offset) = (range.start + range.size().scale(into * 0.99), Bytes(offset << 20));
        match code::region_of(at, range, Some(offset), HUGE) {
            Ok(region) => {
                let whole = Range::at(region, HUGE);
                prop_assert!(whole.contains(at) && whole.intersect(range) == whole);
                prop_assert_eq!((offset + region.since(range.start)).0 % HUGE.0, 0);
            }
            Err(CodeSkipReason::Misaligned) => prop_assert_ne!(range.start.0 % HUGE.0, offset.0 % HUGE.0),
            Err(_) => prop_assert!(!range.inner(HUGE).contains(at)),
        }
    }

    #[test]
    fn on_zen_the_plan_is_every_hot_region_at_the_threshold(regions in prop::collection::vec((0..=32u32, 1..9usize), 1..30), least in 1..=32u32) {
        let mut found = planned(&[mapping(HUGE, &regions)], "zen3", threshold(least));
        prop_assert!(found.is_sorted_by(|&a, &b| regions[a as usize].1 >= regions[b as usize].1));
        found.sort_unstable();
        let wanted = (0..).zip(&regions).filter(|(_, r)| r.0 >= least && r.1 >= 4).map(|r| r.0);
        prop_assert_eq!(found, wanted.collect::<Vec<u64>>());
    }
}
