//! Miss lists, access counts and hints. The content tells which.

use pagefit_types::histogram::{Histogram, HistogramBuilder};
use pagefit_types::text::{self, Line};
use pagefit_types::{Address, Bytes, Range};
use std::io::Read;

/// Page numbers in access counts are in these, and samples are counted by them.
const PAGE: Bytes = Bytes::kib(4);
const MAX_HINTS: usize = 1 << 22;
/// The planner's prices are exact up to here.
const MAX_TOTAL: u64 = 1 << 52;
/// This is 2^20 huge pages, the most translations that the planner lays.
const MAX_HINTED: Bytes = Bytes::mib(2 << 20);

#[derive(Debug, thiserror::Error)]
pub enum TextError {
    #[error(transparent)]
    Text(#[from] text::Error),
    #[error("line 1: the file holds no addresses; it is empty")]
    Empty,
    #[error("every count in it is zero")]
    NoHits,
    #[error("all {0} of its addresses are the kernel's or null (access counts take page numbers)")]
    AllSkipped(u64),
    #[error("its ranges add up to over {MAX_HINTED}, the most that can be planned from hints")]
    TooWide,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Content {
    Samples(Histogram),
    /// Hottest first.
    Hints(Vec<Range>),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Import {
    pub content: Content,
    /// The entries that no process can map: kernel addresses, and null.
    pub skipped: u64,
}

impl Content {
    /// The content as counts. Each page of a hint counts once for every hint from it to the last.
    pub fn into_histogram(self) -> Result<Histogram, TextError> {
        let hints = match self {
            Self::Samples(samples) => return Ok(samples),
            Self::Hints(hints) => hints,
        };
        if hints.iter().map(|r| r.size()).sum::<Bytes>() > MAX_HINTED {
            return Err(TextError::TooWide);
        }
        let mut builder = HistogramBuilder::new(PAGE);
        for (i, &range) in hints.iter().enumerate() {
            builder.add_range(range, (hints.len() - i) as u64);
        }
        Ok(builder.finish())
    }
}

#[derive(Clone, Copy)]
enum Entry {
    Miss(Address),
    Count(Address, u64),
    Hint(Range),
}

impl Entry {
    fn form(self) -> &'static str {
        match self {
            Self::Miss(_) => "a hex address",
            Self::Count(..) => "0xPAGE -> HITS",
            Self::Hint(_) => "0xSTART-0xEND",
        }
    }
}

/// Takes a hex number off the front.
fn hex(text: &[u8]) -> Option<(u64, &[u8])> {
    let text = text.strip_prefix(b"0x").or(text.strip_prefix(b"0X")).unwrap_or(text);
    let (mut value, mut length) = (0_u64, 0);
    while let Some(digit) = text.get(length).and_then(|&byte| char::from(byte).to_digit(16)) {
        (value, length) = (value.checked_mul(16)? | u64::from(digit), length + 1);
    }
    (length > 0).then(|| (value, &text[length..]))
}

fn ends_a_column(rest: &[u8]) -> bool {
    rest.first().is_none_or(|byte| b" \t,;\"#".contains(byte))
}

fn is_decimal(word: &[u8]) -> bool {
    (14..=15).contains(&word.len())
        && !word.starts_with(b"0")
        && word.iter().all(u8::is_ascii_digit)
}

fn parse(line: &[u8]) -> Option<Entry> {
    let (first, rest) = hex(line.strip_prefix(b"\"").unwrap_or(line))?;
    if let Some(hits) = rest.trim_ascii_start().strip_prefix(b"->") {
        let hits = hits.trim_ascii_start();
        let (digits, rest) =
            hits.split_at(hits.iter().take_while(|byte| byte.is_ascii_digit()).count());
        // "1,200" is not one hit and a further column.
        let grouped = digits.len() <= 3
            && matches!(rest, [b',' | b' ', a, b, c, more @ ..] if [a, b, c].iter().all(|d| d.is_ascii_digit()) && ends_a_column(more));
        let hits = std::str::from_utf8(digits)
            .ok()?
            .parse()
            .ok()
            .filter(|_| ends_a_column(rest) && !grouped)?;
        return Some(Entry::Count(Address(first.checked_mul(PAGE.0)?), hits));
    }
    // In "0x1000 -5" the dash starts a further column, not a range.
    let dash = rest.strip_prefix(b"-").or(rest
        .strip_prefix(b" - ")
        .filter(|end| end.starts_with(b"0x") || end.starts_with(b"0X")));
    if let Some(end) = dash {
        let (end, rest) = hex(end.trim_ascii_start())?;
        return ends_a_column(rest)
            .then_some(Entry::Hint(Range::new(Address(first), Address(end))));
    }
    // Neither a short word such as "dd" nor a long decimal number is taken for hex.
    let word = &line[..line.len() - rest.len()];
    let is_word = word.len() < 4 && first > 0 && !word.starts_with(b"0") && !rest.is_empty();
    let is_count = rest.trim_ascii_start().starts_with(b"=>");
    (ends_a_column(rest) && !is_word && !is_decimal(word) && !is_count)
        .then_some(Entry::Miss(Address(first)))
}

struct Reader {
    samples: HistogramBuilder,
    hints: Vec<Range>,
    form: Option<&'static str>,
    /// What is wrong with the first line, if it was taken for a title.
    title: Option<text::Error>,
    /// Whether some line's first column was more than decimal digits.
    has_hex: bool,
    /// Until then, the first line that has an address in another column.
    misplaced: Option<text::Error>,
    total: u64,
    skipped: u64,
}

fn columns(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.split(|&byte| ends_a_column(&[byte])).filter(|column| !column.is_empty())
}

fn starts_with_decimal(line: &[u8]) -> bool {
    columns(line).next().is_some_and(|first| first.iter().all(u8::is_ascii_digit))
}

/// For a line like those of `perf script -F pid,addr`.
fn misplaced_address(line: &[u8]) -> Option<String> {
    let first = columns(line).next().filter(|_| starts_with_decimal(line))?;
    let (column, address) =
        (1..).zip(columns(line)).skip(1).find(|c| text::resembles_address(c.1))?;
    Some(format!(
        "column 1, {}, looks like a pid or a count, and column {column}, {}, like the address; put the address first, as `perf script -F addr` does, or write it with 0x if it is first already",
        text::quote(first),
        text::quote(address)
    ))
}

fn complaint(line: &[u8], form: Option<&str>) -> String {
    if line.contains(&0) {
        return "this is binary data, not text".into();
    }
    let has = |part: &[u8]| line.windows(part.len()).any(|window| window == part);
    let is_grouped = |w: &[u8]| {
        b", ".contains(&w[1]) && w[0].is_ascii_digit() && w[2..].iter().all(u8::is_ascii_digit)
    };
    let why = if columns(line).next().is_some_and(is_decimal) {
        "; it looks decimal, and if it is hex it needs 0x"
    } else if has(b"->") && line.windows(5).any(is_grouped) {
        "; a count takes no thousands separator"
    } else if has(b": ") {
        "; if this is from `perf script`, give it -F addr, or give pagefit the perf.data"
    } else if let Some(columns) = misplaced_address(line) {
        return columns;
    } else {
        ""
    };
    let form = form.unwrap_or("a hex address, 0xPAGE -> HITS or 0xSTART-0xEND");
    format!("{} is not {form}{why}", text::quote(line))
}

impl Reader {
    fn take(&mut self, whole: Line) -> Result<(), text::Error> {
        let (line, fail) = (whole.text, |cause: String| Err(whole.error(cause)));
        if line.starts_with(b"#") || line.iter().all(|byte| b",; \t".contains(byte)) {
            return Ok(());
        }
        let entry = parse(line);
        if self.form.is_none() && self.title.is_none() && text::may_be_title(line) {
            // "Dec 2026" and "2026 misses" begin with hex digits too, but with too few.
            let wordy =
                matches!(entry, Some(Entry::Miss(at)) if at.0 <= 0xffff && line.contains(&b' '));
            if entry.is_none() || wordy {
                self.title = Some(whole.error(complaint(line, None)));
                return Ok(());
            }
        }
        let Some(entry) = entry.filter(|e| e.form() == *self.form.get_or_insert(e.form())) else {
            return fail(complaint(line, self.form));
        };
        // One address can have only decimal digits by chance, but not all those of a file.
        self.has_hex =
            self.has_hex || !matches!(entry, Entry::Miss(_)) || !starts_with_decimal(line);
        if !self.has_hex && self.misplaced.is_none() {
            self.misplaced = misplaced_address(line).map(|cause| whole.error(cause));
        }
        let (at, count) = match entry {
            Entry::Miss(at) => (at, 1),
            Entry::Count(at, hits) => (at, hits),
            Entry::Hint(range) if range.is_empty() => {
                return fail(format!("{range} does not end above its start; it may be cut short"));
            }
            Entry::Hint(range) => (range.start, 1),
        };
        self.total = self.total.saturating_add(count);
        match entry {
            _ if self.total > MAX_TOTAL => {
                return fail("the counts add up to more than 2^52".into());
            }
            _ if at.is_kernel() => self.skipped += 1,
            Entry::Hint(_) if self.hints.len() == MAX_HINTS => {
                return fail(format!("a file may hold {MAX_HINTS} hints; keep the hottest"));
            }
            Entry::Hint(range) => self.hints.push(Range::at(at.untagged(), range.size())),
            // This is how perf prints a sample that has no address.
            _ if line == b"0" => self.skipped += 1,
            _ => self.samples.add(at.untagged(), count),
        }
        Ok(())
    }
}

/// Reads any of the three formats, a line at a time.
pub fn read(input: impl Read) -> Result<Import, TextError> {
    let mut reader = Reader {
        samples: HistogramBuilder::new(PAGE),
        hints: Vec::new(),
        form: None,
        title: None,
        has_hex: false,
        misplaced: None,
        total: 0,
        skipped: 0,
    };
    text::for_each_line(input, |line| reader.take(line))?;
    if let Some(error) = reader.misplaced.filter(|_| !reader.has_hex) {
        return Err(error.into());
    }
    let (samples, skipped) = (reader.samples.finish(), reader.skipped);
    match reader.title {
        _ if !reader.hints.is_empty() => {
            Ok(Import { content: Content::Hints(reader.hints), skipped })
        }
        _ if samples.total() > 0 => Ok(Import { content: Content::Samples(samples), skipped }),
        _ if skipped > 0 => Err(TextError::AllSkipped(skipped)),
        Some(error) if reader.form.is_none() => Err(error.into()),
        _ if reader.form.is_some() => Err(TextError::NoHits),
        _ => Err(TextError::Empty),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn error(text: &[u8]) -> String {
        read(text).unwrap_err().to_string()
    }

    #[test]
    fn kernel_addresses_are_skipped_and_counted() {
        let import =
            read(&b"0x7f0000001000-0x7f0000003000\n0xff800008000000-0xff800008200000\n"[..])
                .unwrap();
        let kept = Range::at(Address(0x7f00_0000_1000), Bytes::kib(8));
        assert_eq!(import, Import { content: Content::Hints(vec![kept]), skipped: 1 });
    }

    #[test]
    fn access_counts_are_by_page_number() {
        let samples =
            read(&b"0x7f001 -> 5\n0x7f001 -> 2\n"[..]).unwrap().content.into_histogram().unwrap();
        assert_eq!(samples.pages(), [(Address(0x7f00_1000), 7)]);
    }

    #[test]
    fn errors_name_the_line_and_the_cause() {
        assert!(error(b"\n\n").contains("empty"));
        assert!(error(b"\x7fELF\0\0\n").starts_with("line 1: this is binary"));
        assert!(error(b"0x1000\r\n\r\n0x20zz\r\n").starts_with("line 3: \"0x20zz\" is not a hex"));
        assert!(error(b"0x1000-0x2000\n0x3000").starts_with("line 2: \"0x3000\" is not 0xSTART"));
        assert!(error(b"0x1000-0x2000\n0x3000-0x4").contains("cut short"));
        for text in ["0x1 -> 1,200", "0x1 => 812", "139637976727552", "dd 1234 5.1: 7f3a10204000"] {
            assert!(error(text.as_bytes()).starts_with("line 1"), "{text}");
        }
        assert!(error(b"0x1 -> 4\n0x2 -> ").starts_with("line 2"));
        assert!(error(b"0x10000000000000000\n").starts_with("line 1"));
    }

    #[test]
    fn an_address_of_decimal_digits_is_read_among_others() {
        let import = read(&b"601040 7f35c9600110\n60a040 7f35c9600110\n"[..]).unwrap();
        let pages = [(Address(0x60_1000), 1), (Address(0x60_a000), 1)];
        assert_eq!(import.content.into_histogram().unwrap().pages(), pages);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_file_as_people_save_it_reads_as_the_clean_one(
            pages in prop::collection::vec(0x100..1u64 << 35, 1..30),
            form in 0..3,
            title in prop::sample::select(vec!["", "address,latency\n", "Dec 2026 run\n", "2026-12-25\n", "# note\n"]),
            end in prop::sample::select(vec!["\n", "\r\n", "\r", " \n\n", "\t12 0x5\n", ",7\n,\n"]),
            (upper, bare, bom, utf16) in any::<(bool, bool, bool, bool)>(),
        ) {
            let line = |page: &u64| match form {
                0 => format!("{:#x}\n", page << 12),
                1 => format!("{page:#x} -> 3\n"),
                _ => format!("{:#x}-{:#x}\n", page << 12, (page + 9) << 12),
            };
            let clean: String = pages.iter().map(line).collect();
            let mut text = format!("{title}{}", clean.replace('\n', end).replace("0x", if bare { "" } else { "0x" }));
            text = if upper { text.to_uppercase() } else { text };
            text.insert_str(0, if bom || utf16 { "\u{feff}" } else { "" });
            let bytes = if utf16 { text.encode_utf16().flat_map(u16::to_le_bytes).collect() } else { text.into_bytes() };
            prop_assert_eq!(read(&bytes[..]).unwrap(), read(clean.as_bytes()).unwrap());
        }

        #[test]
        fn any_text_is_read_or_refused_with_a_reason(text in "[0-9a-fx>, \n-]{0,80}") {
            if let Err(error) = read(text.as_bytes()) {
                prop_assert!(error.to_string().starts_with("line ") || matches!(error, TextError::AllSkipped(_)));
            }
        }
    }
}
