//! A process's translation sizes: a `0xSTART-0xEND SIZE` line for each run of one size.

use pagefit_core::{Address, Bytes, Range};
use std::io::{self, BufRead, Read};

const MAX_LINE: u64 = 4096;
const MAX_RUNS: usize = 1 << 24;

#[derive(Debug, thiserror::Error)]
pub enum MapError {
    #[error("{0}")]
    Read(#[from] io::Error),
    #[error("line {0}: {1}")]
    Line(usize, String),
    #[error("it lists no translations")]
    Empty,
}

#[derive(Debug, PartialEq, Eq)]
pub struct PageMap {
    /// In address order.
    runs: Vec<(Range, Bytes)>,
}

fn parse(line: &str) -> Option<(Range, Bytes)> {
    let (range, size) = line.split_once([' ', '\t', ',', ';'])?;
    let (start, end) = range.trim_matches('"').split_once('-')?;
    let size = size.trim_matches([' ', '\t', ',', ';', '"']);
    Some((Range::new(start.parse().ok()?, end.parse().ok()?), size.parse().ok()?))
}

impl PageMap {
    /// Blank lines, `#` comments and a title are skipped.
    pub fn read(mut reader: impl BufRead) -> Result<Self, MapError> {
        let (mut runs, mut raw, mut may_be_title) = (Vec::new(), Vec::new(), true);
        for number in 1.. {
            let wrong = |cause: String| Err(MapError::Line(number, cause));
            raw.clear();
            match reader.by_ref().take(MAX_LINE).read_until(b'\n', &mut raw)? as u64 {
                0 => break,
                MAX_LINE => return wrong(format!("it is over {MAX_LINE} bytes long")),
                _ => {}
            }
            let line = String::from_utf8_lossy(&raw).to_lowercase();
            let line = line.trim_start_matches('\u{feff}').split('#').next().unwrap_or("").trim();
            let Some((range, size)) = parse(line) else {
                if line.is_empty() || !line.starts_with("0x") && std::mem::take(&mut may_be_title) {
                    continue;
                }
                return wrong("it is not like 0x200000-0x600000 2M".into());
            };
            if !size.0.is_power_of_two() || size < Bytes::kib(4) {
                return wrong(format!("{size} is not a power of two of 4K or more"));
            } else if range.is_empty() || !(range.start.0 | range.end.0).is_multiple_of(size.0) {
                return wrong(format!("{range} is not made of aligned translations of {size}"));
            } else if runs.len() == MAX_RUNS {
                return wrong(format!("there are over {MAX_RUNS} ranges"));
            }
            may_be_title = false;
            runs.push((range, size, number));
        }
        runs.sort_unstable();
        if let Some([a, b]) = runs.windows(2).find(|pair| pair[0].0.overlaps(pair[1].0)) {
            return Err(MapError::Line(a.2.max(b.2), format!("it overlaps line {}", a.2.min(b.2))));
        } else if runs.is_empty() {
            return Err(MapError::Empty);
        }
        Ok(Self { runs: runs.into_iter().map(|(range, size, _)| (range, size)).collect() })
    }

    pub fn size_at(&self, address: Address) -> Option<Bytes> {
        let run = self.runs.get(self.runs.partition_point(|run| run.0.end <= address))?;
        run.0.contains(address).then_some(run.1)
    }
}
