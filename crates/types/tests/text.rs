use pagefit_types::Bytes;
use pagefit_types::text::{self, Error};
use serde::Deserialize;
use std::io::Read;

/// Gives a byte at a time, as a slow pipe may.
struct Trickle<'a>(&'a [u8]);

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.0.by_ref().take(1).read(buffer)
    }
}

fn encodings(text: &str) -> [Vec<u8>; 4] {
    let marked = format!("\u{feff}{text}");
    let wide = |order: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(order).collect();
    [text.into(), marked.clone().into(), wide(u16::to_le_bytes), wide(u16::to_be_bytes)]
}

fn lines(reader: impl Read) -> Result<String, Error> {
    let mut seen = String::new();
    text::for_each_line(reader, |line| {
        let end = if line.is_ended { " " } else { "" };
        seen += &format!("{}:{}{end}", line.number, String::from_utf8_lossy(line.text));
        Ok(())
    })
    .map(|()| seen)
}

#[test]
fn lines_keep_their_numbers_in_every_encoding_and_with_every_ending() {
    for end in ["\n", "\r\n", "\r"] {
        // In UTF-16, one byte of Ċ is that of a line feed.
        for bytes in encodings(&["a", "", " Ċ\t", " ", "z"].join(end)) {
            assert_eq!(lines(&bytes[..]).unwrap(), "1:a 3:Ċ 5:z");
            assert_eq!(lines(Trickle(&bytes)).unwrap(), "1:a 3:Ċ 5:z");
        }
    }
}

#[test]
fn an_endless_line_is_refused() {
    let error = lines(b"a\n".chain(std::io::repeat(b'b'))).unwrap_err();
    assert_eq!(error.to_string(), "line 2: it is over 64 KiB long");
}

#[test]
fn a_whole_text_is_decoded_or_refused_with_the_cause() {
    let read = |bytes: &[u8]| text::read_to_string(bytes, Bytes(5)).map_err(|e| e.to_string());
    for bytes in encodings("é\nab") {
        assert_eq!(read(&bytes).unwrap(), "é\nab");
    }
    assert_eq!(read(b"abcdef").unwrap_err(), "it is over 5 B");
    assert_eq!(read(b"a\n\xe9b").unwrap_err(), "line 2: it is not UTF-8");
}

#[test]
fn toml_keys_may_be_in_either_case_and_values_keep_theirs() {
    #[derive(Debug, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Rule {
        unit: String,
    }
    #[derive(Debug, Deserialize)]
    struct File {
        rule: Vec<Rule>,
    }
    let file: File = text::from_toml("[[Rule]]\nUNIT = 'MySQL'").unwrap();
    assert_eq!(file.rule[0].unit, "MySQL");
    let twice = text::from_toml::<File>("[[rule]]\nunit = 'a'\nUnit = 'b'").unwrap_err();
    assert!(twice.to_string().starts_with("line 3: unknown field `Unit`"), "{twice}");
}

#[test]
fn a_long_text_loses_its_middle() {
    assert_eq!(text::shorten("àbcé", 4), "àbcé");
    assert_eq!(text::shorten("àbcdef", 4), "àb…ef");
}

#[test]
fn a_mistyped_entry_is_no_title() {
    for title in ["address,latency", "Dec 2026 run", "2026-12-25", "decade", "pid 198273", "data1"]
    {
        assert!(text::may_be_title(title.as_bytes()), "{title}");
    }
    for entry in ["7f3a1020zb40", "Ox7f3a10204b40", "\"0X1g\"", "20000o-400000 4K", "L 0400z000,8"]
    {
        assert!(!text::may_be_title(entry.as_bytes()), "{entry}");
    }
}
