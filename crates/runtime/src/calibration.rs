//! Measures once what huge pages save and cost on this machine, and keeps that in the user's cache.

use crate::cache;
use pagefit_linux::process::ProcDir;
use pagefit_linux::{Capabilities, latency, limits, root};
use pagefit_types::profile::Calibration;
use std::io::Read;
use std::path::PathBuf;

/// A home may be shared between machines, and a VM may move, so the name holds the core and the kernel.
fn path() -> Option<PathBuf> {
    let cache = || {
        let mut info = String::new();
        std::fs::File::open(root().join("proc/cpuinfo"))
            .ok()?
            .take(1024)
            .read_to_string(&mut info)
            .ok()?;
        let model =
            info.lines().filter(|line| line.starts_with("model") || line.starts_with("CPU part"));
        let release = rustix::system::uname().release().to_bytes().to_vec();
        let name = pagefit_types::working_set::digest(model.flat_map(str::bytes).chain(release));
        Some(cache::folder()?.join(format!("calibration-{name}.json")))
    };
    std::env::var_os("PAGEFIT_CALIBRATION").map(PathBuf::from).or_else(cache)
}

/// None if there is none yet, or it cannot be read.
pub fn cached() -> Option<Calibration> {
    let calibration: Calibration = cache::load(&path()?)?;
    Some(calibration)
        .filter(|found| found.collapse > 0.0 && found.removed.is_sorted_by(|a, b| a.0 < b.0))
}

/// The cached one, or else a new one. None where no huge page can be made, or memory is short.
pub fn cached_or_measured(capabilities: &Capabilities) -> Option<Calibration> {
    cached().or_else(|| {
        let cgroups = ProcDir::open(root(), pagefit_linux::Pid::this())
            .ok()
            .and_then(|own| own.cgroups())
            .unwrap_or_default();
        (capabilities.makes_huge_pages()
            && limits::headroom(root(), &cgroups) > latency::MEMORY * 4)
            .then_some(())?;
        tracing::info!(
            "measuring what a TLB miss costs on this machine, which takes a few seconds"
        );
        let measured = latency::calibrate(capabilities.thp.pages)?;
        path().and_then(|path| cache::save(&path, &measured));
        Some(measured)
    })
}
