//! An aligned, padded copy. Only offsets in the file move: every address, and so every symbol,
//! relocation and piece of debug information, stays as it is.
//!
//! Stripping the copy removes its padding, so a file is stripped first. Padding over data seldom
//! works on a file that lld linked.

use crate::Text;
use crate::headers::{Elf, ElfError, addresses, distance, malformed, offsets, size_in_file};
use object::elf::{self, ProgramHeader64};
use object::{LittleEndian as LE, U64, bytes_of, bytes_of_mut, bytes_of_slice};
use pagefit_types::{Address, Bytes, PageSizes};
use std::io::{self, Read, Write};

/// What may fill the huge pages at the ends of the code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Padding {
    /// Instructions that trap, at addresses that no segment has.
    Gaps,
    /// Those, and the read-only segments beside the code, which become executable.
    ReadOnlyData,
}

enum Change {
    /// This many bytes of traps.
    Insert(u64),
    Overwrite(Vec<u8>),
}

/// The changes that make the copy.
pub struct Aligned {
    /// By offset in the original.
    changes: Vec<(u64, Change)>,
    trap: u8,
    length: u64,
    pub text: Text,
    /// By how much the file grows.
    pub added: Bytes,
    pub data_made_executable: Bytes,
}

fn add(field: &mut U64<LE>, amount: u64) {
    field.set(LE, field.get(LE).wrapping_add(amount));
}

/// Makes a segment begin earlier and end later, in the file and in memory.
fn widen(segment: &mut ProgramHeader64<LE>, head: u64, tail: u64) {
    for start in [&mut segment.p_offset, &mut segment.p_vaddr, &mut segment.p_paddr] {
        add(start, head.wrapping_neg());
    }
    add(&mut segment.p_filesz, head + tail);
    add(&mut segment.p_memsz, head + tail);
}

impl Elf {
    /// Data is made executable only on a side where that makes more code eligible.
    pub fn aligned(&self, pages: PageSizes, padding: Padding) -> Result<Aligned, ElfError> {
        let mut best = self.aligned_with([false, false], pages);
        if padding == Padding::ReadOnlyData {
            let eligible =
                |copy: &Result<Aligned, _>| copy.as_ref().ok().map(|c| c.text.eligible());
            for sides in [[true, false], [false, true], [true, true]] {
                let other = self.aligned_with(sides, pages);
                if eligible(&other) > eligible(&best) {
                    best = other;
                }
            }
        }
        best
    }

    /// The numbers of the mapped segments before and after the code.
    fn neighbours(&self) -> [Option<usize>; 2] {
        let numbers = || self.loads().map(|(number, _)| number);
        [numbers().filter(|&n| n < self.code).last(), numbers().find(|&n| n > self.code)]
    }

    /// Merges a segment into the code's if it is read-only and in step. Returns its size.
    fn absorb(&mut self, number: usize) -> u64 {
        let (data, code) = (self.segments[number], &mut self.segments[self.code]);
        if data.p_flags.get(LE) != elf::PF_R
            || code.p_flags.get(LE) != elf::PF_R | elf::PF_X
            || distance(&data) != distance(code)
            || [&data, code].iter().any(|s| s.p_filesz.get(LE) != s.p_memsz.get(LE))
        {
            return 0;
        }
        let (theirs, own) = (addresses(&data), addresses(code));
        widen(code, own.start.saturating_sub(theirs.start), theirs.end.saturating_sub(own.end));
        // GNU strip refuses an unused header that still has a size.
        bytes_of_mut(&mut self.segments[number]).fill(0);
        data.p_memsz.get(LE)
    }

    /// The unused addresses between each end of the code and the edge of its huge page. A side
    /// that another segment shares gets none.
    fn gaps(&self, pages: PageSizes) -> (u64, u64) {
        let (segment, code) = (&self.segments[self.code], self.code_range());
        let wide = code.outer(pages.huge);
        let [before, after] = self.neighbours().map(|n| n.map(|n| addresses(&self.segments[n])));
        let head = before.is_some_and(|before| Address(before.end) <= wide.start);
        let tail = after.is_none_or(|after| Address(after.start) >= wide.end)
            && segment.p_filesz.get(LE) == segment.p_memsz.get(LE);
        let room = |free: bool, size: Bytes| if free { size.0 } else { 0 };
        (room(head, code.start.since(wide.start)), room(tail, wide.end.since(code.end)))
    }

    /// Where each thing that the headers describe lies in the file.
    fn parts(&self) -> impl Iterator<Item = std::ops::Range<u64>> {
        let at = |offset: U64<LE>, size: u64| offset.get(LE)..offset.get(LE) + size;
        let tables = [
            0..size_of_val(&self.header) as u64,
            at(self.header.e_phoff, size_of_val(&self.segments[..]) as u64),
            at(self.header.e_shoff, size_of_val(&self.sections[..]) as u64),
        ];
        let sections = self.sections.iter().map(move |s| at(s.sh_offset, size_in_file(s)));
        self.segments.iter().map(offsets).chain(sections).chain(tables).filter(|r| !r.is_empty())
    }

    /// Whether bytes may be put in at `offset`.
    fn check_cut(&self, offset: u64) -> Result<(), ElfError> {
        if offset == 0 {
            Err(ElfError::Fixed("its code shares a segment with its first bytes"))
        } else if self.header.e_phoff.get(LE) >= offset {
            // Programs and older kernels add that offset to the address of the first byte.
            Err(ElfError::Fixed("its program headers would have to move"))
        } else if self.parts().any(|part| part.start < offset && offset < part.end) {
            Err(ElfError::Fixed("its code overlaps another part of the file"))
        } else if self.parts().all(|part| part.end < self.length) {
            Err(ElfError::Fixed("data is appended to it, which may hold offsets that would move"))
        } else {
            Ok(())
        }
    }

    /// Moves whatever lies at `offset` or later.
    fn insert(&mut self, offset: u64, size: u64) {
        let segments = self.segments.iter_mut().map(|segment| &mut segment.p_offset);
        let sections = self.sections.iter_mut().map(|section| &mut section.sh_offset);
        let tables = [&mut self.header.e_phoff, &mut self.header.e_shoff];
        for field in segments.chain(sections).chain(tables).filter(|f| f.get(LE) >= offset) {
            add(field, size);
        }
    }

    fn aligned_with(&self, sides: [bool; 2], pages: PageSizes) -> Result<Aligned, ElfError> {
        let (mut copy, huge) = (self.clone(), pages.huge.0);
        if !self.base(pages).is_multiple_of(huge) {
            return Err(ElfError::Fixed("its first segment has an unaligned address"));
        }
        let absorbed = self.neighbours().into_iter().zip(sides).filter(|&(_, wanted)| wanted);
        let data = absorbed.filter_map(|(number, _)| Some(copy.absorb(number?))).sum();

        // Padding is a gain and no need, so it is left out where the file cannot be cut.
        let (code, (head, tail)) = (offsets(&copy.segments[copy.code]), copy.gaps(pages));
        let head = if copy.check_cut(code.start).is_ok() { head } else { 0 };
        let tail = if copy.check_cut(code.end).is_ok() { tail } else { 0 };
        let step = copy.segments[copy.code].p_align.get(LE).max(huge);
        let before = head + distance(&copy.segments[copy.code]).wrapping_sub(head) % step;
        // What follows the code keeps its own alignment.
        let later = copy.segments.iter().filter(|segment| offsets(segment).start >= code.end);
        let kept = later.map(|segment| segment.p_align.get(LE)).fold(pages.base.0, u64::max);
        let after = (before + tail).next_multiple_of(kept) - before;

        let mut changes = Vec::new();
        for (offset, size) in [(code.end, after), (code.start, before)] {
            if size > 0 {
                self.check_cut(offset)?;
                copy.insert(offset, size);
                changes.push((offset, Change::Insert(size)));
            }
        }
        widen(&mut copy.segments[copy.code], head, tail);
        copy.segments[copy.code].p_align.set(LE, step);
        changes.extend(self.rewritten_tables(&copy)?);
        changes.sort_by_key(|&(offset, _)| offset);
        Ok(Aligned {
            changes,
            // int3 on x86-64. On arm64 and RISC-V, zeros are an undefined instruction.
            trap: if self.header.e_machine.get(LE) == elf::EM_X86_64 { 0xcc } else { 0 },
            length: self.length,
            text: copy.text_of(self.code_range(), pages),
            added: Bytes(before + after),
            data_made_executable: Bytes(data),
        })
    }

    fn rewritten_tables(&self, copy: &Self) -> Result<Vec<(u64, Change)>, ElfError> {
        let mut tables = vec![
            (0, bytes_of(&copy.header)),
            (self.header.e_phoff.get(LE), bytes_of_slice(&copy.segments)),
            (self.header.e_shoff.get(LE), bytes_of_slice(&copy.sections)),
        ];
        tables.retain(|(_, bytes)| !bytes.is_empty());
        tables.sort_by_key(|&(offset, _)| offset);
        if tables.windows(2).any(|pair| pair[0].0 + pair[0].1.len() as u64 > pair[1].0) {
            return Err(malformed("its tables of headers overlap"));
        }
        Ok(tables.into_iter().map(|(at, bytes)| (at, Change::Overwrite(bytes.to_vec()))).collect())
    }
}

fn pass(from: impl Read, size: u64, to: &mut dyn Write) -> io::Result<()> {
    match io::copy(&mut from.take(size), to)? == size {
        true => Ok(()),
        false => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

impl Aligned {
    /// Streams the copy, from the original's first byte on.
    pub fn write(&self, mut original: impl Read, out: &mut dyn Write) -> io::Result<()> {
        let mut done = 0;
        for (offset, change) in &self.changes {
            pass(&mut original, offset - done, out)?;
            done = *offset;
            match change {
                Change::Insert(size) => pass(io::repeat(self.trap), *size, out)?,
                Change::Overwrite(bytes) => {
                    pass(&mut original, bytes.len() as u64, &mut io::sink())?;
                    out.write_all(bytes)?;
                    done += bytes.len() as u64;
                }
            }
        }
        pass(original, self.length - done, out)
    }
}
