//! Turns the bytes of every text input into lines, a string or TOML.
//!
//! Text is UTF-8, unless a byte order mark says that it is UTF-16.

use crate::Bytes;
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::DeserializeOwned;
use std::io::{self, BufRead, BufReader, Read};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

const MAX_LINE: Bytes = Bytes::kib(64);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Read(#[from] io::Error),
    #[error("it is over {0}")]
    TooLarge(Bytes),
    #[error("line {line}: {cause}")]
    Line { line: u64, cause: String },
}

/// The last part of a path, which stays the same when a program is installed elsewhere.
pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The text as UTF-8, without its byte order mark. Invalid UTF-8 is passed on as it is.
pub fn decode(reader: impl Read) -> impl BufRead {
    let decoder = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(reader);
    BufReader::with_capacity(MAX_LINE.0 as usize, decoder)
}

/// The number of the line that holds the byte at `offset`.
pub fn line_at(text: impl AsRef<[u8]>, offset: usize) -> u64 {
    1 + text.as_ref().iter().take(offset).filter(|&&byte| byte == b'\n').count() as u64
}

/// Reads the whole text, if it has at most `limit` bytes.
pub fn read_to_string(reader: impl Read, limit: Bytes) -> Result<String, Error> {
    let mut bytes = Vec::new();
    if decode(reader).take(limit.0 + 1).read_to_end(&mut bytes)? as u64 > limit.0 {
        return Err(Error::TooLarge(limit));
    }
    String::from_utf8(bytes).map_err(|error| Error::Line {
        line: line_at(error.as_bytes(), error.utf8_error().valid_up_to()),
        cause: "it is not UTF-8".into(),
    })
}

/// A key that is there in both cases stays as it is, and so is reported as unknown.
fn lower_keys(table: &mut DeTable) {
    fn descend(value: &mut DeValue) {
        match value {
            DeValue::Table(table) => lower_keys(table),
            DeValue::Array(array) => array.iter_mut().for_each(|item| descend(item.get_mut())),
            _ => {}
        }
    }
    for key in table.keys().cloned().collect::<Vec<_>>() {
        let lower = Spanned::new(key.span(), key.get_ref().to_ascii_lowercase().into());
        if !table.contains_key(&lower)
            && let Some(value) = table.remove(&key)
        {
            table.insert(lower, value);
        }
    }
    table.iter_mut().for_each(|(_, value)| descend(value.get_mut()));
}

/// Parses TOML whose keys may be in either case. Every error is an [`Error::Line`].
pub fn from_toml<T: DeserializeOwned>(text: &str) -> Result<T, Error> {
    let parsed = DeTable::parse(text).and_then(|mut table| {
        lower_keys(table.get_mut());
        T::deserialize(toml::Deserializer::from(table))
    });
    parsed.map_err(|error| Error::Line {
        line: line_at(text, error.span().map_or(0, |span| span.start)),
        cause: shorten(error.message(), 400),
    })
}

/// Cuts the middle out of a text of over `most` characters.
pub fn shorten(text: &str, most: usize) -> String {
    let mut starts = text.char_indices().map(|(at, _)| at);
    match (starts.nth(most / 2), starts.nth_back((most / 2).saturating_sub(1))) {
        (Some(head), Some(tail)) => format!("{}…{}", &text[..head], &text[tail..]),
        _ => text.to_owned(),
    }
}

/// A part of the input, as an error quotes it.
pub fn quote(text: impl AsRef<[u8]>) -> String {
    format!("{:?}", shorten(&String::from_utf8_lossy(text.as_ref()), 60))
}

/// Whether a word is a hex address, or one with a slip of the finger in it. Years and English
/// words are not.
pub fn resembles_address(word: &[u8]) -> bool {
    let digits = word.iter().filter(|byte| byte.is_ascii_hexdigit()).count();
    matches!(word, [b'0', b'x' | b'X', ..])
        || word.len() >= 6 && 4 * digits >= 3 * word.len() && word.iter().any(u8::is_ascii_digit)
}

/// Whether a first line that does not parse may be skipped as a title. A mistyped entry may not.
pub fn may_be_title(line: &[u8]) -> bool {
    let mut words = line.split(|byte| !byte.is_ascii_alphanumeric());
    !line.contains(&0) && !words.find(|word| word.len() > 1).is_some_and(resembles_address)
}

pub struct Line<'a> {
    pub number: u64,
    /// Without the white space around it.
    pub text: &'a [u8],
    /// Only the last line of a file can lack its line ending.
    pub is_ended: bool,
}

impl Line<'_> {
    pub fn error(&self, cause: impl Into<String>) -> Error {
        Error::Line { line: self.number, cause: cause.into() }
    }
}

/// Streams the lines that are not blank through `visit`. They may end in LF, CRLF or CR.
pub fn for_each_line<E: From<Error>>(
    reader: impl Read,
    mut visit: impl FnMut(Line) -> Result<(), E>,
) -> Result<(), E> {
    let (mut reader, mut raw, mut number, mut last_end) = (decode(reader), Vec::new(), 1, None);
    loop {
        let chunk = match reader.fill_buf() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            result => result.map_err(Error::Read)?,
        };
        let found = memchr::memchr2(b'\n', b'\r', chunk);
        let (end, is_last) = (found.map(|at| chunk[at]), chunk.is_empty());
        raw.extend_from_slice(&chunk[..found.unwrap_or(chunk.len())]);
        let used = found.map_or(chunk.len(), |at| at + 1);
        reader.consume(used);
        let line = Line { number, text: raw.trim_ascii(), is_ended: end.is_some() };
        if raw.len() as u64 > MAX_LINE.0 {
            return Err(line.error(format!("it is over {MAX_LINE} long")).into());
        } else if !line.is_ended && !is_last {
            continue;
        } else if !line.text.is_empty() {
            visit(line)?;
        }
        if is_last {
            return Ok(());
        }
        let completes_crlf = raw.is_empty() && (last_end, end) == (Some(b'\r'), Some(b'\n'));
        (number, last_end) = (number + u64::from(!completes_crlf), end);
        raw.clear();
    }
}
