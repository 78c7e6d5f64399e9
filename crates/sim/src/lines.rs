//! Reads lists whose lines begin with `0xSTART-0xEND`.

use pagefit_types::Range;
use pagefit_types::text;
use std::io::Read;

const MAX_RANGES: usize = 1 << 24;
/// No machine has more address bits, and sums of two such addresses cannot overflow.
pub const ADDRESS_LIMIT: u64 = 1 << 57;

#[derive(Debug, thiserror::Error)]
pub enum ListError {
    #[error(transparent)]
    Text(#[from] text::Error),
    #[error("it lists no ranges")]
    Empty,
}

fn range(field: &str) -> Option<Range> {
    let (start, end) = field.split_once('-')?;
    Some(Range::new(start.parse().ok()?, end.parse().ok()?))
}

/// Gives the ranges in order, with what `parse` makes of their other fields. Blank lines, `#`
/// comments and a title are skipped.
pub fn read_list<T>(
    reader: impl Read,
    example: &str,
    parse: impl Fn(Range, &[&str]) -> Result<T, String>,
) -> Result<Vec<T>, ListError> {
    let (mut items, mut is_first) = (Vec::new(), true);
    text::for_each_line(reader, |line| {
        let wrong = |cause: String| line.error(cause);
        let lower = String::from_utf8_lossy(line.text).to_ascii_lowercase();
        let content = lower.split('#').next().unwrap_or("");
        let is_gap = |c: char| c.is_whitespace() || matches!(c, ',' | ';' | '"');
        let fields: Vec<&str> = content.split(is_gap).filter(|field| !field.is_empty()).collect();
        let Some((first, rest)) = fields.split_first() else { return Ok(()) };
        let is_title = std::mem::take(&mut is_first) && text::may_be_title(line.text);
        match range(first) {
            None if is_title => {}
            None => return Err(wrong(format!("it is not like {example}"))),
            Some(range) if range.is_empty() || range.end.0 > ADDRESS_LIMIT => {
                return Err(wrong(format!("{range} is empty, or beyond 57 bits")));
            }
            Some(_) if items.len() == MAX_RANGES => {
                return Err(wrong(format!("there are over {MAX_RANGES} ranges")));
            }
            Some(range) => items.push((range, line.number, parse(range, rest).map_err(wrong)?)),
        }
        Ok(())
    })?;
    items.sort_unstable_by_key(|item| item.0);
    if let Some([a, b]) = items.windows(2).find(|pair| pair[0].0.overlaps(pair[1].0)) {
        let cause = format!("it overlaps line {}", a.1.min(b.1));
        return Err(text::Error::Line { line: a.1.max(b.1), cause }.into());
    } else if items.is_empty() {
        return Err(ListError::Empty);
    }
    Ok(items.into_iter().map(|item| item.2).collect())
}

/// Ranges of free physical memory. Further columns are ignored, unless they hold addresses.
pub fn read_ranges(reader: impl Read) -> Result<Vec<Range>, ListError> {
    let parse = |range, rest: &[&str]| match rest.iter().find(|field| field.starts_with("0x")) {
        Some(_) => Err("it has more addresses than those of one range".into()),
        None => Ok(range),
    };
    read_list(reader, "0x40000000-0x48000000", parse).map(Range::merge)
}
