//! A64 instructions as steps, by the encoding groups of Arm's architecture reference manual.
//!
//! Only the fields that form addresses are needed, and those sit in the same bits across each
//! group, so this is shorter than mapping a full disassembler's opcodes.

use super::{Expr, Site, Step};

const SP: u8 = 31;

/// Decodes around `ip`, given the code that ends there and the code that starts there.
pub fn site(before: &[u8], after: &[u8], _ip: u64) -> Site {
    let decode = |word: &[u8; 4]| Step { length: 4, ..step(Word(u32::from_le_bytes(*word))) };
    let earlier: Vec<Step> = before.as_rchunks().1.iter().map(decode).collect();
    Site::new(&earlier, after.first_chunk().map(decode))
}

#[derive(Clone, Copy)]
struct Word(u32);

impl Word {
    fn is(self, mask: u32, value: u32) -> bool {
        self.0 & mask == value
    }

    fn bits(self, low: u32, count: u32) -> u64 {
        u64::from(self.0 >> low & ((1 << count) - 1))
    }

    fn signed(self, low: u32, count: u32) -> u64 {
        ((self.bits(low, count) << (64 - count)) as i64 >> (64 - count)) as u64
    }

    fn number(self, low: u32) -> u8 {
        self.bits(low, 5) as u8
    }

    /// The register named at bit `low`, where 31 is the zero register.
    fn or_zero(self, low: u32) -> Expr {
        if self.number(low) == SP { Expr::Constant(0) } else { Expr::Register(self.number(low)) }
    }

    fn base(self) -> Expr {
        Expr::Register(self.number(5))
    }

    /// Rm, extended as the option field says.
    fn extended(self) -> Expr {
        self.or_zero(16).extend(8 << self.bits(13, 2), self.bits(15, 1) == 1)
    }

    /// The write mask for the register at bit `low`.
    fn mask(self, low: u32) -> u32 {
        1 << self.number(low) & !(1 << SP)
    }
}

fn step(w: Word) -> Step {
    if w.is(0x0a00_0000, 0x0800_0000) {
        let step = transfer(w);
        Step { access: step.access.filter(|_| w.number(5) != SP), ..step }
    } else if w.is(0x1c00_0000, 0x1400_0000) {
        // Of the branches and system instructions, only MRS writes a register.
        let leaves = w.is(0x7c00_0000, 0x1400_0000) || w.is(0xfe00_0000, 0xd600_0000);
        Step {
            leaves,
            writes: if w.is(0xffe0_0000, 0xd520_0000) { w.mask(0) } else { 0 },
            ..Step::default()
        }
    } else if w.is(0x9e00_0000, 0x8400_0000) {
        // SVE loads, stores and gathers. The offset is in vector lengths or in a vector.
        Step {
            access: (w.number(5) != SP).then(|| w.base().plus(Expr::Unknown)),
            ..Step::default()
        }
    } else if w.is(0x0e00_0000, 0x0e00_0000) {
        // Floating point and SIMD write a general register only in moves and conversions.
        let moves = w.is(0x5f20_fc00, 0x1e20_0000) || w.is(0xbfe0_ec00, 0x0e00_2c00);
        Step { writes: if moves { w.mask(0) } else { 0 }, ..Step::default() }
    } else {
        let width = if w.bits(31, 1) == 1 { 64 } else { 32 };
        let defines = arithmetic(w)
            .filter(|_| w.number(0) != SP)
            .map(|value| (w.number(0), value.extend(width, false)));
        // A conditional compare keeps flags where other instructions name their result.
        Step {
            writes: if w.is(0x1fe0_0000, 0x1a40_0000) { 0 } else { w.mask(0) },
            defines,
            ..Step::default()
        }
    }
}

fn arithmetic(w: Word) -> Option<Expr> {
    let sign = if w.bits(30, 1) == 1 { u64::MAX } else { 1 };
    Some(if w.is(0x1f80_0000, 0x1100_0000) {
        w.base().plus(Expr::Constant((w.bits(10, 12) << (12 * w.bits(22, 1))).wrapping_mul(sign)))
    } else if w.is(0x1fe0_0000, 0x0b00_0000) {
        w.or_zero(5).plus(w.or_zero(16).times(sign << w.bits(10, 6)))
    } else if w.is(0x1fe0_0000, 0x0b20_0000) {
        w.base().plus(w.extended().times(sign << w.bits(10, 3)))
    } else if w.is(0x7fe0_ffe0, 0x2a00_03e0) {
        w.or_zero(16)
    } else if w.is(0x7fe0_fc00, 0x0a00_0000) {
        Expr::And(w.or_zero(5).into(), w.or_zero(16).into())
    } else if w.is(0xffff_fc00, 0x9340_7c00) {
        w.or_zero(5).extend(32, true)
    } else if w.is(0xffc0_0000, 0xd340_0000) && w.bits(10, 6) + 1 == w.bits(16, 6) {
        w.or_zero(5).times(1 << (64 - w.bits(16, 6)))
    } else {
        return None;
    })
}

/// Loads and stores.
fn transfer(w: Word) -> Step {
    let (vector, size) = (w.bits(26, 1) == 1, w.bits(30, 2));
    let at = |offset: u64| w.base().plus(Expr::Constant(offset));
    let mut step = Step::default();
    let mut written_back = None;
    if w.is(0x3800_0000, 0x3800_0000) {
        let (operation, form) = (w.bits(22, 2), w.bits(10, 2));
        let scale = if vector && operation >= 2 { 4 } else { size };
        let mut atomic = false;
        let address = if w.bits(24, 1) == 1 {
            at(w.bits(10, 12) << scale)
        } else if w.bits(21, 1) == 0 {
            written_back = (form & 1 == 1).then(|| w.signed(12, 9));
            at(if form == 1 { 0 } else { w.signed(12, 9) })
        } else if form == 2 {
            w.base().plus(w.extended().times(1 << (scale * w.bits(12, 1))))
        } else {
            atomic = true;
            w.base()
        };
        let prefetch = size == 3 && operation == 2;
        if !vector && (atomic || operation != 0 && !prefetch) && w.number(0) != SP {
            let loaded = Expr::Load(address.clone().into()).extend(8 << size, operation >= 2);
            (step.writes, step.defines) = (w.mask(0), (!atomic).then(|| (w.number(0), loaded)));
        }
        step.access = Some(address);
    } else if w.is(0x3800_0000, 0x2800_0000) {
        let offset = w.signed(15, 7) << (2 + if vector { size } else { size >> 1 });
        written_back = (w.bits(23, 1) == 1).then_some(offset);
        let address = at(if w.bits(23, 2) == 1 { 0 } else { offset });
        if !vector && w.bits(22, 1) == 1 {
            step.writes = w.mask(0) | w.mask(10);
            // Only one result is followed: the one that replaces the base, if either does.
            let (register, skip) =
                if w.number(10) == w.number(5) { (w.number(10), 8) } else { (w.number(0), 0) };
            let loaded = Expr::Load(address.clone().plus(Expr::Constant(skip)).into());
            step.defines = (size == 2).then_some((register, loaded));
        }
        step.access = Some(address);
    } else if w.is(0x3b00_0000, 0x1800_0000) {
        step.writes = if vector { 0 } else { w.mask(0) };
    } else {
        // Exclusive, ordered and structure transfers address memory by the base alone.
        step.access = Some(w.base());
        written_back = (vector && w.bits(23, 1) == 1).then_some(0);
        if !vector {
            let loads = w.bits(22, 1) == 1;
            step.writes = if loads { w.mask(0) } else { 0 } | w.mask(16);
            step.defines = (loads && size == 3).then(|| (w.number(0), Expr::Load(w.base().into())));
        }
    }
    if let Some(offset) = written_back {
        (step.writes, step.defines) = (step.writes | w.mask(5), Some((w.number(5), at(offset))));
    }
    step
}

#[cfg(test)]
mod tests {
    use super::super::tests::values;
    use super::*;

    const fn x(n: u64) -> u64 {
        (n + 1) << 20
    }

    /// The words are GNU as's output for the instructions in each comment.
    fn before(code: &[u32]) -> Vec<(u64, bool)> {
        let bytes: Vec<u8> = code.iter().flat_map(|word| word.to_le_bytes()).collect();
        values(&site(&bytes, &[], 0).before)
    }

    #[test]
    fn each_addressing_mode_gives_its_address() {
        for (word, address) in [
            (0xf9400820, x(1) + 16),       // ldr x0, [x1, #16]
            (0xf8627820, x(1) + 8 * x(2)), // ldr x0, [x1, x2, lsl #3]
            (0xb862d820, x(1) + 4 * x(2)), // ldr w0, [x1, w2, sxtw #2]
            (0xf85f8020, x(1) - 8),        // ldur x0, [x1, #-8]
            (0xf8408420, x(1)),            // ldr x0, [x1], #8
            (0xa9410820, x(1) + 16),       // ldp x0, x2, [x1, #16]
            (0x3dc00820, x(1) + 32),       // ldr q0, [x1, #32]
            (0xf8200022, x(1)),            // ldadd x0, x2, [x1]
            (0xc8dffc20, x(1)),            // ldar x0, [x1]
            (0x39000c21, x(1) + 3),        // strb w1, [x1, #3]
        ] {
            assert_eq!(before(&[word]), [(address, true)], "{word:x}");
        }
    }

    #[test]
    fn pointer_chasing_yields_the_next_node() {
        // ldr x0, [x0]; subs x1, x1, #1
        assert_eq!(before(&[0xf9400000, 0xf1000421]), [(0, false), (x(0), true)]);
    }

    #[test]
    fn an_overwritten_base_is_rebuilt() {
        // add x0, x1, x2, lsl #2; ldr w0, [x0]
        assert_eq!(before(&[0x8b020820, 0xb9400000]), [(x(1) + 4 * x(2), true)]);
    }

    #[test]
    fn nothing_is_read_across_a_call_or_from_the_stack() {
        // ldr x0, [x1]; blr x3; ldr x2, [sp]
        assert_eq!(before(&[0xf9400020, 0xd63f0060, 0xf94003e2]), []);
    }
}
