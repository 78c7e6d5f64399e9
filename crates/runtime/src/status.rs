//! What each tuner says of its work, for `pagefit status`.
//!
//! A tuner keeps that in a memfd, which others open through /proc. So it needs no folder, is never out
//! of date after a kill, and is open only to those who may look into the tuner.

use pagefit_linux::process::{self, ProcDir};
use pagefit_linux::{Pid, root, signals};
use pagefit_trial::Outcome;
use pagefit_types::Bytes;
use pagefit_types::memory::SkipReason;
use rustix::fs::{MemfdFlags, memfd_create};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::MetadataExt;

const NAME: &str = "pagefit-status";
/// The daemon's is a fifth of this at most.
const MOST_TEXT: u64 = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Tuning,
    Observing,
    /// The daemon's guard is comparing the two sizes of pages.
    Measuring,
    GivingBack,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Tuned {
    pub name: String,
    /// Its processes that are large enough to be watched. A tuner in another pid namespace gives none.
    pub pids: Vec<Pid>,
    pub state: State,
    pub resident: Bytes,
    pub huge: Bytes,
    pub added: Bytes,
    /// The waste that was given back.
    pub returned: Bytes,
    /// An estimate of the CPU that pagefit's huge pages save.
    pub gain_cores: f64,
    /// An estimate of what more of them would save.
    pub unmet_gain_cores: f64,
    /// What the daemon's guard found.
    pub measured: Option<Outcome>,
    /// The memory that is still to be changed.
    pub queued: Bytes,
    /// How long that should take.
    pub seconds_left: f64,
    /// The reason that keeps most memory in small pages.
    pub left_small: Option<LeftSmall>,
    /// Why it cannot be tuned.
    pub obstacle: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct LeftSmall {
    pub reason: SkipReason,
    pub size: Bytes,
}

/// A busy service that the daemon does not tune.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct LeftAlone {
    pub name: String,
    pub pids: Vec<Pid>,
    pub reason: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Tuner {
    /// `run`, `attach` or `daemon`.
    pub command: String,
    pub pid: Pid,
    /// Its user. This is never taken from the tuner, which could claim any.
    pub uid: u32,
    pub services: Vec<Tuned>,
    /// The busy services that it does not tune.
    pub left_alone: Vec<LeftAlone>,
}

/// Holds the last that was published.
pub(crate) struct Publisher {
    command: &'static str,
    _file: Option<File>,
}

impl Publisher {
    pub fn new(command: &'static str) -> Self {
        // A limit on the size of files holds for a memfd too.
        signals::set_ignored(libc::SIGXFSZ, true);
        Self { command, _file: None }
    }

    /// Each is a new file, so that a reader never sees half of one.
    pub fn publish(&mut self, services: Vec<Tuned>, left_alone: Vec<LeftAlone>) {
        let tuner =
            Tuner { command: self.command.into(), pid: Pid::this(), uid: 0, services, left_alone };
        let write = || -> io::Result<File> {
            let mut file = File::from(memfd_create(NAME, MemfdFlags::CLOEXEC)?);
            file.write_all(&serde_json::to_vec(&tuner)?).map(|()| file)
        };
        self._file = write().ok();
    }
}

/// Anyone can pose as a tuner, so it is believed only about processes that it could tune.
fn read(process: &ProcDir) -> io::Result<Option<Tuner>> {
    let parse = |file: File| {
        let uid = file.metadata().ok()?.uid();
        Some(Tuner { uid, ..serde_json::from_reader(BufReader::new(file.take(MOST_TEXT))).ok()? })
    };
    // The first look can come just as the file is replaced.
    let found =
        process.memfd(NAME)?.and_then(parse).or_else(|| process.memfd(NAME).ok()?.and_then(parse));
    Ok(found.map(|mut tuner| {
        let owner = |pid: Pid| Some(ProcDir::open(root(), pid).ok()?.users()?.0);
        // The pids of a tuner in a container mean other processes here.
        let could_tune = |pid: &Pid| {
            tuner.pid == process.pid && (tuner.uid == 0 || owner(*pid) == Some(tuner.uid))
        };
        tuner.services.iter_mut().for_each(|service| service.pids.retain(could_tune));
        tuner.left_alone.iter_mut().for_each(|service| service.pids.retain(could_tune));
        Tuner { pid: process.pid, ..tuner }
    }))
}

/// The tuners on this machine, and whether others may be closed to this user.
pub fn tuners() -> (Vec<Tuner>, bool) {
    let is_pagefit = |dir: &ProcDir| {
        dir.stat().is_some_and(|stat| stat.name.starts_with("pagefit") && stat.state != 'Z')
    };
    let all = Vec::from_iter(process::everyone(root()).filter(is_pagefit).map(|dir| read(&dir)));
    let any_closed = all.iter().any(|found| {
        found.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
    });
    (all.into_iter().flatten().flatten().collect(), any_closed)
}

/// The command that tunes a process, if any.
pub fn tuner_of(tuners: &[Tuner], pid: Pid) -> Option<&Tuner> {
    let tunes = |service: &Tuned| service.state != State::Observing && service.pids.contains(&pid);
    tuners.iter().find(|tuner| tuner.services.iter().any(tunes))
}
