//! Copies of made-up files, whose pages are 4 KiB and 64 KiB so that they stay small.

use object::LittleEndian as LE;
use object::elf::{FileHeader64, PF_R, PF_W, PF_X, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader};
use pagefit_elf::{Elf, ElfError, Obstacle, Padding};
use pagefit_types::{Bytes, PageSizes};
use proptest::prelude::*;
use std::collections::BTreeMap;
use std::io::Cursor;

const PAGES: PageSizes = PageSizes { base: Bytes::kib(4), huge: Bytes::kib(64) };
const HEADERS: usize = 64 + 4 * 56;

/// A PIE with read-only data, code, more of that data, and writable data. Each is a size and the
/// pages left out before it, and they are packed in the file as lld packs them.
fn program(parts: [(u64, u64); 4], on_own_pages: bool) -> Vec<u8> {
    let mut file = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x03\0\x3e\0\x01\0\0\0".to_vec();
    file.extend([0, 64, 0].map(u64::to_le_bytes).concat());
    file.extend([0, 0, 64, 56, 4, 64, 0, 0].map(u16::to_le_bytes).concat());
    let (mut offset, mut address, mut length) = (0_u64, 0, 0);
    for ((size, skipped), flags) in parts.into_iter().zip([4, 5, 4, 6]) {
        address += if offset > 0 { 4096 * skipped } else { 0 };
        file.extend(
            [1 | flags << 32, offset, address, address, size, size, 4096]
                .map(u64::to_le_bytes)
                .concat(),
        );
        length = offset + size;
        let step = if on_own_pages { size.next_multiple_of(4096) } else { size };
        (offset, address) = (offset + step, address + step + if on_own_pages { 0 } else { 4096 });
    }
    file.extend((HEADERS as u64..length).map(|at| (at % 199) as u8));
    file
}

fn copy_of(file: &[u8], padding: Padding) -> Result<(pagefit_elf::Aligned, Vec<u8>), ElfError> {
    let (aligned, mut copy) = (Elf::read(Cursor::new(file))?.aligned(PAGES, padding)?, Vec::new());
    aligned.write(file, &mut copy).unwrap();
    Ok((aligned, copy))
}

/// By address: each loaded byte but the headers, and whether it is writable and executable.
fn loaded(file: &[u8]) -> BTreeMap<u64, (u8, bool, bool)> {
    let segments = FileHeader64::<LE>::parse(file).unwrap().program_headers(LE, file).unwrap();
    let loads = segments.iter().filter(|segment| segment.p_type(LE) == PT_LOAD);
    let bytes = loads.flat_map(|load| {
        assert!(load.p_flags(LE).contains(PF_R));
        let [w, x] = [PF_W, PF_X].map(|flag| load.p_flags(LE).contains(flag));
        (load.p_vaddr(LE)..).zip(load.data(LE, file).unwrap().iter().map(move |&byte| (byte, w, x)))
    });
    bytes.filter(|&(address, _)| address >= HEADERS as u64).collect()
}

#[test]
fn each_kind_of_layout_gives_its_share() {
    let kib = |sizes: [u64; 4], skipped: [u64; 4], own| {
        let file = program([0, 1, 2, 3].map(|i| (sizes[i] << 10, skipped[i])), own);
        let text = Elf::read(Cursor::new(&file)).unwrap().text(PAGES);
        let [gaps, data] =
            [Padding::Gaps, Padding::ReadOnlyData].map(|p| copy_of(&file, p).unwrap().0);
        let sizes = [gaps.text.eligible(), data.text.eligible(), data.data_made_executable];
        (text.obstacles, sizes.map(|size| size.0 >> 10))
    };
    use Obstacle::{LoadAddress, Offset};
    assert_eq!(kib([8, 160, 40, 4], [0; 4], true), (vec![LoadAddress], [64, 160, 48]));
    // The writable data shares the last huge page, so the data before it stays as it is.
    assert_eq!(kib([8, 160, 4, 4], [0; 4], true), (vec![LoadAddress], [64, 120, 8]));
    assert_eq!(kib([8, 160, 40, 4], [0; 4], false), (vec![Offset, LoadAddress], [64, 64, 0]));
    assert_eq!(kib([1, 9, 4, 4], [0, 15, 15, 0], false), (vec![LoadAddress], [9, 9, 0]));
}

#[test]
fn data_joins_only_code_that_is_readable_and_not_writable() {
    for (flags, joins) in [(5, true), (7, false), (1, false)] {
        let mut file = program([(8192, 0), (160 << 10, 0), (40 << 10, 0), (4096, 0)], true);
        file[64 + 56 + 4] = flags;
        let exposed = copy_of(&file, Padding::ReadOnlyData).unwrap().0.data_made_executable;
        assert_eq!(exposed > Bytes::ZERO, joins);
    }
}

#[test]
fn program_headers_after_the_code_are_not_moved() {
    let mut file = program([(8192, 0), (160 << 10, 0), (4096, 0), (4096, 0)], false);
    let end = file.len() as u64;
    file.extend_from_within(64..HEADERS);
    file[32..40].copy_from_slice(&end.to_le_bytes());
    assert!(
        matches!(copy_of(&file, Padding::Gaps), Err(ElfError::Fixed(why)) if why.contains("headers"))
    );
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn a_copy_loads_the_same_bytes_and_only_traps_besides(
        parts in prop::array::uniform4((400..50_000_u64, prop_oneof![Just(0), 0..40_u64])),
        (own, over_data) in any::<(bool, bool)>(),
    ) {
        let file = program(parts, own);
        let padding = if over_data { Padding::ReadOnlyData } else { Padding::Gaps };
        let (aligned, copy) = copy_of(&file, padding).unwrap();
        prop_assert_eq!(copy.len() as u64, file.len() as u64 + aligned.added.0);
        let text = Elf::read(Cursor::new(&copy)).unwrap().text(PAGES);
        prop_assert!(text.obstacles.is_empty() && text.eligible() >= aligned.text.eligible());

        let (mut after, mut exposed) = (loaded(&copy), 0);
        for (address, (byte, writable, executable)) in loaded(&file) {
            let now = after.remove(&address).unwrap();
            prop_assert_eq!((now.0, now.1), (byte, writable));
            prop_assert!(now.2 >= executable && !(now.1 && now.2));
            exposed += u64::from(now.2 && !executable);
        }
        let said = aligned.data_made_executable.0;
        prop_assert!(said == exposed || said == exposed + HEADERS as u64);
        prop_assert!(said == 0 || over_data);
        prop_assert!(said > 0 || after.values().all(|&rest| rest == (0xcc, false, true)));
    }

    #[test]
    fn a_damaged_file_is_refused_or_gives_a_sound_copy(
        seeds in prop::collection::vec(prop::collection::vec((0..HEADERS, any::<u8>()), 1..4), 40),
        own in any::<bool>(),
    ) {
        for damage in seeds {
            let mut file = program([(500, 0), (9000, 16), (300, 16), (300, 0)], own);
            damage.into_iter().for_each(|(at, byte)| file[at] = byte);
            if let Ok((_, copy)) = copy_of(&file, Padding::ReadOnlyData) {
                prop_assert_eq!(Elf::read(Cursor::new(copy)).unwrap().text(PAGES).obstacles, []);
            }
        }
    }
}
