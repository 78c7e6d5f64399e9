//! The sampled blocks of every size as a forest, and the best choice in it at given prices.

use pagefit_types::histogram::Histogram;
use pagefit_types::plan::Translation;
use pagefit_types::{Address, Bytes};
use std::cmp::Reverse;

/// The most translation sizes that one plan can mix.
pub const MAX_SIZES: usize = 12;

/// A block: its level (0 is the smallest size) and its index there.
pub type Id = (usize, u32);

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Free,
    /// Not to be chosen, though its parts may be.
    Barred,
    Taken,
}

struct Node {
    start: Address,
    weight: u64,
    children: std::ops::Range<u32>,
    state: State,
}

/// A block is worth `reward` for each sample, less the `price` of its level.
#[derive(Clone, Copy)]
pub struct Prices {
    pub reward: f64,
    pub price: [f64; MAX_SIZES],
}

pub struct Tree {
    sizes: Vec<Bytes>,
    /// Siblings lie together, heaviest first, so a walk can stop at the first that cannot pay.
    levels: Vec<Vec<Node>>,
    fixed: Vec<(Id, bool)>,
    /// Blocks visited so far. Searches stop by this, not by time, so that plans are repeatable.
    pub work: u64,
}

impl Tree {
    pub fn new(samples: &Histogram, sizes: &[Bytes]) -> Self {
        let node = |start, weight, children| Node { start, weight, children, state: State::Free };
        let heaviest_first = |n: &Node| (Reverse(n.weight), n.start);
        let mut levels = Vec::new();
        let mut nodes: Vec<Node> =
            samples.blocks(sizes[0]).map(|(at, n)| node(at, n, 0..0)).collect();
        for &size in &sizes[1..] {
            let (mut parents, mut first) = (Vec::new(), 0);
            for (at, weight) in samples.blocks(size) {
                let rest = &mut nodes[first as usize..];
                let length = rest.iter().take_while(|n| n.start.align_down(size) == at).count();
                rest[..length].sort_unstable_by_key(heaviest_first);
                parents.push(node(at, weight, first..first + length as u32));
                first += length as u32;
            }
            levels.push(std::mem::replace(&mut nodes, parents));
        }
        nodes.sort_unstable_by_key(heaviest_first);
        levels.push(nodes);
        Self { sizes: sizes.to_vec(), levels, fixed: Vec::new(), work: 0 }
    }

    fn node(&self, (level, index): Id) -> &Node {
        &self.levels[level][index as usize]
    }

    fn roots(&self) -> (usize, std::ops::Range<u32>) {
        let top = self.levels.len() - 1;
        (top, 0..self.levels[top].len() as u32)
    }

    pub fn weight(&self, id: Id) -> u64 {
        self.node(id).weight
    }

    pub fn translation(&self, id: Id) -> Translation {
        Translation { start: self.node(id).start, size: self.sizes[id.0], samples: self.weight(id) }
    }

    /// The most samples that `entries` translations can cover.
    pub fn reach(&self, entries: usize) -> u64 {
        self.levels[self.roots().0].iter().take(entries).map(|n| n.weight).sum()
    }

    /// Makes later choices take (true) or leave (false) these blocks, and frees all others.
    pub fn fix(&mut self, decisions: &[(Id, bool)]) {
        for (id, _) in std::mem::take(&mut self.fixed) {
            self.levels[id.0][id.1 as usize].state = State::Free;
        }
        for &(id, take) in decisions {
            self.fixed.push((id, take));
            let mut above = id;
            while take && above.0 + 1 < self.levels.len() {
                let parents = &self.levels[above.0 + 1];
                self.work += parents.len() as u64 / 4;
                let Some(i) = parents.iter().position(|n| n.children.contains(&above.1)) else {
                    break;
                };
                above = (above.0 + 1, i as u32);
                self.fixed.push((above, false));
            }
        }
        for &((level, index), take) in &self.fixed {
            self.levels[level][index as usize].state =
                if take { State::Taken } else { State::Barred };
        }
    }

    fn taken(&self) -> Vec<Id> {
        self.fixed.iter().filter(|(_, take)| *take).map(|(id, _)| *id).collect()
    }

    /// The non-overlapping blocks of the greatest total worth.
    pub fn best(&mut self, prices: &Prices) -> Vec<Id> {
        let mut chosen = self.taken();
        let (top, roots) = self.roots();
        self.worth(top, roots, prices, &mut chosen);
        chosen
    }

    fn worth(
        &mut self,
        level: usize,
        run: std::ops::Range<u32>,
        prices: &Prices,
        chosen: &mut Vec<Id>,
    ) -> f64 {
        let cheapest_below = prices.price[..level].iter().copied().fold(f64::INFINITY, f64::min);
        let mut total = 0.0;
        for index in run {
            self.work += 1;
            let node = self.node((level, index));
            let (state, children) = (node.state, node.children.clone());
            let reward = prices.reward * node.weight as f64;
            let own = reward - prices.price[level];
            if own <= 0.0 && reward <= cheapest_below {
                break;
            } else if state == State::Taken {
                continue;
            }
            let mark = chosen.len();
            let parts = if reward > cheapest_below {
                self.worth(level - 1, children, prices, chosen)
            } else {
                0.0
            };
            if state == State::Free && own > parts {
                chosen.truncate(mark);
                chosen.push((level, index));
                total += own;
            } else {
                total += parts;
            }
        }
        total
    }

    /// Chooses up to `counts[level]` blocks of each level, largest size first: those that beat
    /// their own parts by most at these prices. Stops at `target`, and fails short of it.
    pub fn round(&mut self, counts: &[usize], prices: &Prices, target: u64) -> Option<Vec<Id>> {
        let mut chosen = self.taken();
        let mut covered: u64 = chosen.iter().map(|&id| self.weight(id)).sum();
        let (top, roots) = self.roots();
        let (mut open, mut scratch) = (vec![roots], Vec::new());
        for level in (0..=top).rev() {
            let wanted =
                counts[level].saturating_sub(chosen.iter().filter(|id| id.0 == level).count());
            let mut gains: Vec<(f64, u32)> = Vec::new();
            // Once enough candidates are known, a block lighter than their gains cannot win.
            let mut floor = if wanted == 0 { f64::INFINITY } else { f64::NEG_INFINITY };
            let reward = prices.reward.max(f64::MIN_POSITIVE.sqrt());
            let by_gain = |a: &(f64, u32), b: &(f64, u32)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
            for run in &open {
                for index in run.clone() {
                    self.work += 2;
                    let node = self.node((level, index));
                    let (own, children) = (reward * node.weight as f64, node.children.clone());
                    if own <= floor {
                        break;
                    } else if node.state != State::Free {
                        continue;
                    }
                    scratch.clear();
                    let parts = if level > 0 {
                        self.worth(level - 1, children, prices, &mut scratch)
                    } else {
                        0.0
                    };
                    // Of equal gains, the heavier block leaves less for the levels below to do.
                    gains.push((own - parts * (1.0 - 1e-9), index));
                    if gains.len() >= 2 * wanted + 64 {
                        floor = gains.select_nth_unstable_by(wanted, by_gain).1.0;
                        gains.truncate(wanted);
                    }
                }
            }
            gains.sort_unstable_by(by_gain);
            let mut picked = Vec::new();
            for &(_, index) in gains.iter().take(wanted) {
                if covered < target {
                    covered += self.weight((level, index));
                    chosen.push((level, index));
                    picked.push(index);
                }
            }
            if covered >= target {
                return Some(chosen);
            } else if level > 0 {
                picked.sort_unstable();
                let left = open.into_iter().flatten().filter(|i| picked.binary_search(i).is_err());
                let left = left.map(|i| self.node((level, i))).filter(|n| n.state != State::Taken);
                open = left.map(|n| n.children.clone()).collect();
                self.work += 2 * open.len() as u64;
            }
        }
        None
    }
}
