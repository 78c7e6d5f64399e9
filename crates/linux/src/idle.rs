//! The flags of page frames, and their access bits: Documentation/admin-guide/mm/idle_page_tracking.rst.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

const ON_LRU: u64 = 1 << 5;
const COMPOUND_HEAD: u64 = 1 << 15;
const COMPOUND_TAIL: u64 = 1 << 16;

/// The number of a page of physical memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame(pub u64);

pub struct IdlePages {
    bitmap: File,
    flags: FrameFlags,
}

fn word(file: &File, index: u64) -> Option<u64> {
    let mut bytes = [0; 8];
    file.read_exact_at(&mut bytes, 8 * index).ok().map(|()| u64::from_ne_bytes(bytes))
}

/// Only root may open it.
pub struct FrameFlags(File);

impl FrameFlags {
    pub fn open(root: &Path) -> io::Result<Self> {
        File::open(root.join("proc/kpageflags")).map(Self)
    }

    /// Whether a compound page of `count` frames or more begins here. Such pages are aligned, so
    /// with a smaller one the middle frame would be a head or a page by itself.
    pub fn is_head_of(&self, Frame(frame): Frame, count: u64) -> bool {
        let has = |frame, flag| word(&self.0, frame).is_some_and(|flags| flags & flag != 0);
        has(frame, COMPOUND_HEAD) && has(frame + count / 2, COMPOUND_TAIL)
    }
}

impl IdlePages {
    /// Fails with `NotFound` if the kernel lacks the feature. Only root may use it.
    pub fn open(root: &Path) -> io::Result<Self> {
        let bitmap = root.join("sys/kernel/mm/page_idle/bitmap");
        Ok(Self {
            bitmap: File::options().read(true).write(true).open(bitmap)?,
            flags: FrameFlags::open(root)?,
        })
    }

    /// The frame that holds the bit for this one: the first of a large page. None for one that the
    /// kernel does not track, which would never read as idle.
    pub fn tracked(&self, Frame(frame): Frame) -> Option<Frame> {
        let aligned = (0..24).map(|order| frame >> order << order);
        let mut flags = aligned.map_while(|frame| Some((frame, word(&self.flags.0, frame)?)));
        let (head, flags) = flags.find(|(_, flags)| flags & COMPOUND_TAIL == 0)?;
        (flags & ON_LRU != 0).then_some(Frame(head))
    }

    pub fn mark_idle(&self, Frame(frame): Frame) -> bool {
        self.bitmap.write_all_at(&(1_u64 << (frame % 64)).to_ne_bytes(), frame / 64 * 8).is_ok()
    }

    /// Whether it has been touched since it was marked.
    pub fn was_touched(&self, Frame(frame): Frame) -> bool {
        word(&self.bitmap, frame / 64).is_some_and(|idle| idle >> (frame % 64) & 1 == 0)
    }
}
