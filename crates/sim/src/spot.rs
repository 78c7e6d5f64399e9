//! SpOT (ISCA 2020): predicts that an instruction's next miss has the offset of its last.

use crate::cache::{Sets, Slots};
use crate::geometry::Spot;
use schemars::JsonSchema;
use serde::Serialize;

const MOST_CONFIDENCE: u8 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prediction {
    Right,
    Wrong,
    Withheld,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, JsonSchema)]
pub struct Predictions {
    pub right: u64,
    pub wrong: u64,
    pub withheld: u64,
}

#[derive(Clone, Copy, Default)]
struct Entry {
    offset: u64,
    confidence: u8,
}

pub struct Predictor {
    slots: Slots,
    sets: Sets,
    entries: Vec<Entry>,
    pub predictions: Predictions,
}

impl Predictor {
    pub fn new(spot: &Spot) -> Self {
        let (mut slots, predictions) = Default::default();
        let sets = Slots::add(&mut slots, spot.entries, spot.ways);
        Self { slots, sets, entries: vec![Entry::default(); spot.entries as usize], predictions }
    }

    /// Only a `marked` translation puts its offset in the table.
    pub fn miss(&mut self, pc: u64, offset: u64, marked: bool) -> Prediction {
        // The lowest two bits of arm64's addresses are always zero.
        let (index, fresh) = (pc >> 2, Entry { offset, confidence: 1 });
        let mut prediction = Prediction::Withheld;
        if let Some(slot) = self.slots.find(self.sets, index, pc) {
            let entry = &mut self.entries[slot.0 as usize];
            let same = entry.offset == offset;
            if entry.confidence > 1 {
                prediction = if same { Prediction::Right } else { Prediction::Wrong };
            }
            entry.confidence = match same {
                true => (entry.confidence + 1).min(MOST_CONFIDENCE),
                false => entry.confidence.saturating_sub(1),
            };
            if entry.confidence == 0 && marked {
                *entry = fresh;
            }
        } else if marked {
            self.entries[self.slots.insert(self.sets, index, pc).0 as usize] = fresh;
        }
        *match prediction {
            Prediction::Right => &mut self.predictions.right,
            Prediction::Wrong => &mut self.predictions.wrong,
            Prediction::Withheld => &mut self.predictions.withheld,
        } += 1;
        prediction
    }
}
