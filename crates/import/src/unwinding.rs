//! Finds a frame's caller, by the unwind tables of its file.

use crate::symbols::Segments;
use addr2line::gimli::{BaseAddresses, CieOrFde, EhFrame, NativeEndian, UnwindSection};
use framehop::{CacheNative, ExplicitModuleSectionInfo, FrameAddress, MayAllocateDuringUnwind};
use framehop::{Module, UnwindRegsNative, Unwinder as _, UnwinderNative};
use object::{Object, ObjectSection, ReadCache};
use pagefit_linux::first_touches::Fault;
use pagefit_types::{Address, Bytes, Range};
use std::fs::File;

pub struct Registers(UnwindRegsNative);

impl Registers {
    #[cfg(target_arch = "x86_64")]
    pub fn of(fault: &Fault) -> Self {
        Self(UnwindRegsNative::new(fault.ip, fault.stack_pointer, fault.frame_pointer))
    }

    /// Return addresses may be signed in their upper 16 bits.
    #[cfg(target_arch = "aarch64")]
    pub fn of(fault: &Fault) -> Self {
        let mask = framehop::aarch64::PtrAuthMask(u64::MAX >> 16);
        Self(UnwindRegsNative::new_with_ptr_auth_mask(
            mask,
            fault.link,
            fault.stack_pointer,
            fault.frame_pointer,
        ))
    }
}

/// The tables of one file, at the addresses that it was linked for. So every process can share them.
pub struct Binary {
    segments: Segments,
    /// The code that the tables cover, in order. Elsewhere the unwinder would guess.
    covered: Vec<Range>,
    tables: UnwinderNative<Vec<u8>, MayAllocateDuringUnwind>,
}

fn covered(eh_frame: &[u8], address: u64) -> Option<Vec<Range>> {
    let (section, bases) =
        (EhFrame::new(eh_frame, NativeEndian), BaseAddresses::default().set_eh_frame(address));
    let (mut entries, mut ranges) = (section.entries(&bases), Vec::new());
    while let Some(entry) = entries.next().ok()? {
        if let CieOrFde::Fde(partial) = entry {
            let function = partial.parse(EhFrame::cie_from_offset).ok()?;
            ranges.push(Range::at(Address(function.initial_address()), Bytes(function.len())));
        }
    }
    Some(Range::merge(ranges))
}

impl Binary {
    /// None if it has no tables. Go needs none, since it always keeps frame pointers.
    pub fn read(file: &File) -> Option<Self> {
        let cache = ReadCache::new(file);
        let elf = object::File::parse(&cache).ok()?;
        let is_go = elf.section_by_name(".gopclntab").is_some();
        let section = |name| {
            let found = elf.section_by_name(name).filter(|_| !is_go)?;
            Some((
                found.address()..found.address().checked_add(found.size())?,
                found.data().ok()?.to_vec(),
            ))
        };
        let ((eh_frame_svma, eh_frame), (eh_frame_hdr_svma, eh_frame_hdr)) =
            (section(".eh_frame").unzip(), section(".eh_frame_hdr").unzip());
        let covered = match is_go {
            true => vec![Range::new(Address(0), Address(u64::MAX))],
            false => covered(eh_frame.as_ref()?, eh_frame_svma.as_ref()?.start)?,
        };
        let sections = ExplicitModuleSectionInfo {
            eh_frame_svma,
            eh_frame,
            eh_frame_hdr_svma,
            eh_frame_hdr,
            ..Default::default()
        };
        let mut tables = UnwinderNative::new();
        tables.add_module(Module::new(String::new(), 0..u32::MAX.into(), 0, sections));
        Some(Self { segments: Segments::of(&elf), covered, tables })
    }
}

#[derive(Default)]
pub struct Unwinder(CacheNative<MayAllocateDuringUnwind>);

impl Unwinder {
    /// Returns the address to which the code at `offset` returns, and makes the registers its caller's.
    pub fn step(
        &mut self,
        binary: &Binary,
        offset: u64,
        is_innermost: bool,
        registers: &mut Registers,
        fault: &Fault,
    ) -> Option<u64> {
        let at = binary.segments.address_of(offset)?;
        Range::at(Address(at), Bytes(1)).overlapping(&binary.covered, |range| *range).first()?;
        let frame = match is_innermost {
            true => FrameAddress::from_instruction_pointer(at),
            false => FrameAddress::from_return_address(at.checked_add(1)?)?,
        };
        let mut read = |address: u64| {
            let rest = fault.stack.get(address.wrapping_sub(fault.stack_pointer) as usize..);
            rest.and_then(<[u8]>::first_chunk).map(|&word| u64::from_ne_bytes(word)).ok_or(())
        };
        binary.tables.unwind_frame(frame, &mut registers.0, &mut self.0, &mut read).ok()?
    }
}
