//! Samples the misses themselves, with Arm SPE, Intel PEBS or AMD IBS.

use super::probes::Probes;
use super::subject::{DRAIN, Sink, Subject, holds};
use pagefit_import::perf_data::event::{Event, Tlb};
use pagefit_import::{spe, stall_ns};
use pagefit_linux::pmu::{Hardware, SAMPLE_TYPE, Unit};
use pagefit_linux::ring::{Haul, Ring};
use pagefit_types::Address;
use pagefit_types::profile::{Kind, Sample};
use std::time::Duration;

pub struct Counters {
    hardware: Hardware,
    /// For each thread, a ring for each event.
    probes: Probes<Vec<Ring>>,
    slowdown: u32,
    last: Duration,
}

/// A data address that missed, with the address of its code and the cycles of its walk.
type Miss = (Address, Option<Address>, Option<u16>);

/// Passes on a ring's misses.
fn drain(ring: &mut Ring, unit: Unit, mut take: impl FnMut(Miss)) -> Haul {
    let layout = Event::with_fields(SAMPLE_TYPE);
    ring.set_enabled(false);
    let mut haul = ring.drain(|body| {
        // PEBS samples nothing but misses, and older cores do not say so in the record.
        let missed = |tlb| unit == Unit::Pebs || tlb == Tlb::Miss;
        if let Some(sample) = layout.sample(body).filter(|sample| missed(sample.tlb)) {
            take((sample.address, Some(sample.ip), None));
        }
    });
    // The rest of a damaged buffer is dropped. The next one starts with a whole record.
    _ = spe::Decoder::default().feed(ring.drain_trace(), |record| {
        haul.any = true;
        if let Some(address) = record.address.filter(|_| record.walked) {
            take((address, record.ip, record.walk_cycles));
        }
    });
    // This also restarts an event that the kernel stopped because its buffer was full.
    ring.set_enabled(true);
    haul
}

impl Counters {
    pub fn new(hardware: Hardware, now: Duration) -> Self {
        Self { hardware, probes: Probes::new(), slowdown: 1, last: now }
    }

    pub fn name(&self) -> &'static str {
        self.hardware.unit.name()
    }

    pub fn close(&mut self) {
        self.probes = Probes::new();
    }

    pub fn is_patchy(&self) -> bool {
        self.probes.is_patchy()
    }

    /// All of a unit's events have the same.
    fn period(&self) -> u64 {
        self.hardware.events[0].period * u64::from(self.slowdown)
    }

    pub fn set_slowdown(&mut self, slowdown: u32) {
        if std::mem::replace(&mut self.slowdown, slowdown) != slowdown {
            self.probes.iter().flatten().for_each(|ring| ring.set_period(self.period()));
        }
    }

    pub fn due(&self) -> Duration {
        self.last + if self.probes.is_empty() { DRAIN / 4 } else { DRAIN }
    }

    pub fn poll(&mut self, Subject { process, backend, layout, now, .. }: Subject, sink: Sink) {
        let (unit, period) = (self.hardware.unit, self.period());
        self.last = now;
        let mut take = |(address, ip, walk_cycles): Miss| {
            if let Some(ip) = ip {
                let running = Sample::new(ip, now.as_micros() as u64, Kind::Instruction);
                sink(Sample { weight_ns: stall_ns(period, walk_cycles), ..running }, None);
            }
            if holds(&layout.sampled, address) {
                let sample = Sample::new(address, now.as_micros() as u64, Kind::Miss);
                sink(Sample { weight_ns: stall_ns(period, walk_cycles), ..sample }, ip);
            }
        };
        self.probes.drain(&backend.threads, now, |rings| {
            let hauls = rings.iter_mut().map(|ring| drain(ring, unit, &mut take));
            hauls.fold(Haul::default(), Haul::and)
        });
        let running = backend.threads.running(process);
        let events = self.hardware.events.iter();
        self.probes.cover(&running, now, |thread| {
            events.clone().map(|event| event.open(thread, self.slowdown)).collect()
        });
    }
}
