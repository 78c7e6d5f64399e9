//! The plans that the daemon remembers, in a folder that only it may write.

use crate::files::{self, Destination};
use crate::journal::make_private;
use crate::output::{failure, note};
use anyhow::Result;
use pagefit_core::plan::Plan;
use rustix::fs::{FlockOperation, flock};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// A user who has more loses the oldest, and never another user's.
const MAX_PLANS: usize = 64;

pub struct Plans {
    folder: PathBuf,
    /// By name, with when each was saved.
    saved: BTreeMap<String, SystemTime>,
    _lock: File,
}

/// Keeps a second daemon out of a folder, for as long as the result lives.
pub fn lock(folder: &Path) -> Result<File> {
    let lock = File::open(folder)?;
    flock(&lock, FlockOperation::NonBlockingLockExclusive).map_err(|_| {
        failure(format!("another pagefit daemon uses {}", folder.display()), "stop that one first")
    })?;
    Ok(lock)
}

impl Plans {
    pub fn open(folder: &Path) -> Result<Self> {
        if !make_private(folder) {
            let cause =
                "it must be a folder, not a link, that is yours and that only you may write to";
            let fix = "use sudo, or give --state such a folder";
            return Err(failure(
                format!("cannot keep the plans in {}: {cause}", folder.display()),
                fix,
            ));
        }
        let lock = lock(folder)?;
        let mut saved = BTreeMap::new();
        for entry in fs::read_dir(folder)?.flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.starts_with(".pagefit") {
                // A kill left it half written.
                _ = fs::remove_file(entry.path());
            } else if name.ends_with(".plan") {
                saved.insert(name, entry.metadata()?.modified()?);
            }
        }
        Ok(Self { folder: folder.into(), saved, _lock: lock })
    }

    pub fn count(&self) -> usize {
        self.saved.len()
    }

    pub fn has(&self, name: &str) -> bool {
        self.saved.contains_key(name)
    }

    /// One that cannot be read is reported, and will be replaced.
    pub fn load(&self, name: &str) -> Option<Plan> {
        let plan = self.has(name).then(|| files::load_plan(&self.folder.join(name)))?;
        let cause = |error: &anyhow::Error| error.to_string().lines().take(1).collect::<String>();
        plan.inspect_err(|error| note(&format!("warning: {}", cause(error)))).ok()
    }

    /// If it fails, the plan from before is still whole.
    pub fn save(&mut self, name: &str, plan: &Plan) -> Result<()> {
        Destination::new(&self.folder.join(name))?.with_mode(0o600)?.save_json(plan)?;
        self.saved.insert(name.into(), SystemTime::now());
        let user = |name: &str| name.split('-').next().map(str::to_owned);
        let own = || self.saved.iter().filter(|(other, _)| user(other) == user(name));
        let oldest = own().min_by_key(|(_, time)| **time).filter(|_| own().count() > MAX_PLANS);
        if let Some(oldest) = oldest.map(|(name, _)| name.clone()) {
            self.forget(&oldest);
        }
        Ok(())
    }

    pub fn forget(&mut self, name: &str) {
        if self.saved.remove(name).is_some() {
            _ = fs::remove_file(self.folder.join(name));
        }
    }
}
