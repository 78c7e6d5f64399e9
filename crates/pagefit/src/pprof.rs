//! A profile in the format of pprof's `profile.proto`.
//!
//! A sample's stack is the function that stalled, under its allocation, under the code that first touched that.

use pagefit_types::allocation::{self, Frame};
use pagefit_types::profile::Profile;
use prost::Message;
use std::collections::{BTreeMap, HashMap};

#[derive(Message)]
struct Pprof {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(int64, tag = "10")]
    duration_nanos: i64,
}

#[derive(Message)]
struct ValueType {
    #[prost(int64, tag = "1")]
    kind: i64,
    #[prost(int64, tag = "2")]
    unit: i64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    values: Vec<i64>,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function: u64,
    #[prost(int64, tag = "2")]
    line: i64,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "2")]
    name: i64,
    #[prost(int64, tag = "4")]
    file: i64,
}

impl Pprof {
    fn string(&mut self, text: &str) -> i64 {
        self.strings.push(crate::output::text(text));
        self.strings.len() as i64 - 1
    }

    /// Returns its id.
    fn add_location(&mut self, frame: &Frame) -> u64 {
        let (path, line) = frame.source.clone().unwrap_or_default();
        let (id, name, file) =
            (self.locations.len() as u64 + 1, self.string(&frame.function), self.string(&path));
        self.functions.push(Function { id, name, file });
        self.locations.push(Location { id, lines: vec![Line { function: id, line: line.into() }] });
        id
    }
}

pub fn encode(profile: &Profile) -> Vec<u8> {
    let mut sums = BTreeMap::<_, (i64, i64)>::new();
    for (_, sample) in profile.regions.iter().flat_map(|region| profile.placed_in(region)) {
        let sum = sums.entry((sample.allocation, sample.function)).or_default();
        *sum = (sum.0 + 1, sum.1 + i64::from(sample.weight_ns.unwrap_or(0)));
    }
    let duration_nanos = (profile.seconds * 1e9) as i64;
    let mut pprof = Pprof { strings: vec![String::new()], duration_nanos, ..Pprof::default() };
    // pprof shows the last kind at first, and a list of addresses has no times.
    let kinds = 1 + usize::from(sums.values().any(|sum| sum.1 > 0));
    for (kind, unit) in [("samples", "count"), ("stalled", "nanoseconds")].into_iter().take(kinds) {
        let own = ValueType { kind: pprof.string(kind), unit: pprof.string(unit) };
        pprof.sample_types.push(own);
    }
    let (mut ids, named) =
        (HashMap::new(), |function: String| Frame { function, ..Frame::default() });
    let names = allocation::names(&profile.allocations);
    for ((allocation, function), (count, stalled)) in sums {
        let maker = allocation.map(|i| &profile.allocations[i as usize].maker);
        let frames =
            (function.map(|i| named(profile.functions[i as usize].name.clone())).into_iter())
                .chain(allocation.map(|i| named(format!("memory: {}", names[i as usize].0))))
                .chain(maker.into_iter().flat_map(|maker| maker.stack.clone()));
        let id = |frame| *ids.entry(frame).or_insert_with_key(|frame| pprof.add_location(frame));
        let locations = frames.map(id).collect();
        pprof.samples.push(Sample { locations, values: [count, stalled][..kinds].to_vec() });
    }
    pprof.encode_to_vec()
}
