//! Writes the libraries' logs to standard error.

use crate::output;
use std::{fmt, io};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::FmtContext;
use tracing_subscriber::fmt::format::{FormatEvent, FormatFields, Writer};
use tracing_subscriber::registry::LookupSpan;

/// Messages for users read as pagefit's other ones do.
struct Plain;

impl<S, N> FormatEvent<S, N> for Plain
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut out: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        out.write_str(match *event.metadata().level() {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            Level::INFO => "",
            _ => "pagefit: ",
        })?;
        context.format_fields(out, event)
    }
}

/// Each write is one whole message, which may hold a user's text.
struct Notes;

impl io::Write for Notes {
    fn write(&mut self, message: &[u8]) -> io::Result<usize> {
        output::note(&String::from_utf8_lossy(message));
        Ok(message.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// `PAGEFIT_LOG=debug` or `trace` does what `-v` and `-vv` do. Returns whether decisions are logged.
pub fn start(verbose: u8) -> bool {
    let asked = std::env::var("PAGEFIT_LOG").ok().and_then(|level| level.parse().ok());
    let level =
        [asked.unwrap_or(Level::INFO), Level::DEBUG, Level::TRACE][usize::from(verbose.min(2))];
    tracing_subscriber::fmt()
        .with_max_level(level)
        .with_writer(|| Notes)
        .event_format(Plain)
        .init();
    level > Level::INFO
}
