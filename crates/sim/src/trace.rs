//! Address traces: pagefit's own or Valgrind's lackey's, plain or compressed with zstd.

use pagefit_types::Address;
use pagefit_types::text;
use std::io::{self, BufWriter, Read, Write};

pub const HEADER: &[u8; 16] = b"pagefit-trace 1\n";
const ZSTD: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
const CHUNK: u64 = 1 << 16;
const ADDRESS: u64 = (1 << 48) - 1;
const DETAIL: u64 = (1 << 14) - 1;
const END: u64 = 3 << 62;

#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    #[error("after event {0}: {1}")]
    Io(u64, io::Error),
    #[error(
        "it is neither a pagefit trace nor the output of valgrind --tool=lackey --trace-mem=yes: {0}"
    )]
    Format(String),
    #[error("it is cut short after event {0}")]
    Truncated(u64),
    #[error("its end mark, after event {0}, counts {1} events")]
    Miscounted(u64, u64),
    #[error("it goes on past its end mark, after event {0}")]
    Overlong(u64),
    #[error(transparent)]
    Text(#[from] text::Error),
    #[error("line {0} is from a second process")]
    Forked(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Load,
    Store,
    /// The start of a block of instructions.
    Fetch,
}

/// A word of a trace: two bits of kind, 14 of detail and 48 of address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event(pub u64);

impl Event {
    pub fn new(kind: Kind, address: u64, detail: u64) -> Self {
        Self((kind as u64) << 62 | (detail & DETAIL) << 48 | address & ADDRESS)
    }

    /// The word that follows a trace's last event.
    pub fn end_mark(events: u64) -> u64 {
        END | events
    }

    #[inline]
    pub fn kind(self) -> Kind {
        match self.0 >> 62 {
            0 => Kind::Load,
            1 => Kind::Store,
            _ => Kind::Fetch,
        }
    }

    #[inline]
    pub fn address(self) -> Address {
        Address(self.0 & ADDRESS)
    }

    /// A block's number of instructions, or how many bytes into its block an access's one is.
    #[inline]
    pub fn detail(self) -> u64 {
        self.0 >> 48 & DETAIL
    }
}

fn failed(error: io::Error, events: u64) -> TraceError {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => TraceError::Truncated(events),
        _ => TraceError::Io(events, error),
    }
}

fn read_words(mut reader: impl Read, mut visit: impl FnMut(&[Event])) -> Result<(), TraceError> {
    let (mut chunk, mut batch, mut events) = (Vec::new(), Vec::new(), 0);
    loop {
        chunk.clear();
        let read = reader.by_ref().take(CHUNK).read_to_end(&mut chunk);
        batch.clear();
        batch.extend(chunk.as_chunks().0.iter().map(|&word| Event(u64::from_le_bytes(word))));
        // Only an end mark has both top bits set. The first test needs no branch for each word.
        let ends = batch.iter().fold(0, |any, event| any | event.0 & event.0 << 1) >> 63 != 0;
        let mark = ends.then(|| batch.iter().position(|event| event.0 >= END)).flatten();
        let count = mark.unwrap_or(batch.len());
        visit(&batch[..count]);
        events += count as u64;
        let read = read.map_err(|error| failed(error, events))?;
        if let Some(index) = mark {
            let more = reader.read(&mut [0]).map_err(|error| failed(error, events))?;
            return match (batch[index].0 - END, read + more - 8 * (index + 1)) {
                (counted, _) if counted != events => Err(TraceError::Miscounted(events, counted)),
                (_, 0) => Ok(()),
                _ => Err(TraceError::Overlong(events)),
            };
        } else if read as u64 != CHUNK {
            return Err(TraceError::Truncated(events));
        }
    }
}

fn parse_lackey(line: &[u8]) -> Option<Event> {
    let (letter, rest) = line.split_first()?;
    let (address, size) = str::from_utf8(rest).ok()?.trim_ascii_start().split_once(',')?;
    let (address, _) = (u64::from_str_radix(address, 16).ok()?, size.parse::<u32>().ok()?);
    match letter.to_ascii_uppercase() {
        b'I' => Some(Event::new(Kind::Fetch, address, 1)),
        b'L' | b'M' => Some(Event::new(Kind::Load, address, 0)),
        b'S' => Some(Event::new(Kind::Store, address, 0)),
        _ => None,
    }
}

fn pid_of(line: &[u8]) -> Option<u32> {
    str::from_utf8(line).ok()?.strip_prefix("==")?.split_once("==")?.0.parse().ok()
}

/// Valgrind's own lines begin and end its output, so a trace with only the first is cut short.
fn read_lackey(reader: impl Read, mut visit: impl FnMut(Event)) -> Result<(), TraceError> {
    let (mut events, mut process) = (0, None);
    let (mut has_banner, mut closed, mut has_title) = (false, false, false);
    let read = text::for_each_line(reader, |line| {
        if let Some(event) = parse_lackey(line.text) {
            (events, closed) = (events + 1, false);
            visit(event);
        } else if line.text.starts_with(b"==") || line.text.starts_with(b"--") {
            if pid_of(line.text).is_some_and(|pid| *process.get_or_insert(pid) != pid) {
                return Err(TraceError::Forked(line.number));
            }
            (has_banner, closed) = (has_banner || events == 0, true);
        } else if events == 0 && !has_title && text::may_be_title(line.text) {
            has_title = true;
        } else if events > 0 && !line.is_ended {
            return Err(TraceError::Truncated(events));
        } else {
            let cause = format!("{} is not like ` L 04001000,8`", text::quote(line.text));
            return Err(line.error(cause).into());
        }
        Ok(())
    });
    match read {
        Err(TraceError::Text(text::Error::Read(error))) => Err(failed(error, events)),
        Err(TraceError::Text(error)) if events == 0 => Err(TraceError::Format(error.to_string())),
        Ok(()) if events == 0 => Err(TraceError::Format("it has no events".into())),
        Ok(()) if has_banner && !closed => Err(TraceError::Truncated(events)),
        read => read,
    }
}

fn head_of(reader: &mut impl Read) -> Result<Vec<u8>, TraceError> {
    let mut head = Vec::new();
    reader.take(HEADER.len() as u64).read_to_end(&mut head).map_err(|error| failed(error, 0))?;
    Ok(head)
}

/// Streams the trace through `visit`. Its format is told from its content.
pub fn read_trace(reader: impl Read, mut visit: impl FnMut(Event)) -> Result<(), TraceError> {
    read_batches(reader, |events| events.iter().copied().for_each(&mut visit))
}

/// As [`read_trace`], with as many events at a time as are at hand.
pub fn read_batches(reader: impl Read, mut visit: impl FnMut(&[Event])) -> Result<(), TraceError> {
    let mut reader: Box<dyn Read> = Box::new(reader);
    let mut head = head_of(&mut reader)?;
    if head.starts_with(&ZSTD) {
        let decoder = zstd::Decoder::new(io::Cursor::new(head).chain(reader));
        reader = Box::new(decoder.map_err(|error| failed(error, 0))?);
        head = head_of(&mut reader)?;
    }
    if head == HEADER {
        read_words(reader, visit)
    } else {
        read_lackey(head.as_slice().chain(reader), |event| visit(&[event]))
    }
}

/// As [`read_trace`], and writes it to `out` in pagefit's own format, compressed.
pub fn convert(
    reader: impl Read,
    out: impl Write,
    mut visit: impl FnMut(Event),
) -> Result<(), TraceError> {
    let mut out = BufWriter::new(zstd::Encoder::new(out, 1).map_err(|e| TraceError::Io(0, e))?);
    let (mut written, mut events) = (out.write_all(HEADER), 0);
    read_trace(reader, |event| {
        if written.is_ok() {
            (written, events) = (out.write_all(&event.0.to_le_bytes()), events + 1);
            visit(event);
        }
    })?;
    let end = |()| {
        out.write_all(&Event::end_mark(events).to_le_bytes())?;
        out.into_inner()?.finish().map(drop)
    };
    written.and_then(end).map_err(|error| TraceError::Io(events, error))
}
