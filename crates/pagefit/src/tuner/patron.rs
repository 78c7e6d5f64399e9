//! On whose behalf a tuner works, and all that follows from that.

use pagefit_sample::sampler::Source;
use std::time::Duration;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Patron {
    /// Someone who named the program.
    #[default]
    User,
    Daemon,
}

impl Patron {
    /// Whether it gives advice and hints. The daemon must be able to take back all that it does.
    /// Advice cannot be, and the kernel would follow a hint after the room had gone to another.
    pub fn gives_orders_that_last(self) -> bool {
        self == Self::User
    }

    /// Whether it tunes shared memory that the process may only read, which could be another user's.
    pub fn trusts_the_process(self) -> bool {
        self == Self::User
    }

    /// Whether its budgets are a share of a machine's, which it bids for and must account for.
    pub fn bids(self) -> bool {
        self == Self::Daemon
    }

    /// How long most changes may wait until a service has been seen without them. The daemon is in
    /// no hurry, and cannot otherwise tell whether they helped.
    pub fn baseline(self) -> Duration {
        Duration::from_secs(if self == Self::Daemon { 10 } else { 2 })
    }

    /// The hardware sees no misses in huge pages, which would then seem to be worth no bid.
    pub fn source(self) -> Source {
        if self.bids() { Source::Timer } else { Source::Auto }
    }
}
