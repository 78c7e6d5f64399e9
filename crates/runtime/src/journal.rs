//! What pagefit changed in each running process, kept so that it can be taken back.
//!
//! A change is written down before it is made, so the journal is whole even after a kill. Holding
//! it keeps a second pagefit off the process.

use crate::Error;
use pagefit_engine::Memory;
use pagefit_linux::process::ProcDir;
use pagefit_linux::{Pid, root, users};
use pagefit_types::journal::{self, Entry};
use pagefit_types::{Address, Bytes};
use rustix::fs::{FlockOperation, OFlags, flock};
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};

pub const ATTACHED: &str = "another pagefit is attached to it";

/// The folders that hold this user's journals.
pub struct Journals {
    /// New journals go in the first. Those in the others are used where they are.
    folders: Vec<PathBuf>,
    /// Begins each name, since a pid means something in one namespace only.
    namespace: String,
    /// By inode. A process has one over all its programs, though each has its own journal.
    claims: RefCell<BTreeMap<u64, Weak<File>>>,
}

pub struct Journal {
    file: RefCell<File>,
    path: PathBuf,
    entries: RefCell<BTreeSet<Entry>>,
    _claim: Option<Rc<File>>,
}

/// It must be the same at every login, so it depends on `HOME` only for a user who is not listed,
/// as under LDAP.
pub(crate) fn home(user: u32) -> Option<PathBuf> {
    let is_theirs =
        |home: &PathBuf| home.is_absolute() && home.metadata().is_ok_and(|m| m.uid() == user);
    users::find(|listed| listed.id == user)
        .map(|listed| listed.home)
        .or_else(|| std::env::var_os("HOME").map(PathBuf::from))
        .filter(is_theirs)
}

/// The user's state folder for this machine, since a home may be shared between machines. It
/// depends on no `XDG_` variable, and the runtime folder is emptied at logout.
fn state_folder(user: u32) -> Option<PathBuf> {
    let home = home(user)?;
    let id = |file| {
        let id = fs::read_to_string(root().join(file)).ok()?.trim().replace('-', "");
        u128::from_str_radix(&id, 16).is_ok().then_some(id)
    };
    let machine = id("etc/machine-id").or_else(|| id("proc/sys/kernel/random/boot_id"))?;
    Some(home.join(".local/state/pagefit/journals").join(machine))
}

/// Where a user's journals may be, with the best place first. Version 0.1.0 used the last one.
fn folders_of(user: u32) -> Vec<PathBuf> {
    let best = if user == 0 { Some("/run/pagefit".into()) } else { state_folder(user) };
    best.into_iter().chain([format!("/tmp/pagefit-{user}").into()]).collect()
}

/// Whether it is a folder that only this user may write to.
fn is_private(folder: &Path) -> bool {
    let own = rustix::process::geteuid().as_raw();
    let found = fs::symlink_metadata(folder);
    found.is_ok_and(|m| m.is_dir() && m.uid() == own && m.mode() & 0o022 == 0)
        && rustix::fs::access(folder, rustix::fs::Access::WRITE_OK).is_ok()
}

/// Makes the folder if it is missing. Returns whether only this user may write there.
pub fn make_private(folder: &Path) -> bool {
    _ = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    is_private(folder)
}

fn locked(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).append(true).create(true).mode(0o600).open(path)?;
    flock(&file, FlockOperation::NonBlockingLockExclusive)?;
    Ok(file)
}

impl Journals {
    pub fn open() -> Result<Self, Error> {
        let mut folders = match std::env::var_os("PAGEFIT_JOURNALS") {
            Some(chosen) => vec![chosen.into()],
            None => folders_of(rustix::process::geteuid().as_raw()),
        };
        let Some(usable) = folders.iter().position(|folder| make_private(folder)) else {
            return Err(Error::JournalFolder(folders.remove(0)));
        };
        let first = folders.remove(usable);
        let folders =
            [first].into_iter().chain(folders.into_iter().filter(|f| is_private(f))).collect();
        let namespace = fs::metadata(root().join("proc/self/ns/pid")).map_or(0, |m| m.ino());
        let journals =
            Self { folders, namespace: format!("{namespace}-"), claims: RefCell::default() };
        journals.sweep();
        Ok(journals)
    }

    /// It differs for a later process with the same pid, and after an `exec`.
    fn name(&self, process: &ProcDir) -> Option<String> {
        let stat = process.stat().filter(|_| !process.has_ended())?;
        Some(format!(
            "{}{}-{}-{:x}",
            self.namespace,
            process.pid,
            stat.started.as_millis(),
            stat.stack
        ))
    }

    fn files(&self) -> impl Iterator<Item = fs::DirEntry> {
        self.folders.iter().flat_map(fs::read_dir).flatten().flatten()
    }

    /// Removes the journals of processes that are gone.
    pub fn sweep(&self) {
        self.claims.borrow_mut().retain(|_, claim| claim.strong_count() > 0);
        for entry in self.files() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let parts: Vec<&str> =
                name.strip_prefix(&self.namespace).unwrap_or("").split('-').collect();
            let [pid, started, _] = parts[..] else { continue };
            let Ok(pid) = pid.parse().map(Pid) else { continue };
            let stat = ProcDir::open(root(), pid).ok().and_then(|folder| folder.stat());
            if stat.is_none_or(|stat| stat.started.as_millis().to_string() != started) {
                _ = fs::remove_file(entry.path());
            }
        }
    }

    /// The processes that have a journal or a mark.
    pub fn pids(&self) -> BTreeSet<Pid> {
        let pid = |name: &str| name.strip_prefix(&self.namespace)?.split('-').next()?.parse().ok();
        self.files().filter_map(|entry| pid(entry.file_name().to_str()?).map(Pid)).collect()
    }

    /// The huge pages that its journal lists, whoever holds that.
    pub fn held(&self, process: &ProcDir, huge: Bytes) -> Memory {
        let text = self.path(process).and_then(|path| fs::read_to_string(path).ok());
        let entries = text.and_then(|text| journal::parse(&text).ok()).unwrap_or_default();
        entries.iter().map(|entry| Memory::of(entry, huge)).sum()
    }

    /// An empty file that says that the journal is the daemon's, and not an attach's.
    fn mark_of(&self, process: &ProcDir) -> Option<PathBuf> {
        Some(self.path(process)?.with_extension("daemon"))
    }

    pub fn mark(&self, process: &ProcDir) {
        _ = self.mark_of(process).map(File::create);
    }

    pub fn unmark(&self, process: &ProcDir) {
        _ = self.mark_of(process).map(fs::remove_file);
    }

    pub fn is_marked(&self, process: &ProcDir) -> bool {
        self.mark_of(process).is_some_and(|mark| mark.exists())
    }

    pub fn path(&self, process: &ProcDir) -> Option<PathBuf> {
        let name = self.name(process)?;
        let existing = self.folders.iter().map(|folder| folder.join(&name)).find(|p| p.exists());
        Some(existing.unwrap_or_else(|| self.folder().join(name)))
    }

    pub fn folder(&self) -> &Path {
        &self.folders[0]
    }

    /// The process's owner, if that is another user and keeps a journal of it. It is not read: root
    /// does not act on what a user wrote.
    pub fn other_user(&self, process: &ProcDir) -> Option<u32> {
        let owner = process.file(".", OFlags::RDONLY).and_then(|dir| dir.metadata()).ok()?.uid();
        let name = self.name(process).filter(|_| owner != rustix::process::geteuid().as_raw())?;
        let has_it = |theirs: &PathBuf| fs::symlink_metadata(theirs.join(&name)).is_ok();
        folders_of(owner).iter().any(has_it).then_some(owner)
    }

    fn claim(&self, process: &ProcDir) -> io::Result<Option<Rc<File>>> {
        let mut claims = self.claims.borrow_mut();
        let claim = claims.entry(process.file(".", OFlags::PATH)?.metadata()?.ino()).or_default();
        if let Some(held) = claim.upgrade() {
            return Ok(Some(held));
        }
        Ok(process.claim()?.map(Rc::new).inspect(|held| *claim = Rc::downgrade(held)))
    }

    /// Fails with `WouldBlock` while another pagefit has it.
    pub fn take(&self, process: &ProcDir) -> io::Result<Journal> {
        let path = self.path(process).ok_or(io::ErrorKind::NotFound)?;
        let _claim = self.claim(process)?;
        let mut file = locked(&path)?;
        // Its last holder may have removed or replaced it meanwhile.
        if file.metadata()?.nlink() == 0 {
            return self.take(process);
        }
        let mut text = String::new();
        file.read_to_string(&mut text)?;
        let entries = journal::parse(&text)
            .map_err(|error| io::Error::other(format!("{}: {error}", path.display())))?;
        let journal = Journal { file: file.into(), path, entries: entries.into(), _claim };
        if !text.ends_with('\n') {
            journal.rewrite()?;
        }
        Ok(journal)
    }

    /// As [`Self::take`], for the process that the user named.
    pub fn take_or_explain(&self, process: &ProcDir) -> Result<Journal, Error> {
        self.take(process).map_err(|source| match source.kind() {
            io::ErrorKind::WouldBlock => Error::Attached(process.pid),
            _ => Error::Journal { pid: process.pid, cause: source, folder: self.folder().into() },
        })
    }
}

impl Journal {
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn entries(&self) -> Vec<Entry> {
        self.entries.borrow().iter().copied().collect()
    }

    /// Makes these the blocks of its own memory.
    pub fn set_blocks(&self, blocks: &[(Address, Bytes)]) -> io::Result<()> {
        let kept = self.entries().into_iter().filter(|entry| entry.block().is_none());
        let entries =
            kept.chain(blocks.iter().map(|&(at, added)| Entry::Collapsed { at, added })).collect();
        if self.entries.replace(entries) == *self.entries.borrow() {
            Ok(())
        } else {
            self.rewrite()
        }
    }

    pub fn note(&self, entry: Entry) -> io::Result<()> {
        if !self.entries.borrow().contains(&entry) {
            let mut file = self.file.borrow_mut();
            let whole = file.metadata()?.len();
            // Half a line would spoil the next.
            file.write_all(format!("{entry}\n").as_bytes())
                .inspect_err(|_| _ = file.set_len(whole))?;
            self.entries.borrow_mut().insert(entry);
        }
        Ok(())
    }

    pub fn retain(&self, keep: impl FnMut(&Entry) -> bool) -> io::Result<()> {
        let before = self.entries.borrow().len();
        self.entries.borrow_mut().retain(keep);
        if self.entries.borrow().len() == before { Ok(()) } else { self.rewrite() }
    }

    /// By rename, with the new file locked first, so that a kill leaves one of the two whole.
    fn rewrite(&self) -> io::Result<()> {
        let draft = self.path.with_extension("new");
        let mut file = locked(&draft)?;
        file.set_len(0)?;
        file.write_all(journal::write(&self.entries.borrow()).as_bytes())?;
        fs::rename(draft, &self.path)?;
        self.file.replace(file);
        Ok(())
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        if self.entries.borrow().is_empty() {
            _ = fs::remove_file(&self.path);
        }
    }
}
