//! Splits huge pages that another service has better use for, or that have gone cold.

use super::{Changer, split};
use pagefit_core::Bytes;
use pagefit_core::policy::Reason;
use std::time::Duration;

impl Changer {
    /// For one batch. Returns whether it tried any.
    pub fn give_back(&mut self, excess: Bytes, cold_after: Duration) -> bool {
        let (began, pages, before) = (self.now(), self.pages, self.outcome.split);
        let blocks = self.space.choose_returns(excess, began.saturating_sub(cold_after), began);
        let mut batch = self.backend.batch(&self.process);
        for &at in &blocks {
            if split(&mut batch, &self.process, pages, at) == Ok(true) {
                self.space.declined(at, Reason::Cold, began);
                self.outcome.split += pages.huge;
            } else {
                self.space.stays_huge(at, began);
            }
            if self.start.elapsed() >= began + self.batch {
                break;
            }
        }
        drop(batch);
        if self.outcome.split > before {
            self.tidy_journal();
        }
        !blocks.is_empty()
    }
}
