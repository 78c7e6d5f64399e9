//! How much of the code a kernel could map with huge pages.

use crate::headers::{Elf, addresses, distance};
use object::LittleEndian as LE;
use pagefit_types::{Address, Bytes, PageSizes, Range};
use schemars::JsonSchema;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Obstacle {
    /// The code's addresses and offsets differ by no multiple of a huge page.
    Offset,
    /// The file does not ask the loader for an aligned address.
    LoadAddress,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, JsonSchema)]
pub struct Text {
    /// The size of the code, without padding.
    pub size: Bytes,
    /// The code that fills whole blocks, and so needs no padding.
    pub in_whole_regions: Bytes,
    /// What is misaligned. With either, none of the code is sure to be eligible.
    pub obstacles: Vec<Obstacle>,
}

impl Text {
    pub fn eligible(&self) -> Bytes {
        if self.obstacles.is_empty() { self.in_whole_regions } else { Bytes::ZERO }
    }
}

impl Elf {
    pub fn text(&self, pages: PageSizes) -> Text {
        self.text_of(self.code_range(), pages)
    }

    pub(crate) fn code_range(&self) -> Range {
        let segment = &self.segments[self.code];
        Range::at(Address(addresses(segment).start), Bytes(segment.p_filesz.get(LE)))
    }

    /// What loaders align is the first segment's page, and not the address zero.
    pub(crate) fn base(&self, pages: PageSizes) -> u64 {
        let first = self.loads().next().filter(|_| self.is_relocatable());
        first.map_or(0, |(_, load)| Address(addresses(load).start).align_down(pages.base).0)
    }

    /// For `code`, which is a part of the code's segment.
    pub(crate) fn text_of(&self, code: Range, pages: PageSizes) -> Text {
        let base = self.base(pages);
        let loaded = |range: Range| Range::at(Address(range.start.0 - base), range.size());
        let whole = loaded(self.code_range()).outer(pages.base).inner(pages.huge);
        let in_step = distance(&self.segments[self.code]).wrapping_sub(base);
        let asks = self.loads().any(|(_, load)| load.p_align.get(LE) >= pages.huge.0);
        let obstacles = [
            (!in_step.is_multiple_of(pages.huge.0)).then_some(Obstacle::Offset),
            (self.is_relocatable() && !asks).then_some(Obstacle::LoadAddress),
        ];
        Text {
            size: code.size(),
            in_whole_regions: loaded(code).intersect(whole).size(),
            obstacles: obstacles.into_iter().flatten().collect(),
        }
    }
}
