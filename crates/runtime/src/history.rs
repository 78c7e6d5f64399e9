//! Keeps what `run` learnt about a command for its next run.

use crate::cache;
use pagefit_engine::EarlierRun;
use pagefit_types::working_set::digest;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// A command's file is named by this many hex digits of its digest, so there are 256 at most.
const DIGITS: usize = 2;

#[derive(Serialize, Deserialize)]
struct Entry {
    command: String,
    run: EarlierRun,
}

pub struct History {
    /// Only a digest is kept, since arguments can hold secrets.
    command: String,
    path: PathBuf,
}

impl History {
    /// A command is its arguments and its working folder, so two scripts of one interpreter are two.
    pub fn of(command: &[OsString]) -> Option<Self> {
        let folder = std::env::current_dir().ok()?.into_os_string();
        let words = command.iter().chain([&folder]);
        let command = digest(words.flat_map(|word| word.as_bytes().iter().copied().chain([0])));
        let name = format!("runs/{}.json", &command[command.len() - DIGITS..]);
        Some(Self { path: cache::folder()?.join(name), command })
    }

    pub fn load(&self) -> Option<EarlierRun> {
        let Entry { command, run } = cache::load(&self.path)?;
        (command == self.command).then_some(run)
    }

    pub fn save(self, run: EarlierRun) {
        cache::save(&self.path, &Entry { command: self.command, run });
    }
}
