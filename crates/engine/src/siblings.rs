//! Lets the workers of a server pool their samples.
//!
//! Each of hundreds may run so little that its own samples never show anything. It then counts as waiting
//! for its private memory as much of its time as the others of its program do.

use crate::constants::{HALF_LIFE, LEAST_JUDGED, pools};
use crate::cost::Heat;
use crate::process::Process;
use crate::service::Service;
use pagefit_types::Bytes;
use std::collections::BTreeMap;

impl Process {
    /// The samples in its private memory, and the size of that.
    fn private_heat(&self) -> (Heat, Bytes) {
        let private = self.space.blocks.iter().filter(|block| !block.is_shared);
        private.fold(Default::default(), |(heat, size), block| {
            (block.heat.plus(heat), size + block.resident)
        })
    }

    /// Whether it has been watched for a while, and has hardly run in that time.
    fn runs_too_little(&self) -> bool {
        self.watched > HALF_LIFE.as_secs_f64() / 2.0
            && self.cpu < LEAST_JUDGED * pools(self.space.blocks.len()) as f64
    }
}

impl Service {
    /// For each process in turn, the stall in each byte of its private memory that its siblings vouch for.
    pub(crate) fn stalls_by_siblings(&self) -> Vec<f64> {
        let mut programs: BTreeMap<&str, (Heat, f64)> = BTreeMap::new();
        let has_several = self.processes().nth(1).is_some();
        let own = Vec::from_iter(
            self.processes()
                .map(|p| if has_several { p.private_heat() } else { Default::default() }),
        );
        for (process, (heat, _)) in self.processes().zip(&own) {
            let all = programs.entry(&process.report.program).or_default();
            *all = (all.0.plus(*heat), all.1 + process.cpu);
        }
        let stall = |(process, &(heat, size)): (&Process, &(Heat, Bytes))| {
            let (all, cpu) = programs[&process.report.program[..]];
            let others =
                Heat { stall: all.stall - heat.stall, variance: all.variance - heat.variance };
            match process.runs_too_little() && cpu > 0.0 && size > Bytes::ZERO {
                true => others.at_least() / cpu * process.cpu / size.0 as f64,
                false => 0.0,
            }
        };
        self.processes().zip(&own).map(stall).collect()
    }
}
