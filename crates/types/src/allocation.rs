//! Memory as its developer knows it: by its name, or by the code that first wrote to it.

use crate::Bytes;
use crate::text::file_name;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::fmt::{self, Display};

/// One function on a call stack. An inlined one has a frame of its own.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
pub struct Frame {
    /// Demangled. Without a symbol, it is the offset in the file.
    pub function: String,
    /// The program or library.
    pub file: String,
    /// The source file and the line, where there is debug information.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<(String, u32)>,
}

impl Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.function)?;
        self.source
            .as_ref()
            .map_or(Ok(()), |(path, line)| write!(f, " ({}:{line})", file_name(path)))
    }
}

/// What hands the memory out, which decides how to ask for huge pages in it.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum Provider {
    /// An anonymous mapping, which may be the program's own or that of `malloc`.
    #[default]
    Mapping,
    /// The `brk` heap.
    Malloc,
    Jemalloc,
    Mimalloc,
    Static,
    Shared,
    Jvm,
    Python,
    Numpy,
    Go,
    /// The runtime of some other JIT compiler.
    Generated,
}

#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
pub struct Maker {
    /// The name of the process.
    pub program: String,
    pub provider: Provider,
    /// The name of a variable, a mapping or a runtime's heap, unless the stack names it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    /// The program's own nearest frames at the first touch, innermost first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stack: Vec<Frame>,
    /// Whether other code's memory lies so finely between its own that the two cannot be told apart.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_mixed: bool,
}

/// All the memory of one maker, in the process that has most of it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Allocation {
    #[serde(flatten)]
    pub maker: Maker,
    /// The whole huge pages that it lies in.
    pub size: Bytes,
    pub resident: Bytes,
    /// The private memory among that which is in small pages, and could be in huge ones.
    #[serde(default)]
    pub small: Bytes,
}

/// Each allocation's name, with how many of its frames that takes in. Those that begin in the same
/// code go on to their callers, until they differ.
pub fn names(all: &[Allocation]) -> Vec<(String, usize)> {
    let mut counts = HashMap::<&[Frame], usize>::new();
    for Maker { stack, .. } in
        all.iter().map(|own| &own.maker).filter(|maker| maker.name.is_empty())
    {
        (1..=stack.len()).for_each(|depth| *counts.entry(&stack[..depth]).or_default() += 1);
    }
    let name = |Allocation { maker: Maker { name, stack, is_mixed, .. }, .. }: &Allocation| {
        if !name.is_empty() {
            return (name.clone(), 0);
        }
        let depth =
            (1..stack.len()).find(|&depth| counts[&stack[..depth]] == 1).unwrap_or(stack.len());
        let frames = Vec::from_iter(stack[..depth].iter().map(Frame::to_string));
        (frames.join(" from ") + if *is_mixed { " and others" } else { "" }, depth)
    };
    all.iter().map(name).collect()
}
