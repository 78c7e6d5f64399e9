//! Tells from a thread's registers whether it was waiting for memory, and for which.

use super::subject::{Layout, holds};
use crate::decode::{self, Expr, Site, Value};
use pagefit_linux::Process;
use pagefit_linux::remote::Snapshot;
use pagefit_types::profile::Kind;
use pagefit_types::{Address, Bytes};
use std::collections::HashMap;

/// Nothing is mapped below this, so a smaller part of an address is an offset and no base.
const LOWEST_MAPPING: u64 = 1 << 16;

pub enum Finding {
    Nothing,
    /// A load whose address is lost. In a tight loop, one that hits takes as many samples as a miss.
    Unknown,
    Access {
        address: Address,
        kind: Kind,
        inexact: bool,
    },
}

/// The recent addresses of one access in the code.
#[derive(Clone, Copy)]
struct Trail {
    last: Address,
    rising: bool,
    /// How often it kept its direction. Random addresses give a third, and a sweep nearly one.
    steadiness: f32,
    /// How much more often it rose than fell. This shows a sweep that starts over every few samples.
    drift: f32,
}

impl Default for Trail {
    fn default() -> Self {
        Self { last: Address(0), rising: true, steadiness: 0.45, drift: 0.0 }
    }
}

impl Trail {
    /// A sweep misses the TLB once a page and the prefetcher hides it; a repeat does not miss.
    fn classify(&mut self, at: Address) -> Kind {
        let last = std::mem::replace(&mut self.last, at);
        if last.0 >> 12 == at.0 >> 12 {
            return Kind::Access;
        }
        let kept = std::mem::replace(&mut self.rising, at > last) == (at > last);
        self.steadiness += (f32::from(u8::from(kept)) - self.steadiness) / 12.0;
        self.drift += (if self.rising { 1.0 } else { -1.0 } - self.drift) / 12.0;
        if self.steadiness > 0.62 || self.drift.abs() > 0.4 { Kind::Access } else { Kind::Miss }
    }
}

/// Turns register snapshots into samples.
#[derive(Default)]
pub struct Interpreter {
    sites: HashMap<Address, Site>,
    /// By the instruction that makes the access, whose samples skid to several places.
    trails: HashMap<Address, [Trail; 3]>,
    /// How often a miss lay directly before the sampled instruction, and how often at it.
    votes: (u64, u64),
    turn: usize,
}

fn read_site(process: &Process, ip: Address) -> Site {
    let (mut before, mut after) = ([0; 64], [0; 15]);
    // The neighbouring page may not be mapped.
    let offset = (ip.0 % 4096) as usize;
    let before = [64, offset.min(64)]
        .into_iter()
        .find(|&n| process.read(ip - Bytes(n as u64), &mut before[..n]))
        .map(|n| &before[..n]);
    let after = [15, (4096 - offset).min(15)]
        .into_iter()
        .find(|&n| process.read(ip, &mut after[..n]))
        .map(|n| &after[..n]);
    let site = if cfg!(target_arch = "aarch64") { decode::arm64::site } else { decode::x86::site };
    site(before.unwrap_or(&[]), after.unwrap_or(&[]), ip.0)
}

impl Interpreter {
    /// For when the code may have changed.
    pub fn forget_sites(&mut self) {
        self.sites.clear();
        self.trails.clear();
    }

    pub fn interpret(
        &mut self,
        snapshot: &Snapshot,
        process: &Process,
        layout: &Layout,
    ) -> Finding {
        if snapshot.faulted {
            return Finding::Nothing;
        }
        let ip = snapshot.ip;
        let site = &*self.sites.entry(ip).or_insert_with(|| read_site(process, ip));
        let load = |at: u64| {
            let (at, mut word) = (Address(at).untagged(), [0; 8]);
            (holds(&layout.readable, at) && process.read(at, &mut word))
                .then(|| u64::from_ne_bytes(word))
        };
        let mut follow = |expr: Option<&Expr>, trail: usize| {
            let Value { known, exact } = expr?.evaluate(&snapshot.general, &load);
            let at = Some(Address(known).untagged()).filter(|&at| holds(&layout.sampled, at))?;
            let skid = Bytes(if trail < 2 { site.skid } else { 0 });
            let trails = self.trails.entry(ip - skid).or_default();
            Some((at, if exact { trails[trail].classify(at) } else { Kind::Miss }, !exact))
        };
        let mut found = [
            follow(site.before.first(), 0),
            follow(site.before.get(1), 1),
            follow(site.at.as_ref(), 2),
        ];
        let misses = |f: &Option<(Address, Kind, bool)>| f.is_some_and(|f| f.1 == Kind::Miss);
        self.votes.0 += u64::from(site.adjacent && found[..2].iter().any(misses));
        self.votes.1 += u64::from(misses(&found[2]));
        // A bucket and the entry that it points to both miss, so they take turns.
        self.turn += 1;
        if !misses(&found[0]) && misses(&found[1])
            || misses(&found[1]) && self.turn.is_multiple_of(2)
        {
            found.swap(0, 1);
        }
        if self.votes.1 > 2 * self.votes.0 + 20 {
            found.rotate_right(1);
        }
        if let Some((address, kind, inexact)) = found.into_iter().flatten().next() {
            return Finding::Access { address, kind, inexact };
        }
        let mut values = site.before.iter().map(|expr| expr.evaluate(&snapshot.general, &load));
        let is_lost = site.adjacent
            && values
                .next()
                .is_some_and(|address| !address.exact && address.known < LOWEST_MAPPING)
            && values.all(|loaded| !holds(&layout.readable, Address(loaded.known).untagged()));
        if is_lost { Finding::Unknown } else { Finding::Nothing }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn miss_share(addresses: impl Iterator<Item = u64>) -> f64 {
        let mut trail = Trail::default();
        addresses.take(1000).filter(|&at| trail.classify(Address(at)) == Kind::Miss).count() as f64
            / 1000.0
    }

    #[test]
    fn only_scattered_addresses_count_as_misses() {
        let random = std::iter::successors(Some(1_u64), |x| {
            Some(x.wrapping_mul(6364136223846793005).wrapping_add(1))
        });
        assert!(miss_share(random.map(|x| x >> 34)) > 0.95);
        for samples_in_a_pass in [4, 5, 6, 7, 50] {
            assert!(miss_share((0..).map(|i| (i % samples_in_a_pass) << 22)) < 0.05);
            assert!(miss_share((0..).map(|i| (99 - i % samples_in_a_pass) << 22)) < 0.05);
        }
        assert!(miss_share((0..).map(|i| 0x10000 + i % 4096)) < 0.01);
    }
}
