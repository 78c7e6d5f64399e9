//! The small linear program that mixes whole selections.
//!
//! It is written out here because the search needs both the mix and the row prices after each
//! added column, and the solver crates in pure Rust give only the first.

/// Minimises cost over mixes of columns whose weights sum to one. Each row wants the mix's value
/// to be at most zero, and charges `penalty` for each unit above.
pub struct Mix {
    /// Row-major, with the weights' row last. Columns: right-hand side, slacks, excesses, ours.
    table: Vec<Vec<f64>>,
    /// Reduced costs, laid out as a row of the table.
    reduced: Vec<f64>,
    basis: Vec<usize>,
    /// The first column, from which the others are measured.
    origin: (f64, Vec<f64>),
}

impl Mix {
    pub fn new(cost: f64, values: &[f64], penalty: f64) -> Self {
        let rows = values.len();
        let width = 2 * rows + 2;
        let mut table = vec![vec![0.0; width]; rows + 1];
        let mut reduced = vec![0.0; width];
        for (i, value) in values.iter().enumerate() {
            (table[i][0], table[i][1 + i], table[i][1 + rows + i]) = (-value, 1.0, -1.0);
            reduced[1 + rows + i] = penalty;
        }
        (table[rows][0], table[rows][width - 1]) = (1.0, 1.0);
        let basis = (1..=rows).chain([width - 1]).collect();
        let mut mix = Self { table, reduced, basis, origin: (cost, values.to_vec()) };
        for i in (0..rows).filter(|&i| values[i] > 0.0) {
            mix.pivot(i, 1 + rows + i);
        }
        mix
    }

    pub fn add(&mut self, cost: f64, values: &[f64]) {
        let first = 2 * values.len() + 1;
        // The slacks' columns and the first of ours began as the identity, so hold the inverse.
        let extend = |row: &mut Vec<f64>, own: f64| {
            let deltas = values.iter().zip(&self.origin.1).map(|(value, origin)| value - origin);
            row.push(own + row[first] + deltas.zip(&row[1..]).map(|(d, r)| d * r).sum::<f64>());
        };
        self.table.iter_mut().for_each(|row| extend(row, 0.0));
        extend(&mut self.reduced, cost - self.origin.0);
    }

    fn pivot(&mut self, row: usize, column: usize) {
        let lead: Vec<f64> = self.table[row].iter().map(|v| v / self.table[row][column]).collect();
        for other in self.table.iter_mut().chain([&mut self.reduced]) {
            let factor = other[column];
            other.iter_mut().zip(&lead).for_each(|(v, l)| *v -= factor * l);
        }
        self.table[row] = lead;
        self.basis[row] = column;
    }

    /// Returns the least cost. The pivots are capped: a poor answer only weakens a bound.
    pub fn solve(&mut self) -> f64 {
        for _ in 0..200 {
            let by_cost = |a: &usize, b: &usize| self.reduced[*a].total_cmp(&self.reduced[*b]);
            let entering = (1..self.reduced.len()).min_by(by_cost);
            let Some(column) = entering.filter(|&c| self.reduced[c] < -1e-7) else { break };
            let ratio = |r: usize| self.table[r][0].max(0.0) / self.table[r][column];
            let rows = (0..self.table.len()).filter(|&r| self.table[r][column] > 1e-10);
            let Some(row) = rows.min_by(|&a, &b| ratio(a).total_cmp(&ratio(b))) else { break };
            self.pivot(row, column);
        }
        self.origin.0 - self.reduced[0]
    }

    /// What one more unit in each row costs.
    pub fn prices(&self) -> Vec<f64> {
        self.reduced[1..self.table.len()].iter().map(|price| price.max(0.0)).collect()
    }

    /// The columns in the mix, numbered as they were added, with their weights.
    pub fn weights(&self) -> Vec<(usize, f64)> {
        let first = 2 * self.table.len() - 1;
        let basic = self.basis.iter().zip(&self.table).map(|(&column, row)| (column, row[0]));
        basic
            .filter(|&(c, weight)| c >= first && weight > 1e-9)
            .map(|(c, w)| (c - first, w))
            .collect()
    }
}
