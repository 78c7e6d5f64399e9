//! Which mappings are stopped under THP `always`.

use pagefit_core::policy::{Origin, Residency, Space};
use pagefit_core::{Address, Bytes, PageSizes, Range};
use std::time::Duration;

const BLOCK: Bytes = Bytes::mib(2);
const BUDGET: Bytes = Bytes::mib(1);
const NOW: Duration = Duration::ZERO;

fn mapping() -> Range {
    Range::at(Address(1 << 40), BLOCK * 64)
}

fn space_with_four_huge_pages() -> Space {
    let mut space = Space::new(PageSizes::for_base(Bytes::kib(4)), NOW);
    space.observe_mappings(vec![(mapping(), Origin::Anonymous)]);
    let huge = |at| Residency { at, resident: BLOCK, huge: Some(true) };
    space.observe_blocks(&mapping().steps(BLOCK).take(4).map(huge).collect::<Vec<_>>(), NOW);
    space
}

/// Four huge pages were each half empty when they were first read, and are now `waste` empty.
fn is_stopped(waste: Bytes) -> bool {
    let mut space = space_with_four_huge_pages();
    for at in space.due_for_a_look(true, NOW) {
        space.observe_waste(at, Some(Bytes::mib(1)), NOW);
    }
    for at in space.due_for_a_recount(mapping()) {
        space.recount_waste(at, waste);
    }
    space.bloating(true, BUDGET) == [mapping()]
}

#[test]
fn blocks_that_were_only_caught_filling_do_not_stop_a_mapping() {
    assert!(!is_stopped(Bytes::ZERO));
    assert!(is_stopped(Bytes::mib(1)));
}

#[test]
fn waste_is_fresh_until_its_third_look() {
    let mut space = space_with_four_huge_pages();
    let fresh = [Bytes::ZERO, Bytes::mib(1), Bytes::mib(1)].map(|waste| {
        space.observe_waste(mapping().start, Some(waste), NOW);
        space.has_fresh_waste()
    });
    assert_eq!(fresh, [false, true, false]);
}
