//! The processes that `attach` was given: by a pid, a unit or a cgroup.

use crate::cli;
use crate::output::{self, failure};
use anyhow::Result;
use pagefit_linux::process::{self, ProcDir};
use pagefit_linux::{Pid, Process, cgroup, root};
use pagefit_runtime::Tree;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

type Test = Rc<dyn Fn(&ProcDir) -> bool>;

pub struct Selection {
    /// The one that was named, or else the eldest. It has the journal of shared memory.
    pub top: Process,
    test: Option<Test>,
    /// What it is called in a sentence, and on the command line.
    pub name: String,
    pub argument: String,
}

fn in_unit(name: &str) -> Test {
    let names = [name.to_owned(), format!("{name}.service")];
    Rc::new(move |dir| {
        cgroup::unit(&dir.cgroup()).is_some_and(|own| names.iter().any(|name| name == own))
    })
}

/// The path may be that of the cgroup's folder.
fn in_cgroup(path: &Path) -> Test {
    let folder =
        path.strip_prefix(cgroup::MOUNT).map(|rest| rest.strip_prefix("memory").unwrap_or(rest));
    let path = Path::new("/").join(folder.unwrap_or(path));
    Rc::new(move |dir| Path::new(&dir.cgroup()).starts_with(&path))
}

impl Selection {
    pub fn of(options: &cli::Attach) -> Result<Self> {
        let (kind, given, test, fix) = match (options.pid, &options.unit, &options.cgroup) {
            (Some(pid), ..) => {
                let (name, argument) = (format!("process {pid}"), pid.to_string());
                return Ok(Self { top: super::open(pid)?, test: None, name, argument });
            }
            (_, Some(unit), _) => (
                "unit",
                unit.clone(),
                in_unit(unit),
                "give a running unit of the system, as systemctl list-units shows it",
            ),
            (_, _, path) => {
                let path = path.as_deref().unwrap_or(Path::new(""));
                anyhow::ensure!(
                    path != "",
                    failure("the cgroup's path is empty", "give one, as pagefit top shows it")
                );
                (
                    "cgroup",
                    path.to_string_lossy().into(),
                    in_cgroup(path),
                    "give its path as /proc/PID/cgroup or pagefit top shows it",
                )
            }
        };
        super::check_proc()?;
        let (name, argument) = (
            format!("{kind} {}", output::text(&given)),
            format!("--{kind} {}", output::word(&given)),
        );
        // Kernel threads have no memory, and pagefit may be in the cgroup itself.
        let test: Test = Rc::new(move |dir| {
            dir.pid != Pid::this() && test(dir) && dir.anonymous().is_ok_and(|size| size.0 > 0)
        });
        let started = |dir: &ProcDir| dir.stat().map_or(Duration::MAX, |stat| stat.started);
        let eldest = process::everyone(root()).filter(|dir| test(dir)).min_by_key(started);
        let eldest = eldest.ok_or_else(|| failure(format!("no process runs in {name}"), fix))?;
        Ok(Self { top: super::open(eldest.pid)?, test: Some(test), name, argument })
    }

    pub fn tree(&self) -> Result<Tree> {
        Ok(match &self.test {
            Some(test) => Tree::Matching(test.clone()),
            None => Tree::Below(self.top.dir.try_clone()?),
        })
    }

    /// Those that run at present, with the top one first.
    pub fn processes(&self) -> Vec<Process> {
        let others = match &self.test {
            Some(test) => process::everyone(root())
                .filter(|dir| dir.pid != self.top.pid() && test(dir))
                .collect(),
            None => process::descendants(root(), self.top.pid()),
        };
        self.top.dir.try_clone().into_iter().chain(others).flat_map(Process::open).collect()
    }
}
