//! Carries on from the journal of an earlier pagefit, so that the budgets hold over both.

use super::Space;
use crate::Bytes;
use crate::hints::Hint;
use crate::journal::Entry;

impl Space {
    /// Makes the next scan look at the journal's blocks, however vast their mappings are.
    pub fn expect(&mut self, entries: &[Entry]) {
        self.strays.extend(entries.iter().filter_map(Entry::block));
        self.is_delegated = entries.contains(&Entry::Delegated);
    }

    /// Takes over the changes that the scan bears out. `exact` says that it tells what is huge.
    pub fn resume(&mut self, entries: &[Entry], exact: bool) {
        let size = self.pages.huge;
        for &entry in entries {
            match entry {
                Entry::Collapsed { at, added }
                    if self.block(at).is_some_and(|b| b.huge || !exact && b.resident == size) =>
                {
                    let block = self.block_mut(at);
                    (block.huge, block.ours, block.debt) =
                        (true, true, block.debt.max(added.min(size)));
                }
                Entry::Advised(range, advice) => {
                    for area in self.areas.iter_mut().filter(|area| area.range.overlaps(range)) {
                        area.advice = Some(advice);
                    }
                }
                _ => {}
            }
        }
    }

    /// What the journal must hold before the kernel may promote the awaited blocks.
    pub fn awaited_entries(&self) -> impl Iterator<Item = Entry> {
        self.awaited.iter().map(|&at| Entry::Collapsed { at, added: Bytes::ZERO })
    }

    /// The entries of blocks that were made huge on credit and have filled since, each with the one
    /// to take its place.
    pub fn repaid(&self, entries: Vec<Entry>) -> impl Iterator<Item = (Entry, Entry)> {
        entries.into_iter().filter_map(|entry| match entry {
            Entry::Collapsed { at, added } if added == self.pages.huge => {
                let block = self.block(at).filter(|block| block.ours && block.debt < added)?;
                Some((entry, Entry::Collapsed { at, added: block.debt }))
            }
            _ => None,
        })
    }

    /// False for a block that is not pagefit's huge page, nor hinted to become one. Another's may
    /// come to lie there.
    pub fn bears_out(&self, entry: &Entry) -> bool {
        entry.block().is_none_or(|at| {
            let hinted = |hint: &Hint| hint.size >= self.pages.huge && hint.range.contains(at);
            self.block(at).is_some_and(|block| block.ours)
                || self.is_delegated
                || self.awaited.binary_search(&at).is_ok()
                || self.bequeathed.iter().any(hinted)
        })
    }
}
