//! Imports `perf.data`: PEBS and IBS samples, SPE traces, and any other event with data addresses.

mod error;
pub mod event;
mod history;
mod machine;
mod pile;
pub mod stacks;
mod stream;

use crate::unnamed::PAGES;
use crate::{spe, stall_ns};
use error::MAX_HISTORY;
pub use error::PerfError;
use event::{Drawn, Event, Fields, Tlb};
use history::History;
use pagefit_linux::ring::{AUX_COLLISION, AUX_CUT};
use pagefit_types::Address;
use pagefit_types::histogram::Histogram;
use pagefit_types::profile::{Kind, Profile, Sample};
use pile::{Kept, Pile};
use std::collections::HashMap;
use std::io::BufRead;
use stream::{Record, Visitor};

const LOST: u32 = 2;
const SAMPLE: u32 = 9;
const AUX: u32 = 11;
const LOST_SAMPLES: u32 = 13;
/// From here on, records are perf's own and not the kernel's.
const USER_KINDS: u32 = 64;
const AUXTRACE_INFO: u32 = 70;
const TIME_CONV: u32 = 79;
const ARM_SPE: u32 = 4;
/// Marks a `LOST_SAMPLES` record that counts what the user's own BPF filter dropped.
const FILTERED: u16 = 1 << 15;

const MAX_IDS: usize = 1 << 20;

/// Whether a file that begins so is perf's.
pub fn is_perf_data(head: &[u8]) -> bool {
    [b"PERFILE2", b"2ELIFREP", b"PERFFILE"].iter().any(|magic| head.starts_with(*magic))
}

pub struct Recording {
    /// It holds an even share of the samples, if they are many.
    pub profile: Profile,
    /// All of them.
    pub counts: Histogram,
    pub tally: Tally,
}

/// What became of the samples that are not in the counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Every sample in the file, those in the counts too.
    pub all: u64,
    pub without_address: u64,
    pub of_others: u64,
    pub in_kernel: u64,
    /// They hit the TLB, or do not say while others do.
    pub no_miss: u64,
    /// Never written, for want of room in a buffer.
    pub lost: u64,
    /// The pieces of trace that lost an unknown number, to a full buffer and to collisions.
    pub cut: u64,
    pub collided: u64,
    /// In a recording of several processes, those that do not say whose they are.
    pub unsigned: u64,
}

/// Turns ticks of the system counter into perf's nanoseconds.
#[derive(Clone, Copy)]
struct Conversion {
    shift: u32,
    multiplier: u64,
    zero: u64,
    /// The counter's value at a known time and its width, where it is narrow enough to wrap.
    window: Option<(u64, u64)>,
}

impl Conversion {
    fn parse(mut body: Fields) -> Option<Self> {
        let (shift, multiplier, zero) = (body.u64()?.min(63) as u32, body.u64()?, body.u64()?);
        let window = body.u64().zip(body.u64()).filter(|_| matches!(body.0, [_, 1, ..]));
        Some(Self { shift, multiplier, zero, window })
    }

    fn time(self, ticks: u64) -> u64 {
        let within =
            |(known, mask): (u64, u64)| known.wrapping_add(ticks.wrapping_sub(known) & mask);
        let ticks = u128::from(self.window.map_or(ticks, within));
        self.zero.wrapping_add(((ticks * u128::from(self.multiplier)) >> self.shift) as u64)
    }
}

struct Importer {
    only: Option<u32>,
    events: Vec<Event>,
    event_of: HashMap<u64, usize>,
    history: History,
    /// The samples of the best kind so far: misses, once any sample has told of the TLB.
    pile: Pile,
    basis: Kind,
    tally: Tally,
    /// The sums of the `LOST` and of the `LOST_SAMPLES` records. perf ends a file with one of the
    /// second kind, which counts the losses of the first again.
    lost: [u64; 2],
    /// The sampling period of the SPE event, if there is one.
    spe_period: Option<u64>,
    conversion: Option<Conversion>,
    /// The latest time in any record, for those that have none.
    latest: u64,
}

impl Importer {
    fn take(&mut self, drawn: Drawn, walk_cycles: Option<u16>) {
        let Drawn { ip, pid, time, address, period, tlb } = drawn;
        let tally = &mut self.tally;
        tally.all += 1;
        if tlb != Tlb::Untold && self.basis == Kind::Access {
            tally.no_miss += std::mem::replace(&mut self.pile, Pile::new()).total;
            self.basis = Kind::Miss;
        }
        if address == Address(0) {
            tally.without_address += 1;
        } else if self.only.is_some() && pid != self.only {
            tally.of_others += 1;
        } else if address.is_kernel() {
            tally.in_kernel += 1;
        } else if self.basis == Kind::Miss && tlb != Tlb::Miss {
            tally.no_miss += 1;
        } else {
            let weight_ns = stall_ns(period, walk_cycles).filter(|_| tlb == Tlb::Miss);
            let sample = Sample { weight_ns, ..Sample::new(address.untagged(), 0, self.basis) };
            self.pile.add(Kept { time, pid: pid.unwrap_or(0), ip, sample });
        }
    }

    /// Records that perf made up itself have the id zero.
    fn event_with(&self, id: Option<u64>, offset: u64) -> Result<&Event, PerfError> {
        let index =
            id.filter(|&id| id != 0 && self.events.len() > 1).map(|id| self.event_of.get(&id));
        let event = index.unwrap_or(Some(&0)).and_then(|&index| self.events.get(index));
        event.ok_or_else(|| PerfError::Damaged(offset, "a record is of no known event".into()))
    }
}

impl Visitor for Importer {
    fn event(&mut self, event: Event, mut ids: Fields, offset: u64) -> Result<(), PerfError> {
        self.event_of.extend(std::iter::from_fn(|| ids.u64()).map(|id| (id, self.events.len())));
        self.events.push(event);
        if self.events.len() + self.event_of.len() > MAX_IDS {
            return Err(PerfError::TooEventful(offset));
        }
        Ok(())
    }

    fn record(&mut self, Record { offset, kind, misc, body }: Record) -> Result<(), PerfError> {
        let (mut fields, short) = (Fields(body), || PerfError::too_short(offset));
        match kind {
            SAMPLE => {
                let position = self.event_with(None, offset)?.id_position();
                let id = position.and_then(|words| fields.skip_words(words).and(fields.u64()));
                let mut drawn = self.event_with(id, offset)?.sample(body).ok_or_else(short)?;
                // A guest's addresses mean nothing in the process that runs it.
                if misc & 7 >= 4 {
                    drawn.address = Address(0);
                }
                self.latest = self.latest.max(drawn.time);
                self.take(drawn, None);
            }
            LOST_SAMPLES if misc & FILTERED != 0 => {}
            LOST | LOST_SAMPLES => {
                let lost = fields.skip_words((kind == LOST).into()).and(fields.u64());
                let sum = &mut self.lost[usize::from(kind == LOST_SAMPLES)];
                *sum = sum.saturating_add(lost.ok_or_else(short)?);
                self.tally.lost = self.tally.lost.max(*sum);
            }
            AUX => {
                let flags = fields.skip_words(2).and(fields.u64()).ok_or_else(short)?;
                self.tally.cut += u64::from(flags & AUX_CUT != 0);
                self.tally.collided += u64::from(flags & AUX_COLLISION != 0);
            }
            AUXTRACE_INFO if fields.u64().is_some_and(|kind| kind as u32 == ARM_SPE) => {
                // Later versions of this record name the PMU elsewhere, but it is the only one
                // with a number of its own beside the dummy event.
                let event = self.events.iter().find(|event| event.pmu > 5);
                self.spe_period = Some(event.map_or(0, |event| event.period));
            }
            TIME_CONV => self.conversion = Conversion::parse(fields),
            stream::BUILD_ID => self.history.note_build_id(fields).ok_or_else(short)?,
            ..USER_KINDS => {
                let id = self.event_with(None, offset)?.trailing_id(body);
                let time = self.event_with(id, offset).map_or(0, |event| event.trailing_time(body));
                self.latest = self.latest.max(time);
                self.history.note(kind, misc, fields, time).ok_or_else(short)?;
            }
            _ => {}
        }
        if self.history.size() > MAX_HISTORY { Err(PerfError::TooEventful(offset)) } else { Ok(()) }
    }

    fn trace(
        &mut self,
        thread: u32,
        cpu: u32,
        offset: u64,
        bytes: &mut dyn BufRead,
    ) -> Result<(), PerfError> {
        let Some(period) = self.spe_period else { return Ok(()) };
        let mut decoder = spe::Decoder::default();
        while let piece @ [_, ..] = bytes.fill_buf()? {
            let length = piece.len();
            let decoded = decoder.feed(piece, |record| {
                self.tally.unsigned += u64::from(record.thread.is_none() && cpu != u32::MAX);
                // A record without a context packet goes to the thread that perf was started on.
                let thread = record.thread.or((thread != u32::MAX).then_some(thread));
                let time = record.timestamp.zip(self.conversion).map(|(ticks, by)| by.time(ticks));
                let drawn = Drawn {
                    ip: record.ip.unwrap_or_default(),
                    pid: thread.map(|thread| self.history.process_of(thread)),
                    time: time.unwrap_or(self.latest),
                    address: record.address.unwrap_or_default(),
                    period,
                    tlb: if record.walked { Tlb::Miss } else { Tlb::Hit },
                };
                self.take(drawn, record.walk_cycles);
            });
            decoded.map_err(|bad| PerfError::Damaged(offset + bad.offset, bad.to_string()))?;
            bytes.consume(length);
        }
        Ok(())
    }
}

/// Reads a recording, or the part of it that is of one process.
pub fn read(input: impl BufRead, only: Option<u32>) -> Result<Recording, PerfError> {
    let mut importer = Importer {
        only,
        events: Vec::new(),
        event_of: HashMap::new(),
        history: History::default(),
        pile: Pile::new(),
        basis: Kind::Access,
        tally: Tally::default(),
        lost: [0; 2],
        spe_period: None,
        conversion: None,
        latest: 0,
    };
    stream::read(input, &mut importer)?;
    let Importer { history, mut pile, basis, mut tally, .. } = importer;
    if !history.has_forks() {
        tally.unsigned = 0;
    }
    match only {
        _ if pile.total > 0 => {}
        _ if tally.all == 0 => return Err(PerfError::NoSamples),
        _ if tally.all == tally.without_address => return Err(PerfError::NoAddresses(tally.all)),
        Some(pid) if tally.in_kernel + tally.no_miss == 0 => {
            return Err(PerfError::NoSuchProcess(pid));
        }
        _ => return Err(PerfError::NoMisses(tally.all)),
    }
    let (kept, mut profile) =
        (pile.take_kept(), Profile { basis, ..Profile::new("perf.data", PAGES) });
    let counts = pile.counts.finish();
    history.replay(kept, &mut profile);
    Ok(Recording { profile, counts, tally })
}
