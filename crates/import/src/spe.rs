//! Decodes the packets of Arm's Statistical Profiling Extension.
//!
//! A record is a run of packets that ends in a timestamp or an end packet. A packet's header gives
//! the size of its payload in bits 5 and 4, so packets of later versions can be passed over.

use pagefit_types::Address;

const PADDING: u8 = 0x00;
const END: u8 = 0x01;
const TIMESTAMP: u8 = 0x71;
/// Address and counter packets keep an index in their low three bits.
const ADDRESS: u8 = 0xb0;
const COUNTER: u8 = 0x98;
const INSTRUCTION_ADDRESS: u8 = ADDRESS;
const DATA_ADDRESS: u8 = ADDRESS | 2;
const TRANSLATION_CYCLES: u8 = COUNTER | 2;
const TLB_WALK: u64 = 1 << 5;
/// Two bytes of header and eight of payload.
const LONGEST: usize = 10;

/// One sampled operation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Record {
    pub ip: Option<Address>,
    /// Without its tag. Only loads and stores have one.
    pub address: Option<Address>,
    pub walked: bool,
    pub walk_cycles: Option<u16>,
    /// The thread, where the kernel has put it in the context register.
    pub thread: Option<u32>,
    /// In ticks of the system counter.
    pub timestamp: Option<u64>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{header:#04x} begins no SPE packet")]
pub struct BadPacket {
    /// From the start of the trace.
    pub offset: u64,
    pub header: u8,
}

/// Takes a trace in pieces of any size.
#[derive(Default)]
pub struct Decoder {
    packet: [u8; LONGEST],
    filled: usize,
    /// How many bytes have come, and the count up to which they are only there for alignment.
    taken: u64,
    aligned_at: u64,
    record: Record,
}

fn is_extended(header: u8) -> bool {
    header & 0xf0 == 0x20
}

impl Decoder {
    pub fn feed(&mut self, bytes: &[u8], mut visit: impl FnMut(Record)) -> Result<(), BadPacket> {
        for &byte in bytes {
            self.taken += 1;
            if self.taken <= self.aligned_at || byte == PADDING && self.filled == 0 {
                continue;
            }
            self.packet[self.filled] = byte;
            self.filled += 1;
            let (first, start) = (self.packet[0], self.taken - self.filled as u64);
            let prefix = usize::from(is_extended(first));
            let Some((&header, payload)) = self.packet[..self.filled][prefix..].split_first()
            else {
                continue;
            };
            match header {
                END if prefix == 0 => visit(std::mem::take(&mut self.record)),
                PADDING => self.aligned_at = self.taken.next_multiple_of(2 << (first & 0xf)),
                END..0x40 => {
                    self.filled = 0;
                    return Err(BadPacket { offset: start + prefix as u64, header });
                }
                _ if payload.len() < 1 << (header >> 4 & 3) => continue,
                // The prefix holds an index's upper bits, and nothing here has any.
                _ if prefix == 1 && first != 0x20 => {}
                _ => {
                    let value = payload.iter().rfold(0, |sum, &byte| sum << 8 | u64::from(byte));
                    self.note(header, value).into_iter().for_each(&mut visit);
                }
            }
            self.filled = 0;
        }
        Ok(())
    }

    /// Returns the record that this packet ends, if any.
    fn note(&mut self, header: u8, value: u64) -> Option<Record> {
        let (record, address) = (&mut self.record, Some(Address(value).untagged()));
        match header {
            TIMESTAMP => return Some(Record { timestamp: Some(value), ..std::mem::take(record) }),
            // A full buffer can cut a record short, and then the next one simply begins.
            INSTRUCTION_ADDRESS if record.ip.is_some() => {
                *record = Record { ip: address, ..Record::default() }
            }
            INSTRUCTION_ADDRESS => record.ip = address,
            DATA_ADDRESS => record.address = address,
            TRANSLATION_CYCLES => record.walk_cycles = Some(value as u16),
            0x64..=0x67 => record.thread = Some(value as u32),
            0x42 | 0x52 | 0x62 | 0x72 => record.walked = value & TLB_WALK != 0,
            _ => {}
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const LOAD: &[u8] = b"\xb0\x10\x20\x40\0\0\0\0\x80\x65\x39\x30\0\0\x49\0\x52\x36\0\x9a\x5a\0\
        \xb2\x08\x10\0\0\xff\xff\0\x0b\x71\x07\0\0\0\0\0\0\0";

    fn decode(pieces: &[&[u8]]) -> Result<Vec<Record>, BadPacket> {
        let (mut decoder, mut records) = (Decoder::default(), Vec::new());
        pieces.iter().try_for_each(|piece| decoder.feed(piece, |record| records.push(record)))?;
        Ok(records)
    }

    #[test]
    fn a_load_gives_its_addresses_without_tag_or_privilege() {
        let expected = Record {
            ip: Some(Address(0x402010)),
            address: Some(Address(0xffff_0000_1008)),
            walked: true,
            walk_cycles: Some(90),
            thread: Some(12345),
            timestamp: Some(7),
        };
        assert_eq!(decode(&[LOAD]), Ok(vec![expected]));
    }

    #[test]
    fn padding_unknown_packets_and_a_cut_record_change_nothing() {
        let extras: [&[u8]; 5] = [
            b"\0\0\0",
            b"\x22\0\x05\x05\x05\x05\x05\x05",
            b"\x21\xb2\x01\x02\x03\x04\x05\x06\x07\x08",
            b"\x9e\x01\x01",
            &LOAD[..22],
        ];
        for extra in extras {
            assert_eq!(decode(&[extra, LOAD]), decode(&[LOAD]), "{extra:x?}");
        }
    }

    #[test]
    fn a_byte_that_is_no_header_is_named_with_its_place() {
        let offset = LOAD.len() as u64;
        assert_eq!(decode(&[LOAD, b"\x05"]), Err(BadPacket { offset, header: 5 }));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn where_a_trace_is_cut_makes_no_difference(
            noise in prop::collection::vec(prop_oneof![0x40..=255u8, 0x40..=255u8, any::<u8>()], 0..40),
            piece in 1..12usize,
        ) {
            let trace = [LOAD, &noise, LOAD].concat();
            prop_assert_eq!(decode(&trace.chunks(piece).collect::<Vec<_>>()), decode(&[&trace]));
        }
    }
}
