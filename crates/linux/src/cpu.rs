//! The TLB of the core that pagefit runs on.

use pagefit_core::Tlb;

/// The preset for this core, with the entry count that CPUID reports where it does.
#[cfg(target_arch = "x86_64")]
pub fn tlb() -> Tlb {
    let cpuid = raw_cpuid::CpuId::new();
    let (family, model) =
        cpuid.get_feature_info().map_or((0, 0), |f| (f.family_id(), f.model_id()));
    // The model numbers are those of Linux's intel-family.h and amd.c.
    let name = match (family, model) {
        (6, 0x3d | 0x47 | 0x4f | 0x56) => "broadwell",
        (6, 0x4e | 0x55 | 0x5e | 0x8e | 0x9e | 0xa5 | 0xa6) => "skylake",
        (6, 0x6a | 0x6c | 0x7d | 0x7e) => "icelake",
        (6, 0x8f | 0xcf) => "sapphire-rapids",
        (0x17, 0x30..) => "zen2",
        (0x19, 0x10..=0x1f | 0x60..=0xaf) => "zen4",
        (0x19, _) => "zen3",
        (0x1a, _) => "zen5",
        _ => "generic",
    };
    let preset = Tlb::preset(name).unwrap_or(Tlb::GENERIC);
    let intel = cpuid.get_deterministic_address_translation_info().into_iter().flatten();
    let intel = intel
        .filter(|t| t.has_2mb_entries() && t.cache_level() == 2)
        .map(|t| u32::from(t.ways()) * t.sets());
    let amd = cpuid.get_l2_l3_cache_and_tlb_info().map(|t| u32::from(t.dtlb_2m_4m_size()));
    // Hypervisors make figures up, and Zen 5 reports its own in units of 32.
    let reported = intel.max().or(amd).filter(|&entries| entries >= 1024);
    Tlb { entries: reported.unwrap_or(preset.entries), ..preset }
}

/// The preset for this core, by the part numbers of Linux's cputype.h.
#[cfg(target_arch = "aarch64")]
pub fn tlb() -> Tlb {
    let midr = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/regs/identification/midr_el1");
    let midr = midr
        .ok()
        .and_then(|text| text.trim().parse::<pagefit_core::Address>().ok())
        .unwrap_or_default()
        .0;
    let name = match (midr >> 24 & 0xff, midr >> 4 & 0xfff) {
        (0x41, 0xd0c) => "neoverse-n1",
        (0x41, 0xd40) => "neoverse-v1",
        (0x41, 0xd4f) => "neoverse-v2",
        (0xc0, _) => "ampereone",
        (0x61, _) => "apple-m",
        _ => "generic",
    };
    Tlb::preset(name).unwrap_or(Tlb::GENERIC)
}
