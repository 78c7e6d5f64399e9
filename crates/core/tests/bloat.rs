//! Which mappings are stopped under THP `always`, and which are let go again.

use pagefit_core::policy::{Advice, Origin, Residency, Space};
use pagefit_core::{Address, Bytes, PageSizes, Range};
use std::time::Duration;

const BLOCK: Bytes = Bytes::mib(2);
const BUDGET: Bytes = Bytes::mib(1);
const NOW: Duration = Duration::ZERO;

fn mapping() -> Range {
    Range::at(Address(1 << 40), BLOCK * 64)
}

/// A space whose first blocks hold these amounts.
fn space_with(blocks: &[Bytes], huge: bool) -> Space {
    let mut space = Space::new(PageSizes::for_base(Bytes::kib(4)), NOW);
    space.observe_mappings(vec![(mapping(), Origin::Anonymous)]);
    let scan: Vec<Residency> = (mapping().steps(BLOCK).zip(blocks))
        .map(|(at, &resident)| Residency { at, resident, huge: Some(huge) })
        .collect();
    // Twice, so that nothing is still growing.
    space.observe_blocks(&scan, NOW);
    space.observe_blocks(&scan, NOW);
    space
}

/// Four huge pages were each half empty when they were first read, and are now `waste` empty.
fn is_stopped(waste: Bytes) -> bool {
    let mut space = space_with(&[BLOCK; 4], true);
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

fn is_let_go(blocks: &[Bytes], waste: Bytes, once_before: bool) -> bool {
    let mut space = space_with(blocks, false);
    for at in space.due_for_a_look(true, NOW) {
        space.observe_waste(at, Some(waste), NOW);
    }
    let area = space.area_at_mut(mapping().start).unwrap();
    (area.advice, area.let_go) = (Some(Advice::Small), once_before);
    space.wrongly_stopped() == [mapping()]
}

#[test]
fn a_stopped_mapping_that_fills_densely_is_let_go_once() {
    assert!(is_let_go(&[BLOCK; 8], Bytes::ZERO, false));
    assert!(!is_let_go(&[BLOCK; 8], Bytes::ZERO, true));
    assert!(!is_let_go(&[BLOCK; 7], Bytes::ZERO, false));
    assert!(!is_let_go(&[[BLOCK; 8], [Bytes::kib(64); 8]].concat(), Bytes::ZERO, false));
    assert!(!is_let_go(&[BLOCK; 8], Bytes::mib(1), false));
}
