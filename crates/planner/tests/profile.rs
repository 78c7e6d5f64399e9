//! Weights and overlaps in a profile.

use pagefit_planner::{Request, plan_profile};
use pagefit_types::profile::{Kind, Name, Profile, Region, Sample};
use pagefit_types::{Address, Budget, Bytes, PageSizes, Percent, Range, Tlb};
use proptest::prelude::*;

const BLOCK: Bytes = Bytes::mib(2);

fn at(block: u64) -> Address {
    Address(1 << 40) + BLOCK * block
}

/// Full blocks, with misses of one weight spread over them.
fn region(pid: u32, name: Name, blocks: std::ops::Range<u64>, misses: u64, weight: u32) -> Region {
    let range = Range::new(at(blocks.start), at(blocks.end));
    let miss = |i: u64| {
        let address = range.start + range.size().scale((i * 7 % misses) as f64 / misses as f64);
        Sample { weight_ns: Some(weight), ..Sample::new(address, 0, Kind::Miss) }
    };
    Region {
        program: "p".into(),
        known_as: None,
        pid,
        instance: None,
        name,
        range,
        blocks: blocks.map(|block| (at(block), BLOCK)).collect(),
        huge: Bytes::ZERO,
        barred: None,
        samples: (0..misses).map(miss).collect(),
    }
}

fn profile(regions: Vec<Region>) -> Profile {
    let empty = Profile::new("timer", PageSizes::for_base(Bytes::kib(4)));
    Profile { regions, peak_resident: Bytes::mib(64), ..empty }
}

#[test]
fn scarce_huge_pages_go_to_the_heavier_misses_except_in_the_exact_problem() {
    let many_light = region(1, Name::Heap, 0..4, 3000, 1000);
    let few_heavy = region(1, Name::Anonymous { order: 1 }, 100..104, 1000, 30_000);
    let (light, heavy) = (many_light.range, few_heavy.range);
    let profile = profile(vec![many_light, few_heavy]);
    let mut request = Request::for_tlb(Tlb::preset("skylake").unwrap());
    request.sizes = vec![Bytes::kib(4), BLOCK];
    request.huge_budget = Some(Budget::Fixed(BLOCK * 4));
    let plan = plan_profile(&profile, &request);
    assert_eq!(Range::merge(plan.large().map(|t| t.range())), [heavy]);
    assert!(
        (88.0..94.0).contains(&plan.expected_coverage.unwrap()),
        "{:?}",
        plan.expected_coverage
    );

    (request.entries, request.coverage) = (Some(4), Some(Percent::whole(75)));
    assert_eq!(Range::merge(plan_profile(&profile, &request).large().map(|t| t.range())), [light]);
}

#[test]
fn shared_memory_is_listed_once_and_private_memory_for_each_process() {
    let shared = |pid| region(pid, Name::Shared { name: "/dev/zero".into() }, 0..8, 10, 1);
    let heap = |pid| region(pid, Name::Heap, 20..28, 10, 1);
    let mut profile = profile(vec![shared(1), heap(1), shared(2), heap(2)]);
    profile.join_overlaps();
    let rows = profile.regions.iter().map(|r| (r.resident() / BLOCK, r.samples.len()));
    assert_eq!(Vec::from_iter(rows), [(8, 20), (8, 10), (8, 10)]);
}

fn regions() -> impl Strategy<Value = Vec<Region>> {
    let one =
        (0..60_u64, 1..12_u64, 1..50_u64, 0..100_000_u32).prop_map(|(from, size, n, weight)| {
            region(1, Name::Anonymous { order: weight }, from..from + size, n, weight)
        });
    prop::collection::vec(one, 1..9)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_range_keeps_its_share_of_the_weight(regions in regions()) {
        let profile = profile(regions);
        let (counts, misses) = (profile.weighted_histogram(), profile.miss_count() as f64);
        let all = || profile.regions.iter().flat_map(|region| &region.samples);
        let total: f64 = all().map(Sample::seconds).sum();
        prop_assert_eq!(counts.total() as f64, misses);
        for range in profile.regions.iter().map(|region| region.range) {
            let own: f64 = all().filter(|s| range.contains(s.address)).map(Sample::seconds).sum();
            prop_assert!((counts.within(range) as f64 - misses * own / total).abs() <= 1.0);
        }
    }

    #[test]
    fn joined_regions_hold_each_block_once_and_every_sample(regions in regions()) {
        let mut profile = profile(regions);
        let (misses, spanned) = (profile.miss_count(), Range::merge(profile.regions.iter().map(|r| r.range)));
        profile.join_overlaps();
        prop_assert!(profile.regions.is_sorted_by(|a, b| a.range.end <= b.range.start));
        let resident: Bytes = profile.regions.iter().map(Region::resident).sum();
        prop_assert_eq!((profile.miss_count(), resident), (misses, spanned.iter().map(|r| r.size()).sum()));
    }
}
