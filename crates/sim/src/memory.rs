//! The last-level cache, which decides what a walk costs and what the program would take without.

use crate::Geometry;

pub const LINE_SHIFT: u8 = 6;

/// Direct-mapped, with each page's lines at a scattered place, as physical addresses put them.
pub struct Memory {
    lines: Vec<u64>,
}

impl Memory {
    pub fn new(geometry: &Geometry) -> Self {
        Self { lines: vec![u64::MAX; (geometry.timing.cache.bytes().0 >> LINE_SHIFT) as usize] }
    }

    #[inline]
    fn place(&self, line: u64) -> usize {
        let hash = (line >> 6).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        (((hash * self.lines.len() as u64) >> 32) & !63 | line & 63) as usize
    }

    /// Returns whether it held the line, as it does afterwards.
    #[inline]
    pub fn touch(&mut self, line: u64) -> bool {
        let place = self.place(line);
        std::mem::replace(&mut self.lines[place], line) == line
    }

    /// Whether an access waits for memory. One that follows two cached lines was prefetched.
    #[inline]
    pub fn stalls(&mut self, address: u64) -> bool {
        let line = address >> LINE_SHIFT;
        !self.touch(line)
            && ![1, 2]
                .map(|back| line.wrapping_sub(back))
                .iter()
                .all(|&l| self.lines[self.place(l)] == l)
    }
}
