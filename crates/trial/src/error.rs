//! Why an experiment gives no verdict.

use std::time::Duration;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot read {0}: {1}\n  fix: give the http:// address of its metrics; for https or a password, use pagefit trial --probe with curl, and --total"
    )]
    Unreadable(String, String),
    #[error(
        "{0} has no metric {1}\n  fix: give a counter or a histogram from that page, such as requests_total or 'requests_total{{code=\"200\"}}', where labels take only = and quotes"
    )]
    Missing(String, String),
    #[error(
        "reading the metric took {0:.1?}, which would blur a period of {1:?}\n  fix: raise the period to four times that, or more"
    )]
    Slow(Duration, Duration),
    #[error(
        "the metric fell, so it was reset or is no counter\n  fix: try again if the service restarted; a gauge cannot be used"
    )]
    Reset,
    #[error(
        "the metric stayed the same for {0:?}\n  fix: keep the service under load, and count all its workers; if the metric is updated seldom, raise the period to several times that"
    )]
    Constant(Duration),
    #[error(
        "the probe gave {0}, and only numbers above 0 can be compared\n  fix: have it print a rate or a time, and keep the service under load"
    )]
    NotPositive(f64),
    #[error(
        "the probe's number stays the same, or only rises\n  fix: have it measure the service afresh each time; for a running total, add --total"
    )]
    Rising,
    #[error(
        "its hot memory could too seldom be switched: a forked child may share it, or memory may be short or fragmented\n  fix: try when it does not fork to save; -v says why each change failed"
    )]
    Stuck,
}
