use crate::{map, seeded};
use pagefit_sim::{PageMap, Placement, Run, place};
use pagefit_types::{Address, Bytes, Range};
use proptest::prelude::*;

fn mib(start: u64, end: u64) -> Range {
    Range::new(Address(start << 20), Address(end << 20))
}

fn sizes(map: &PageMap, placement: Placement) -> Vec<u64> {
    place(map, &placement).unwrap().pieces().iter().map(|piece| piece.size().0 >> 20).collect()
}

#[test]
fn ideal_paging_uses_unaligned_extents_and_eager_paging_cannot() {
    let (map, free) = (map("0x0-0x1800000 2M"), vec![mib(2, 8), mib(102, 120), mib(200, 204)]);
    assert_eq!(sizes(&map, Placement::Ideal(free.clone())), [18, 6]);
    assert_eq!(sizes(&map, Placement::Eager(free)), [8, 8, 4, 4]);
    assert_eq!(place(&map, &Placement::Ideal(vec![mib(0, 22)])), None);
}

#[test]
fn ingens_promotes_at_nine_tenths_and_ranger_stops_at_its_budget() {
    let sparse =
        map("0x0-0x1cd000 4K 0x0\n0x200000-0x3cc000 4K 0x200000\n0x400000-0x800000 2M 0x400000");
    let promoted = place(&sparse, &Placement::Ingens).unwrap();
    assert_eq!(
        promoted.runs().iter().map(|run| run.size.0 >> 10).collect::<Vec<_>>(),
        [2048, 4, 2048, 2048]
    );
    assert_eq!(promoted.pieces().len(), 4);
    let scattered =
        map("0x0-0x200000 2M 0x800000\n0x200000-0x400000 2M 0x0\n0x400000-0x600000 2M 0x400000");
    assert_eq!(sizes(&scattered, Placement::Ranger(Bytes::mib(4))), [4, 2]);
    assert_eq!(sizes(&scattered, Placement::Ranger(Bytes::MAX)), [6]);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn each_page_gets_a_free_frame_of_its_own(
        used in prop::collection::vec((0..3_u64, 1..9_u64, any::<bool>()), 1..9),
        holes in prop::collection::vec((1..999_u64, 1..3000_u64), 0..9),
        eager: bool,
    ) {
        let mut end = Address(0);
        let runs = used.into_iter().map(|(gap, count, huge)| {
            let size = if huge { Bytes::mib(2) } else { Bytes::kib(4) };
            let range = Range::at(end.align_up(size) + size * gap, size * count);
            end = range.end;
            Run { range, size, frame: None }
        });
        let map = PageMap::new(runs.collect());
        let mut end = Address(0);
        let mut free: Vec<Range> = holes.into_iter().map(|(gap, pages)| {
            let range = Range::at(end + Bytes::kib(4) * gap, Bytes::kib(4) * pages);
            end = range.end;
            range
        }).collect();
        free.push(Range::at(end + Bytes::kib(4), map.stretches().iter().map(|s| s.size()).sum()));
        let policy = if eager { Placement::Eager } else { Placement::Ideal };
        let placed = place(&map, &policy(free.clone())).unwrap();
        prop_assert_eq!(placed.stretches(), map.stretches());
        let mut frames: Vec<Range> = placed.runs().iter().map(|run| Range::at(run.frame.unwrap(), run.range.size())).collect();
        frames.sort();
        prop_assert!(frames.windows(2).all(|pair| pair[0].end <= pair[1].start));
        prop_assert!(frames.iter().all(|&part| free.iter().any(|&extent| extent.intersect(part) == part)));
    }
}
