//! Samples a running process, and decodes the instructions at which it waits or takes a page fault.
#![forbid(unsafe_code)]

pub mod decode;
pub mod sampler;
pub mod stores;
