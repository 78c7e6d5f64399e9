//! Tells one build of a program from another.

use object::LittleEndian as LE;
use object::elf::{ELF_NOTE_GNU, FileHeader64, NT_GNU_BUILD_ID};
use object::read::elf::{FileHeader, ProgramHeader};

/// The GNU build ID, if it lies within these first bytes of a file. Linkers put it in the first page.
pub fn build_id(head: &[u8]) -> Option<&[u8]> {
    let segments = FileHeader64::<LE>::parse(head).ok()?.program_headers(LE, head).ok()?;
    let lists = segments.iter().filter_map(|segment| segment.notes(LE, head).ok()?);
    let mut notes = lists.flat_map(|list| list.map_while(Result::ok));
    notes.find(|n| n.name() == ELF_NOTE_GNU && n.n_type(LE) == NT_GNU_BUILD_ID).map(|n| n.desc())
}
