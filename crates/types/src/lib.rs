//! pagefit's units and stored formats: no system calls and no `unsafe`.
#![forbid(unsafe_code)]

pub mod allocation;
pub mod code;
pub mod hints;
pub mod histogram;
pub mod journal;
pub mod memory;
pub mod plan;
pub mod profile;
mod sample;
mod stored;
pub mod text;
pub mod tlb;
mod units;
pub mod working_set;

pub use stored::StoredError;
pub use tlb::Tlb;
pub use units::{
    Address, Budget, Bytes, GROUP, PageSizes, Percent, Range, UnitError, parse_duration,
    parse_stall_limit,
};
