//! Finds what keeps an ELF file's code off huge pages, and makes a copy without it.
//!
//! A kernel can map a part of a file with a huge page only if its address and its offset in the
//! file are both aligned, and all of it lies in one mapping.
#![forbid(unsafe_code)]

mod copy;
mod headers;
mod identity;
mod text;

pub use copy::{Aligned, Padding};
pub use headers::{Elf, ElfError};
pub use identity::build_id;
pub use text::{Obstacle, Text};
