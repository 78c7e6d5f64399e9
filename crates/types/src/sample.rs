//! One sample of what a program waits for.

use crate::Address;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// A data access that missed the TLB, or that a timer found stalled away from its last page.
    #[default]
    Miss,
    /// A data access with no sign of a miss.
    Access,
    Instruction,
}

impl Kind {
    pub(crate) fn is_miss(&self) -> bool {
        *self == Self::Miss
    }

    pub fn plural(self) -> &'static str {
        match self {
            Self::Miss => "misses",
            Self::Access => "accesses",
            Self::Instruction => "instruction fetches",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Sample {
    pub address: Address,
    /// Microseconds since the recording began.
    pub time_us: u64,
    pub kind: Kind,
    /// The nanoseconds that this sample stands for, where known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weight_ns: Option<u32>,
    /// Only the array is known: the access fell at or after `address` in the same mapping.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub inexact: bool,
    /// The code that made the access, as an index into the profile's functions.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub function: Option<u32>,
    /// The memory that it fell in, as an index into the profile's allocations.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub allocation: Option<u32>,
    /// Whether it fell in a huge page, where that is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub huge: Option<bool>,
}

impl Sample {
    pub fn new(address: Address, time_us: u64, kind: Kind) -> Self {
        Self {
            address,
            time_us,
            kind,
            weight_ns: None,
            inexact: false,
            function: None,
            allocation: None,
            huge: None,
        }
    }

    /// The seconds that it stands for, or zero if unknown.
    pub fn seconds(&self) -> f64 {
        f64::from(self.weight_ns.unwrap_or(0)) * 1e-9
    }
}
