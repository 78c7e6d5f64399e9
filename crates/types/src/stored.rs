//! The envelope that saved files share: JSON that says what it is and which version.

use serde::{Deserialize, de::DeserializeOwned};

/// Why a saved file cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum StoredError {
    #[error("line {line}, column {column}: the file ends early; it was cut short")]
    Truncated { line: usize, column: usize },
    #[error("line {line}, column {column}: {cause}")]
    Malformed { line: usize, column: usize, cause: String },
    #[error("line 1: this is {found}, not a {expected}")]
    Foreign { found: String, expected: &'static str },
    #[error("line 1: format version {found} is not the {known} that this pagefit reads")]
    Version { found: u32, known: u32 },
    #[error("{0}")]
    Inconsistent(String),
}

impl From<serde_json::Error> for StoredError {
    fn from(error: serde_json::Error) -> Self {
        let (line, column) = (error.line(), error.column());
        if error.is_eof() {
            return Self::Truncated { line, column };
        }
        let text = error.to_string();
        let cause = text.rsplit_once(" at line ").map_or(&*text, |(cause, _)| cause);
        Self::Malformed { line, column, cause: crate::text::shorten(cause, 200) }
    }
}

#[derive(Deserialize)]
struct Envelope {
    #[serde(default)]
    format: String,
    #[serde(default)]
    version: u32,
}

pub(crate) fn decode<T: DeserializeOwned>(
    json: &[u8],
    expected: &'static str,
    known: u32,
) -> Result<T, StoredError> {
    let Envelope { format, version } = serde_json::from_slice(json)?;
    if format != expected {
        let ours = [crate::plan::FORMAT, crate::profile::FORMAT, crate::working_set::FORMAT];
        let ours = ours.contains(&&*format);
        let found = if ours { format!("a {format}") } else { "other JSON".to_owned() };
        return Err(StoredError::Foreign { found, expected });
    }
    if version != known {
        return Err(StoredError::Version { found: version, known });
    }
    Ok(serde_json::from_slice(json)?)
}

pub(crate) fn require(holds: bool, fault: impl FnOnce() -> String) -> Result<(), StoredError> {
    if holds { Ok(()) } else { Err(StoredError::Inconsistent(fault())) }
}
