//! One level of a TLB: arrays that each hold some translation sizes.

use crate::cache::{Sets, Slot, Slots};
use crate::geometry::{Array, Serves};

/// A translation's set is chosen by its number in its own size.
#[derive(Clone)]
pub struct Level {
    pub slots: Slots,
    /// For data and for code, by the log of a translation's size: its array and its size there.
    homes: [[Option<(Sets, u8)>; 64]; 2],
}

pub fn tag(address: u64, shift: u8) -> u64 {
    address >> shift << 6 | u64::from(shift)
}

impl Level {
    /// A translation of a size that no array holds is cached in parts of the next smaller one.
    pub fn new(arrays: &[Array]) -> Self {
        let mut level = Self { slots: Slots::default(), homes: [[None; 64]; 2] };
        for array in arrays {
            let sets = level.slots.add(array.entries, array.ways);
            for (homes, barred) in level.homes.iter_mut().zip([Serves::Code, Serves::Data]) {
                for size in array.sizes.iter().filter(|_| array.serves != barred) {
                    homes[size.shift() as usize] = Some((sets, size.shift()));
                }
            }
        }
        for homes in &mut level.homes {
            (1..homes.len()).for_each(|shift| homes[shift] = homes[shift].or(homes[shift - 1]));
        }
        level
    }

    /// The slot and tag that now hold the translation, if any array can, and whether it was a hit.
    pub fn touch(&mut self, address: u64, shift: u8, code: bool) -> (Option<(Slot, u64)>, bool) {
        let Some((sets, shift)) = self.homes[usize::from(code)][shift as usize] else {
            return (None, false);
        };
        let (slot, hit) = self.slots.touch(sets, address >> shift, tag(address, shift));
        (Some((slot, tag(address, shift))), hit)
    }

    /// As `touch`, for an entry that reaches further than the translations of its array.
    pub fn touch_wide(&mut self, address: u64, shift: u8, reach: u8, code: bool) -> bool {
        self.homes[usize::from(code)][shift as usize].is_some_and(|(sets, _)| {
            self.slots.touch(sets, address >> reach, tag(address, reach)).1
        })
    }
}
