//! Hands a process to the BPF policy, with the sizes that hints would have given it.

use super::{Changer, announce};
use crate::output::failure;
use anyhow::Result;
use pagefit_core::Bytes;
use pagefit_core::hints::{self, Extent};
use pagefit_core::journal::Entry;
use pagefit_linux::bpf::{self, Benefits};
use std::hash::{BuildHasher, RandomState};
use std::io::ErrorKind;
use std::path::Path;

const LOAD: &str = "as root: bpftool prog load cost_benefit.o FOLDER/policy pinmaps FOLDER";
const BUILD: &str = "build the kernel with CONFIG_COALESCE_BPF";

impl Changer {
    /// `benefits` are by rank. A rank that has none counts as average.
    pub fn delegate(&mut self, path: &Path, benefits: &[f64], room: Option<Bytes>) -> Result<()> {
        let (pid, pages) = (self.process.pid(), self.pages);
        let refused = |cause: &dyn std::fmt::Display, fix| {
            failure(format!("cannot hand process {pid} to {}: {cause}", path.display()), fix)
        };
        self.learn_choices();
        let Some(hinter) = self.hints.as_ref().map(|hints| &hints.hinter) else {
            return Err(refused(&"this kernel takes no size hints", "see pagefit doctor"));
        };
        let map = Benefits::open(&path.join("benefits"))
            .map_err(|error| refused(&format!("its map, benefits: {error}"), LOAD))?;
        bpf::attach(&path.join("policy"), &path.join("link")).map_err(|error| {
            refused(&error, if path.join("policy").exists() { BUILD } else { LOAD })
        })?;
        let wishes = self.space.hints(room, Bytes::ZERO);
        let extents = hints::extents(&wishes, pages);
        if extents.len() as u64 > map.capacity / 2 {
            let cause = format!("the plan takes {} entries, over half of the map", extents.len());
            return Err(refused(&cause, "plan with fewer --entries, or leave --bpf out"));
        }

        let huge = wishes.iter().filter(|hint| hint.size >= pages.huge);
        let wanted = huge.map(|hint| hint.range.size().0).sum();
        let order = |size: Bytes| (size / pages.base).ilog2();
        let cookie = RandomState::new().hash_one(pid.0) as u32 | 1;
        for Extent { range, hint, is_whole } in extents {
            let key = bpf::Key { address: range.start.0, cookie, order: order(range.size()) };
            let benefit = (1000.0 * benefits.get(usize::from(hint.rank)).unwrap_or(&1.0)) as u32;
            let (order, is_whole) = (order(hint.size) as u16, is_whole.into());
            let entry = bpf::Entry { wanted, benefit, order, is_whole };
            map.insert(&key, &entry).map_err(|error| refused(&error, LOAD))?;
        }

        let mut entries = self.space.awaited_entries().chain([Entry::Delegated]);
        if !entries.all(|entry| announce(self.journals.as_ref(), entry, &mut self.outcome)) {
            return Ok(());
        }
        hinter.delegate(cookie).map_err(|error| match error.kind() {
            ErrorKind::InvalidInput => refused(&error, BUILD),
            _ => refused(&error, "use sudo"),
        })?;
        self.outcome.note_hints(&wishes);
        Ok(())
    }
}
