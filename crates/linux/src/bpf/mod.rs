//! The `bpf` system call, and what pagefit does with it.

mod insertions;
mod policy;

pub use insertions::{Insertion, Insertions};
pub use policy::{Benefits, Entry, Key, attach};

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

/// # Safety
/// The words must be the command's attributes, and any pointers among them valid for it.
unsafe fn bpf<const N: usize>(command: i32, words: [u64; N]) -> io::Result<i64> {
    // SAFETY: the kernel takes the attributes that are left out to be zero.
    crate::check(unsafe { libc::syscall(libc::SYS_bpf, command, &words, size_of_val(&words)) })
}

/// # Safety
/// As for [`bpf`], and the command must return a new descriptor.
unsafe fn open<const N: usize>(command: i32, words: [u64; N]) -> io::Result<OwnedFd> {
    // SAFETY: the caller promises both.
    Ok(unsafe { OwnedFd::from_raw_fd(bpf(command, words)? as i32) })
}
