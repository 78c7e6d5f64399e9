//! Writes `perf.data` as a PMU's recording would be, for perf itself and pagefit to read.

pub const PID: u32 = 4242;
pub const TABLE: u64 = 0x7f00_0000_0000;
pub const CODE: u64 = 0x40_0000;

/// IP, TID, TIME, ADDR, PERIOD and IDENTIFIER.
pub const BASIC: u64 = 0x1_010f;
pub const DATA_SOURCE: u64 = 1 << 15;
/// READ, CALLCHAIN, ID, CPU, STREAM_ID, RAW, BRANCH_STACK, REGS_USER, STACK_USER and WEIGHT_STRUCT.
pub const OPTIONAL: [u32; 10] = [4, 5, 6, 7, 9, 10, 11, 12, 13, 24];

pub fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn padded(text: &str) -> Vec<u8> {
    text.bytes().chain([0; 8]).take((text.len() + 8) / 8 * 8).collect()
}

pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, limit: u64) -> u64 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 24) % limit
    }
}

/// A recording of one event, with the id 7, in one process.
pub struct PerfFile {
    attr: Vec<u8>,
    fields: u64,
    pub data: Vec<u8>,
    time: u64,
}

const THREAD: u64 = PID as u64 * (1 << 32 | 1);

impl PerfFile {
    pub fn new(pmu: u64, config: u64, fields: u64) -> Self {
        // A group with ids and one time; every record has an id; branches have an index; three registers.
        let attr = [
            pmu | 128 << 32,
            config,
            1024,
            fields,
            0xd,
            1 << 18,
            0,
            0,
            0,
            1 << 17 | 8,
            7,
            16,
            0,
            0,
            0,
            0,
        ];
        let mut file = Self { attr: words(&attr), fields, data: Vec::new(), time: 1 << 30 };
        file.side_band(3, 1 << 13, &[words(&[THREAD]), padded("server")].concat());
        file.map(CODE, 1 << 20, 5, "/usr/bin/server");
        file.map(TABLE, 1 << 36, 3, "//anon");
        file
    }

    pub fn record(&mut self, kind: u64, misc: u64, body: &[u8]) {
        self.data.extend(words(&[kind | misc << 32 | (8 + body.len() as u64) << 48]));
        self.data.extend(body);
    }

    fn chosen(&self, values: &[(u32, &[u64])]) -> Vec<u8> {
        values
            .iter()
            .filter(|value| self.fields >> value.0 & 1 == 1)
            .flat_map(|value| words(value.1))
            .collect()
    }

    fn side_band(&mut self, kind: u64, misc: u64, body: &[u8]) {
        let trailer = self.chosen(&[
            (1, &[THREAD]),
            (2, &[self.time]),
            (6, &[7]),
            (9, &[7]),
            (7, &[0]),
            (16, &[7]),
        ]);
        self.record(kind, misc | 2, &[body, &trailer].concat());
    }

    pub fn map(&mut self, at: u64, size: u64, protection: u64, name: &str) {
        let inode = u64::from(!name.starts_with("//"));
        let head = words(&[THREAD, at, size, 0, 0, inode, 0, protection | 2 << 32]);
        self.side_band(10, 0, &[head, padded(name)].concat());
    }

    pub fn fork(&mut self, child: u32) {
        let pair = u64::from(PID) << 32 | u64::from(child);
        self.side_band(7, 0, &words(&[pair, pair, self.time]));
    }

    /// A load, with these bits in its data source's TLB field.
    pub fn sample(&mut self, address: u64, tlb: u64) {
        self.time += 100_000;
        let body = self.chosen(&[
            (16, &[7]),
            (0, &[CODE + 0x40]),
            (1, &[THREAD]),
            (2, &[self.time]),
            (3, &[address]),
            (6, &[7]),
            (9, &[7]),
            (7, &[0]),
            (8, &[1024]),
            (4, &[1, 5, self.time, 7]),
            (5, &[2, -512_i64 as u64, CODE]),
            (10, &[12, 0]),
            (11, &[1, 0, CODE, CODE + 8, 0]),
            (12, &[2, 1, 2, 3]),
            (13, &[16, 0, 0, 8]),
            (24, &[99]),
            (15, &[2 | tlb << 26]),
        ]);
        self.record(9, 2, &body);
    }

    /// The output of SPE, as perf saves it. The CPU is `u32::MAX` where it records by thread.
    pub fn trace(&mut self, cpu: u32, packets: &[u8]) {
        let size = packets.len().next_multiple_of(8);
        self.record(70, 0, &words(&[4, 8, 0]));
        self.record(71, 0, &words(&[size as u64, 0, 0, u64::from(PID) << 32, cpu.into()]));
        self.data.extend(packets.iter().chain(&[0; 8]).take(size));
    }

    pub fn as_pipe(&self) -> Vec<u8> {
        let event = [&words(&[64 | 144 << 48])[..], &self.attr, &words(&[7])].concat();
        [b"PERFILE2", &words(&[16])[..], &event, &self.data].concat()
    }

    /// Its one feature is the CPU's id, without which perf cannot decode SPE.
    pub fn as_file(&self) -> Vec<u8> {
        let size = self.data.len() as u64;
        let header = words(&[104, 144, 112, 144, 256, size, 0, 0, 1 << 9, 0, 0, 0, 7]);
        let cpu = [
            &words(&[256 + size + 16, 28])[..],
            &24_u32.to_le_bytes(),
            &padded("0x00000000413fd0c1"),
        ]
        .concat();
        [b"PERFILE2", &header[..], &self.attr, &words(&[104, 8]), &self.data, &cpu].concat()
    }
}

/// The packets of a load in user mode, in one of the encodings that the architecture allows.
pub fn spe_load(address: u64, walked: bool, random: &mut Random) -> Vec<u8> {
    let events = 0x16 | u64::from(walked) << 5;
    let width = random.below(4);
    let packets = [
        [&[0xb0][..], &words(&[1 << 63 | (CODE + 0x40)])].concat(),
        vec![0x49, 0],
        [&[0x42 | (width as u8) << 4][..], &words(&[events])[..1 << width]].concat(),
        vec![0x99, 9, 0, 0x98, 200, 0],
        [&[0x20, 0xb2][random.below(2) as usize..], &words(&[address | random.below(16) << 56])]
            .concat(),
        vec![0x9a, 90, 0, 0x53, 0, 0],
        vec![0; random.below(9) as usize],
        if random.below(2) == 0 { vec![1] } else { [&[0x71][..], &words(&[1])].concat() },
    ];
    packets.concat()
}

/// L1 hit, L2 hit, either, L2 miss, L1 miss with an L2 hit, and not known.
const TLB_FIELDS: [u64; 6] = [0x0a, 0x12, 0x1a, 0x14, 0x0c, 0x01];

pub fn loads(pmu: u64, config: u64, fields: u64, random: &mut Random) -> PerfFile {
    let mut file = PerfFile::new(pmu, config, fields);
    for _ in 0..60 {
        file.sample(TABLE + random.below(1 << 28), TLB_FIELDS[random.below(6) as usize]);
    }
    file
}

pub fn spe(random: &mut Random) -> PerfFile {
    let mut file = PerfFile::new(8, 0, BASIC & !4);
    let load = |_| spe_load(TABLE + random.below(1 << 28), random.below(3) > 0, random);
    file.trace(u32::MAX, &(0..200).flat_map(load).collect::<Vec<u8>>());
    file
}

/// The same records in one zstd frame of stored blocks, cut across both kinds of compressed record.
fn compressed(mut file: PerfFile) -> PerfFile {
    let blocks = file
        .data
        .chunks(700)
        .flat_map(|part| [&((part.len() as u32) << 3).to_le_bytes()[..3], part].concat());
    let frame: Vec<u8> = [0x28, 0xb5, 0x2f, 0xfd, 0, 0x20].into_iter().chain(blocks).collect();
    file.data.clear();
    for (i, part) in frame.chunks(333).enumerate() {
        match i % 2 {
            0 => file.record(81, 0, part),
            _ => file.record(83, 0, &[&words(&[part.len() as u64])[..], part, &[0; 3]].concat()),
        }
    }
    file
}

pub fn recordings() -> [PerfFile; 3] {
    let plain = || {
        loads(
            11,
            0,
            OPTIONAL.iter().fold(BASIC | DATA_SOURCE, |all, bit| all | 1 << bit),
            &mut Random(4),
        )
    };
    let mut forking = plain();
    forking.fork(PID + 1);
    [forking, compressed(plain()), spe(&mut Random(5))]
}
