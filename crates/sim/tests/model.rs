use pagefit_core::{Address, Bytes};
use pagefit_sim::{Counts, HEADER, Model, PageMap, Shape, read_trace};
use proptest::prelude::*;
use std::collections::HashMap;

fn map(text: &str) -> PageMap {
    PageMap::read(text.as_bytes()).unwrap()
}

fn on_an_n1(map: &PageMap, addresses: impl Iterator<Item = u64>) -> Counts {
    let mut model = Model::new(map, Shape::new(48, 48).unwrap(), Shape::new(1280, 5).unwrap());
    addresses.for_each(|at| _ = model.access(Address(at)));
    model.counts
}

#[test]
fn a_loop_within_reach_misses_once_and_one_beyond_it_always() {
    for (name, size) in [("4K", 4 << 10), ("64K", 64 << 10), ("2M", 2 << 20), ("32M", 32 << 20)] {
        let map = map(&format!("0x0-0x10000000000 {name}"));
        let laps = |pages: u64| on_an_n1(&map, (0..3 * pages).map(|i| i % pages * size + i % 4096));
        assert_eq!((laps(48).first_level_misses, laps(49).first_level_misses), (48, 3 * 49));
        assert_eq!((laps(1280).misses, laps(1536).misses), (1280, 3 * 1536));
    }
}

#[test]
fn random_accesses_hit_in_proportion_to_the_reach() {
    let random = std::iter::successors(Some(1_u64), |x| {
        Some(x.wrapping_mul(6364136223846793005).wrapping_add(1))
    });
    let counts = on_an_n1(&map("0x0-0x20000000 64K"), random.map(|x| x >> 35).take(400_000));
    let share = counts.misses as f64 / counts.accesses as f64;
    assert!((share - (1.0 - 80.0 / 512.0)).abs() < 0.005, "{share}");
}

#[test]
fn a_map_as_people_save_it_reads_as_a_clean_one() {
    let messy = "\u{feff}Range Size\r\n\r\n0X200000-0X40A000\t4KiB # heap\r\n  0x0-0x10000,64k\r\n";
    assert_eq!(map(messy), map("0x0-0x10000 65536\n0x200000-0x40a000 4K"));
}

#[test]
fn bad_input_is_refused_with_its_place() {
    for (text, cause) in [
        ("0x0-0x2000 4K\n\n0x1000-0x3000 4K", "line 3: it overlaps line 1"),
        ("0x1000-0x201000 2M", "line 1: 0x1000-0x201000 is not made of aligned"),
        ("0x0-0x3000 12K", "line 1: 12 KiB is not a power"),
        ("0x0-0x1000", "line 1: it is not like"),
        ("title\n", "it lists no"),
    ] {
        let error = PageMap::read(text.as_bytes()).unwrap_err().to_string();
        assert!(error.starts_with(cause), "{error}");
    }
    let error = |trace: &[u8]| read_trace(trace, drop).unwrap_err().to_string();
    assert!(error(b"0x1000\n").contains("does not begin"));
    assert!(error(&[&HEADER[..], &[0; 800_003]].concat()).ends_with("access 100001"));
}

/// Keeps every translation's time of last use, and looks through them all.
fn naive_hit(
    uses: &mut HashMap<(u64, u64), usize>,
    shape: Shape,
    at: u64,
    size: u64,
    now: usize,
) -> bool {
    let (own, sets) = ((at / size, size), u64::from(shape.sets.get()));
    let newer = |last: usize| {
        uses.iter().filter(|&(other, &used)| other.0 % sets == own.0 % sets && used > last).count()
    };
    let hit = uses.get(&own).is_some_and(|&last| newer(last) < shape.ways.get() as usize);
    uses.insert(own, now);
    hit
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn it_agrees_with_a_naive_model(
        pages in prop::collection::vec(0..160_u64, 0..400),
        (sets, ways, first) in (1..7_u32, 1..5_u32, 1..5_u32),
    ) {
        let map = map("0x0-0x20000 4K\n0x20000-0x80000 64K\n0x90000-0xa0000 16K");
        let shapes = [Shape::new(first, first).unwrap(), Shape::new(sets * ways, ways).unwrap()];
        let (mut model, mut uses) = (Model::new(&map, shapes[0], shapes[1]), [HashMap::new(), HashMap::new()]);
        for (now, at) in pages.into_iter().map(|page| page * 4096 + page).enumerate() {
            let missed = map.size_at(Address(at)).is_some_and(|Bytes(size)| {
                (0..2).all(|level| !naive_hit(&mut uses[level], shapes[level], at, size, now))
            });
            prop_assert_eq!(model.access(Address(at)), missed);
        }
    }

    #[test]
    fn no_text_makes_the_reader_panic(text in "([0-9a-fx]{0,19}[- ,]){0,3}[0-9]{0,21}[kKMG]?(\n.{0,9}){0,3}") {
        if let Err(error) = PageMap::read(text.as_bytes()) {
            prop_assert!(error.to_string().starts_with("line ") || error.to_string().starts_with("it lists"));
        }
    }
}
