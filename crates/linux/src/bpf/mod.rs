//! The `bpf` system call, and what pagefit does with it.

mod file_faults;
mod policy;
mod prefetch;

pub use file_faults::{FileFault, FileFaults};
pub use policy::{Benefits, Entry, Key, attach};
pub use prefetch::Prefetcher;

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

const PROG_LOAD: i32 = 5;

/// Its code, destination, source, offset and value, as in the kernel's
/// Documentation/bpf/standardization/instruction-set.rst.
type Instruction = (u8, u8, u8, i16, i32);

/// # Safety
/// The words must be the command's attributes, and any pointers among them valid for it.
unsafe fn bpf(command: i32, words: &mut [u64]) -> io::Result<i64> {
    let size = size_of_val(words);
    // SAFETY: the kernel takes the attributes that are left out to be zero.
    crate::check(unsafe { libc::syscall(libc::SYS_bpf, command, words.as_mut_ptr(), size) })
}

/// # Safety
/// As for [`bpf`], and the command must return a new descriptor.
unsafe fn open<const N: usize>(command: i32, mut words: [u64; N]) -> io::Result<OwnedFd> {
    // SAFETY: the caller promises both.
    Ok(unsafe { OwnedFd::from_raw_fd(bpf(command, &mut words)? as i32) })
}

fn encode(&(code, to, from, offset, value): &Instruction) -> u64 {
    u64::from(code)
        | u64::from(to | from << 4) << 8
        | u64::from(offset as u16) << 16
        | u64::from(value as u32) << 32
}

fn load(kind: u32, flags: u32, program: &[Instruction]) -> io::Result<OwnedFd> {
    let (code, licence) = (Vec::from_iter(program.iter().map(encode)), c"Dual MIT/GPL");
    let (shape, flags) = (u64::from(kind) | (code.len() as u64) << 32, u64::from(flags) << 32);
    // SAFETY: the code has as many instructions as stated, and the licence is a C string.
    unsafe { open(PROG_LOAD, [shape, code.as_ptr() as u64, licence.as_ptr() as u64, 0, 0, flags]) }
}
