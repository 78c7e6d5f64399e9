//! Works out which address a thread was waiting for, from its registers just afterwards.
//!
//! A timer interrupt lets the stalled load retire, so the load is the instruction before the
//! sampled one. It has often overwritten a register of its own address by then. That register is
//! rebuilt from the instructions before it, as far as they go.
//!
//! | the load overwrote | what is used |
//! | --- | --- |
//! | its base, with a pointer | the new pointer, which is the next node to miss |
//! | a register that earlier instructions computed | those instructions, run again on the sampled registers |
//! | an index that cannot be rebuilt | the base, and the sample is spread over the mapping |
//! | its whole address | nothing, and the time counts as unknown |

pub mod arm64;
pub mod loops;
pub mod x86;

/// How far before the sampled instruction the stalled one may lie, since several retire at once.
const SKID: usize = 3;

/// A computation on the registers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Expr {
    Unknown,
    Constant(u64),
    Register(u8),
    Sum(Box<Expr>, Box<Expr>),
    Times(Box<Expr>, u64),
    And(Box<Expr>, Box<Expr>),
    /// The low bits, extended with zeros or with their sign.
    Extend {
        value: Box<Expr>,
        bits: u8,
        signed: bool,
    },
    Load(Box<Expr>),
}

/// An expression's result. If it is not exact, an unknown offset has been left out of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value {
    pub known: u64,
    pub exact: bool,
}

impl Expr {
    fn plus(self, other: Self) -> Self {
        Self::Sum(self.into(), other.into())
    }

    fn times(self, factor: u64) -> Self {
        Self::Times(self.into(), factor)
    }

    fn extend(self, bits: u8, signed: bool) -> Self {
        if bits >= 64 { self } else { Self::Extend { value: self.into(), bits, signed } }
    }

    fn substitute(&self, register: &mut dyn FnMut(u8) -> Self) -> Self {
        let mut inner = |e: &Self| Box::new(e.substitute(register));
        match self {
            Self::Sum(a, b) => Self::Sum(inner(a), inner(b)),
            Self::And(a, b) => Self::And(inner(a), inner(b)),
            Self::Times(a, factor) => Self::Times(inner(a), *factor),
            Self::Extend { value, bits, signed } => {
                Self::Extend { value: inner(value), bits: *bits, signed: *signed }
            }
            Self::Load(a) => Self::Load(inner(a)),
            Self::Register(r) => register(*r),
            Self::Unknown | Self::Constant(_) => self.clone(),
        }
    }

    pub fn evaluate(&self, registers: &[u64; 32], load: &dyn Fn(u64) -> Option<u64>) -> Value {
        let exactly =
            |e: &Self| Some(e.evaluate(registers, load)).filter(|v| v.exact).map(|v| v.known);
        let result = match self {
            Self::Sum(a, b) => {
                let (a, b) = (a.evaluate(registers, load), b.evaluate(registers, load));
                return Value { known: a.known.wrapping_add(b.known), exact: a.exact && b.exact };
            }
            Self::Unknown => None,
            Self::Constant(value) => Some(*value),
            Self::Register(r) => Some(registers[usize::from(*r)]),
            Self::Times(a, 1) => return a.evaluate(registers, load),
            Self::Times(a, factor) => exactly(a).map(|a| a.wrapping_mul(*factor)),
            Self::And(a, b) => exactly(a).zip(exactly(b)).map(|(a, b)| a & b),
            Self::Extend { value, bits, signed } => exactly(value).map(|value| {
                let (spare, high) = (64 - bits, value << (64 - bits));
                if *signed { (high as i64 >> spare) as u64 } else { high >> spare }
            }),
            Self::Load(address) => exactly(address).and_then(load),
        };
        Value { known: result.unwrap_or(0), exact: result.is_some() }
    }
}

/// What matters of one instruction. Expressions are over the registers before it.
#[derive(Clone, Debug, Default)]
pub struct Step {
    /// The address that it accesses, unless that is on the stack or relative to the code.
    access: Option<Expr>,
    /// A bit for each general register that it may change.
    writes: u32,
    defines: Option<(u8, Expr)>,
    /// Whether the next instruction is reached only from elsewhere, or after a call.
    leaves: bool,
    /// In bytes.
    length: u64,
}

/// The ways to an address at one sampled instruction, over the sampled registers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Site {
    /// For the nearest access before it. A second entry is the pointer that the access loaded:
    /// in a linked structure the old one is lost, and the new one is the next to miss.
    pub before: Vec<Expr>,
    /// Whether that access comes directly before.
    pub adjacent: bool,
    /// How many bytes before the sampled instruction it starts.
    pub skid: u64,
    /// For the sampled instruction itself, which is what some cores report.
    pub at: Option<Expr>,
}

impl Site {
    fn new(earlier: &[Step], at: Option<Step>) -> Self {
        let steps = &earlier[earlier.iter().rposition(|s| s.leaves).map_or(0, |i| i + 1)..];
        let mut site = Self { at: at.and_then(|step| step.access), ..Self::default() };
        let mut recent = steps.iter().enumerate().rev().take(SKID);
        let Some((i, access)) = recent.find_map(|(i, s)| Some((i, s.access.as_ref()?))) else {
            return site;
        };
        site.adjacent = i + 1 == steps.len();
        site.skid = steps[i..].iter().map(|step| step.length).sum();
        site.before.push(rebuild(access, steps, i, 5));
        if let Some((register, Expr::Load(_))) = steps[i].defines
            && site.before[0] != *access
            && steps[i + 1..].iter().all(|s| s.writes >> register & 1 == 0)
        {
            site.before.push(Expr::Register(register));
        }
        site
    }
}

/// Restates `expr`, which is over the registers before step `i`, over those after the last step.
fn rebuild(expr: &Expr, steps: &[Step], i: usize, depth: u32) -> Expr {
    expr.substitute(&mut |register| {
        let writes = |step: &Step| step.writes >> register & 1 == 1;
        // A pointer that has only been stepped is still on, or next to, the same page.
        let only_steps = |step: &Step| match &step.defines {
            Some((r, Expr::Sum(a, b))) => {
                *r == register
                    && **a == Expr::Register(register)
                    && matches!(**b, Expr::Constant(_))
            }
            _ => false,
        };
        if steps[i..].iter().filter(|s| writes(s)).all(only_steps) {
            return Expr::Register(register);
        }
        match steps[..i].iter().rposition(writes).map(|k| (k, &steps[k].defines)) {
            Some((k, Some((r, value)))) if *r == register && depth > 0 => {
                rebuild(value, steps, k, depth - 1)
            }
            _ => Expr::Unknown,
        }
    })
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use proptest::prelude::*;

    /// Evaluates with register n holding (n + 1) << 20, and memory holding its address plus 1.
    pub fn values(expressions: &[Expr]) -> Vec<(u64, bool)> {
        let registers = std::array::from_fn(|n| (n as u64 + 1) << 20);
        let values =
            expressions.iter().map(|e| e.evaluate(&registers, &|at| Some(at.wrapping_add(1))));
        values.map(|v| (v.known, v.exact)).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 3000, rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_bytes_give_at_most_two_addresses(code in prop::collection::vec(any::<u8>(), 0..80), split in 0..80usize) {
            let (before, after) = code.split_at(split.min(code.len()));
            for site in [x86::site(before, after, 0x1000), arm64::site(before, after, 0x1000)] {
                prop_assert!(values(&site.before).len() <= 2 && values(site.at.as_slice()).len() <= 1);
            }
        }
    }
}
