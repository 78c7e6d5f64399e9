//! The lines of a journal: the changes that pagefit made to one process.
//!
//! The first line is `pagefit-journal 1`. Each of the others is one of these, with its numbers in
//! hex. `ADDED` is the memory that the change added, in bytes, and `END` is exclusive.
//!
//! | line | change |
//! | --- | --- |
//! | `collapsed ADDRESS ADDED` | a block of private memory was made huge, or was about to be |
//! | `shared SEGMENT OFFSET ADDED` | a block of shared memory or of a data file was made huge |
//! | `large START END`, `small START END` | `MADV_HUGEPAGE` or `MADV_NOHUGEPAGE` |
//! | `hint START END SIZE RANK` | a size hint; its blocks also have `collapsed` lines |
//! | `bpf` | the process was handed to the BPF policy |
//!
//! A journal is removed when its process has ended or everything is undone. An empty file of the
//! same name plus `.daemon` marks it as the daemon's.

use crate::hints::Hint;
use crate::memory::Advice;
use crate::{Address, Bytes, Range};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::fmt;

const HEADER: &str = "pagefit-journal 1";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Entry {
    /// A block of its own memory that was made huge, or was about to be.
    Collapsed {
        at: Address,
        added: Bytes,
    },
    /// A block of shared memory that was made huge through any process of its tree.
    Shared {
        segment: u64,
        offset: Bytes,
        added: Bytes,
    },
    Advised(Range, Advice),
    Hinted(Hint),
    /// The process was handed to the BPF policy.
    Delegated,
}

impl Entry {
    /// The block of its own memory that it is about, if any.
    pub fn block(&self) -> Option<Address> {
        if let Self::Collapsed { at, .. } = *self { Some(at) } else { None }
    }

    pub fn hint(&self) -> Option<Hint> {
        if let Self::Hinted(hint) = *self { Some(hint) } else { None }
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {0} is not one that this pagefit writes")]
pub struct BadLine(pub usize);

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Collapsed { at, added } => write!(f, "collapsed {at} {:#x}", added.0),
            Self::Shared { segment, offset, added } => {
                write!(f, "shared {segment:#x} {:#x} {:#x}", offset.0, added.0)
            }
            Self::Advised(Range { start, end }, Advice::Large) => write!(f, "large {start} {end}"),
            Self::Advised(Range { start, end }, Advice::Small) => write!(f, "small {start} {end}"),
            Self::Hinted(Hint { rank, size, range, .. }) => {
                write!(f, "hint {} {} {:#x} {rank:#x}", range.start, range.end, size.0)
            }
            Self::Delegated => f.write_str("bpf"),
        }
    }
}

fn entry(line: &str) -> Option<Entry> {
    let mut words = line.split(' ');
    let kind = words.next()?;
    let numbers: Vec<Address> = words.map(|word| word.parse().ok()).collect::<Option<_>>()?;
    match (kind, &numbers[..]) {
        ("collapsed", &[at, added]) => Some(Entry::Collapsed { at, added: Bytes(added.0) }),
        ("shared", &[id, at, added]) => {
            Some(Entry::Shared { segment: id.0, offset: Bytes(at.0), added: Bytes(added.0) })
        }
        ("large", &[start, end]) => Some(Entry::Advised(Range::new(start, end), Advice::Large)),
        ("small", &[start, end]) => Some(Entry::Advised(Range::new(start, end), Advice::Small)),
        ("hint", &[start, end, size, rank]) => {
            let (rank, size) = (rank.0.try_into().ok()?, Bytes(size.0));
            Some(Entry::Hinted(Hint::new(rank, size, Range::new(start, end))))
        }
        ("bpf", []) => Some(Entry::Delegated),
        _ => None,
    }
}

/// An unfinished last line is dropped: its change was never made.
pub fn parse(text: &str) -> Result<BTreeSet<Entry>, BadLine> {
    let mut lines = text[..text.rfind('\n').map_or(0, |end| end + 1)].lines().zip(1..);
    if lines.next().is_some_and(|(first, _)| first != HEADER) {
        return Err(BadLine(1));
    }
    lines.map(|(line, number)| entry(line).ok_or(BadLine(number))).collect()
}

pub fn write(entries: &BTreeSet<Entry>) -> String {
    entries.iter().fold(format!("{HEADER}\n"), |text, entry| text + &format!("{entry}\n"))
}
