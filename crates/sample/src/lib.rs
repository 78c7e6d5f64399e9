//! Where samples come from: a timer on a running process, or a text file.
#![forbid(unsafe_code)]

pub mod decode;
pub mod text;
pub mod timer;
