//! The administrator's transparent huge page settings.

use pagefit_types::{Bytes, PageSizes};
use serde::Serialize;
use std::{fs, path::Path};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Always,
    Madvise,
    Never,
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Always => "always",
            Self::Madvise => "madvise",
            Self::Never => "never",
        }
    }

    /// None for `inherit` or a missing file.
    fn read(path: &Path) -> Option<Self> {
        let text = fs::read_to_string(path).ok()?;
        let chosen = crate::chosen(&text)?;
        [Self::Always, Self::Madvise, Self::Never].into_iter().find(|mode| mode.name() == chosen)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Thp {
    pub pages: PageSizes,
    /// The setting in force for the huge page. None if sysfs does not show one.
    pub huge: Option<Mode>,
    /// The smaller (mTHP) sizes that are not on `never`, ascending.
    pub smaller: Vec<(Bytes, Mode)>,
    /// Whether `defrag` lets a program that asks for a huge page wait while memory is compacted.
    pub may_compact: bool,
}

pub fn base_page() -> Bytes {
    Bytes(rustix::param::page_size() as u64)
}

pub const SHARED_SETTING: &str = "sys/kernel/mm/transparent_hugepage/shmem_enabled";

/// Whether the kernel puts new shared memory on a huge page's boundary, by shmem_get_unmapped_area.
pub fn aligns_shared_memory(root: &Path) -> bool {
    let text = fs::read_to_string(root.join(SHARED_SETTING)).unwrap_or_default();
    !matches!(crate::chosen(&text), None | Some("never" | "deny"))
}

/// How many HugeTLB pages of the default size are set aside, and that size. None without HugeTLB.
pub fn hugetlb_pool(root: &Path) -> Option<(u64, Bytes)> {
    let text = fs::read_to_string(root.join("proc/meminfo")).ok()?;
    let size = crate::number(&text, "Hugepagesize").filter(|&size| size > 0)?;
    Some((crate::number(&text, "HugePages_Total")?, Bytes::kib(size)))
}

impl Thp {
    pub fn read(root: &Path, base: Bytes) -> Self {
        let dir = root.join("sys/kernel/mm/transparent_hugepage");
        let mut pages = PageSizes::for_base(base);
        let stated =
            fs::read_to_string(dir.join("hpage_pmd_size")).ok().and_then(|t| t.trim().parse().ok());
        pages.huge = stated.filter(|size: &u64| size.is_power_of_two()).map_or(pages.huge, Bytes);
        let overall = Mode::read(&dir.join("enabled"));
        let setting = |size: Bytes| dir.join(format!("hugepages-{}kB/enabled", size.0 >> 10));
        let mode = |size: Bytes| Mode::read(&setting(size)).or(overall);
        let sizes = (1..).map(|order| base * (1 << order)).take_while(|&size| size < pages.huge);
        let smaller = sizes
            .filter(|&size| setting(size).exists())
            .filter_map(|size| Some((size, mode(size)?)));
        let defrag = fs::read_to_string(dir.join("defrag")).unwrap_or_default();
        Self {
            pages,
            may_compact: !matches!(crate::chosen(&defrag), Some("never" | "defer")),
            huge: mode(pages.huge),
            smaller: smaller.filter(|s| s.1 != Mode::Never).collect(),
        }
    }

    /// Whether the kernel gives some large size at faults, unasked.
    pub fn is_always(&self) -> bool {
        self.huge == Some(Mode::Always) || self.smaller.iter().any(|s| s.1 == Mode::Always)
    }

    /// Whether advice is the way to large pages: it brings an mTHP size, and no huge page.
    pub fn needs_advice(&self) -> bool {
        self.huge == Some(Mode::Never) && self.smaller.iter().any(|s| s.1 == Mode::Madvise)
    }

    /// The base page and the large sizes that are enabled, ascending.
    pub fn sizes(&self) -> Vec<Bytes> {
        let huge = (self.huge != Some(Mode::Never)).then_some(self.pages.huge);
        [self.pages.base].into_iter().chain(self.smaller.iter().map(|s| s.0)).chain(huge).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(base: Bytes, files: &[(&str, &str)]) -> Thp {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join("sys/kernel/mm/transparent_hugepage").join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        Thp::read(root.path(), base)
    }

    #[test]
    fn sizes_follow_the_base_page_when_sysfs_is_missing() {
        for (base, huge) in [(4, 2), (16, 32), (64, 512)] {
            let thp = read(Bytes::kib(base), &[]);
            assert_eq!((thp.pages.huge, thp.huge), (Bytes::mib(huge), None));
        }
    }

    #[test]
    fn each_size_has_its_own_setting_or_inherits() {
        let thp = read(
            Bytes::kib(4),
            &[
                ("enabled", "always [madvise] never\n"),
                ("hugepages-2048kB/enabled", "always inherit madvise [never]\n"),
                ("hugepages-64kB/enabled", "always [inherit] madvise never\n"),
                ("hugepages-32kB/enabled", "always inherit madvise [never]\n"),
                ("hugepages-8kB/shmem_enabled", "[never]\n"),
            ],
        );
        assert_eq!(thp.sizes(), [Bytes::kib(4), Bytes::kib(64)]);
        assert!(thp.needs_advice() && !thp.is_always());
    }
}
