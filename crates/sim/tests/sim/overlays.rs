//! One page map over another, and what the planner learns from a geometry.

use crate::seeded;
use pagefit_sim::{Geometry, PageMap, Run};
use pagefit_types::{Address, Bytes, Range, Tlb, tlb};
use proptest::prelude::*;

const PAGE: Bytes = Bytes::kib(4);

fn maps() -> impl Strategy<Value = PageMap> {
    prop::collection::vec((0..3_u64, 1..4_u64, any::<bool>(), 0..99_u64), 0..9).prop_map(|runs| {
        let mut end = Address(0);
        let runs = runs.into_iter().map(|(gap, count, is_large, frame)| {
            let size = if is_large { PAGE * 16 } else { PAGE };
            let range = Range::at(end.align_up(size) + size * gap, size * count);
            end = range.end;
            Run { range, size, frame: Some(Address(frame * size.0)) }
        });
        PageMap::new(runs.collect())
    })
}

fn frame_of(map: &PageMap, at: Address) -> Option<u64> {
    Some(at.0.wrapping_add(map.overlapping(Range::at(at, PAGE)).first()?.offset()?))
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_upper_map_wins_and_the_result_is_a_valid_map(lower in maps(), upper in maps()) {
        let both = lower.under(&upper);
        for at in Range::at(Address(0), PAGE * 1024).steps(PAGE) {
            prop_assert_eq!(frame_of(&both, at), frame_of(&upper, at).or(frame_of(&lower, at)));
        }
        if !both.runs().is_empty() {
            prop_assert_eq!(PageMap::read(both.to_string().as_bytes()).unwrap(), both);
        }
    }

    #[test]
    fn a_touched_page_keeps_just_its_stretch(map in maps(), page in 0..200_u64) {
        let touched = Range::at(Address(page * PAGE.0), PAGE);
        let wanted = map.stretches().into_iter().filter(|own| own.overlaps(touched));
        prop_assert_eq!(map.around(&[touched]).stretches(), Vec::from_iter(wanted));
    }
}

#[test]
fn a_presets_geometry_gives_the_planner_that_preset() {
    for &preset in tlb::PRESETS {
        assert_eq!(Tlb { name: preset.name, ..Geometry::preset(preset).tlb() }, preset);
    }
}
