//! TLB geometries.

use crate::Bytes;
use serde::Serialize;

/// What the planner needs to know of a core's instruction TLB.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct CodeTlb {
    /// The first level's entries for huge pages, if they are apart from those for base pages.
    pub huge_entries: Option<u32>,
}

/// What the planner needs to know of a core's TLBs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Tlb {
    pub name: &'static str,
    /// Last-level entries that can hold a huge page.
    pub entries: u32,
    /// The translation sizes that the core caches, smallest first.
    pub sizes: &'static [Bytes],
    pub code: CodeTlb,
}

const X86: &[Bytes] = &[Bytes::kib(4), Bytes::mib(2)];
const ARM_4K: &[Bytes] = &[Bytes::kib(4), Bytes::kib(64), Bytes::mib(2), Bytes::mib(32)];
const ARM_16K: &[Bytes] = &[Bytes::kib(16), Bytes::mib(2), Bytes::mib(32)];

const fn tlb(name: &'static str, entries: u32, sizes: &'static [Bytes]) -> Tlb {
    Tlb { name, entries, sizes, code: CodeTlb { huge_entries: None } }
}

/// Skylake's 8 huge entries for code are assumed for the other Intel cores too.
const fn intel(name: &'static str, entries: u32) -> Tlb {
    Tlb { code: CodeTlb { huge_entries: Some(8) }, ..tlb(name, entries, X86) }
}

/// Beside each preset stands the document in which its figure can be checked. Only those of the
/// N1, Broadwell and Skylake have been, against the papers named.
pub const PRESETS: &[Tlb] = &[
    tlb("neoverse-n1", 1280, ARM_4K), // Arm's N1 reference manual; Elastic Translations
    tlb("neoverse-v1", 2048, ARM_4K), // unconfirmed
    tlb("neoverse-v2", 2048, ARM_4K), // Arm's V2 reference manual
    tlb("ampereone", 1536, ARM_4K),   // Ampere's Hot Chips 2024 talk
    tlb("apple-m", 3072, ARM_16K),    // Apple Silicon CPU Optimization Guide
    tlb("zen2", 2048, X86),           // CPUID leaf 0x80000006, as for every Zen
    tlb("zen3", 2048, X86),
    tlb("zen4", 3072, X86),
    tlb("zen5", 4096, X86),
    intel("broadwell", 1536),       // CPUID leaf 2; the SpOT paper
    intel("skylake", 1536),         // CPUID leaf 2; the code superpages paper
    intel("icelake", 1024),         // CPUID leaf 0x18: half of the 2048 take 2 MiB pages
    intel("sapphire-rapids", 1024), // as Ice Lake
];

impl Tlb {
    /// Stands in where the core is not recognised.
    pub const GENERIC: Self = intel("generic", 1536);

    /// Finds a preset, ignoring case and punctuation. `n1` finds `neoverse-n1`.
    pub fn preset(name: &str) -> Option<Self> {
        let plain = |text: &str| {
            let text = text.to_ascii_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
            text.trim_start_matches("neoverse").to_owned()
        };
        PRESETS.iter().chain([&Self::GENERIC]).find(|p| plain(p.name) == plain(name)).copied()
    }
}
