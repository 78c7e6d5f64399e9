use pagefit_core::hints::Hint;
use pagefit_core::journal::{BadLine, Entry, parse, write};
use pagefit_core::policy::{Advice, Origin, Residency, Space};
use pagefit_core::{Address, Bytes, PageSizes, Range};
use proptest::prelude::*;
use std::time::Duration;

#[test]
fn a_version_1_journal_opens_whole_and_a_foreign_one_is_refused() {
    let text = "pagefit-journal 1\ncollapsed 0x200000 0x1000\nshared 0x9 0x400000 0x0\nsmall 0x1000 0x3000\n";
    let entries = [
        Entry::Collapsed { at: Address(2 << 20), added: Bytes::kib(4) },
        Entry::Shared { segment: 9, offset: Bytes::mib(4), added: Bytes::ZERO },
        Entry::Advised(Range::at(Address(0x1000), Bytes::kib(8)), Advice::Small),
    ];
    assert_eq!(parse(text), Ok(entries.into()));
    assert_eq!(parse(&text.replace(" 1", " 2")), Err(BadLine(1)));
    assert_eq!(parse(&text.replace("0x9 ", "")), Err(BadLine(3)));
}

#[test]
fn a_later_pagefit_takes_over_only_the_blocks_that_are_still_huge() {
    let pages = PageSizes { base: Bytes::kib(4), huge: Bytes::mib(2) };
    let (mut space, at) = (Space::new(pages, Duration::ZERO), |i: u64| Address(i << 21));
    let mapping = Range::new(at(1), at(9));
    space.observe_mappings(vec![(mapping, Origin::Anonymous)]);
    let seen = |(i, huge)| Residency { at: at(i), resident: pages.huge, huge: Some(huge) };
    space.observe_blocks(&[(1, true), (2, false), (4, true)].map(seen), Duration::ZERO);
    let collapsed = [1, 2, 3].map(|i| Entry::Collapsed { at: at(i), added: Bytes::kib(8) });
    space.resume(&[&collapsed[..], &[Entry::Advised(mapping, Advice::Small)]].concat(), true);
    assert_eq!((space.debt(), space.promoted_bytes()), (Bytes::kib(8), pages.huge));
    assert_eq!(space.areas()[0].advice, Some(Advice::Small));
    assert_eq!(collapsed.map(|entry| space.bears_out(&entry)), [true, false, false]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_journal_that_is_cut_anywhere_gives_its_whole_lines(
        numbers in prop::collection::vec(any::<u64>(), 0..9),
        cut in any::<prop::sample::Index>(),
    ) {
        let entry = |&n: &u64| match n % 5 {
            3 => Entry::Hinted(Hint { rank: n as u16, size: Bytes(!n), range: Range::new(Address(n / 2), Address(n)), at_faults: false }),
            4 => Entry::Delegated,
            0 => Entry::Collapsed { at: Address(n), added: Bytes(n / 3) },
            1 => Entry::Shared { segment: n, offset: Bytes(!n), added: Bytes(n) },
            _ => Entry::Advised(Range::new(Address(n / 2), Address(n)), Advice::Large),
        };
        let entries = numbers.iter().map(entry).collect();
        let text = write(&entries);
        let text = &text[..cut.index(text.len() + 1)];
        let whole = text.matches('\n').count().saturating_sub(1);
        prop_assert_eq!(parse(text), Ok(entries.into_iter().take(whole).collect()));
    }
}
