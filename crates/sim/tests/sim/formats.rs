use crate::{load, map, preset, seeded};
use pagefit_sim::{Event, Geometry, HEADER, Kind, PageMap, read_trace};
use pagefit_types::tlb::PRESETS;
use proptest::prelude::*;

fn encode(events: &[Event]) -> Vec<u8> {
    let words = events.iter().map(|event| event.0).chain([Event::end_mark(events.len() as u64)]);
    HEADER.iter().copied().chain(words.flat_map(u64::to_le_bytes)).collect()
}

fn decode(trace: &[u8]) -> Result<Vec<Event>, String> {
    let mut events = Vec::new();
    read_trace(trace, |event| events.push(event))
        .map(|()| events)
        .map_err(|error| error.to_string())
}

#[test]
fn a_map_as_people_save_it_reads_as_a_clean_one() {
    let messy = "\u{feff}Range Size\r\n\r\n0X200000-0X40A000\t4 KiB;0X1000 # heap\r\n  \"0x0-0x10000\",64k\r\n";
    let clean = "0x0-0x10000 65536\n0x200000-0x40a000 4096 0x1000\n";
    assert_eq!(map(messy).to_string(), clean);
}

#[test]
fn a_bad_map_is_refused_with_its_place() {
    for (text, cause) in [
        ("0x0-0x2000 4K\n\n0x1000-0x3000 4K", "line 3: it overlaps line 1"),
        ("0x1000-0x201000 2M", "line 1: 0x1000-0x201000 is not made of aligned"),
        ("0x0-0x200000 2M 0x1000", "line 1: the frame 0x1000 is not aligned"),
        ("0x0-0x3000 12K", "line 1: 12 KiB is not a power"),
        ("0x0-0x1000", "line 1: it is not like"),
        ("0x0-0x1000 4 096", "line 1: it is not like"),
        ("20000o-400000 4K\n400000-600000 4K", "line 1: it is not like"),
        ("title\n", "it lists no"),
    ] {
        let error = PageMap::read(text.as_bytes()).unwrap_err().to_string();
        assert!(error.starts_with(cause), "{error}");
    }
}

#[test]
fn every_preset_is_valid_at_every_scale_and_survives_toml() {
    for (tlb, scale) in
        PRESETS.iter().flat_map(|tlb| [1, 3, 64, u32::MAX].map(|scale| (tlb, scale)))
    {
        let geometry = preset(tlb.name).scaled(scale);
        let saved = geometry.to_toml().replace('\n', "\r\n").to_uppercase();
        assert_eq!(Geometry::from_toml(&saved).unwrap(), geometry, "{}", tlb.name);
    }
}

#[test]
fn a_bad_geometry_is_refused_with_its_place() {
    let good = "[[first]]\nsizes = ['4K']\nentries = 8\nways = 4\n";
    for (text, cause) in [
        (good.replace('4', "3"), "line 2: 3 KiB is not a power"),
        (good.replace('8', "6"), "[[first]] number 1: 6 entries do not make whole sets"),
        (good.replace("s = 4", "s = 0"), "[[first]] number 1: entries must be"),
        (good.repeat(2), "[[first]] number 2 holds a size"),
        (format!("{good}[spot]\nentrys = 4"), "line 6: unknown field `entrys`"),
        (format!("{good}[timing]\ncycles_per_instruction = nan"), "[timing]: cycles_per"),
    ] {
        let error = Geometry::from_toml(&text).unwrap_err().to_string();
        assert!(error.starts_with(cause), "{error}");
    }
}

#[test]
fn lackeys_output_is_a_trace() {
    let text = "==7== Lackey\nI  0401b7a0,3\n S 1ffeffff18,8\r\n\n m 10,4\n==7== Exit code: 0\n";
    let events =
        [Event::new(Kind::Fetch, 0x401b7a0, 1), Event::new(Kind::Store, 0x1ffeffff18, 0), load(16)];
    assert_eq!(decode(text.as_bytes()).unwrap(), events);
    for (text, cause) in [
        ("==7== Lackey\nI  0401b7a0,3\n", "cut short after event 1"),
        ("I  0401b7a0,3\n L 04", "cut short after event 1"),
        ("I  0401b7a0,3\nhello\n", "line 2: \"hello\" is not like"),
        ("I  0401z7a0,3\nI  0401b7a3,3\n", "line 1: \"I  0401z7a0,3\" is not like"),
        ("0x1000\n0x2000\n", "neither"),
    ] {
        assert!(decode(text.as_bytes()).unwrap_err().contains(cause), "{text}");
    }
}

#[test]
fn a_spliced_trace_is_refused() {
    let trace = encode(&[load(1); 8191]);
    assert!(
        decode(&[&trace[..], &[0]].concat())
            .unwrap_err()
            .contains("past its end mark, after event 8191")
    );
    assert!(
        decode(&[&trace[..16], &trace[24..]].concat())
            .unwrap_err()
            .contains("event 8190, counts 8191")
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..seeded() })]

    #[test]
    fn a_trace_reads_back_whole_or_says_where_it_ends(count in 0..20_000_u64, cut in 0.0..1.0, packed: bool) {
        let events: Vec<Event> = (0..count).map(|i| Event::new(Kind::Fetch, i * i, i)).collect();
        let plain = encode(&events);
        let trace = if packed { zstd::encode_all(&plain[..], 1).unwrap() } else { plain };
        prop_assert_eq!(decode(&trace).unwrap(), events);
        let kept = ((trace.len() - 16) as f64 * cut) as usize;
        let error = decode(&trace[..16 + kept]).unwrap_err();
        let wanted = format!("it is cut short after event {}", kept / 8);
        prop_assert!(if packed { error.contains("cut short") } else { error == wanted }, "{}", error);
    }

    #[test]
    fn no_text_makes_the_map_reader_panic(text in "([0-9a-fx]{0,19}[- ,]){0,3}[0-9]{0,21}[kKMG]?(\n.{0,9}){0,3}") {
        if let Err(error) = PageMap::read(text.as_bytes()) {
            prop_assert!(error.to_string().starts_with("line ") || error.to_string().starts_with("it lists"));
        }
    }
}
