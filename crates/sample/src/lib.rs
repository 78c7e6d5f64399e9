//! Samples a running process, and decodes the instructions at which it waits.
#![forbid(unsafe_code)]

pub mod decode;
pub mod sampler;
