//! The address spaces of a recording's processes, as its changes are played back.

use crate::unnamed::{self, PAGES};
use pagefit_linux::maps::{self, Mapping};
use pagefit_types::memory::{Origin, SkipReason};
use pagefit_types::profile::{Name, Region, Sample};
use pagefit_types::{Address, Bytes, Range};
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

/// How many ancestors are asked for a mapping that a process inherited.
const MAX_ANCESTORS: usize = 16;

#[derive(Clone)]
pub struct Mapped {
    pub range: Range,
    pub permissions: [u8; 4],
    pub offset: Bytes,
    pub inode: u64,
    pub name: Rc<str>,
}

impl Mapped {
    fn as_mapping(&self) -> Mapping {
        let Self { range, permissions, offset, inode, .. } = *self;
        Mapping {
            range,
            permissions,
            offset,
            inode,
            name: (*self.name).into(),
            ..Mapping::default()
        }
    }
}

pub enum Change {
    Map(Mapped),
    Fork { parent: u32 },
    Name { name: Rc<str>, exec: bool },
}

impl Change {
    /// If it gives its process a new address space, the process that this is a copy of, if any.
    pub fn new_address_space(&self) -> Option<Option<u32>> {
        match *self {
            Self::Fork { parent } => Some(Some(parent)),
            Self::Name { exec: true, .. } => Some(None),
            _ => None,
        }
    }
}

/// A mapping through all its growth.
#[derive(Clone)]
struct Identity {
    name: Name,
    range: Range,
    barred: Option<SkipReason>,
    is_anonymous: bool,
}

#[derive(Default)]
struct AddressSpace {
    /// By their ends: what is left of each mapping, and its identity.
    pieces: BTreeMap<Address, (Mapped, usize)>,
    parent: Option<u32>,
    name: Option<Rc<str>>,
    executable: Option<Rc<str>>,
    large_mappings: u32,
}

impl AddressSpace {
    /// Removes a range. Returns the identity of each piece that it cut.
    fn unmap(&mut self, range: Range) -> Vec<usize> {
        let later = self.pieces.range(range.start + Bytes(1)..);
        let cut = later.take_while(|(_, (piece, _))| piece.range.start < range.end);
        let ends: Vec<Address> = cut.map(|(&end, _)| end).collect();
        let cut: Vec<_> = ends.iter().filter_map(|end| self.pieces.remove(end)).collect();
        for (piece, identity) in &cut {
            let Range { start, end } = piece.range;
            for range in [Range::new(start, range.start), Range::new(range.end, end)] {
                let offset = piece.offset + range.start.since(start);
                let part = (Mapped { range, offset, ..piece.clone() }, *identity);
                self.pieces.extend((!range.is_empty()).then_some((range.end, part)));
            }
        }
        cut.into_iter().map(|(_, identity)| identity).collect()
    }
}

#[derive(Default)]
pub struct Machine {
    spaces: HashMap<u32, AddressSpace>,
    identities: Vec<Identity>,
    /// By process and identity: the program and its samples.
    filed: BTreeMap<(u32, usize), (String, Vec<Sample>)>,
}

impl Machine {
    pub fn apply(&mut self, pid: u32, change: Change) {
        let space = self.spaces.entry(pid).or_default();
        match change {
            Change::Fork { parent } => {
                *space = AddressSpace { parent: Some(parent), ..AddressSpace::default() }
            }
            Change::Name { name, exec: true } => {
                *space = AddressSpace { name: Some(name), ..AddressSpace::default() }
            }
            Change::Name { name, .. } => space.name = Some(name),
            Change::Map(mapped) if mapped.range.is_empty() => {}
            Change::Map(mapped) => {
                let identity = Self::identify(&mut self.identities, space, &mapped);
                let is_first_code = mapped.permissions[2] == b'x' && space.parent.is_none();
                if is_first_code && mapped.name.starts_with('/') {
                    space.executable.get_or_insert(mapped.name.clone());
                }
                space.pieces.insert(mapped.range.end, (mapped, identity));
            }
        }
    }

    /// The kernel reports anonymous memory that grows as a new mapping over the old one.
    fn identify(
        identities: &mut Vec<Identity>,
        space: &mut AddressSpace,
        mapped: &Mapped,
    ) -> usize {
        let (cut, mapping) = (space.unmap(mapped.range), mapped.as_mapping());
        let below = space.pieces.get(&mapped.range.start).map(|(piece, _)| piece.as_mapping());
        let below = below.unwrap_or_default();
        let origin = maps::origin(&mapping, &below).filter(|_| !mapping.is_stack_above(&below));
        let is_anonymous = origin.as_ref().is_some_and(|origin| origin.segment().is_none());
        let grown = cut.into_iter().filter(|&i| is_anonymous && identities[i].is_anonymous);
        let index = grown.max_by_key(|&i| identities[i].range.size()).unwrap_or_else(|| {
            let name = if mapping.name.is_empty() { "anonymous".into() } else { mapping.name };
            let (name, range) = (Name::Other { name }, mapped.range);
            identities.push(Identity { name, range, barred: None, is_anonymous });
            identities.len() - 1
        });
        let Identity { name, range, barred, .. } = &mut identities[index];
        *range = Range::new(range.start.min(mapped.range.start), range.end.max(mapped.range.end));
        let is_new = matches!(name, Name::Other { .. });
        match origin {
            None => *barred = Some(SkipReason::Unsuitable),
            Some(Origin::Heap) => *name = Name::Heap,
            Some(Origin::Shared { name: path, segment }) => {
                (*name, *barred) = (Name::Shared { name: path }, segment.barred(PAGES.huge))
            }
            Some(file @ Origin::Mapped { .. }) => *barred = file.barred(PAGES.huge),
            Some(Origin::File { path, offset }) if is_new => *name = Name::File { path, offset },
            Some(Origin::Anonymous) if is_new && !range.inner(PAGES.huge).is_empty() => {
                space.large_mappings += 1;
                *name = Name::Anonymous { order: space.large_mappings };
            }
            Some(_) => {}
        }
        index
    }

    /// A process, and then the ancestors whose mappings it still has.
    fn line(&self, pid: u32) -> impl Iterator<Item = &AddressSpace> {
        let line = std::iter::successors(self.spaces.get(&pid), |s| self.spaces.get(&s.parent?));
        line.take(MAX_ANCESTORS)
    }

    pub fn find(&self, pid: u32, at: Address) -> Option<&(Mapped, usize)> {
        self.line(pid).find_map(|space| {
            let next = space.pieces.range(at + Bytes(1)..).next()?.1;
            next.0.range.contains(at).then_some(next)
        })
    }

    pub fn program(&self, pid: u32) -> &str {
        let executable = self.line(pid).find_map(|space| space.executable.as_deref());
        executable.or_else(|| self.line(pid).find_map(|space| space.name.as_deref())).unwrap_or("")
    }

    /// Adds a sample to the region of its process and mapping. Returns whether there is one.
    pub fn file(&mut self, pid: u32, sample: Sample) -> bool {
        let Some(&(_, identity)) = self.find(pid, sample.address) else { return false };
        match self.filed.get_mut(&(pid, identity)) {
            Some((_, samples)) => samples.push(sample),
            None => {
                _ = self.filed.insert((pid, identity), (self.program(pid).into(), vec![sample]))
            }
        }
        true
    }

    pub fn into_regions(self) -> impl Iterator<Item = Region> {
        self.filed.into_iter().map(move |((pid, identity), (program, samples))| {
            let Identity { name, range, barred, .. } = self.identities[identity].clone();
            // A damaged record can state any range.
            let range = range.intersect(Range::new(Address(0), Address(1 << 56)));
            Region { range, barred, ..unnamed::region(pid, &program, name, samples) }
        })
    }
}
