//! A process's mappings, from `maps` or `smaps`.
//!
//! These are parsed here, as bytes, because a file's name need not be UTF-8 and the `procfs`
//! crate gives up on the whole list when one is not.

use pagefit_types::memory::{Advice, Origin, Segment, SkipReason};
use pagefit_types::{Address, Bytes, Range};
use siphasher::sip::SipHasher13;
use std::cell::LazyCell;
use std::io::{self, BufRead};

/// A smaller mapping of a file fits the TLB, and most are the constants of a library.
const LEAST_DATA_FILE: Bytes = Bytes::mib(8);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mapping {
    pub range: Range,
    pub permissions: [u8; 4],
    pub offset: Bytes,
    /// The major and the minor number of its file system.
    pub device: (u32, u32),
    pub inode: u64,
    /// A path, a name in brackets, or nothing.
    pub name: String,
    /// Set by [`mark_tmpfs`].
    pub is_on_tmpfs: bool,
    /// The rest comes from `smaps` only.
    pub resident: Bytes,
    pub huge: Bytes,
    /// The parts of the small and of the huge pages that the pagefit kernel shows as folded.
    pub folded_small: Bytes,
    pub folded_huge: Bytes,
    pub hugetlb: Bytes,
    pub lazily_freed: Bytes,
    pub kernel_page: Bytes,
    pub advice: Option<Advice>,
    pub referenced: Bytes,
    /// Whether it takes no huge page at a fault, although it has no advice against them.
    pub is_exempt: bool,
    pub has_userfaultfd: bool,
}

impl Mapping {
    fn parse(line: &str) -> Option<Self> {
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let hex = |digits| u32::from_str_radix(digits, 16).ok();
        Some(Self {
            range: Range::new(start.parse().ok()?, end.parse().ok()?),
            permissions: fields.next()?.as_bytes().try_into().ok()?,
            offset: Bytes(u64::from_str_radix(fields.next()?, 16).ok()?),
            device: fields.next()?.split_once(':').and_then(|(a, b)| Some((hex(a)?, hex(b)?)))?,
            inode: fields.next()?.parse().ok()?,
            name: fields.next().unwrap_or("").trim_start().to_owned(),
            ..Self::default()
        })
    }

    fn add_detail(&mut self, line: &str) {
        let Some((key, value)) = line.split_once(':') else { return };
        let size = || Bytes::kib(crate::number(line, key).unwrap_or(0));
        let has = |flags: &[&str]| key == "VmFlags" && flags.iter().any(|f| value.contains(f));
        self.has_userfaultfd |= has(&[" um", " uw", " ui"]);
        self.is_exempt &= !has(&[" nh"]);
        match key {
            "THPeligible" => self.is_exempt = self.is_anonymous() && value.trim() == "0",
            "Rss" => self.resident = size(),
            "Referenced" => self.referenced = size(),
            "LazyFree" => self.lazily_freed = size(),
            "KernelPageSize" => self.kernel_page = size(),
            "AnonHugePages" | "ShmemPmdMapped" | "FilePmdMapped" => self.huge += size(),
            "PteCoalesced" => self.folded_small = size(),
            "PmdCoalesced" => self.folded_huge = size(),
            "Shared_Hugetlb" | "Private_Hugetlb" => self.hugetlb += size(),
            "VmFlags" if value.contains(" nh") => self.advice = Some(Advice::Small),
            "VmFlags" if value.contains(" hg") => self.advice = Some(Advice::Large),
            _ => {}
        }
    }

    pub fn is_private_data(&self) -> bool {
        matches!(&self.permissions, [b'r', b'w', _, b'p'])
    }

    /// Private memory that no file backs, and that is neither code nor closed to reading.
    pub fn is_anonymous_data(&self) -> bool {
        self.is_anonymous() && (self.is_private_data() || &self.permissions == b"r--p")
    }

    pub fn is_code(&self) -> bool {
        self.permissions[2] == b'x'
    }

    fn is_shared_data(&self) -> bool {
        matches!(&self.permissions, [b'r', _, b'-', b's'])
    }

    /// Whether it is shared memory: a file on tmpfs, or one of the kinds that the kernel names.
    pub fn is_shared_memory(&self) -> bool {
        let kinds = ["/dev/zero", "[anon_shmem:", "/SYSV", "/memfd:"];
        self.is_shared_data()
            && (self.is_on_tmpfs || kinds.iter().any(|kind| self.name.starts_with(kind)))
    }

    /// Whether it is a large mapping of a file that is neither code nor shared memory.
    pub fn is_data_file(&self) -> bool {
        matches!(&self.permissions, [b'r', _, b'-', _])
            && self.range.size() >= LEAST_DATA_FILE
            && self.name.starts_with('/')
            && !self.is_shared_memory()
    }

    /// A write through a shared mapping would have a whole huge page written back, and the kernel
    /// collapses nothing in a private one that can be written.
    pub fn as_data_file(&self) -> Option<Origin> {
        let (path, segment) = (self.name.clone(), self.segment().filter(|_| self.is_data_file())?);
        let refusal = (self.permissions[1] == b'w').then_some(SkipReason::Writable);
        Some(Origin::Mapped { path, segment, refusal })
    }

    /// Whether its pages count against a file system's size. A full one gives the program SIGBUS.
    pub fn has_quota(&self) -> bool {
        self.is_on_tmpfs
    }

    /// Journals hold the id, so the hash and the bytes that go into it must never change.
    pub fn segment(&self) -> Option<Segment> {
        // The name of a file changes when it is deleted.
        let name = self.name.trim_end_matches(" (deleted)").as_bytes();
        (self.is_shared_memory() || self.is_data_file()).then(|| Segment {
            id: SipHasher13::new().hash(&[&self.inode.to_le_bytes(), name, &[0xff]].concat()),
            base: Address(self.range.start.0.wrapping_sub(self.offset.0)),
        })
    }

    pub fn is_anonymous(&self) -> bool {
        self.inode == 0
            && (self.name.is_empty() || self.name == "[heap]" || self.name.starts_with("[anon:"))
    }

    /// Thread libraries put a small guard under each stack. Other memory can lie above one too.
    pub fn is_stack_above(&self, below: &Self) -> bool {
        below.range.end == self.range.start
            && &below.permissions == b"---p"
            && below.range.size() <= Bytes::kib(64)
            && self.range.size() <= Bytes::mib(256)
    }
}

/// Reads `maps` or `smaps`.
pub fn parse(reader: impl BufRead) -> io::Result<Vec<Mapping>> {
    parse_within(reader, usize::MAX)
}

/// The same, but it gives up once so many mappings have come again. The kernel lists a mapping anew
/// each time that it has grown, so a heap that grows steadily can hold `smaps` up for seconds.
pub(crate) fn parse_within(reader: impl BufRead, mut repeats: usize) -> io::Result<Vec<Mapping>> {
    let mut mappings: Vec<Mapping> = Vec::new();
    for line in reader.split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        match (Mapping::parse(&line), mappings.last_mut()) {
            // The list is read in pieces, so a mapping that grew meanwhile may come twice.
            (Some(mapping), _) => {
                while mappings.pop_if(|last| last.range.end > mapping.range.start).is_some() {
                    repeats = repeats.checked_sub(1).ok_or(io::ErrorKind::WouldBlock)?;
                }
                mappings.push(mapping);
            }
            (None, Some(last)) => last.add_detail(&line),
            (None, None) => {}
        }
    }
    Ok(mappings)
}

/// A file system, as `mountinfo` lists it.
pub struct Mount<'a> {
    pub file_system: &'a str,
    /// Whether the file system itself is, so that no other mount can write to it either.
    pub is_read_only: bool,
    has_a_disk: bool,
}

impl<'a> Mount<'a> {
    pub fn find(mountinfo: &'a str, (major, minor): (u32, u32)) -> Option<Self> {
        // Spaces within a field are escaped.
        let device = format!("{major}:{minor}");
        let line = mountinfo.lines().find(|line| line.split(' ').nth(2) == Some(&device))?;
        let mut fields = line.split_once(" - ")?.1.split(' ');
        let (file_system, options) = (fields.next()?, fields.nth(1)?);
        let is_read_only = options.split(',').next() == Some("ro");
        Some(Self { file_system, is_read_only, has_a_disk: major != 0 })
    }

    /// Whether this kernel serves its files by itself.
    pub fn is_local(&self) -> bool {
        self.has_a_disk && !self.file_system.starts_with("fuse")
            || ["btrfs", "overlay", "tmpfs"].contains(&self.file_system)
    }
}

/// Finds the shared mappings of files on tmpfs. The process's `mountinfo` is read only if there may be one.
pub fn mark_tmpfs(mappings: &mut [Mapping], mountinfo: impl FnOnce() -> String) {
    let mounts = LazyCell::new(mountinfo);
    for mapping in mappings
        .iter_mut()
        .filter(|m| m.device.0 == 0 && m.is_shared_data() && !m.is_shared_memory())
    {
        mapping.is_on_tmpfs =
            Mount::find(&mounts, mapping.device).is_some_and(|mount| mount.file_system == "tmpfs");
    }
}

/// Where a mapping came from, given the one below it. None for code, a small file or the first stack.
pub fn origin(mapping: &Mapping, below: &Mapping) -> Option<Origin> {
    let follows_data =
        below.range.end == mapping.range.start && below.inode != 0 && below.is_private_data();
    if mapping.is_data_file() {
        mapping.as_data_file()
    } else if let Some(segment) = mapping.segment() {
        Some(Origin::Shared { name: mapping.name.clone(), segment })
    } else if !mapping.is_anonymous_data() {
        None
    } else if mapping.name == "[heap]" {
        Some(Origin::Heap)
    } else if follows_data {
        Some(Origin::File { path: below.name.clone(), offset: below.offset })
    } else {
        Some(Origin::Anonymous)
    }
}

/// The mappings that pagefit may tune, of those that have room for a huge page. `is_stack` is asked
/// about a mapping and the one below it.
pub fn tunable(
    mappings: &[Mapping],
    huge: Bytes,
    is_stack: impl Fn(&Mapping, &Mapping) -> bool,
) -> Vec<(Range, Origin)> {
    let nothing = Mapping::default();
    let pairs = std::iter::once(&nothing).chain(mappings).zip(mappings);
    let roomy = pairs.filter(|(_, mapping)| !mapping.range.inner(huge).is_empty());
    let open = |(below, mapping)| origin(mapping, below).filter(|_| !is_stack(mapping, below));
    roomy.filter_map(|pair| Some((pair.1.range, open(pair)?))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const HUGE: Bytes = Bytes::mib(2);

    #[test]
    fn odd_names_and_device_numbers_are_read() {
        let text = b"400000-401000 r-xp 00001000 103:1a2b3 77   /a b/\xff: x\\012y (deleted)\n";
        let mappings = parse(&text[..]).unwrap();
        assert_eq!(mappings[0].name, "/a b/\u{fffd}: x\\012y (deleted)");
        assert_eq!((mappings[0].inode, mappings[0].offset), (77, Bytes(0x1000)));
    }

    #[test]
    fn a_heap_that_keeps_growing_is_listed_once_or_given_up() {
        let text =
            String::from_iter((2..9).map(|end| format!("1000-{end}000 rw-p 0 0:0 0 [heap]\n")));
        assert_eq!(parse(text.as_bytes()).unwrap()[0].range.end, Address(0x8000));
        assert_eq!([5, 6].map(|most| parse_within(text.as_bytes(), most).is_ok()), [false, true]);
    }

    #[test]
    fn stacks_and_small_files_are_not_tunable() {
        let text = "\
00400000-00401000 rw-p 00003000 08:01 5 /bin/x
00401000-00c00000 rw-p 00000000 00:00 0 
01000000-02000000 rw-p 00000000 00:00 0 [heap]
7f0000100000-7f0000101000 ---p 00000000 00:00 0 
7f0000101000-7f0000901000 rw-p 00000000 00:00 0 
7f0003f00000-7f0004000000 ---p 00000000 00:00 0 
7f0004000000-7f0005000000 rw-p 00000000 00:00 0 
7f1000000000-7f1000400000 r--s 00000000 08:01 9 /var/data
7ff000000000-7ff001000000 rw-p 00000000 00:00 0 [stack]
";
        let found: Vec<_> =
            tunable(&parse(text.as_bytes()).unwrap(), HUGE, Mapping::is_stack_above)
                .into_iter()
                .map(|(r, o)| (r.start.0, o))
                .collect();
        let data = Origin::File { path: "/bin/x".into(), offset: Bytes(0x3000) };
        assert_eq!(
            found,
            [(0x401000, data), (0x1000000, Origin::Heap), (0x7f0004000000, Origin::Anonymous)]
        );
    }

    fn mounted(line: &str) -> Mapping {
        let mountinfo = "30 1 0:26 / /cache rw shared:4 - tmpfs none rw\n31 1 0:27 / /dev/shm rw - btrfs tmpfs rw\n";
        let mut mappings = parse(line.as_bytes()).unwrap();
        mark_tmpfs(&mut mappings, || mountinfo.into());
        mappings.remove(0)
    }

    #[test]
    fn tmpfs_is_told_by_its_file_system_and_not_by_its_path() {
        assert!(mounted("200000-800000 rw-s 00000000 00:1a 9 /cache/a").is_shared_memory());
        assert!(!mounted("200000-800000 rw-s 00000000 00:1b 9 /dev/shm/a").is_shared_memory());
        assert!(!mounted("200000-800000 rw-p 00000000 00:1a 9 /cache/a").is_shared_memory());
    }

    #[test]
    fn a_data_file_must_be_read_only_and_aligned() {
        let barred = |line: &str| mounted(line).as_data_file().map(|origin| origin.barred(HUGE));
        assert_eq!(barred("200000-c00000 r--s 00000000 08:01 9 /a"), Some(None));
        assert_eq!(barred("201000-c00000 r--p 00001000 08:01 9 /a"), Some(None));
        for (line, reason) in [
            ("201000-c00000 r--p 00000000 08:01 9 /a", SkipReason::MisalignedFile),
            ("200000-c00000 rw-s 00000000 08:01 9 /a", SkipReason::Writable),
            ("200000-c00000 rw-p 00000000 08:01 9 /a", SkipReason::Writable),
        ] {
            assert_eq!(barred(line), Some(Some(reason)), "{line}");
        }
        assert_eq!(barred("200000-c00000 r-xp 00000000 08:01 9 /a"), None);
        assert_eq!(barred("200000-c00000 r--s 00000000 00:1a 9 /cache/a"), None);
    }

    #[test]
    fn a_file_system_with_a_server_is_not_local() {
        let mountinfo = "1 0 8:1 / /a ro - ext4 /dev/sda1 rw\n2 0 8:2 / /b rw - fuseblk /dev/sda2 rw\n\
            3 0 0:3 / /c rw - nfs4 host:/ rw\n4 0 0:4 / /d\\040-\\040e ro - btrfs /dev/sda3 ro,ssd\n";
        let find = |device| Mount::find(mountinfo, device).map(|m| (m.is_local(), m.is_read_only));
        let found = [(8, 1), (8, 2), (0, 3), (0, 4)].map(|device| find(device).unwrap());
        assert_eq!(found, [(true, false), (false, false), (false, false), (true, true)]);
    }

    #[test]
    fn shared_memory_is_known_again_at_another_address() {
        let segment = |line: &str| mounted(line).segment().unwrap();
        let first = segment("200000-800000 rw-s 00000000 00:1a 9 /dev/shm/a");
        let second = segment("901000-f01000 r--s 00001000 00:1a 9 /dev/shm/a (deleted)");
        assert_eq!((first.id, second.base), (second.id, Address(0x900000)));
        assert_ne!(first.id, segment("200000-800000 rw-s 00000000 00:01 9 /SYSV0052e2c1").id);
    }

    #[test]
    fn a_segment_has_the_id_that_version_1_journals_hold() {
        let id = |line: &str| parse(line.as_bytes()).unwrap()[0].segment().unwrap().id;
        assert_eq!(
            id("200000-800000 rw-s 00000000 00:01 1025 /dev/zero (deleted)"),
            0xfed5_1956_0d3c_039c
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_name_leaves_the_next_mapping_whole(name in prop::collection::vec(11..=255u8, 0..60)) {
            let text = [b"1000-2000 r--p 00000000 08:01 5 /", &name[..], b"\nRss: 4 kB\n2000-3000 rw-p 0 0:0 0\nVmFlags: rd nh\n"].concat();
            let mappings = parse(&text[..]).unwrap();
            prop_assert_eq!(mappings.len(), 2);
            prop_assert_eq!((mappings[0].resident, mappings[1].advice), (Bytes::kib(4), Some(Advice::Small)));
        }
    }
}
