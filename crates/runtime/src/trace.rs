//! Saves the engine's events and actions, and runs a new engine on them.
//!
//! A trace is lines of JSON in a Zstandard stream. The first is a header. Each event then has a line,
//! and the list of the actions that it led to has the next.
//!
//! It holds addresses, sizes, paths and the plan, but none of the program's data.

use pagefit_engine::{Action, Engine, Event};
use pagefit_types::profile::Calibration;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

const FORMAT: &str = "pagefit-trace";
/// No event is longer: a scan of 16 TiB takes less.
const MAX_LINE: u64 = 1 << 30;
/// So much of the end is lost if pagefit is killed.
const FLUSH: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    /// That of pagefit, since another one may decide otherwise.
    version: String,
    calibration: Calibration,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Read(io::Error),
    #[error("it is not a pagefit trace")]
    Foreign,
    #[error("it was made by pagefit {0:.20}, and this is {1}")]
    Version(String, &'static str),
    #[error("it is damaged: {0}")]
    Damaged(io::Error),
    #[error("line {0} is not one that this pagefit writes")]
    BadLine(u64),
    #[error(
        "it ends after {0} events, which replay alike; it was cut short, or pagefit was killed"
    )]
    CutShort(u64),
    #[error("at event {0}, this pagefit decides otherwise than the one that made it")]
    Differs(u64),
}

impl Error {
    pub fn fix(&self) -> &'static str {
        match self {
            Self::Read(_) => "check the path and its permissions",
            Self::Foreign => "make one with --trace FILE on run, attach or daemon",
            Self::Version(..) | Self::Differs(_) | Self::BadLine(_) => {
                "replay it with the same build of pagefit"
            }
            Self::Damaged(_) | Self::CutShort(_) => "copy it again, or make a new one",
        }
    }
}

pub struct Writer {
    /// None once a write has failed.
    out: Option<BufWriter<zstd::Encoder<'static, File>>>,
    flushed: Duration,
}

impl Writer {
    pub fn new(file: File) -> io::Result<Self> {
        let mut encoder = zstd::Encoder::new(file, 1)?;
        encoder.include_checksum(true)?;
        Ok(Self { out: Some(BufWriter::new(encoder)), flushed: Duration::ZERO })
    }

    /// A full disk is no reason to stop tuning.
    fn write(&mut self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) {
        if let Some(Err(error)) = self.out.as_mut().map(|out| write(out)) {
            tracing::warn!("the trace ends here: {error}");
            self.out = None;
        }
    }

    fn line(&mut self, value: &impl Serialize) {
        self.write(|out| {
            serde_json::to_writer(&mut *out, value)
                .map_err(io::Error::from)
                .and_then(|()| out.write_all(b"\n"))
        });
    }

    pub(crate) fn begin(&mut self, calibration: &Calibration) {
        self.line(&Header {
            format: FORMAT.into(),
            version: env!("CARGO_PKG_VERSION").into(),
            calibration: calibration.clone(),
        });
    }

    pub(crate) fn event(&mut self, now: Duration, event: &Event) {
        if now >= self.flushed + FLUSH {
            self.flushed = now;
            self.write(|out| out.flush());
        }
        self.line(&(now, event));
    }

    pub(crate) fn actions(&mut self, actions: &[Action]) {
        self.line(&actions);
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let finish = |out: BufWriter<zstd::Encoder<File>>| {
            out.into_inner().map_err(io::IntoInnerError::into_error)?.finish()
        };
        if let Some(Err(error)) = self.out.take().map(finish) {
            tracing::warn!("the trace is cut short: {error}");
        }
    }
}

/// Reads all of it, since the checksum comes last. Returns whether it is whole.
fn verify(mut file: &File) -> Result<bool, Error> {
    let mut magic = Vec::new();
    file.take(4).read_to_end(&mut magic).and_then(|_| file.rewind()).map_err(Error::Read)?;
    (magic == zstd::zstd_safe::MAGICNUMBER.to_le_bytes()).then_some(()).ok_or(Error::Foreign)?;
    let copied = zstd::stream::copy_decode(file, io::sink());
    file.rewind().map_err(Error::Read)?;
    match copied {
        Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(Error::Damaged(error)),
        copied => Ok(copied.is_ok()),
    }
}

/// Calls `visit` with each action that the engine takes. Returns the number of events, once every
/// action has been found to be the saved one, byte for byte.
pub fn replay(file: &File, mut visit: impl FnMut(Duration, &Action)) -> Result<u64, Error> {
    let is_whole = verify(file)?;
    let mut reader = BufReader::new(zstd::Decoder::new(file).map_err(Error::Read)?);
    let mut next_line = || {
        let mut line = Vec::new();
        reader.by_ref().take(MAX_LINE).read_until(b'\n', &mut line).ok()?;
        line.pop_if(|last| *last == b'\n').map(|_| line)
    };
    let first = next_line().ok_or(if is_whole { Error::Foreign } else { Error::CutShort(0) })?;
    let header = serde_json::from_slice::<Header>(&first)
        .ok()
        .filter(|header| header.format == FORMAT)
        .ok_or(Error::Foreign)?;
    if header.version != env!("CARGO_PKG_VERSION") {
        return Err(Error::Version(header.version, env!("CARGO_PKG_VERSION")));
    }
    let (mut engine, mut events, mut before) = (Engine::new(header.calibration), 0, Duration::ZERO);
    while let Some((event, saved)) = next_line().zip(next_line()) {
        events += 1;
        let parsed = serde_json::from_slice::<(Duration, Event)>(&event)
            .ok()
            .filter(|(now, _)| *now >= before);
        let ((now, event), mut actions) = (parsed.ok_or(Error::BadLine(2 * events))?, Vec::new());
        before = now;
        // The engine trusts its host, and only an edited trace could break that trust.
        let handle = AssertUnwindSafe(|| engine.handle(now, event, &mut actions));
        catch_unwind(handle).or(Err(Error::BadLine(2 * events)))?;
        actions.iter().for_each(|action| visit(now, action));
        if serde_json::to_vec(&actions).ok() != Some(saved) {
            return Err(Error::Differs(events));
        }
    }
    if is_whole { Ok(events) } else { Err(Error::CutShort(events)) }
}
