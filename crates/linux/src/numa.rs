//! Which NUMA nodes hold a process's memory.

use crate::{Pid, Process, check};
use pagefit_types::{Address, PageSizes, Range};
use std::collections::BTreeMap;
use std::io;
use std::path::Path;

/// Whether more than one node has memory. `status` is this process's, for where there is no sysfs.
pub(crate) fn has_several_nodes(root: &Path, status: &str) -> bool {
    let listed = std::fs::read_to_string(root.join("sys/devices/system/node/has_memory"));
    let nodes = listed.as_deref().ok().or(crate::field(status, "Mems_allowed_list"));
    nodes.is_some_and(|nodes| nodes.contains([',', '-']))
}

/// Fills in the node of each page, or an error number for one that is absent.
pub(crate) fn query(pid: Pid, pages: &[u64], nodes: &mut [i32]) -> io::Result<()> {
    let (count, moves) = (pages.len().min(nodes.len()), std::ptr::null::<i32>());
    // SAFETY: both lists hold `count` items, and with no list of moves nothing is moved.
    check(unsafe {
        libc::syscall(
            libc::SYS_move_pages,
            pid.0,
            count,
            pages.as_ptr(),
            moves,
            nodes.as_mut_ptr(),
            0,
        )
    })
    .map(drop)
}

impl Process {
    /// The share of a block's resident pages that are not on its main node. A collapse moves them.
    pub fn share_off_node(&self, at: Address, sizes: PageSizes) -> io::Result<f64> {
        let pages: Vec<u64> = Range::at(at, sizes.huge).steps(sizes.base).map(|at| at.0).collect();
        let (mut nodes, mut counts) = (vec![-1; pages.len()], BTreeMap::<i32, u32>::new());
        query(self.pid(), &pages, &mut nodes)?;
        nodes
            .into_iter()
            .filter(|&node| node >= 0)
            .for_each(|n| *counts.entry(n).or_default() += 1);
        let (most, all) = (counts.values().max().unwrap_or(&1), counts.values().sum::<u32>());
        Ok(1.0 - f64::from(*most) / f64::from(all.max(1)))
    }

    /// The starts of the mappings that are wholly on one node. This walks every page table, so it is
    /// for where `move_pages` is denied, as in a default container.
    pub fn mappings_on_one_node(&self) -> Vec<Address> {
        let is_node = |word: &&str| {
            let name = word.strip_prefix('N').and_then(|rest| rest.split_once('='));
            name.is_some_and(|(node, _)| node.parse::<u32>().is_ok())
        };
        let text = self.dir.text(&self.dir.live("numa_maps")).unwrap_or_default();
        let whole = text.lines().filter(|line| line.split(' ').filter(is_node).count() == 1);
        whole.filter_map(|line| line.split(' ').next()?.parse().ok()).collect()
    }
}
