use pagefit_types::hints::Hint;
use pagefit_types::journal::{BadLine, Entry, parse, write};
use pagefit_types::memory::Advice;
use pagefit_types::{Address, Bytes, Range};
use proptest::prelude::*;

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
