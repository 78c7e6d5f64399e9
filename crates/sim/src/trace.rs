//! An address trace: a header, and then each data access as eight little-endian bytes.

use pagefit_core::Address;
use std::io::{self, Read};

pub const HEADER: &[u8; 16] = b"pagefit-trace 1\n";
const CHUNK: u64 = 1 << 16;

#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("it does not begin with the line `pagefit-trace 1`")]
    Header,
    #[error("it ends in the middle of access {0}")]
    Truncated(u64),
}

/// Streams the trace through `visit`.
pub fn read_trace(mut reader: impl Read, mut visit: impl FnMut(Address)) -> Result<(), TraceError> {
    let (mut chunk, mut count) = (Vec::new(), 0);
    reader.by_ref().take(HEADER.len() as u64).read_to_end(&mut chunk)?;
    if chunk != HEADER {
        return Err(TraceError::Header);
    }
    while !chunk.is_empty() {
        chunk.clear();
        reader.by_ref().take(CHUNK).read_to_end(&mut chunk)?;
        let (words, rest) = chunk.as_chunks();
        words.iter().for_each(|&word| visit(Address(u64::from_le_bytes(word))));
        count += words.len() as u64;
        if !rest.is_empty() {
            return Err(TraceError::Truncated(count + 1));
        }
    }
    Ok(())
}
