//! Which processes there are, and how they are related.

use super::{Pid, ProcDir, Stat};
use std::path::Path;
use std::sync::OnceLock;

impl ProcDir {
    /// Its parent, that one's parent, and so on.
    pub fn ancestors(&self) -> impl Iterator<Item = (Pid, Stat)> {
        let parent = |child: &Stat| Some((child.parent, Self::of(child.parent).ok()?.stat()?));
        let first = self.stat().as_ref().and_then(parent);
        // Reused pids could make a circle.
        std::iter::successors(first, move |(_, child)| parent(child)).take(64)
    }

    pub fn has_had_children(&self) -> bool {
        self.stat().is_some_and(|stat| stat.has_reaped)
            || self.children().is_none_or(|all| !all.is_empty())
    }

    /// Its children, unless the kernel was built not to list them.
    fn children(&self) -> Option<Vec<Pid>> {
        let threads = self.threads();
        let lists: Vec<String> =
            threads.iter().filter_map(|t| self.text(&format!("task/{t}/children")).ok()).collect();
        let pids = lists.iter().flat_map(|list| list.split(' ')).filter_map(|pid| pid.parse().ok());
        (!lists.is_empty()).then(|| pids.map(Pid).collect())
    }
}

/// Every process that /proc shows, in ascending order.
pub fn all_pids(root: &Path) -> impl Iterator<Item = Pid> + use<> {
    let entries = std::fs::read_dir(root.join("proc")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Pid))
}

pub fn everyone(root: &Path) -> impl Iterator<Item = ProcDir> {
    all_pids(root).filter_map(move |pid| ProcDir::open(root, pid).ok())
}

/// Every process below `ancestor`.
pub fn descendants(root: &Path, ancestor: Pid) -> Vec<ProcDir> {
    let Ok(top) = ProcDir::open(root, ancestor) else { return Vec::new() };
    let parents: Option<Vec<(Pid, Pid)>> = top.children().is_none().then(|| {
        everyone(root).filter_map(|folder| Some((folder.stat()?.parent, folder.pid))).collect()
    });
    let (mut found, mut next) = (vec![top], 0);
    while let Some(parent) = found.get(next) {
        let parent_pid = parent.pid;
        let children = match &parents {
            Some(all) => all.iter().filter(|p| p.0 == parent_pid).map(|p| p.1).collect(),
            None => parent.children().unwrap_or_default(),
        };
        // Asking the opened folder for its parent rules out a pid that was reused meanwhile.
        let opened = children.into_iter().filter_map(|pid| ProcDir::open(root, pid).ok());
        found.extend(opened.filter(|child| child.stat().is_some_and(|s| s.parent == parent_pid)));
        next += 1;
    }
    found.split_off(1)
}

/// Changes whenever a process or a thread starts, which makes it a cheap cue to look for them.
pub fn newest_pid(root: &Path) -> Option<Pid> {
    load_field(root, 5).map(Pid)
}

/// How many cores pagefit, and what it starts, may use.
pub fn cores() -> usize {
    static CORES: OnceLock<usize> = OnceLock::new();
    *CORES.get_or_init(|| std::thread::available_parallelism().map_or(1, usize::from))
}

/// Whether the caller competes for a core. A container's quota may be less than the CPUs that it may
/// run on, and only the `busy` threads of its job count against that.
pub fn is_crowded(busy: impl FnOnce() -> usize) -> bool {
    static CPUS: OnceLock<usize> = OnceLock::new();
    let cpus = || rustix::thread::sched_getaffinity(None).map_or(1, |set| set.count() as usize);
    load_field(crate::root(), 3)
        .is_none_or(|tasks| competes(tasks, cores(), *CPUS.get_or_init(cpus), busy))
}

/// The machine's runnable `tasks` include the caller.
fn competes(tasks: usize, cores: usize, cpus: usize, busy: impl FnOnce() -> usize) -> bool {
    tasks > cpus || tasks > cores && busy() >= cores
}

/// The fields of `loadavg` are three averages, the runnable tasks, all tasks, and the newest pid.
fn load_field<T: std::str::FromStr>(root: &Path, index: usize) -> Option<T> {
    let text = std::fs::read_to_string(root.join("proc/loadavg")).ok()?;
    text.trim_end().split([' ', '/']).nth(index)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(root: &Path, pid: i32, parent: i32, name: &str) {
        let dir = root.join(format!("proc/{pid}"));
        std::fs::create_dir_all(dir.join(format!("task/{pid}"))).unwrap();
        let stat = format!("{pid} ({name}) S {parent} 1 1 0 -1 0 0 0 0 0 30 20 0 0\n");
        std::fs::write(dir.join("stat"), stat).unwrap();
    }

    #[test]
    fn a_container_has_an_idle_core_unless_its_job_or_its_machine_is_full() {
        let of_two_cores = |(tasks, busy)| competes(tasks, 2, 64, || busy);
        assert_eq!(
            [(2, 1), (40, 1), (40, 2), (65, 1)].map(of_two_cores),
            [false, false, true, true]
        );
    }

    #[test]
    fn a_process_has_not_ended_while_a_thread_takes_the_place_of_its_main_one() {
        let root = tempfile::tempdir().unwrap();
        add(root.path(), 5, 1, "a");
        let process = ProcDir::open(root.path(), Pid(5)).unwrap();
        // The kernel counts no threads for a task that it has just released.
        for (threads, has_ended) in [(2, false), (0, false), (1, true)] {
            let stat = format!("5 (a) Z 1 1 1 0 -1 0 0 0 0 0 30 20 0 0 20 0 {threads} 0\n");
            std::fs::write(root.path().join("proc/5/stat"), stat).unwrap();
            assert_eq!(process.has_ended(), has_ended);
        }
    }

    #[test]
    fn descendants_are_found_without_children_files_and_despite_odd_names() {
        let root = tempfile::tempdir().unwrap();
        for (pid, parent, name) in
            [(5, 1, "a"), (6, 5, "x) R 1 (\n"), (7, 6, ""), (8, 1, "b) S 5 ")]
        {
            add(root.path(), pid, parent, name);
        }
        let found = descendants(root.path(), Pid(5));
        assert_eq!(found.iter().map(|f| f.pid.0).collect::<Vec<_>>(), [6, 7]);
        assert_eq!(found[0].stat().unwrap().name, "x) R 1 (\n");
    }
}
