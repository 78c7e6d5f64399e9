//! TLB geometries.

use crate::Bytes;
use serde::{Deserialize, Serialize};

/// What the planner needs to know of a core's instruction TLB.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
    /// Those that can hold a base page.
    pub base_entries: u32,
    /// The translation sizes that the core caches, smallest first.
    pub sizes: &'static [Bytes],
    pub code: CodeTlb,
}

const X86: &[Bytes] = &[Bytes::kib(4), Bytes::mib(2)];
const ARM_4K: &[Bytes] = &[Bytes::kib(4), Bytes::kib(64), Bytes::mib(2), Bytes::mib(32)];
const ARM_16K: &[Bytes] = &[Bytes::kib(16), Bytes::mib(2), Bytes::mib(32)];

const fn tlb(name: &'static str, entries: u32, sizes: &'static [Bytes]) -> Tlb {
    Tlb { name, entries, base_entries: entries, sizes, code: CodeTlb { huge_entries: None } }
}

const fn intel(name: &'static str, base_entries: u32, entries: u32, for_code: u32) -> Tlb {
    Tlb { base_entries, code: CodeTlb { huge_entries: Some(for_code) }, ..tlb(name, entries, X86) }
}

/// Beside each preset stands the document in which its figures can be checked.
/// docs/research/simulator.md says which have been.
pub const PRESETS: &[Tlb] = &[
    tlb("neoverse-n1", 1280, ARM_4K), // Arm's N1 reference manual; Elastic Translations
    tlb("neoverse-n2", 1280, ARM_4K), // Arm's N2 reference manual
    // Arm's N3 reference manual: huge pages have an array of their own.
    Tlb { base_entries: 1536, ..tlb("neoverse-n3", 256, ARM_4K) },
    tlb("neoverse-v1", 2048, ARM_4K), // Arm's V1 reference manual
    tlb("neoverse-v2", 2048, ARM_4K), // Arm's V2 reference manual
    tlb("neoverse-v3", 2048, ARM_4K), // Arm's V3 reference manual
    tlb("ampereone", 1536, ARM_4K),   // Ampere's Hot Chips 2024 talk
    tlb("apple-m", 3072, ARM_16K),    // Apple Silicon CPU Optimization Guide
    tlb("zen2", 2048, X86),           // CPUID leaf 0x80000006, as for every Zen
    tlb("zen3", 2048, X86),
    tlb("zen4", 3072, X86),
    tlb("zen5", 4096, X86),
    intel("broadwell", 1536, 1536, 8), // CPUID leaf 2; the SpOT paper
    intel("skylake", 1536, 1536, 8),   // CPUID leaf 2; the code superpages paper
    // CPUID leaf 0x18: two arrays of 1024 take base pages, and one of them takes 2 MiB pages too.
    intel("icelake", 2048, 1024, 8),
    intel("sapphire-rapids", 2048, 1024, 32),
];

impl Tlb {
    /// Stands in for an x86 core that is not recognised, with Skylake's figures.
    pub const GENERIC: Self = intel("generic", 1536, 1536, 8);
    /// The same for an Arm core, with the Neoverse N1's.
    pub const GENERIC_ARM: Self = tlb("generic-arm", 1280, ARM_4K);

    /// By the model numbers of Linux's intel-family.h and amd.c. A hybrid CPU goes by its P-cores.
    pub fn of_x86(family: u8, model: u8) -> Self {
        let name = match (family, model) {
            (6, 0x3d | 0x47 | 0x4f | 0x56) => "broadwell",
            (6, 0x4e | 0x55 | 0x5e | 0x8e | 0x9e | 0xa5 | 0xa6) => "skylake",
            (6, 0x6a | 0x6c | 0x7d | 0x7e) => "icelake",
            // Alder Lake has the same core.
            (6, 0x8f | 0xcf | 0x97 | 0x9a) => "sapphire-rapids",
            (0x17, 0x30..) => "zen2",
            (0x19, 0x10..=0x1f | 0x60..=0xaf) => "zen4",
            (0x19, _) => "zen3",
            (0x1a, _) => "zen5",
            _ => return Self::GENERIC,
        };
        Self::preset(name).unwrap_or(Self::GENERIC)
    }

    /// By the implementer and part numbers of Linux's cputype.h.
    pub fn of_arm(midr: u64) -> Self {
        let name = match (midr >> 24 & 0xff, midr >> 4 & 0xfff) {
            (0x41, 0xd0c) => "neoverse-n1",
            // Azure's Cobalt 100 has an implementer of its own.
            (0x41 | 0x6d, 0xd49) => "neoverse-n2",
            (0x41, 0xd8e) => "neoverse-n3",
            (0x41, 0xd40) => "neoverse-v1",
            (0x41, 0xd4f) => "neoverse-v2",
            (0x41, 0xd83 | 0xd84) => "neoverse-v3",
            (0xc0, _) => "ampereone",
            (0x61, _) => "apple-m",
            _ => return Self::GENERIC_ARM,
        };
        Self::preset(name).unwrap_or(Self::GENERIC_ARM)
    }

    /// Finds a preset, ignoring case and punctuation. `n1` finds `neoverse-n1`.
    pub fn preset(name: &str) -> Option<Self> {
        let plain = |text: &str| {
            let text = text.to_ascii_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
            text.trim_start_matches("neoverse").to_owned()
        };
        PRESETS
            .iter()
            .chain(&[Self::GENERIC, Self::GENERIC_ARM])
            .find(|p| plain(p.name) == plain(name))
            .copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_arm_core_never_gets_an_x86_preset() {
        for (midr, name) in [
            (0x410f_d490, "neoverse-n2"),
            (0x6d0f_d490, "neoverse-n2"),
            (0x410f_d8e0, "neoverse-n3"),
            (0x410f_d841, "neoverse-v3"),
            (0x410f_d083, "generic-arm"),
            (0, "generic-arm"),
        ] {
            let tlb = Tlb::of_arm(midr);
            assert_eq!((tlb.name, tlb.sizes, tlb.code.huge_entries), (name, ARM_4K, None));
        }
    }
}
