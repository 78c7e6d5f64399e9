//! Covers a number of samples with a number of entries, in the fewest bytes.
//!
//! This is branch and price. With a price on entries and a reward on samples the best choice is
//! one walk of the tree, and any prices give a lower bound. A small linear program mixes those
//! choices to find the best prices. The search branches first on how many blocks of a size the
//! mix uses, and then on single blocks. The greedy answer is the first incumbent, so the result
//! is never larger.

use crate::greedy;
use crate::simplex::Mix;
use crate::tree::{Id, MAX_SIZES, Prices, Tree};
use pagefit_types::Bytes;
use pagefit_types::histogram::Histogram;
use pagefit_types::plan::Translation;
use std::{cmp::Reverse, collections::BinaryHeap, collections::HashMap};

/// The search ends when the answer is proven this close to the least possible.
const TOLERANCE: f64 = 0.002;
/// It also ends after visiting this many blocks, and `WORK_PER_PAGE` for each sampled page.
const WORK: u64 = 20_000_000;
const WORK_PER_PAGE: u64 = 25;

/// The totals of one selection, and the prices that make the tree choose it again.
#[derive(Clone)]
struct Column {
    counts: [f64; MAX_SIZES],
    covered: f64,
    prices: Prices,
}

#[derive(Clone)]
struct Branch {
    least: [f64; MAX_SIZES],
    most: [f64; MAX_SIZES],
    fixed: Vec<(Id, bool)>,
    /// The prices of the parent's mix: a good start.
    seeds: Vec<Prices>,
    bound: f64,
}

struct Search {
    tree: Tree,
    /// The sizes, in units of the smallest.
    costs: Vec<f64>,
    entries: usize,
    target: u64,
    best: Vec<Translation>,
    best_cost: f64,
}

/// Chooses at most `entries` aligned, disjoint blocks of `sizes` (ascending) that hold at least
/// `target` samples, or as many as they can, in the fewest bytes.
pub fn cover(
    samples: &Histogram,
    sizes: &[Bytes],
    entries: usize,
    target: u64,
) -> Vec<Translation> {
    let tree = Tree::new(samples, sizes);
    let target = target.min(tree.reach(entries));
    let best = greedy(samples, sizes, entries, target);
    let best_cost = best.iter().map(|t| (t.size / sizes[0]) as f64).sum();
    let costs = sizes.iter().map(|&size| (size / sizes[0]) as f64).collect();
    let entries = entries.min(samples.cells());
    let mut search = Search { tree, costs, entries, target, best, best_cost };
    search.run(WORK + WORK_PER_PAGE * samples.cells() as u64);
    search.best
}

impl Search {
    fn run(&mut self, work: u64) {
        let nothing = Prices { reward: 0.0, price: [1.0; MAX_SIZES] };
        let mut largest = Prices { reward: 1.0, price: [f64::INFINITY; MAX_SIZES] };
        largest.price[self.costs.len() - 1] = 0.0;
        let mut next = Some(Branch {
            least: [0.0; MAX_SIZES],
            most: [self.entries as f64; MAX_SIZES],
            fixed: Vec::new(),
            seeds: vec![nothing, largest],
            bound: 0.0,
        });
        let (mut waiting, mut queue) = (Vec::new(), BinaryHeap::new());
        // Each dive goes on to a leaf, which finds good answers early; the next starts from the
        // lowest bound.
        while self.tree.work < work {
            let from_queue = || {
                queue.pop().and_then(|Reverse((_, i)): Reverse<(u64, usize)>| {
                    Option::take(&mut waiting[i])
                })
            };
            let Some(branch) = next.take().or_else(from_queue) else { break };
            if let Some((first, second)) = self.explore(branch) {
                queue.push(Reverse((second.bound as u64, waiting.len())));
                waiting.push(Some(second));
                next = Some(first);
            }
        }
    }

    fn is_hopeless(&self, bound: f64) -> bool {
        bound > (self.best_cost - 1.0 + 1e-6).min(self.best_cost / (1.0 + TOLERANCE))
    }

    fn offer(&mut self, chosen: &[Id]) {
        let cost = chosen.iter().map(|id| self.costs[id.0]).sum();
        let covered = || chosen.iter().map(|&id| self.tree.weight(id)).sum::<u64>();
        if chosen.len() <= self.entries && cost < self.best_cost && covered() >= self.target {
            self.best = chosen.iter().map(|&id| self.tree.translation(id)).collect();
            self.best_cost = cost;
        }
    }

    fn column(&mut self, prices: Prices) -> Column {
        let chosen = self.tree.best(&prices);
        self.offer(&chosen);
        // Stands for the linear program's share of the time.
        self.tree.work += 300 + chosen.len() as u64;
        let mut column = Column { counts: [0.0; MAX_SIZES], covered: 0.0, prices };
        for id in chosen {
            column.counts[id.0] += 1.0;
            column.covered += self.tree.weight(id) as f64;
        }
        column
    }

    /// A column's cost, and its excess in each row: samples short, entries over, and then blocks
    /// over and short at each level.
    fn rows(&self, column: &Column, branch: &Branch) -> (f64, Vec<f64>) {
        let counts = &column.counts[..self.costs.len()];
        let entries: f64 = counts.iter().sum();
        let mut rows = vec![self.target as f64 - column.covered, entries - self.entries as f64];
        for (level, count) in counts.iter().enumerate() {
            rows.extend([count - branch.most[level], branch.least[level] - count]);
        }
        (counts.iter().zip(&self.costs).map(|(n, cost)| n * cost).sum(), rows)
    }

    /// Raises the branch's bound. Unless that rules it out, returns its mix and prices.
    fn relax(&mut self, branch: &mut Branch) -> Option<(Vec<(Column, f64)>, Prices)> {
        let mut columns: Vec<Column> = branch.seeds.iter().map(|&p| self.column(p)).collect();
        let (cost, rows) = self.rows(&columns[0], branch);
        let mut mix = Mix::new(cost, &rows, 4.0 * self.best_cost);
        for column in &columns[1..] {
            let (cost, rows) = self.rows(column, branch);
            mix.add(cost, &rows);
        }
        loop {
            let (value, duals) = (mix.solve(), mix.prices());
            let mut prices = Prices { reward: duals[0], price: [0.0; MAX_SIZES] };
            for (level, cost) in self.costs.iter().enumerate() {
                prices.price[level] = cost + duals[1] + duals[2 + 2 * level] - duals[3 + 2 * level];
            }
            let column = self.column(prices);
            let (cost, rows) = self.rows(&column, branch);
            let bound = cost + rows.iter().zip(&duals).map(|(row, dual)| row * dual).sum::<f64>();
            branch.bound = branch.bound.max(bound);
            if self.is_hopeless(branch.bound) {
                return None;
            } else if value - bound <= 1e-6 * value.max(1.0) || columns.len() > 150 {
                let used =
                    mix.weights().into_iter().map(|(i, weight)| (columns[i].clone(), weight));
                return Some((used.collect(), prices));
            }
            mix.add(cost, &rows);
            columns.push(column);
        }
    }

    fn explore(&mut self, mut branch: Branch) -> Option<(Branch, Branch)> {
        if self.is_hopeless(branch.bound) {
            return None;
        }
        self.tree.fix(&branch.fixed);
        let (mix, prices) = self.relax(&mut branch).filter(|(mix, _)| !mix.is_empty())?;
        let used =
            |level: usize| mix.iter().map(|(c, weight)| c.counts[level] * weight).sum::<f64>();
        let mut counts: Vec<usize> =
            (0..self.costs.len()).map(|l| (used(l) - 1e-5).ceil() as usize).collect();
        let mut room = self.entries;
        counts[0] = room;
        for count in counts.iter_mut().rev() {
            *count = room.min(*count);
            room -= *count;
        }
        if let Some(chosen) = self.tree.round(&counts, &prices, self.target) {
            self.offer(&chosen);
        }

        branch.seeds = mix.iter().map(|(column, _)| column.prices).collect();
        let (mut up, mut down) = (branch.clone(), branch);
        let splits = |&level: &usize| {
            let count = used(level);
            (count - count.round()).abs() > 1e-5
                && (up.least[level]..up.most[level]).contains(&count)
        };
        if let Some(level) = (0..self.costs.len()).rev().find(splits) {
            (up.least[level], down.most[level]) = (used(level).ceil(), used(level).floor());
        } else {
            let id = self.disputed(&mix)?;
            up.fixed.push((id, true));
            down.fixed.push((id, false));
        }
        Some((up, down))
    }

    /// The largest block that some selections of the mix hold and others do not.
    fn disputed(&mut self, mix: &[(Column, f64)]) -> Option<Id> {
        let mut votes: HashMap<Id, usize> = HashMap::new();
        for (column, _) in mix {
            for id in self.tree.best(&column.prices) {
                self.tree.work += 4;
                *votes.entry(id).or_default() += 1;
            }
        }
        let split = votes.into_iter().filter(|&(_, n)| n < mix.len()).map(|(id, _)| id);
        split.max_by_key(|&id| (id.0, self.tree.weight(id), id.1))
    }
}
