//! Why a perf.data file cannot be read.

use pagefit_types::Bytes;
use std::io::{self};

pub const MAX_HISTORY: Bytes = Bytes::mib(64);
const HOW_TO_RECORD: &str = "use pagefit record, which needs no PMU; or one of
         perf record -d -e cpu/event=0xd0,umask=0x11/upp -- CMD   (Intel)
         perf record -d -e ibs_op/cnt_ctl=1/ -- CMD   (AMD, as root)
         perf record -d -e arm_spe/jitter=1,event_filter=0x22/u -- CMD   (Arm)";

#[derive(Debug, thiserror::Error)]
pub enum PerfError {
    #[error("{0}")]
    Read(#[from] io::Error),
    #[error("byte 0: it is from a big-endian machine, or from a perf before 3.4")]
    Foreign,
    #[error("byte {0}: the file ends early; it was cut short")]
    CutShort(u64),
    #[error("byte {0}: {1}; the file is damaged")]
    Damaged(u64, String),
    #[error("byte 48: it has no data, because perf did not finish writing it")]
    Unfinished,
    #[error(
        "byte {0}: its events and data do not follow its header; it is damaged, or was made by perf inject or with --threads"
    )]
    Unstreamable(u64),
    #[error("byte {0}: its events, mappings and processes take over {MAX_HISTORY} to describe")]
    TooEventful(u64),
    #[error("it holds no samples")]
    NoSamples,
    #[error("none of its {0} samples has a data address")]
    NoAddresses(u64),
    #[error("none of its samples with a data address is of process {0}")]
    NoSuchProcess(u32),
    #[error("none of its {0} samples is a TLB miss in a program's own memory")]
    NoMisses(u64),
}

impl PerfError {
    pub fn too_short(offset: u64) -> Self {
        Self::Damaged(offset, "a record is too short for what it should hold".into())
    }

    pub fn fix(&self) -> &'static str {
        match self {
            Self::Read(_) => "check the path and its permissions",
            Self::CutShort(_) | Self::Damaged(..) => "copy it again, or record again",
            Self::Unfinished => "record again, and end perf with Ctrl-C and not SIGKILL",
            Self::Foreign | Self::Unstreamable(_) => {
                "make a miss list of it with: perf script -F addr -i FILE"
            }
            Self::TooEventful(_) => {
                "record one program and not the whole machine, or for less time"
            }
            Self::NoSuchProcess(_) => "leave out --pid; pagefit report lists the processes",
            Self::NoSamples | Self::NoAddresses(_) | Self::NoMisses(_) => HOW_TO_RECORD,
        }
    }
}
