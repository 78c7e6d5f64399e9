//! Finds the memory in large pages that the program does not use, and stops it growing.
//!
//! Page tables cannot tell which parts of a large page were touched. Pages that still hold only
//! zeros are the best sign, so the caller reads the blocks that are due and reports their waste.

use super::{Advice, Area, Block, Space};
use crate::{Address, Bytes, Range};
use std::time::Duration;

/// This many sparse blocks are read again before their mapping is stopped.
const WITNESSES: usize = 8;

impl Space {
    /// Whether the kernel gives this mapping large pages at its faults.
    fn is_eager(area: &Area, always: bool) -> bool {
        area.own_choice.is_none() && area.segment.is_none() && (always || area.advice.is_some())
    }

    /// The blocks whose content is due for a look: those that hold debt, and those where the
    /// kernel made large pages unasked (`always`) or on pagefit's advice.
    pub fn due_for_a_look(&self, always: bool, now: Duration) -> Vec<Address> {
        let mut due: Vec<&Block> = Vec::new();
        for area in &self.areas {
            let unasked = |b: &Block| {
                let settled = b.looks > 0 && b.waste == Bytes::ZERO && b.growth == Bytes::ZERO;
                let small =
                    !b.huge && area.advice == Some(Advice::Small) && b.resident < self.pages.huge;
                Self::is_eager(area, always) && !b.ours && !settled && !small
            };
            let blocks = self.blocks_in(area.range).iter().filter(|b| b.next_look <= now);
            due.extend(
                blocks.filter(|b| {
                    b.debt + b.vouched > self.pages.base * 8 || b.suspect || unasked(b)
                }),
            );
        }
        // What is growing now comes first, since only that can still be stopped.
        due.sort_by_key(|b| (b.looks, b.growth == Bytes::ZERO));
        due.into_iter().map(|b| b.at).collect()
    }

    /// Takes the amount of a block's resident memory that holds only zeros, if it could be read.
    pub fn observe_waste(&mut self, at: Address, waste: Option<Bytes>, now: Duration) {
        let stray = self.stray_debt;
        let block = self.block_mut(at);
        let (mut found, mut broken) = (Bytes::ZERO, false);
        if let Some(waste) = waste {
            found = if std::mem::take(&mut block.suspect) { waste.min(stray) } else { found };
            (block.waste, block.debt) = (waste, (block.debt + found).min(waste));
            block.vouched = block.vouched.min(waste);
            // By the fourth look, two seconds on, a block that fills is no longer sparse.
            if block.looks >= 3 {
                let vouched = std::mem::take(&mut block.vouched);
                broken = vouched > Bytes::ZERO && Self::is_sparse(block);
                block.debt += if broken { vouched } else { Bytes::ZERO };
            }
        }
        block.next_look = now + Duration::from_millis(250 << block.looks.min(8));
        block.looks += 1;
        self.plan_was_wrong |= broken;
        self.stray_debt = stray.saturating_sub(found);
    }

    /// A block of nothing but zeros was probably cleared by the program, so it proves nothing.
    fn is_sparse(block: &Block) -> bool {
        block.waste < block.resident && block.waste * 4 >= block.resident
    }

    fn sparse_in(&self, mapping: Range) -> impl Iterator<Item = &Block> {
        self.blocks_in(mapping).iter().filter(|b| !b.ours && Self::is_sparse(b))
    }

    /// Whether the kernel's large pages have just shown waste, so that more may be found.
    pub fn has_fresh_waste(&self) -> bool {
        self.blocks.iter().any(|b| !b.ours && b.setbacks == 0 && b.looks < 3 && Self::is_sparse(b))
    }

    /// The blocks to read again before a mapping is stopped, longest unseen first. A fill in order
    /// makes each block look sparse in its turn, and those old looks must not add up.
    pub fn due_for_a_recount(&self, mapping: Range) -> Vec<Address> {
        let mut sparse: Vec<&Block> = self.sparse_in(mapping).collect();
        sparse.sort_by_key(|b| b.next_look);
        sparse.into_iter().take(WITNESSES).map(|b| b.at).collect()
    }

    /// Takes a block's waste out of turn, which leaves its next look as it was.
    pub fn recount_waste(&mut self, at: Address, waste: Bytes) {
        self.block_mut(at).waste = waste;
    }

    /// The mappings that should get no more large pages at their faults.
    pub fn bloating(&self, always: bool, budget: Bytes) -> Vec<Range> {
        let bloats = |area: &&Area| {
            let sparse = || self.sparse_in(area.range);
            // A fill in order leaves one part-used block at each end.
            sparse().count() > 2 && sparse().map(|b| b.waste).sum::<Bytes>() * 4 > budget
        };
        let open = self
            .areas
            .iter()
            .filter(|a| Self::is_eager(a, always) && a.advice != Some(Advice::Small));
        open.filter(bloats).map(|a| a.range).collect()
    }

    /// The huge pages to split so that the unused memory fits the budget, most wasteful first.
    /// `excess` is how far pagefit's own additions are over it.
    pub fn choose_splits(&self, excess: Bytes) -> Vec<Address> {
        let size = self.pages.huge;
        let mut owing: Vec<&Block> =
            self.blocks.iter().filter(|b| b.ours && b.debt > Bytes::ZERO && b.looks > 0).collect();
        owing.sort_by_key(|b| std::cmp::Reverse(b.debt));
        let mut left = excess;
        let repaid = owing.into_iter().take_while(|b| {
            let needed = left > Bytes::ZERO;
            left = left.saturating_sub(b.debt);
            needed
        });
        // The second look spares a table that was only beginning to fill at the first.
        let stopped = self.areas.iter().filter(|a| a.advice == Some(Advice::Small));
        let unasked = stopped.flat_map(|a| self.blocks_in(a.range)).filter(|b| {
            !b.ours && b.resident == size && b.setbacks == 0 && b.looks > 1 && Self::is_sparse(b)
        });
        repaid.chain(unasked).map(|b| b.at).collect()
    }
}
