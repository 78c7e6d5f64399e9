//! What makes processes one service. See the trust model in docs/reference/daemon.md.
//!
//! A process is selected by its own identity, and never for being a child. That is checked once its
//! memory is open, and again at each interval. A change that is under way as it calls `exec` may
//! still land on its new program, whose content it does not alter.

use pagefit_linux::process::ProcDir;
use pagefit_linux::{cgroup, root};
use pagefit_types::text::file_name;
use pagefit_types::working_set::digest;
use rustix::fs::{AtFlags, OFlags, StatxFlags, makedev, statx};
use std::io::Read;

/// So much of a program is read for its build ID, whatever its headers claim.
const HEAD: u64 = 64 << 10;
const MAX_LABEL: usize = 80;

/// The kernel vouches for all of it but the program's path and the rule.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Identity {
    /// The real one and the effective one.
    pub users: (u32, u32),
    pub cgroup: String,
    pub program: String,
    /// The program's device and inode.
    pub file: (u64, u64),
    /// The index of the first rule that selects it.
    pub rule: Option<usize>,
}

/// It does not ask the file's server, which may never answer.
fn file_id(file: &std::fs::File) -> Option<(u64, u64)> {
    let found =
        statx(file, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::INO).ok()?;
    Some((makedev(found.stx_dev_major, found.stx_dev_minor), found.stx_ino))
}

impl Identity {
    /// Without its rule.
    pub fn of(process: &ProcDir) -> Option<Self> {
        let file = file_id(&process.file(&process.live("exe"), OFlags::PATH).ok()?)?;
        Some(Self {
            users: process.users()?,
            cgroup: process.cgroup(),
            program: process.program()?,
            file,
            rule: None,
        })
    }

    /// A program's file may be renamed while it runs.
    pub fn is_of(&self, process: &ProcDir) -> bool {
        Self::of(process).is_some_and(|now| {
            (now.users, now.file) == (self.users, self.file) && now.cgroup == self.cgroup
        })
    }

    /// The process, its parent and so on, for as long as they have this user, cgroup and program.
    pub fn line(&self, process: &ProcDir) -> impl Iterator<Item = ProcDir> {
        let parent = |child: &ProcDir| {
            ProcDir::open(root(), child.stat()?.parent).ok().filter(|parent| self.is_of(parent))
        };
        std::iter::successors(process.try_clone().ok(), parent).take(16)
    }

    pub fn program_name(&self) -> &str {
        file_name(&self.program)
    }

    /// What stays the same over restarts, and tells the services of one interpreter apart.
    fn scope<'a>(&'a self, workload: Option<&'a str>) -> Option<&'a str> {
        let unit = || cgroup::unit(&self.cgroup).filter(|unit| unit.ends_with(".service"));
        workload.or_else(unit)
    }

    /// For logs and metrics. It is short, and has no character that means anything in either.
    pub fn label(&self, workload: Option<&str>) -> String {
        let name = self.scope(workload).into_iter().chain([self.program_name()]);
        let safe =
            |c: char| if c.is_ascii_alphanumeric() || "._-+@/".contains(c) { c } else { '_' };
        name.collect::<Vec<_>>().join("/").chars().take(MAX_LABEL).map(safe).collect()
    }

    /// The name of its plan. Anyone can copy a build ID, so the users and the scope are in it too.
    pub fn plan_name(&self, process: &ProcDir, workload: Option<&str>) -> Option<String> {
        let (file, mut head) =
            (process.file(&process.live("exe"), OFlags::RDONLY).ok()?, Vec::new());
        file_id(&file).filter(|&id| id == self.file)?;
        file.take(HEAD).read_to_end(&mut head).ok()?;
        let build = match pagefit_elf::build_id(&head) {
            Some(id) => id.iter().take(32).map(|byte| format!("{byte:02x}")).collect(),
            None => digest(head),
        };
        // A digest that resists forgery, since a pod's owner chooses its name.
        let scope = ring::digest::digest(
            &ring::digest::SHA256,
            self.scope(workload).unwrap_or("").as_bytes(),
        );
        let scope: String = scope.as_ref()[..16].iter().map(|byte| format!("{byte:02x}")).collect();
        Some(format!("{}-{}-{build}-{scope}.plan", self.users.0, self.users.1))
    }
}
