//! The plans that the daemon remembers, in a folder that only it may write.

use crate::Error;
use pagefit_runtime::journal::make_private;
use pagefit_types::plan::Plan;
use rustix::fs::{FlockOperation, flock};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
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
pub fn lock(folder: &Path) -> Result<File, Error> {
    let lock = File::open(folder)?;
    flock(&lock, FlockOperation::NonBlockingLockExclusive)
        .map_err(|_| Error::Second(folder.into()))?;
    Ok(lock)
}

impl Plans {
    pub fn open(folder: &Path) -> Result<Self, Error> {
        if !make_private(folder) {
            return Err(Error::State(folder.into()));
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
        Ok(Self { folder: std::path::absolute(folder)?, saved, _lock: lock })
    }

    pub fn count(&self) -> usize {
        self.saved.len()
    }

    pub fn has(&self, name: &str) -> bool {
        self.saved.contains_key(name)
    }

    /// One that cannot be read is reported, and will be replaced.
    pub fn load(&self, name: &str) -> Option<Plan> {
        let path = self.has(name).then(|| self.folder.join(name))?;
        let plan =
            fs::read(&path).and_then(|json| Plan::from_json(&json).map_err(io::Error::other));
        plan.inspect_err(|cause| tracing::warn!("cannot read {}: {cause}", path.display())).ok()
    }

    /// If it fails, the plan from before is still whole.
    pub fn save(&mut self, name: &str, plan: &Plan) -> io::Result<()> {
        let draft = tempfile::Builder::new().prefix(".pagefit").tempfile_in(&self.folder)?;
        let mut out = BufWriter::new(draft.as_file());
        serde_json::to_writer(&mut out, plan)?;
        out.write_all(b"\n")?;
        out.into_inner()?.sync_all()?;
        draft.persist(self.folder.join(name))?;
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
