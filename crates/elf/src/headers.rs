//! Reads an ELF file's headers, and checks all that the rest of the crate relies on.

use object::elf::{self, FileHeader64, ProgramHeader64, SectionHeader64};
use object::read::elf::FileHeader;
use object::{LittleEndian as LE, ReadCache, ReadRef};
use std::io::{Read, Seek};
use std::ops::Range;

/// No address space is larger. Sums of a few such numbers cannot overflow.
const MAX_ADDRESS: u64 = 1 << 57;
const MAX_ALIGNMENT: u64 = 1 << 30;
const MAX_HEADERS: usize = 1 << 16;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ElfError {
    #[error("it is not an ELF file")]
    NotElf,
    #[error("it is not 64-bit and little-endian")]
    Foreign,
    #[error("it is neither an executable nor a shared library")]
    NotLoadable,
    #[error("it has no code")]
    NoCode,
    #[error("it is malformed: {0}")]
    Malformed(String),
    #[error("only the linker can align it: {0}")]
    Fixed(&'static str),
}

pub(crate) fn malformed(why: impl ToString) -> ElfError {
    ElfError::Malformed(why.to_string())
}

#[derive(Clone)]
pub struct Elf {
    pub(crate) header: FileHeader64<LE>,
    pub(crate) segments: Vec<ProgramHeader64<LE>>,
    pub(crate) sections: Vec<SectionHeader64<LE>>,
    pub(crate) length: u64,
    /// The number of the largest executable segment.
    pub(crate) code: usize,
}

pub(crate) fn addresses(segment: &ProgramHeader64<LE>) -> Range<u64> {
    segment.p_vaddr.get(LE)..segment.p_vaddr.get(LE) + segment.p_memsz.get(LE)
}

pub(crate) fn offsets(segment: &ProgramHeader64<LE>) -> Range<u64> {
    segment.p_offset.get(LE)..segment.p_offset.get(LE) + segment.p_filesz.get(LE)
}

/// From a byte's offset to its address.
pub(crate) fn distance(segment: &ProgramHeader64<LE>) -> u64 {
    segment.p_vaddr.get(LE).wrapping_sub(segment.p_offset.get(LE))
}

pub(crate) fn size_in_file(section: &SectionHeader64<LE>) -> u64 {
    let empty = [elf::SHT_NULL, elf::SHT_NOBITS].contains(&section.sh_type.get(LE));
    if empty { 0 } else { section.sh_size.get(LE) }
}

fn fits(start: u64, size: u64, limit: u64) -> bool {
    start.checked_add(size).is_some_and(|end| end <= limit)
}

impl Elf {
    /// It reads the headers alone.
    pub fn read(file: impl Read + Seek) -> Result<Self, ElfError> {
        let data = &ReadCache::new(file);
        match data.read_bytes_at(0, 6) {
            Ok(b"\x7fELF\x02\x01") => {}
            Ok([0x7f, b'E', b'L', b'F', ..]) => return Err(ElfError::Foreign),
            _ => return Err(ElfError::NotElf),
        }
        let header = *FileHeader64::<LE>::parse(data).map_err(malformed)?;
        if ![elf::ET_EXEC, elf::ET_DYN].contains(&header.e_type.get(LE)) {
            return Err(ElfError::NotLoadable);
        }
        let counts = [header.phnum(LE, data), header.shnum(LE, data)];
        if counts.into_iter().flatten().any(|count| count as usize > MAX_HEADERS) {
            return Err(malformed(format!("it has over {MAX_HEADERS} segments or sections")));
        }
        let mut elf = Self {
            header,
            segments: header.program_headers(LE, data).map_err(malformed)?.to_vec(),
            sections: header.section_headers(LE, data).map_err(malformed)?.to_vec(),
            length: data.len().map_err(|()| malformed("its length cannot be told"))?,
            code: 0,
        };
        elf.check()?;
        let executable = elf.loads().filter(|(_, load)| load.p_flags.get(LE).contains(elf::PF_X));
        let largest = executable.max_by_key(|(_, load)| load.p_filesz.get(LE));
        elf.code = largest.filter(|(_, load)| !offsets(load).is_empty()).ok_or(ElfError::NoCode)?.0;
        Ok(elf)
    }

    /// The segments that are mapped, with their numbers, by address.
    pub(crate) fn loads(&self) -> impl Iterator<Item = (usize, &ProgramHeader64<LE>)> {
        self.segments.iter().enumerate().filter(|(_, s)| s.p_type.get(LE) == elf::PT_LOAD)
    }

    /// Whether the loader chooses its address.
    pub(crate) fn is_relocatable(&self) -> bool {
        self.header.e_type.get(LE) == elf::ET_DYN
    }

    fn check(&self) -> Result<(), ElfError> {
        for (number, segment) in self.segments.iter().enumerate() {
            let (size, alignment) = (segment.p_filesz.get(LE), segment.p_align.get(LE));
            let limit = if size == 0 { MAX_ADDRESS } else { self.length };
            let fault = if !fits(segment.p_offset.get(LE), size, limit) {
                "reaches past the end of the file"
            } else if !fits(segment.p_vaddr.get(LE), segment.p_memsz.get(LE), MAX_ADDRESS) {
                "lies outside the address space"
            } else if alignment > MAX_ALIGNMENT || alignment & alignment.saturating_sub(1) != 0 {
                "has an alignment that is no power of two up to 1 GiB"
            } else {
                continue;
            };
            return Err(malformed(format!("segment {number} {fault}")));
        }
        let mut end = 0;
        for (number, load) in self.loads() {
            let fault = if load.p_filesz.get(LE) > load.p_memsz.get(LE) {
                "is larger in the file than in memory"
            } else if !distance(load).is_multiple_of(load.p_align.get(LE).max(4096)) {
                "has an address and an offset that disagree in their alignment"
            } else if addresses(load).start < std::mem::replace(&mut end, addresses(load).end) {
                "begins before the end of the one before"
            } else {
                continue;
            };
            return Err(malformed(format!("segment {number} {fault}")));
        }
        for (number, section) in self.sections.iter().enumerate() {
            let size = size_in_file(section);
            let limit = if size == 0 { MAX_ADDRESS } else { self.length };
            if !fits(section.sh_offset.get(LE), size, limit) {
                return Err(malformed(format!(
                    "section {number} reaches past the end of the file"
                )));
            }
        }
        Ok(())
    }
}
