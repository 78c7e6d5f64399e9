//! Splits huge pages that another service has better use for, or that have gone cold.

use super::Changer;
use pagefit_core::policy::Reason;
use pagefit_core::{Bytes, Range};
use std::time::Duration;

impl Changer {
    /// For one batch. Returns how much is in small pages again, or None if it tried nothing.
    pub fn give_back(&mut self, excess: Bytes, cold_after: Duration) -> Option<Bytes> {
        let (began, pages, before) = (self.now(), self.pages, self.outcome.split);
        let blocks = self.space.choose_returns(excess, began.saturating_sub(cold_after), began);
        let mut batch = self.backend.batch(&self.process);
        for &at in &blocks {
            let mut found = Vec::new();
            let is_split = batch.split(Range::at(at, pages.base)) == Ok(true)
                && self
                    .process
                    .scan(Range::at(at, pages.huge), pages, &Vec::new, &mut found)
                    .is_ok()
                && found.iter().all(|block| block.huge != Some(true));
            if is_split {
                self.space.declined(at, Reason::Cold, began);
                self.outcome.split += pages.huge;
            } else {
                self.space.stays_huge(at, began);
            }
            if self.start.elapsed() >= began + self.batch {
                break;
            }
        }
        (!blocks.is_empty()).then(|| self.outcome.split.saturating_sub(before))
    }
}
