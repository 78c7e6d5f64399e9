//! Access bits, through Documentation/admin-guide/mm/idle_page_tracking.rst.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

const ON_LRU: u64 = 1 << 5;
const COMPOUND_TAIL: u64 = 1 << 16;

/// The number of a page of physical memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame(pub u64);

pub struct IdlePages {
    bitmap: File,
    flags: File,
}

fn word(file: &File, index: u64) -> Option<u64> {
    let mut bytes = [0; 8];
    file.read_exact_at(&mut bytes, 8 * index).ok().map(|()| u64::from_ne_bytes(bytes))
}

impl IdlePages {
    /// Fails with `NotFound` if the kernel lacks the feature. Only root may use it.
    pub fn open(root: &Path) -> io::Result<Self> {
        let bitmap = root.join("sys/kernel/mm/page_idle/bitmap");
        Ok(Self {
            bitmap: File::options().read(true).write(true).open(bitmap)?,
            flags: File::open(root.join("proc/kpageflags"))?,
        })
    }

    /// The frame that holds the bit for this one: the first of a large page. None for one that the
    /// kernel does not track, which would never read as idle.
    pub fn tracked(&self, Frame(frame): Frame) -> Option<Frame> {
        let aligned = (0..24).map(|order| frame >> order << order);
        let mut flags = aligned.map_while(|frame| Some((frame, word(&self.flags, frame)?)));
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
