//! How much more memory a process can take before its cgroup or the machine runs out.

use crate::{cgroup, number};
use pagefit_types::{Bytes, PageSizes};
use std::collections::BTreeMap;
use std::{fs, path::Path};

struct Layout {
    mount: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    reclaimable: &'static str,
}

const V1: Layout = Layout {
    mount: "sys/fs/cgroup/memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    reclaimable: "total_inactive_file",
};
const V2: Layout = Layout {
    mount: "sys/fs/cgroup",
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    reclaimable: "inactive_file",
};

/// The room under a limit, less a margin that pagefit leaves to the program.
fn room(limit: u64, used: u64) -> Bytes {
    let margin = (limit / 10).clamp(16 << 20, 1 << 30);
    Bytes(limit.saturating_sub(used).saturating_sub(margin))
}

fn cgroup_room(dir: &Path, layout: &Layout) -> Option<Bytes> {
    let read = |name: &str| fs::read_to_string(dir.join(name)).ok();
    let value = |name: &str| read(name)?.trim().parse::<u64>().ok();
    let limit =
        layout.limits.iter().filter_map(|name| value(name)).min().filter(|&l| l < 1 << 60)?;
    let cache = read("memory.stat").and_then(|text| number(&text, layout.reclaimable));
    Some(room(limit, value(layout.usage)?.saturating_sub(cache.unwrap_or(0))))
}

/// What pagefit may add to a process whose /proc/PID/cgroup reads `cgroups`.
pub fn headroom(root: &Path, cgroups: &str) -> Bytes {
    let meminfo = fs::read_to_string(root.join("proc/meminfo")).unwrap_or_default();
    let machine = number(&meminfo, "MemTotal").zip(number(&meminfo, "MemAvailable"));
    let mut least = machine
        .map_or(Bytes::MAX, |(total, free)| room(total << 10, total.saturating_sub(free) << 10));
    for (controller, layout) in [("memory", &V1), ("", &V2)] {
        let Some(path) = cgroup::path_under(cgroups, controller) else { continue };
        // Every ancestor limits it. A container may mount its own cgroup as the top.
        let dirs = Path::new(path.trim_start_matches('/'))
            .ancestors()
            .map(|p| root.join(layout.mount).join(p));
        least = dirs.filter_map(|dir| cgroup_room(&dir, layout)).fold(least, Bytes::min);
    }
    least
}

/// The memory in free blocks of a huge page or more, on the NUMA node that has least. A collapse
/// takes its page from one node. The DMA zone's memory is kept from programs.
pub fn free_huge_pages(root: &Path, pages: PageSizes) -> Bytes {
    let text = fs::read_to_string(root.join("proc/buddyinfo")).unwrap_or_default();
    let mut nodes: BTreeMap<&str, Bytes> = BTreeMap::new();
    for line in text.lines() {
        let words = Vec::from_iter(line.split_whitespace());
        let [_, node, _, zone, counts @ ..] = &words[..] else { continue };
        let free = counts.iter().zip(0..32).map(|(n, order)| (pages.base * (1 << order), n));
        let huge = free.filter(|&(size, _)| size >= pages.huge && *zone != "DMA");
        *nodes.entry(node).or_default() +=
            huge.map(|(size, n)| size * n.parse().unwrap_or(0)).sum();
    }
    nodes.into_values().min().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headroom_of(cgroups: &str, files: &[(&str, u64)]) -> Bytes {
        let root = tempfile::tempdir().unwrap();
        for (name, mib) in files {
            let path = root.path().join("sys/fs/cgroup").join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{}\n", mib << 20)).unwrap();
        }
        headroom(root.path(), cgroups)
    }

    #[test]
    fn the_tightest_ancestor_decides_in_cgroup_v2() {
        let files = [
            ("a/memory.high", 1000),
            ("a/memory.current", 850),
            ("a/b/memory.max", 4000),
            ("a/b/memory.current", 10),
        ];
        assert_eq!(headroom_of("0::/a/b\n", &files), Bytes::mib(50));
    }

    #[test]
    fn a_container_near_its_v1_limit_has_no_room() {
        let files = [("memory/memory.limit_in_bytes", 500), ("memory/memory.usage_in_bytes", 470)];
        assert_eq!(headroom_of("3:cpu:/x\n4:memory:/docker/abc\n", &files), Bytes::ZERO);
    }
}
