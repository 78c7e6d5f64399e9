//! Small JSON files in the user's cache folder. Any of them may be lost or damaged without harm.

use crate::journal::{home, make_private};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// No file that pagefit writes there is longer.
const MAX_LENGTH: u64 = 1 << 16;

/// `sudo` may leave another user's folders in the environment, and root passes over those.
pub fn folder() -> Option<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let is_own = |path: &PathBuf| {
        let owner = path.ancestors().find_map(|path| path.metadata().ok()).map(|found| found.uid());
        path.is_absolute() && (user != 0 || owner == Some(0))
    };
    let named = |name: &str| std::env::var_os(name).map(PathBuf::from).filter(is_own);
    let in_home =
        || Some(named("HOME").filter(|home| home.is_dir()).or_else(|| home(user))?.join(".cache"));
    Some(named("XDG_CACHE_HOME").or_else(in_home)?.join("pagefit"))
}

pub fn load<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let flags = rustix::fs::OFlags::NONBLOCK.bits() as i32;
    let file = std::fs::File::options().read(true).custom_flags(flags).open(path).ok()?;
    serde_json::from_reader(std::io::BufReader::new(file.take(MAX_LENGTH))).ok()
}

/// Another pagefit may be reading it, so it is replaced whole.
pub fn save(path: &Path, value: &impl Serialize) -> Option<()> {
    let folder = path.parent().filter(|folder| make_private(folder))?;
    let draft = tempfile::NamedTempFile::new_in(folder).ok()?;
    std::io::Write::write_all(&mut &draft, &serde_json::to_vec(value).ok()?).ok()?;
    draft.persist(path).ok().map(drop)
}
