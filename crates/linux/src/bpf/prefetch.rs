//! Starts many reads in one call, through the pagefit kernel's `bpf_prefetch_file`.

use super::{Instruction, bpf, load};
use pagefit_types::Bytes;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

const KFUNC: &str = "/sys/kernel/mm/prefetch_kfunc";
const PROG_TEST_RUN: i32 = 10;
const SYSCALL: u32 = 31;
const SLEEPABLE: u32 = 1 << 4;
/// Whoever detaches a sleepable program waits for such a call to end, so it is kept short.
const EXTENTS: usize = 256;

type Batch = [[u64; 2]; EXTENTS];

pub struct Prefetcher<'a> {
    program: OwnedFd,
    /// The program has its number.
    _file: BorrowedFd<'a>,
}

impl<'a> Prefetcher<'a> {
    /// It needs the pagefit kernel, and CAP_BPF.
    pub fn of(file: &'a File) -> io::Result<Self> {
        let id = std::fs::read_to_string(KFUNC)?.trim().parse().map_err(io::Error::other)?;
        let (set, call, exit, of_kernel) = (0xb7, 0x85, 0x95, 2);
        // The first argument is the program's own: a batch.
        let code: [Instruction; 4] = [
            (set, 2, 0, 0, size_of::<Batch>() as i32),
            (set, 3, 0, 0, file.as_raw_fd()),
            (call, 0, of_kernel, 0, id),
            (exit, 0, 0, 0, 0),
        ];
        Ok(Self { program: load(SYSCALL, SLEEPABLE, &code)?, _file: file.as_fd() })
    }

    /// Takes offsets and lengths, and waits only for room in the device's queue.
    pub fn request(&self, extents: impl Iterator<Item = (Bytes, Bytes)>) -> io::Result<()> {
        let mut extents = extents.peekable();
        while extents.peek().is_some() {
            let mut batch: Batch = [[0; 2]; EXTENTS];
            for (slot, (offset, length)) in batch.iter_mut().zip(&mut extents) {
                *slot = [offset.0, length.0];
            }
            let (program, size) = (self.program.as_raw_fd() as u64, size_of::<Batch>() as u64);
            let mut words = [program, 0, 0, 0, 0, size, &raw mut batch as u64];
            // SAFETY: the only pointer is to the batch, whose size is given.
            unsafe { bpf(PROG_TEST_RUN, &mut words) }?;
            if let error @ ..0 = (words[0] >> 32) as i32 {
                return Err(io::Error::from_raw_os_error(-error));
            }
        }
        Ok(())
    }
}
