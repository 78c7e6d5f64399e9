use pagefit_types::hints::{Hint, LAST_RANK, Sheet, extents};
use pagefit_types::{Address, Bytes, PageSizes, Range};
use proptest::prelude::*;

const PAGES: PageSizes = PageSizes { base: Bytes::kib(4), huge: Bytes::mib(2) };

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
            let speaks = |e: &&pagefit_types::hints::Extent| {
                e.range == asked || e.is_whole && e.range.intersect(asked) == asked
            };
            let first = asked.overlapping(&hints, |hint| hint.range).first().copied();
            prop_assert_eq!(extents.iter().find(speaks).map(|e| e.hint), first);
        }
    }
}
