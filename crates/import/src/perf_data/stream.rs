//! Takes `perf.data` apart into records, front to back, whether it is a file or a pipe.
//!
//! The format is that of tools/perf/Documentation/perf.data-file-format.txt. The `linux-perf-data`
//! crate is not used: it ends quietly where a pipe is cut short, allocates whatever size a damaged
//! file states, and drops the data source of a sample.
//!
//! The format has no checksum. So a pipe that ends between two records goes unnoticed, and so does
//! damage that leaves a record well formed.

use super::error::PerfError;
use super::event::{Event, Fields};
use std::io::{self, BufRead, Read};
use zstd::stream::raw::{Decoder, Operation};

const PIPE_HEADER: u64 = 16;
/// The most that is read whole: the events before the data, and the build ids after it.
const MAX_SECTION: u64 = 32 << 20;

const HEADER_ATTR: u32 = 64;
const TRACING_DATA: u32 = 66;
pub const BUILD_ID: u32 = 67;
const AUXTRACE: u32 = 71;
const COMPRESSED: u32 = 81;
const COMPRESSED2: u32 = 83;
/// No kind of record is numbered near this, so a larger one is damage and not a newer perf.
const KINDS: u32 = 256;

const FEATURE_BUILD_ID: usize = 2;
const FEATURE_DIRECTORY: usize = 24;

#[derive(Clone, Copy)]
pub struct Record<'a> {
    /// Where it begins in the file, or where the compressed record that ends it does.
    pub offset: u64,
    pub kind: u32,
    pub misc: u16,
    pub body: &'a [u8],
}

pub trait Visitor {
    fn event(&mut self, event: Event, ids: Fields, offset: u64) -> Result<(), PerfError>;
    fn record(&mut self, record: Record) -> Result<(), PerfError>;
    /// Takes the hardware's output that follows an AUXTRACE record, which begins at `offset`.
    fn trace(
        &mut self,
        thread: u32,
        cpu: u32,
        offset: u64,
        bytes: &mut dyn BufRead,
    ) -> Result<(), PerfError>;
}

struct Source<R> {
    reader: R,
    offset: u64,
}

impl<R: BufRead> Source<R> {
    /// Lends the next `count` bytes, and passes over those that are not read.
    fn lend(
        &mut self,
        count: u64,
        read: impl FnOnce(&mut dyn BufRead) -> Result<(), PerfError>,
    ) -> Result<(), PerfError> {
        let mut part = self.reader.by_ref().take(count);
        read(&mut part)?;
        if part.limit() > 0 {
            io::copy(&mut part, &mut io::sink())?;
        }
        self.offset += count - part.limit();
        if part.limit() > 0 { Err(PerfError::CutShort(self.offset)) } else { Ok(()) }
    }

    fn append(&mut self, count: u64, out: &mut Vec<u8>) -> Result<(), PerfError> {
        self.lend(count, |part| {
            while let piece @ [_, ..] = part.fill_buf()? {
                let length = piece.len();
                out.extend_from_slice(piece);
                part.consume(length);
            }
            Ok(())
        })
    }

    fn skip_to(&mut self, offset: u64) -> Result<(), PerfError> {
        self.lend(offset.saturating_sub(self.offset), |_| Ok(()))
    }
}

/// A record's kind, flags and whole size.
fn header(bytes: &[u8; 8], offset: u64) -> Result<(u32, u16, usize), PerfError> {
    let word = u64::from_le_bytes(*bytes);
    match (word as u32, (word >> 32) as u16, (word >> 48) as usize) {
        whole @ (1..KINDS, _, 8..) => Ok(whole),
        _ => Err(PerfError::Damaged(offset, "no record begins here".into())),
    }
}

/// One zstd stream runs through all compressed records, and the records in it span them.
struct Unpacker {
    decoder: Decoder<'static>,
    scratch: Vec<u8>,
    pending: Vec<u8>,
}

impl Unpacker {
    fn feed(
        &mut self,
        mut input: &[u8],
        offset: u64,
        visitor: &mut impl Visitor,
    ) -> Result<(), PerfError> {
        loop {
            let status =
                self.decoder.run_on_buffers(input, &mut self.scratch).map_err(|error| {
                    PerfError::Damaged(offset, format!("it cannot be decompressed: {error}"))
                })?;
            input = &input[status.bytes_read..];
            self.pending.extend_from_slice(&self.scratch[..status.bytes_written]);
            let mut rest = &self.pending[..];
            while let Some(first) = rest.first_chunk() {
                let (kind, misc, size) = header(first, offset)?;
                let Some(record) = rest.split_off(..size) else { break };
                visitor.record(Record { offset, kind, misc, body: &record[8..] })?;
            }
            self.pending.drain(..self.pending.len() - rest.len());
            if input.is_empty() && status.bytes_written < self.scratch.len() {
                return Ok(());
            }
        }
    }
}

/// Reads records up to `end`, or to the end of a pipe.
fn records<R: BufRead>(
    source: &mut Source<R>,
    end: Option<u64>,
    visitor: &mut impl Visitor,
) -> Result<(), PerfError> {
    let (decoder, scratch) = (Decoder::new()?, vec![0; 128 << 10]);
    let (mut unpacker, mut bytes) =
        (Unpacker { decoder, scratch, pending: Vec::new() }, Vec::new());
    while match end {
        Some(end) => source.offset < end,
        None => !source.reader.fill_buf()?.is_empty(),
    } {
        let offset = source.offset;
        let short = || PerfError::too_short(offset);
        bytes.clear();
        source.append(8, &mut bytes)?;
        let (kind, misc, size) = header(bytes.first_chunk().ok_or_else(short)?, offset)?;
        source.append(size as u64 - 8, &mut bytes)?;
        let mut body = Fields(&bytes[8..]);
        match kind {
            HEADER_ATTR => {
                visitor.event(Event::parse(&mut body).ok_or_else(short)?, body, offset)?
            }
            TRACING_DATA => source.lend(body.u32().ok_or_else(short)?.into(), |_| Ok(()))?,
            AUXTRACE => {
                let (size, start) = (body.u64().ok_or_else(short)?, source.offset);
                let thread = body.bytes(20).and_then(|_| body.u32()).ok_or_else(short)?;
                let cpu = body.u32().ok_or_else(short)?;
                source.lend(size, |trace| visitor.trace(thread, cpu, start, trace))?;
            }
            COMPRESSED => unpacker.feed(body.0, offset, visitor)?,
            COMPRESSED2 => {
                let packed = body.u64().and_then(|size| body.bytes(size)).ok_or_else(short)?;
                unpacker.feed(packed, offset, visitor)?;
            }
            _ => visitor.record(Record { offset, kind, misc, body: body.0 })?,
        }
        if end.is_some_and(|end| source.offset > end) {
            return Err(PerfError::Damaged(
                offset,
                "a record runs past the end of the data".into(),
            ));
        }
    }
    if unpacker.pending.is_empty() { Ok(()) } else { Err(PerfError::CutShort(source.offset)) }
}

/// Reads the events of a file, from all that precedes its data.
fn events(head: &[u8], visitor: &mut impl Visitor) -> Result<(), PerfError> {
    let section = |fields: &mut Fields| {
        let (mut all, offset, size) = (Fields(head), fields.u64()?, fields.u64()?);
        Some((offset, all.bytes(offset).and_then(|_| all.bytes(size))?))
    };
    let mut fields = Fields(&head[16..]);
    let size = fields.u64().and_then(|size| usize::try_from(size).ok()).filter(|&size| size >= 80);
    let (size, (start, table)) =
        size.zip(section(&mut fields)).ok_or(PerfError::Unstreamable(16))?;
    for (entry, offset) in table.chunks(size).zip((start..).step_by(size)) {
        let ids = entry.get(size - 16..).and_then(|ids| section(&mut Fields(ids)));
        let found = Event::parse(&mut Fields(entry)).zip(ids);
        let (event, (_, ids)) = found.ok_or_else(|| PerfError::too_short(offset))?;
        visitor.event(event, Fields(ids), offset)?;
    }
    Ok(())
}

/// Reads the sections after the data. Only the build ids matter, but all must be there.
fn features<R: BufRead>(
    source: &mut Source<R>,
    present: &[usize],
    visitor: &mut impl Visitor,
) -> Result<(), PerfError> {
    let (mut table, mut end) = (Vec::new(), 0);
    source.append(16 * present.len() as u64, &mut table)?;
    let mut table = Fields(&table);
    for &feature in present {
        let (offset, size) = table.u64().zip(table.u64()).unwrap_or_default();
        end = end.max(offset.saturating_add(size));
        if feature == FEATURE_BUILD_ID && size <= MAX_SECTION && offset >= source.offset {
            let mut section = Vec::new();
            source.skip_to(offset)?;
            source.append(size, &mut section)?;
            let mut rest = &section[..];
            while let Some(&[.., low, high]) = rest.first_chunk::<8>()
                && let Some(entry) =
                    rest.split_off(..usize::from(u16::from_le_bytes([low, high])).max(8))
            {
                visitor.record(Record { offset, kind: BUILD_ID, misc: 0, body: &entry[8..] })?;
            }
        }
    }
    source.skip_to(end)
}

pub fn read(reader: impl BufRead, visitor: &mut impl Visitor) -> Result<(), PerfError> {
    let (mut source, mut head) = (Source { reader, offset: 0 }, Vec::new());
    source.append(PIPE_HEADER, &mut head)?;
    let word = |head: &[u8], at: usize| Fields(&head[at..]).u64().unwrap_or(0);
    match (head.starts_with(b"PERFILE2"), word(&head, 8)) {
        (false, _) => return Err(PerfError::Foreign),
        (_, PIPE_HEADER) => return records(&mut source, None, visitor),
        (_, size @ 104..=4096) => source.append(size - PIPE_HEADER, &mut head)?,
        _ => return Err(PerfError::Damaged(8, "its header has no known size".into())),
    }
    let (start, size) = (word(&head, 40), word(&head, 48));
    let present: Vec<usize> =
        (0..256).filter(|bit| head[72 + bit / 8] >> (bit % 8) & 1 == 1).collect();
    if size == 0 {
        return Err(PerfError::Unfinished);
    } else if present.contains(&FEATURE_DIRECTORY) || !(source.offset..MAX_SECTION).contains(&start)
    {
        return Err(PerfError::Unstreamable(40));
    }
    source.append(start - source.offset, &mut head)?;
    events(&head, visitor)?;
    records(&mut source, Some(start.saturating_add(size)), visitor)?;
    features(&mut source, &present, visitor)
}
