//! The model against one that keeps every translation's time of last use, and looks through all.

use crate::{map, preset, run, seeded};
use pagefit_sim::{Event, Geometry, Kind, Model, Predictions};
use proptest::prelude::*;
use std::collections::HashMap;

const PAGES: &str =
    "0x0-0x20000 4K 0x100000\n0x20000-0x80000 64K 0x400000\n0x90000-0xa0000 16K 0x0";

/// The size and the offset of a page of that map, and whether its run has 32 pages.
fn translation(page: u64) -> Option<(u64, u64, bool)> {
    match page {
        0..32 => Some((1, 1, true)),
        32..128 => Some((16, 2, true)),
        144..160 => Some((4, 3, false)),
        _ => None,
    }
}

struct Naive {
    sets: u64,
    ways: usize,
    uses: HashMap<(u64, u64), usize>,
}

impl Naive {
    fn new(sets: u32, ways: u32) -> Self {
        Self { sets: sets.into(), ways: ways as usize, uses: HashMap::new() }
    }

    fn holds(&self, key: (u64, u64)) -> bool {
        let newer = |last: usize| {
            let in_set =
                self.uses.iter().filter(|(other, _)| other.0 % self.sets == key.0 % self.sets);
            in_set.filter(|&(_, &used)| used > last).count()
        };
        self.uses.get(&key).is_some_and(|&last| newer(last) < self.ways)
    }

    fn hit(&mut self, key: (u64, u64), now: usize) -> bool {
        let hit = self.holds(key);
        self.uses.insert(key, now);
        hit
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_tlbs_and_spot_agree_with_it(
        events in prop::collection::vec((0..160_u64, 0..6_u64), 0..400),
        (sets, ways, first) in (1..7_u32, 1..12_u32, 1..20_u32),
    ) {
        let (sizes, entries) = (r#"sizes = ["4K", "16K", "64K"]"#, sets * ways);
        let geometry = Geometry::from_toml(&format!(
            "first = [{{ serves = 'data', {sizes}, entries = {first}, ways = {first} }},
                      {{ serves = 'code', sizes = ['4K'], entries = 2, ways = 1 }}]
            second = [{{ {sizes}, entries = {entries}, ways = {ways} }}]
            spot = {{ entries = 4, ways = 2 }}"
        )).unwrap();
        let mut model = Model::new(&geometry, &map(PAGES), None);
        let (mut data, mut code, mut second) = (Naive::new(1, first), Naive::new(2, 1), Naive::new(sets, ways));
        let (mut table, mut learnt) = (Naive::new(2, 2), HashMap::new());
        let (mut predictions, mut code_misses, mut block) = (Predictions::default(), 0, 0);
        for (now, (page, choice)) in [(0, 0)].into_iter().chain(events).enumerate() {
            let (is_code, pc) = (choice == 0, (block + 4 * choice, 0));
            // Few blocks, so that instructions come round again.
            let page = if is_code { page % 3 * 17 } else { page };
            let event = match is_code {
                true => Event::new(Kind::Fetch, page << 12, 1),
                false => Event::new(Kind::Store, page << 12 | page, 4 * choice),
            };
            block = if is_code { page << 12 } else { block };
            let walked = translation(page).filter(|&(size, ..)| {
                let hit = if is_code { code.hit((page, 1), now) } else { data.hit((page / size, size), now) };
                !hit && !second.hit((page / size, size), now)
            });
            prop_assert_eq!(model.step(event), walked.is_some() && !is_code);
            code_misses += u64::from(walked.is_some() && is_code);

            let (Some((_, offset, marked)), false) = (walked, is_code) else { continue };
            let key = (pc.0 / 4, 0);
            let (guess, confidence) = if table.holds(key) { learnt[&key] } else { (0, 0) };
            *match (confidence > 1, guess == offset) {
                (true, true) => &mut predictions.right,
                (true, false) => &mut predictions.wrong,
                _ => &mut predictions.withheld,
            } += 1;
            if table.holds(key) || marked {
                table.hit(key, now);
                let confidence: i32 = (confidence + if guess == offset { 1 } else { -1 }).clamp(0, 3);
                learnt.insert(key, if confidence == 0 && marked { (offset, 1) } else { (guess, confidence) });
            }
        }
        let report = model.report();
        prop_assert_eq!((report.predictions, report.counts.code_misses), (Some(predictions), code_misses));
    }

    #[test]
    fn batches_count_as_single_steps_do(
        events in prop::collection::vec((0..3_usize, 0..170_u64, 0..4_u64, 0..40_u64), 0..1200),
    ) {
        let event = |(kind, page, line, detail): (usize, u64, u64, u64)| {
            Event::new([Kind::Load, Kind::Store, Kind::Fetch][kind], page << 12 | line << 6, detail)
        };
        let events: Vec<Event> = events.into_iter().map(event).collect();
        let geometry = preset("n1").scaled(64);
        let (mut model, mut walks) = (Model::new(&geometry, &map(PAGES), None), 0);
        model.run(&events, |_| walks += 1);
        prop_assert_eq!(walks, model.report().counts.misses);
        prop_assert_eq!(format!("{:?}", model.report()), format!("{:?}", run(&geometry, PAGES, None, events)));
    }
}
