//! Waits awake for a traced task's next stop, which mostly comes sooner than a sleeper could wake.

use crate::process;
use std::time::{Duration, Instant};

/// In a VM a sleep and its wake-up take about this long, so spinning in vain at most doubles a wait.
const LONGEST: Duration = Duration::from_micros(50);

#[derive(Clone, Copy, Default)]
pub struct Spin {
    until: Option<Instant>,
}

impl Spin {
    /// Begins just after a task has been resumed, unless that task may need this core. There is no
    /// time to count the job's threads, so it is taken to fill its cores.
    pub fn begin() -> Self {
        Self { until: (!process::is_crowded(process::cores)).then(|| Instant::now() + LONGEST) }
    }

    pub fn lasts(self) -> bool {
        self.until.is_some_and(|until| Instant::now() < until)
    }
}
