//! One event's attributes, and the records that they lay out, as in perf_event_open(2).

use pagefit_types::Address;

const IP: u64 = 1;
const TID: u64 = 1 << 1;
const TIME: u64 = 1 << 2;
const ADDR: u64 = 1 << 3;
const READ: u64 = 1 << 4;
const CALLCHAIN: u64 = 1 << 5;
const ID: u64 = 1 << 6;
const CPU: u64 = 1 << 7;
const PERIOD: u64 = 1 << 8;
const STREAM_ID: u64 = 1 << 9;
const RAW: u64 = 1 << 10;
const BRANCH_STACK: u64 = 1 << 11;
const REGS_USER: u64 = 1 << 12;
const STACK_USER: u64 = 1 << 13;
const WEIGHT: u64 = 1 << 14 | 1 << 24;
const DATA_SRC: u64 = 1 << 15;
const IDENTIFIER: u64 = 1 << 16;

/// Reads little-endian fields off the front of a record.
#[derive(Clone, Copy)]
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn bytes(&mut self, count: u64) -> Option<&'a [u8]> {
        self.0.split_off(..usize::try_from(count).ok()?)
    }

    pub fn u32(&mut self) -> Option<u32> {
        Some(u32::from_le_bytes(*self.bytes(4)?.first_chunk()?))
    }

    pub fn u64(&mut self) -> Option<u64> {
        Some(u64::from_le_bytes(*self.bytes(8)?.first_chunk()?))
    }

    pub fn skip_words(&mut self, count: u64) -> Option<()> {
        self.bytes(count.checked_mul(8)?).map(drop)
    }

    /// The text up to the first zero byte.
    pub fn text(self) -> String {
        String::from_utf8_lossy(self.0.split(|&byte| byte == 0).next().unwrap_or(&[])).into_owned()
    }
}

/// What a sample says of its access's translation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tlb {
    Miss,
    Hit,
    Untold,
}

impl Tlb {
    fn of(data_source: u64) -> Self {
        let [hit, miss, first_level, later] =
            [2, 4, 8, 0x30].map(|bits| data_source >> 26 & bits != 0);
        match (hit, miss) {
            (_, true) if later || !first_level => Self::Miss,
            (false, false) => Self::Untold,
            _ => Self::Hit,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Drawn {
    pub ip: Address,
    pub pid: Option<u32>,
    pub time: u64,
    /// Zero if it has none.
    pub address: Address,
    pub period: u64,
    pub tlb: Tlb,
}

#[derive(Clone, Debug, Default)]
pub struct Event {
    pub pmu: u32,
    config: u64,
    /// Zero if it samples at a frequency.
    pub period: u64,
    fields: u64,
    read_format: u64,
    /// Whether records other than samples end in some of the same fields.
    has_trailer: bool,
    branch_format: u64,
    user_registers: u64,
}

fn count(bits: u64) -> u64 {
    bits.count_ones().into()
}

impl Event {
    pub fn with_fields(fields: u64) -> Self {
        Self { fields, ..Self::default() }
    }

    /// Takes a `perf_event_attr` of any version off the front.
    pub fn parse(fields: &mut Fields) -> Option<Self> {
        let mut head = *fields;
        let (pmu, size) = (head.u32()?, head.u32()?);
        let attr = fields.bytes(size.max(64).into())?;
        let at =
            |offset: usize| attr.get(offset..).and_then(|rest| Fields(rest).u64()).unwrap_or(0);
        Some(Self {
            pmu,
            config: at(8),
            period: if at(40) >> 10 & 1 == 1 { 0 } else { at(16) },
            fields: at(24),
            read_format: at(32),
            has_trailer: at(40) >> 18 & 1 == 1,
            branch_format: at(72),
            user_registers: at(80),
        })
    }

    /// Whether it counts nothing but data TLB misses.
    fn counts_misses(&self) -> bool {
        match self.pmu {
            // A cache event: the data TLB, any operation, a miss.
            3 => self.config & 0xff_00ff == 0x1_0003,
            // Intel's loads and stores that missed the STLB. Hybrid cores number their PMUs from 6.
            4 | 6.. => [0x11d0, 0x12d0].contains(&(self.config & 0xffff)),
            _ => false,
        }
    }

    /// Where a sample holds its event's id, in words from the start.
    pub fn id_position(&self) -> Option<u64> {
        match self.fields {
            fields if fields & IDENTIFIER != 0 => Some(0),
            fields if fields & ID != 0 => Some(count(fields & (IP | TID | TIME | ADDR))),
            _ => None,
        }
    }

    /// The event's id at the end of a record other than a sample, where events differ in layout.
    pub fn trailing_id(&self, body: &[u8]) -> Option<u64> {
        let last = body.last_chunk().filter(|_| self.has_trailer && self.fields & IDENTIFIER != 0);
        last.map(|&word| u64::from_le_bytes(word))
    }

    /// The time at the end of such a record, or zero.
    pub fn trailing_time(&self, body: &[u8]) -> u64 {
        let back = 8 * (1 + count(self.fields & (ID | STREAM_ID | CPU | IDENTIFIER))) as usize;
        let at =
            body.len().checked_sub(back).filter(|_| self.has_trailer && self.fields & TIME != 0);
        at.and_then(|at| Fields(&body[at..]).u64()).unwrap_or(0)
    }

    /// None if the record is too short for its fields.
    pub fn sample(&self, body: &[u8]) -> Option<Drawn> {
        let mut rest = Fields(body);
        let mut word = |field: u64| if self.fields & field == 0 { Some(0) } else { rest.u64() };
        let (_, ip, thread, time, address) =
            (word(IDENTIFIER)?, word(IP)?, word(TID)?, word(TIME)?, word(ADDR)?);
        let (_, _, _, period) = (word(ID)?, word(STREAM_ID)?, word(CPU)?, word(PERIOD)?);
        let mut tlb = Tlb::Untold;
        if self.counts_misses() {
            tlb = Tlb::Miss;
        } else if self.fields & DATA_SRC != 0 {
            self.skip_to_data_source(&mut rest)?;
            tlb = Tlb::of(rest.u64()?);
        }
        Some(Drawn {
            ip: Address(ip),
            pid: (self.fields & TID != 0).then_some(thread as u32),
            time,
            address: Address(address),
            period: if period > 0 { period } else { self.period },
            tlb,
        })
    }

    fn skip_to_data_source(&self, rest: &mut Fields) -> Option<()> {
        let has = |field: u64| self.fields & field != 0;
        if has(READ) {
            // Bits 0 and 1 add times, 2 and 4 add to each value, and 3 makes it a group's.
            let values = if self.read_format & 8 != 0 { rest.u64()? } else { 1 };
            rest.skip_words(count(self.read_format & 3))?;
            rest.skip_words(values.checked_mul(1 + count(self.read_format & 0x14))?)?;
        }
        if has(CALLCHAIN) {
            rest.u64().and_then(|frames| rest.skip_words(frames))?;
        }
        if has(RAW) {
            rest.u32().and_then(|size| rest.bytes(size.into()))?;
        }
        if has(BRANCH_STACK) {
            // Bit 17 adds an index, and bit 19 counters for each branch.
            let branches = rest.u64()?;
            rest.skip_words(self.branch_format >> 17 & 1)?;
            rest.skip_words(branches.checked_mul(3 + (self.branch_format >> 19 & 1))?)?;
        }
        if has(REGS_USER) && rest.u64()? != 0 {
            rest.skip_words(count(self.user_registers))?;
        }
        if has(STACK_USER)
            && let size @ 1.. = rest.u64()?
        {
            rest.bytes(size.checked_add(8)?)?;
        }
        rest.skip_words(has(WEIGHT).into())
    }
}
