//! What each process had mapped, and when. Records come by CPU and not in order of time, so the
//! changes are kept, and played back with the samples at the end.

use super::event::Fields;
use super::machine::{Change, Machine, Mapped};
use super::pile::Kept;
use crate::symbols::{self, GENERATED, Sites};
use crate::unnamed;
use pagefit_types::profile::{Name, Profile, Sample};
use pagefit_types::{Address, Bytes, Range};
use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::rc::Rc;

const MMAP: u32 = 1;
const COMM: u32 = 3;
const FORK: u32 = 7;
const MMAP2: u32 = 10;
/// In the flags of a record: a mapping of data or a name from `exec`, and a build id.
const DATA_OR_EXEC: u16 = 1 << 13;
const HAS_BUILD_ID: u16 = 1 << 14;

/// The least sampled of more regions than this become one.
const MAX_REGIONS: usize = 2048;
/// A name is copied to each of its mappings and sites, so a longer one keeps only its two ends.
const MAX_NAME: usize = 400;

fn shortened(name: &str) -> Cow<'_, str> {
    if name.len() <= MAX_NAME {
        return name.into();
    }
    let boundary = |from: usize| (from..).find(|&i| name.is_char_boundary(i)).unwrap_or(from);
    let (head, tail) = (boundary(MAX_NAME / 4), boundary(name.len() - MAX_NAME / 2));
    format!("{}...{}", &name[..head], &name[tail..]).into()
}

#[derive(Default)]
pub struct History {
    /// Each with its time and its process.
    changes: Vec<(u64, u32, Change)>,
    process_of: HashMap<u32, u32>,
    names: HashSet<Rc<str>>,
    build_ids: HashMap<Rc<str>, Vec<u8>>,
    /// The bytes of `names`.
    text: usize,
}

impl History {
    /// About how much memory it holds.
    pub fn size(&self) -> Bytes {
        let entries = self.changes.len() + self.names.len() + self.build_ids.len();
        Bytes((entries * 80 + self.process_of.len() * 20 + self.text) as u64)
    }

    pub fn process_of(&self, thread: u32) -> u32 {
        self.process_of.get(&thread).copied().unwrap_or(thread)
    }

    pub fn has_forks(&self) -> bool {
        self.changes.iter().any(|(_, _, change)| matches!(change, Change::Fork { .. }))
    }

    fn intern(&mut self, name: &str) -> Rc<str> {
        let name = &*shortened(name);
        self.names.get(name).cloned().unwrap_or_else(|| {
            let name: Rc<str> = name.into();
            self.text += name.len();
            self.names.insert(name.clone());
            name
        })
    }

    /// Takes a record of any kind. None if it is too short.
    pub fn note(&mut self, kind: u32, misc: u16, mut body: Fields, time: u64) -> Option<()> {
        if ![MMAP, MMAP2, COMM, FORK].contains(&kind) {
            return Some(());
        }
        let (pid, second) = (body.u32()?, body.u32()?);
        let thread = if kind == FORK { body.u32()? } else { second };
        self.process_of.extend((thread != pid).then_some((thread, pid)));
        let change = match kind {
            FORK | COMM if thread != pid => return Some(()),
            FORK => Change::Fork { parent: second },
            COMM => {
                Change::Name { name: self.intern(&body.text()), exec: misc & DATA_OR_EXEC != 0 }
            }
            _ => Change::Map(self.mapping(kind, misc, body)?),
        };
        self.changes.push((time, pid, change));
        Some(())
    }

    fn mapping(&mut self, kind: u32, misc: u16, mut body: Fields) -> Option<Mapped> {
        let range = Range::at(Address(body.u64()?), Bytes(body.u64()?));
        let (offset, mut identity) = (Bytes(body.u64()?), &[0; 24][..]);
        let (mut protection, mut flags) = (if misc & DATA_OR_EXEC != 0 { 3 } else { 5 }, 0);
        if kind == MMAP2 {
            (identity, protection, flags) = (body.bytes(24)?, body.u32()?, body.u32()?);
        }
        let name = self.intern(body.text().trim_start_matches("//anon"));
        let mut inode = Fields(&identity[8..]).u64()?;
        if misc & HAS_BUILD_ID != 0 {
            self.build_ids.insert(name.clone(), identity[4..].to_vec());
            inode = 1;
        }
        let bit = |bit: u32, letter: u8| if protection & bit != 0 { letter } else { b'-' };
        let sharing = if flags & 1 != 0 { b's' } else { b'p' };
        let permissions = [bit(1, b'r'), bit(2, b'w'), bit(4, b'x'), sharing];
        Some(Mapped { range, permissions, offset, inode, name })
    }

    pub fn note_build_id(&mut self, mut body: Fields) -> Option<()> {
        let id = body.bytes(28)?[4..24].to_vec();
        let name = self.intern(&body.text());
        self.build_ids.insert(name, id);
        Some(())
    }

    /// Opens this machine's copy of a file, if it is the one that was recorded.
    pub fn open(&self, mapped: &Mapped) -> Option<File> {
        let found = std::fs::metadata(&*mapped.name).ok().filter(|found| found.is_file())?;
        let file = File::open(&*mapped.name).ok()?;
        let is_same = match self.build_ids.get(&mapped.name) {
            Some(id) => symbols::build_id(&file).is_some_and(|own| id.starts_with(&own)),
            None => found.ino() == mapped.inode,
        };
        is_same.then_some(file)
    }

    /// In order of time.
    pub fn take_changes(&mut self) -> Vec<(u64, u32, Change)> {
        self.changes.sort_by_key(|change| change.0);
        std::mem::take(&mut self.changes)
    }

    /// Sorts the samples into the profile's regions, and names their functions.
    pub fn replay(mut self, mut samples: Vec<Kept>, profile: &mut Profile) {
        samples.sort_by_key(|kept| kept.time);
        let changes = self.take_changes();
        let first = samples.first().map_or(0, |kept| kept.time);
        let (mut changes, mut machine) = (changes.into_iter().peekable(), Machine::default());
        let (mut sites, mut strays) = (Sites::default(), Vec::new());
        for Kept { time, pid, ip, mut sample } in samples {
            while let Some((_, pid, change)) = changes.next_if(|change| change.0 <= time) {
                machine.apply(pid, change);
            }
            sample.time_us = (time - first) / 1000;
            profile.seconds = sample.time_us as f64 / 1e6;
            sample.function = match machine.find(pid, ip) {
                _ if ip.is_kernel() => sites.labelled("[kernel]"),
                Some((code, _)) if code.name.starts_with('/') => {
                    let offset = (code.offset + ip.since(code.range.start)).0;
                    sites.in_file(&code.name, code.inode, offset, || self.open(code))
                }
                Some(_) => sites.labelled(GENERATED),
                None => None,
            };
            strays.extend((!machine.file(pid, sample)).then_some((pid, sample)));
        }
        // A sample whose time is not exact may precede its mapping.
        changes.for_each(|(_, pid, change)| machine.apply(pid, change));
        let mut unknown: BTreeMap<u32, Vec<Sample>> = BTreeMap::new();
        for (pid, sample) in strays {
            if !machine.file(pid, sample) {
                unknown.entry(pid).or_default().push(sample);
            }
        }
        let regions = &mut profile.regions;
        for (pid, samples) in unknown {
            regions.extend(unnamed::clusters(pid, machine.program(pid), samples));
        }
        regions.extend(machine.into_regions());
        regions.sort_by_key(|region| std::cmp::Reverse(region.samples.len()));
        if regions.len() > MAX_REGIONS {
            let rest = regions.drain(MAX_REGIONS..).flat_map(|region| region.samples).collect();
            let name = Name::Other { name: "all other mappings".into() };
            regions.push(unnamed::region(0, "", name, rest));
        }
        sites.resolve(profile);
    }
}
