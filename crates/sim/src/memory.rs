//! The last-level cache, which decides what a walk costs and what the program would take without.

use crate::Geometry;

pub const LINE_SHIFT: u8 = 6;

#[inline]
#[allow(unsafe_code)]
fn prefetch(place: &u32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE, and a prefetch has no effect that a program can see.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(place).cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    std::hint::black_box(*place);
}

/// Direct-mapped, with each page's lines at a scattered place, as physical addresses put them.
pub struct Memory {
    /// The tags of the lines of 4 KiB each. They are small, so that the host's cache holds them.
    pages: Vec<[u32; 64]>,
}

impl Memory {
    pub fn new(geometry: &Geometry) -> Self {
        Self { pages: vec![[0; 64]; (geometry.timing.cache.bytes().0 >> 12) as usize] }
    }

    /// A line's page here, and its tag, which is never zero. Two pages share both only if their
    /// addresses are 8 TiB or more apart, and then hardly ever.
    #[inline]
    fn place(&self, line: u64) -> (usize, u32) {
        let hash = (line >> 6).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((((hash >> 32) * self.pages.len() as u64) >> 32) as usize, hash as u32 | 1 << 31)
    }

    #[inline]
    fn holds(&self, line: u64) -> bool {
        let (page, tag) = self.place(line);
        self.pages[page][line as usize % 64] == tag
    }

    /// Returns whether it held the line, as it does afterwards.
    #[inline]
    pub fn touch(&mut self, line: u64) -> bool {
        let (page, tag) = self.place(line);
        std::mem::replace(&mut self.pages[page][line as usize % 64], tag) == tag
    }

    /// Changes nothing. The host fetches the address's tag while other work goes on.
    #[inline]
    pub fn warm(&self, address: u64) {
        let line = address >> LINE_SHIFT;
        prefetch(&self.pages[self.place(line).0][line as usize % 64]);
    }

    /// Whether an access waits for memory. One that follows two cached lines was prefetched.
    #[inline]
    pub fn stalls(&mut self, address: u64) -> bool {
        let line = address >> LINE_SHIFT;
        !(self.touch(line) || self.holds(line.wrapping_sub(1)) & self.holds(line.wrapping_sub(2)))
    }
}
