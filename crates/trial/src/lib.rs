//! Measures what huge pages gain a running service, by the service's own metric.
//!
//! `pagefit trial` and the daemon's guard run the same [`Experiment`], each on its own [`Subject`].
#![forbid(unsafe_code)]

mod error;
mod experiment;
mod judge;
mod metric;
pub mod statistics;

pub use error::Error;
pub use experiment::{Experiment, Subject};
pub use judge::{LEAST_PAIRS, Outcome, Pair, Verdict};
pub use metric::{Kind, MOST_TEXT, Metric, PATIENCE, Reading};
