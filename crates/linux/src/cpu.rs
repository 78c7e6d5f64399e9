//! The TLB of the core that pagefit runs on.

use pagefit_types::Tlb;

/// The preset for this core, with the entry counts that CPUID reports where it does.
#[cfg(target_arch = "x86_64")]
pub fn tlb() -> Tlb {
    let cpuid = raw_cpuid::CpuId::new();
    let (family, model) =
        cpuid.get_feature_info().map_or((0, 0), |f| (f.family_id(), f.model_id()));
    let preset = Tlb::of_x86(family, model);
    let intel = cpuid.get_deterministic_address_translation_info().into_iter().flatten();
    let (mut base, mut huge) = (0_u32, 0);
    for array in intel.filter(|array| array.cache_level() == 2) {
        let entries = u32::from(array.ways()).saturating_mul(array.sets());
        base = base.saturating_add(entries * u32::from(array.has_4k_entries()));
        huge = huge.max(entries * u32::from(array.has_2mb_entries()));
    }
    if let Some(amd) = cpuid.get_l2_l3_cache_and_tlb_info().filter(|_| huge == 0) {
        (base, huge) = (amd.dtlb_4k_size().into(), amd.dtlb_2m_4m_size().into());
    }
    // Hypervisors make figures up, and Zen 5 reports its own in units of 32.
    let [base, huge] = [base, huge].map(|entries| (entries >= 1024).then_some(entries));
    Tlb {
        entries: huge.unwrap_or(preset.entries),
        base_entries: base.unwrap_or(preset.base_entries),
        ..preset
    }
}

/// The preset for this core.
#[cfg(target_arch = "aarch64")]
pub fn tlb() -> Tlb {
    let midr = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/regs/identification/midr_el1");
    let midr = midr.ok().and_then(|text| text.trim().parse::<pagefit_types::Address>().ok());
    Tlb::of_arm(midr.unwrap_or_default().0)
}

/// The core's name, or on arm64 that of its preset.
pub fn name() -> String {
    let text = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = text.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    model.map_or(tlb().name.into(), |(_, name)| format!("{name} ({})", tlb().name))
}

/// Keeps a task on the core that the caller is on. A failure costs only speed.
pub(crate) fn move_here(task: crate::Pid) {
    use rustix::thread::{CpuSet, Pid, sched_getcpu, sched_setaffinity};
    let (mut here, core) = (CpuSet::new(), sched_getcpu());
    if core < CpuSet::MAX_CPU {
        here.set(core);
        _ = sched_setaffinity(Pid::from_raw(task.0), &here);
    }
}
