//! The pagefit kernel's 64 KiB and 32 MiB translations.

use crate::signals::works;
use serde::Serialize;
use std::{fs, path::Path};

const PR_SET_COALESCE: libc::c_int = 0x434f_4153;
const PR_GET_COALESCE: libc::c_int = 0x434f_4147;
const FOLD_AND_PLACE: [libc::c_ulong; 2] = [0, 1];
const ALIGN: libc::c_ulong = 5;
const DEFAULT: libc::c_int = 0;
const ON: libc::c_ulong = 1;

/// Whom the administrator gives a feature, from fewest to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Switch {
    Never,
    /// Processes that ask.
    Prctl,
    Always,
}

impl Switch {
    fn read(path: &Path) -> Option<Self> {
        match crate::chosen(&fs::read_to_string(path).ok()?)? {
            "never" => Some(Self::Never),
            "prctl" => Some(Self::Prctl),
            "always" => Some(Self::Always),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Coalescing {
    pub fold: Switch,
    pub place: Switch,
    pub promote: Switch,
}

impl Coalescing {
    /// None on a stock kernel.
    pub fn read(root: &Path) -> Option<Self> {
        let dir = root.join("sys/kernel/mm/coalesce");
        let fold = Switch::read(&dir.join("fold"))?;
        let [place, promote] =
            ["place", "promote"].map(|name| Switch::read(&dir.join(name)).unwrap_or(Switch::Never));
        Some(Self { fold, place, promote })
    }

    /// Groups form only where both features are on.
    pub fn switch(self) -> Switch {
        self.fold.min(self.place)
    }

    /// Asks for both features. Returns whether they are now on.
    pub fn request(self) -> bool {
        self.switch() != Switch::Never && request(&FOLD_AND_PLACE)
    }
}

/// Whether the kernel can load programs in step with their files.
pub fn aligns(root: &Path) -> bool {
    Switch::read(&root.join("sys/kernel/mm/coalesce/align")) > Some(Switch::Never)
}

pub fn request_alignment(root: &Path) -> bool {
    aligns(root) && request(&[ALIGN])
}

/// The series' other switches that this kernel has, each with its setting.
pub fn other_switches(root: &Path) -> Vec<(&'static str, String)> {
    let paths = [
        "sys/kernel/mm/coalesce/contiguity",
        "sys/kernel/mm/coalesce/align",
        "sys/kernel/mm/coalesce/text",
        "sys/kernel/mm/coalesce/text_padding",
        "sys/module/kvm/parameters/async_pf_shares",
        "sys/module/kvm/parameters/fresh_pages",
    ];
    let setting = |path: &'static str| {
        let text = fs::read_to_string(root.join(path)).ok()?;
        Some((path.rsplit('/').next()?, crate::chosen(&text).unwrap_or(text.trim()).into()))
    };
    paths.into_iter().filter_map(setting).collect()
}

/// For this process and all that it starts, unless an ancestor has chosen otherwise. Call it
/// while there is one thread.
fn request(features: &[libc::c_ulong]) -> bool {
    let ask = || {
        features.iter().all(|&feature| {
            // SAFETY: these calls take and return plain integers.
            unsafe {
                match libc::prctl(PR_GET_COALESCE, feature, 0_u64, 0_u64, 0_u64) {
                    DEFAULT => libc::prctl(PR_SET_COALESCE, feature, ON, 0_u64, 0_u64) == 0,
                    choice => choice as libc::c_ulong == ON,
                }
            }
        })
    };
    // The throw-away child can be waited for only while SIGCHLD is not ignored.
    let ignored = crate::signals::set_ignored(libc::SIGCHLD, false);
    let on = works(ask) && ask();
    crate::signals::set_ignored(libc::SIGCHLD, ignored);
    on
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stricter_switch_decides() {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path().join("sys/kernel/mm/coalesce");
        let switch = || Coalescing::read(root.path()).map(Coalescing::switch);
        assert_eq!(switch(), None);
        fs::create_dir_all(&dir).unwrap();
        fs::write(dir.join("fold"), "[always] prctl never\n").unwrap();
        assert_eq!(switch(), Some(Switch::Never));
        fs::write(dir.join("place"), "always [prctl] never\n").unwrap();
        assert_eq!(switch(), Some(Switch::Prctl));
    }
}
