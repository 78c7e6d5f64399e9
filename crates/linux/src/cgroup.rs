//! Which cgroups a process is in, as the machine names them.

use crate::Pid;
use crate::process::ProcDir;
use std::path::{Path, PathBuf};
use std::{fs, sync::LazyLock};

pub const MOUNT: &str = "/sys/fs/cgroup";
/// No container's cgroup lies deeper.
const DEPTH: usize = 8;

/// Where this process's cgroup namespace begins, if the mount shows more than that.
static HOME: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
    let own = fs::read_to_string("/proc/self/cgroup").ok()?;
    let found = (own == "0::/\n").then(|| find(Path::new(MOUNT), Pid::this(), DEPTH))??;
    Some(Path::new("/").join(found.strip_prefix(MOUNT).ok()?))
});

fn find(folder: &Path, pid: Pid, depth: usize) -> Option<PathBuf> {
    let members = fs::read_to_string(folder.join("cgroup.procs")).ok()?;
    if members.lines().any(|line| line.parse() == Ok(pid.0)) {
        return Some(folder.into());
    }
    let (deeper, entries) = (depth.checked_sub(1)?, fs::read_dir(folder).ok()?.flatten());
    let mut below = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    below.find_map(|entry| find(&entry.path(), pid, deeper))
}

/// In a cgroup namespace, the kernel gives paths such as `/../other`.
fn from_home(home: &Path, path: &str) -> Option<String> {
    let mut whole = home.to_owned();
    for part in path.split('/').filter(|part| !part.is_empty()) {
        match part {
            ".." => whole.pop().then_some(())?,
            _ => whole.push(part),
        }
    }
    whole.into_os_string().into_string().ok()
}

impl ProcDir {
    /// Its `cgroup` file, with the version 2 path made to fit the mount where that is possible.
    pub fn cgroups(&self) -> Option<String> {
        let text = self.text("cgroup").ok()?;
        let whole = || from_home(HOME.as_ref()?, text.strip_prefix("0::")?.trim_end_matches('\n'));
        Some(whole().map_or(text.clone(), |path| format!("0::{path}\n")))
    }

    /// The [`path`] that says which service it is.
    pub fn cgroup(&self) -> String {
        path(&self.cgroups().unwrap_or_default()).into()
    }

    /// Whether cgroup v2 has frozen it. It then looks asleep, and would never make a call.
    pub fn is_frozen(&self) -> bool {
        let cgroups = self.cgroups().unwrap_or_default();
        let events = |mount: &str| {
            fs::read_to_string(format!("{mount}{}/cgroup.events", path_under(&cgroups, "")?)).ok()
        };
        let events = events(MOUNT).or_else(|| events("/sys/fs/cgroup/unified"));
        events.is_some_and(|events| crate::number(&events, "frozen") == Some(1))
    }
}

/// Its path under a controller of version 1, or under version 2 for the empty name.
pub(crate) fn path_under<'a>(cgroups: &'a str, controller: &str) -> Option<&'a str> {
    cgroups.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        controllers.split(',').any(|name| name == controller).then_some(path)
    })
}

/// The one path that says which service a process is: that of version 1's memory controller, or
/// else that of version 2.
pub fn path(cgroups: &str) -> &str {
    path_under(cgroups, "memory").or(path_under(cgroups, "")).unwrap_or("/")
}

/// The system's unit that a path lies in. Below that, names are the unit's own to choose.
pub fn unit(path: &str) -> Option<&str> {
    let first = path.split('/').find(|part| !part.is_empty() && !part.ends_with(".slice"))?;
    [".service", ".scope"].iter().any(|kind| first.ends_with(kind)).then_some(first)
}

/// The UID of the pod that a path lies in, under either of the kubelet's drivers. Only folders
/// that the kubelet makes may come before it.
pub fn pod(path: &str) -> Option<String> {
    let mut parts = path.split('/').filter(|part| !part.is_empty()).peekable();
    parts.peek().filter(|top| top.starts_with("kube"))?;
    for part in parts {
        let name = part.strip_suffix(".slice").map_or(part, |s| s.rsplit('-').next().unwrap_or(s));
        match name.strip_prefix("pod") {
            Some(uid) => return Some(uid.replace('_', "-")),
            None if ["kubelet", "kubepods", "burstable", "besteffort"].contains(&name) => {}
            None => return None,
        }
    }
    None
}

/// The percentage of the last ten seconds in which some task waited for memory, from a PSI file.
pub fn pressure(file: &Path) -> Option<f64> {
    let text = fs::read_to_string(file).ok()?;
    crate::field(&text, "some")?.split(' ').find_map(|w| w.strip_prefix("avg10="))?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_cannot_name_a_cgroup_into_a_unit_or_a_pod() {
        let own = "/user.slice/user-1000.slice/user@1000.service";
        assert_eq!(unit("/system.slice/system-db.slice/db@1.service/x"), Some("db@1.service"));
        assert_eq!(unit(&format!("{own}/system.slice/db.service")), Some("user@1000.service"));
        assert_eq!(unit("/docker/db.service"), None);
        assert_eq!(pod(&format!("{own}/kubepods/pod12-34")), None);
        assert_eq!(pod("/kubepods/burstable/pod12-34/ctr/pod56").as_deref(), Some("12-34"));
        let slices = "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod12_34.slice/c";
        assert_eq!(pod(slices).as_deref(), Some("12-34"));
    }

    #[test]
    fn paths_come_from_either_version_and_any_namespace() {
        assert_eq!(path("4:cpu,memory:/a:b\n0::/c\n"), "/a:b");
        assert_eq!(path("0::/c\n"), "/c");
        assert_eq!(from_home(Path::new("/a/b/c"), "/../../d/e").as_deref(), Some("/a/d/e"));
        assert_eq!(from_home(Path::new("/"), "/../d"), None);
    }
}
