//! What became of a process's code.

use crate::output::text;
use pagefit_core::Bytes;
use pagefit_core::code::Hindrance;
use pagefit_core::profile::file_name;
use serde::Serialize;
use std::fmt;

/// The text explains the parts that drew this share of the samples.
const EXPLAINED: f64 = 0.1;

#[derive(Clone, Serialize)]
pub struct LeftSmall {
    pub reason: Hindrance,
    /// None for generated code, and for files that are smaller than a huge page.
    pub path: Option<String>,
    pub samples: u64,
}

#[derive(Clone, Default, Serialize)]
pub struct CodeOutcome {
    /// The sampled or planned code that is on huge pages, whoever made them.
    pub huge: Bytes,
    /// What pagefit collapsed in files, and the resident memory that this added.
    pub collapsed: Bytes,
    pub added: Bytes,
    pub samples: u64,
    /// Those in regions that ended up huge.
    pub samples_on_huge: u64,
    /// Most samples first.
    pub left_small: Vec<LeftSmall>,
}

impl fmt::Display for CodeOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let share = |samples: u64| samples as f64 / self.samples.max(1) as f64;
        write!(f, "code: {} on huge pages", self.huge)?;
        if self.samples > 0 {
            let percent = 100.0 * share(self.samples_on_huge);
            write!(f, ", with {percent:.0}% of the instruction samples")?;
        }
        let explained = |part: &&LeftSmall| self.samples == 0 || share(part.samples) >= EXPLAINED;
        for LeftSmall { reason, path, samples } in self.left_small.iter().filter(explained) {
            let place = match (path, reason) {
                (Some(path), _) => text(file_name(path)),
                (None, Hindrance::Partial) => "other code".into(),
                (None, _) => "generated code".into(),
            };
            let percent = (self.samples > 0).then(|| format!("{:.0}% ", 100.0 * share(*samples)));
            write!(f, "\n    {}in {place}: {}", percent.unwrap_or_default(), reason.describe())?;
            if let (Some(path), Hindrance::Partial | Hindrance::Misaligned) = (path, reason) {
                write!(f, "\n      fix: see pagefit doctor {}", text(path))?;
            }
        }
        Ok(())
    }
}
