use pagefit_core::hints::{Hint, LAST_RANK, Sheet, extents};
use pagefit_core::plan::{Plan, PlannedRegion};
use pagefit_core::policy::{Advice, Allowance, Origin, ROUND, Residency, Space};
use pagefit_core::profile::{Kind, ProcessId, Sample};
use pagefit_core::{Address, Bytes, PageSizes, Range};
use proptest::prelude::*;
use std::time::Duration;

const PAGES: PageSizes = PageSizes { base: Bytes::kib(4), huge: Bytes::mib(2) };
const AMPLE: Allowance = Allowance {
    budget: Bytes::mib(8),
    added: Bytes::mib(8),
    excess: Bytes::ZERO,
    slack: Bytes::ZERO,
    huge: None,
};

fn mib(from: u64, to: u64) -> Range {
    Range::new(Address(from << 20), Address(to << 20))
}

/// One mapping from 32 to 288 MiB, of which `resident` is full.
fn space(resident: Range, huge: bool) -> Space {
    let mut space = Space::new(PAGES, Duration::ZERO);
    space.start_hinting(Vec::new());
    space.observe_mappings(vec![(mib(32, 288), Origin::Anonymous)]);
    scan(&mut space, resident, huge);
    space
}

fn scan(space: &mut Space, resident: Range, huge: bool) {
    scan_at(space, resident, huge, Duration::ZERO);
}

fn scan_at(space: &mut Space, resident: Range, huge: bool, now: Duration) {
    let seen = |at| Residency { at, resident: PAGES.huge, huge: Some(huge) };
    space.observe_blocks(&resident.steps(PAGES.huge).map(seen).collect::<Vec<_>>(), now);
}

fn sample(space: &mut Space, range: Range, now: Duration) {
    let miss = |at| Sample { weight_ns: Some(1_000_000), ..Sample::new(at, 0, Kind::Miss) };
    space.observe_samples(&range.steps(Bytes::kib(512)).map(miss).collect::<Vec<_>>(), now);
}

/// In address order, as (KiB of a translation, range).
fn sizes(space: &mut Space, room: Option<Bytes>) -> Vec<(u64, Range)> {
    let mut hints = space.hints(room, Bytes::MAX);
    hints.sort_by_key(|hint| hint.range);
    let runs = hints.chunk_by(|a, b| a.size == b.size && a.range.end == b.range.start);
    runs.map(|run| {
        (run[0].size.0 >> 10, Range::new(run[0].range.start, run[run.len() - 1].range.end))
    })
    .collect()
}

fn plan(sizes: &[u64], translations: &[Range]) -> Plan {
    let translation =
        |r: &Range| serde_json::json!({"start": r.start, "size": r.size(), "samples": 9});
    let plan = serde_json::json!({
        "format": "pagefit-plan", "version": 1, "tlb": "generic", "entries": 9, "samples": 99,
        "coverage": 99.0, "bytes": 0, "regions": [],
        "sizes": sizes.iter().map(|kib| kib << 10).collect::<Vec<_>>(),
        "translations": translations.iter().map(translation).collect::<Vec<_>>(),
    });
    Plan::from_json(plan.to_string().as_bytes()).unwrap()
}

#[test]
fn a_plan_gives_its_sizes_and_the_rest_its_smallest_free_one() {
    let mut space = space(mib(32, 288), false);
    space.follow(&plan(&[4, 64, 2048, 32768], &[mib(128, 160), mib(40, 42)]), ProcessId::default());
    let expected = [
        (64, mib(32, 40)),
        (2048, mib(40, 42)),
        (64, mib(42, 128)),
        (32768, mib(128, 160)),
        (64, mib(160, 288)),
    ];
    assert_eq!(sizes(&mut space, None), expected);
    assert_eq!(space.hints(None, Bytes::MAX)[0].range, mib(128, 160));
    assert_eq!(sizes(&mut space, Some(Bytes::mib(32)))[0], (64, mib(32, 128)));

    space.follow(&plan(&[4, 2048], &[mib(32, 34)]), ProcessId::default());
    assert_eq!(sizes(&mut space, None), [(2048, mib(32, 34)), (4, mib(34, 288))]);
}

#[test]
fn memory_that_is_not_known_to_fill_gets_no_hint_that_would_add_to_it() {
    let mut space = space(mib(32, 132), false);
    space.follow(&plan(&[4, 64, 2048, 32768], &[mib(128, 160)]), ProcessId::default());
    assert_eq!(
        sizes(&mut space, None),
        [(64, mib(32, 128)), (2048, mib(128, 132)), (64, mib(160, 288))]
    );
}

#[test]
fn samples_lead_to_hints_and_what_the_kernel_then_promotes_is_ours() {
    let mut space = space(mib(64, 96), false);
    assert_eq!(sizes(&mut space, None), []);
    sample(&mut space, mib(64, 96), ROUND);
    space.choose(AMPLE, ROUND);
    assert_eq!(sizes(&mut space, None), [(32768, mib(64, 96))]);
    scan(&mut space, mib(64, 96), true);
    assert_eq!((space.promoted_bytes(), space.awaited()), (Bytes::mib(32), &[][..]));
    // A page that the kernel is moving is missing from one scan.
    scan(&mut space, mib(64, 94), true);
    assert_eq!(space.promoted_bytes(), Bytes::mib(32));
    scan_at(&mut space, mib(64, 94), true, ROUND);
    assert_eq!(sizes(&mut space, None), []);
    scan_at(&mut space, mib(64, 94), false, ROUND);
    assert_eq!(sizes(&mut space, None), [(2048, mib(64, 94))]);
}

#[test]
fn faults_take_huge_pages_only_on_a_plans_word_and_within_the_credit() {
    let mut plan = plan(&[4, 64, 2048, 32768], &[mib(64, 96), mib(128, 160), mib(192, 224)]);
    let mut space = space(mib(32, 96), false);
    let eager = |space: &mut Space, credit| -> Vec<Range> {
        space.hints(None, credit).iter().filter(|h| h.at_faults).map(|h| h.range).collect()
    };
    space.follow(&plan, ProcessId::default());
    assert_eq!(eager(&mut space, Bytes::MAX), []);

    let (name, range) = (space.areas()[0].name.clone(), mib(1056, 1312));
    plan.translations.iter_mut().for_each(|t| t.start = t.start + Bytes::mib(1024));
    let (program, resident) = ("p".into(), range.size());
    plan.regions = vec![PlannedRegion {
        instance: None,
        program,
        pid: 2,
        name,
        range,
        resident,
        fills: true,
        hot: Vec::new(),
    }];
    space.follow(&plan, ProcessId { program: "p", pid: 1, instance: None });
    assert_eq!(eager(&mut space, Bytes::MAX), [mib(128, 160), mib(192, 224)]);
    assert_eq!(eager(&mut space, Bytes::mib(32)), [mib(128, 160)]);
    assert_eq!(eager(&mut space, Bytes::ZERO), []);

    space.area_at_mut(Address(32 << 20)).unwrap().own_choice = Some(Advice::Large);
    assert!(space.hints(None, Bytes::MAX).iter().all(|hint| hint.size >= PAGES.huge));
}

#[test]
fn a_page_that_cannot_move_holds_up_no_other_and_old_probes_demote_nothing() {
    let mut space = space(mib(32, 160), true);
    let mut chosen = Vec::new();
    for now in (0..8).map(|round| ROUND * round) {
        let bits: Vec<_> = space.choose_probes(now).into_iter().map(|at| (at, false)).collect();
        space.end_round(if now == ROUND * 4 { &[] } else { &bits }, now);
        chosen.push(space.choose_demotions(now).first().map(|at| at.0 >> 20));
    }
    assert_eq!(chosen[3..], [Some(32), None, Some(96), None, None]);
}

/// Runs rounds in which only `touched` is used. Returns the probes of it, and the demotions by round.
fn rounds(space: &mut Space, rounds: std::ops::Range<u32>, touched: Range) -> (usize, Vec<usize>) {
    let (mut probes, mut demotions) = (0, Vec::new());
    for now in rounds.map(|round| ROUND * round) {
        let bits: Vec<_> =
            space.choose_probes(now).into_iter().map(|at| (at, touched.contains(at))).collect();
        probes += usize::from(bits.iter().any(|bit| bit.1));
        space.end_round(&bits, now + ROUND);
        let blocks = space.choose_demotions(now);
        blocks.iter().for_each(|&at| space.declined(at, pagefit_core::policy::Reason::Cold, now));
        demotions.push(blocks.len());
    }
    (probes, demotions)
}

#[test]
fn only_clear_access_bits_demote_and_at_a_limited_rate() {
    let mut space = space(mib(32, 288), true);
    (0..60).for_each(|round| space.end_round(&[], ROUND * round));
    assert_eq!(space.choose_demotions(ROUND * 60), []);

    // One block in use keeps its whole group, which is probed ever more rarely.
    let (probes, demotions) = rounds(&mut space, 60..120, mib(222, 288));
    assert_eq!((probes, &demotions[..7]), (4, &[0, 0, 0, 32, 32, 16, 0][..]));
    assert_eq!(sizes(&mut space, None), [(4, mib(32, 192)), (32768, mib(192, 288))]);
}

#[test]
fn demoted_memory_returns_only_after_steady_use_and_then_stays_longer() {
    let mut space = space(mib(32, 64), true);
    let first = rounds(&mut space, 0..20, Range::default()).1.iter().position(|&n| n > 0);
    for (round, promoted) in [(20, 0), (21, 16)] {
        sample(&mut space, mib(32, 64), ROUND * round);
        space.end_round(&[], ROUND * round);
        assert_eq!(space.choose(AMPLE, ROUND * round).len(), promoted);
    }
    scan(&mut space, mib(32, 64), true);
    let second = rounds(&mut space, 40..60, Range::default()).1.iter().position(|&n| n > 0);
    assert_eq!((first, second), (Some(3), Some(7)));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_wishes_give_hints_that_the_kernel_takes_and_extents_that_agree(
        wishes in prop::collection::vec((0..40_000_u64, 0..20_000_u64, 0..4_usize, 0..=LAST_RANK), 0..12),
        probe in 0..60_000_u64,
    ) {
        let (mut sheet, ladder) = (Sheet::new(PAGES), PAGES.with_groups());
        let wish = |&(start, pages, size, rank): &(u64, u64, usize, u16)| {
            Hint { rank, size: ladder[size], range: Range::at(Address(start << 12), PAGES.base * pages), at_faults: false }
        };
        wishes.iter().for_each(|w| sheet.wish(wish(w)));
        let mut hints = sheet.finish();
        prop_assert!(hints.is_sorted_by_key(|hint| hint.rank));
        hints.sort_by_key(|hint| hint.range);
        prop_assert!(hints.is_sorted_by(|a, b| a.range.end <= b.range.start));
        prop_assert!(hints.iter().all(|h| !h.range.is_empty() && h.range.inner(h.size) == h.range));
        if let Some(first) = wishes.first().map(wish).filter(|w| !w.range.inner(w.size).is_empty()) {
            let whole = first.range.inner(first.size);
            prop_assert!(hints.iter().any(|h| h.size == first.size && h.range.intersect(whole) == whole));
        }

        // A look-up from the largest size down finds what the kernel's tree would.
        let extents = extents(&hints, PAGES);
        for &size in &ladder[1..] {
            let asked = Range::at(Address(probe << 12).align_down(size), size);
            let speaks = |e: &&pagefit_core::hints::Extent| {
                e.range == asked || e.is_whole && e.range.intersect(asked) == asked
            };
            let first = asked.overlapping(&hints, |hint| hint.range).first().copied();
            prop_assert_eq!(extents.iter().find(speaks).map(|e| e.hint), first);
        }
    }
}
