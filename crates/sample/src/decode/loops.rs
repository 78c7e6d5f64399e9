//! Works out what an x86-64 thread is bound to write, from its registers at a store.
//!
//! That is known for a string instruction, and for a counted loop: one with no call and a single
//! branch, which compares values that change by the same amount in each iteration. `memset` is one
//! or the other, and so are most loops that initialize an array. Anything else gives no answer.
//!
//! Nor does a loop with more than one instruction for each byte. Its time goes to computing, so a prefault
//! would run far ahead of it, and be wasted if another thread ended the program meanwhile.

use super::Expr;
use super::x86::{address, definition, operand, written};
use iced_x86::{ConditionCode, Decoder, DecoderOptions, FlowControl, Instruction};
use iced_x86::{InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};
use pagefit_linux::remote::Snapshot;
use pagefit_types::memory::StoreLoop;
use pagefit_types::{Address, Bytes, Range};

/// No longer loop is followed, in instructions.
const LONGEST: usize = 64;

/// The value of each general register, where it is known.
type Registers = [Option<u64>; 16];

/// The registers before an iteration, and what follows from them.
struct Iteration {
    before: Registers,
    after: Registers,
    address: u64,
    /// The difference of the two values that the branch compares.
    gap: i128,
}

/// The instructions from a store until it comes again, and the condition on which it does.
struct Body {
    instructions: Vec<Instruction>,
    repeats: ConditionCode,
}

/// Memory can change, so a load gives no value.
fn evaluate(expr: &Expr, registers: &Registers) -> Option<u64> {
    let known = |r: u8| registers[usize::from(r)].map_or(Expr::Unknown, Expr::Constant);
    let value = expr.substitute(&mut |r| known(r)).evaluate(&[0; 32], &|_| None);
    value.exact.then_some(value.known)
}

fn is_signed(condition: ConditionCode) -> bool {
    use ConditionCode::{a, ae, b, be};
    !matches!(condition, a | ae | b | be)
}

impl Body {
    fn around(store: u64, decode: &impl Fn(u64) -> Instruction) -> Option<Self> {
        let follow = |is_taken: bool| {
            let (mut instructions, mut repeats, mut ip) = (Vec::new(), None, store);
            while instructions.is_empty() || ip != store {
                let i = Some(decode(ip)).filter(|_| instructions.len() < LONGEST)?;
                ip = match i.flow_control() {
                    FlowControl::Next => i.next_ip(),
                    FlowControl::UnconditionalBranch => i.near_branch_target(),
                    FlowControl::ConditionalBranch
                        if repeats.is_none() && i.is_jcc_short_or_near() =>
                    {
                        let mut branch = i;
                        if !is_taken {
                            branch.negate_condition_code();
                        }
                        repeats = Some(branch.condition_code());
                        if is_taken { i.near_branch_target() } else { i.next_ip() }
                    }
                    _ => return None,
                };
                instructions.push(i);
            }
            Some(Self { instructions, repeats: repeats? })
        };
        follow(true).or_else(|| follow(false))
    }

    /// The difference by which an instruction sets the flags.
    fn gap(&self, i: &Instruction, registers: &Registers) -> Option<i128> {
        let target = Some(i.op0_register()).filter(|register| register.is_gpr())?;
        let (signed, width) = (is_signed(self.repeats), 8 * target.size() as u8);
        let value = |n| {
            let value = evaluate(&operand(i, n, false).extend(width, signed), registers)?;
            Some(if signed { i128::from(value as i64) } else { i128::from(value) })
        };
        let gap = match i.mnemonic() {
            Mnemonic::Cmp | Mnemonic::Sub => value(0)? - value(1)?,
            Mnemonic::Add if signed => value(0)? + value(1)?,
            Mnemonic::Inc if signed => value(0)? + 1,
            Mnemonic::Dec if signed => value(0)? - 1,
            Mnemonic::Test if signed && i.op1_register() == target => value(0)?,
            _ => return None,
        };
        // The sign flag is wrong after an overflow.
        (gap.abs() < 1 << (width - 1)).then_some(gap)
    }

    fn run(&self, before: Registers, factory: &mut InstructionInfoFactory) -> Option<Iteration> {
        let (mut registers, mut flags, mut gap) = (before, None, None);
        for i in &self.instructions {
            if i.is_jcc_short_or_near() {
                gap = flags;
            } else if i.rflags_modified() != 0 {
                flags = self.gap(i, &registers);
            }
            // A mask is the one definition that is not linear.
            let defined = definition(i).filter(|_| i.mnemonic() != Mnemonic::And);
            let defined = defined.map(|(r, expr)| (usize::from(r), evaluate(&expr, &registers)));
            let written = written(i, factory);
            (0..16).filter(|r| written >> r & 1 == 1).for_each(|r| registers[r] = None);
            defined.into_iter().for_each(|(r, value)| registers[r] = value);
        }
        let address = evaluate(&address(&self.instructions[0]), &before)?;
        Some(Iteration { before, after: registers, address, gap: gap? })
    }

    /// Whether the branch repeats the loop for as long as the gap has this sign.
    fn goes_on(&self, gap: i128) -> bool {
        use ConditionCode::{a, ae, b, be, g, ge, l, le, ne, ns, s};
        match self.repeats {
            b | be | l | le | s => gap < 0,
            a | ae | g | ge | ns => gap > 0,
            other => other == ne,
        }
    }

    /// The first and the last address of the store, and the most between two of them.
    fn addresses(&self, sampled: Registers) -> Option<(u64, u64, u64)> {
        let factory = &mut InstructionInfoFactory::new();
        // A register that the loop derives from the others is in step only after an iteration.
        let first = self.run(sampled, factory)?;
        let second = self.run(first.after, factory)?;
        let third = self.run(second.after, factory)?;
        let stride = second.address.wrapping_sub(first.address);
        let step = second.gap - first.gap;
        let count = i64::try_from((-first.gap).checked_div(step)?).ok().filter(|&n| n > 0)? as u64;
        let registers_after = |count: u64| -> Registers {
            std::array::from_fn(|r| {
                let (a, b, c) = (second.before[r]?, third.before[r]?, third.after[r]?);
                let step = Some(b.wrapping_sub(a)).filter(|&step| step == c.wrapping_sub(b))?;
                Some(a.wrapping_add(step.wrapping_mul(count - 1)))
            })
        };
        // All of it is linear, so what holds at both ends holds between them. A value that wraps fails here.
        let (last, beyond) =
            (self.run(registers_after(count), factory)?, registers_after(count + 1));
        let distance = i128::from(stride as i64) * i128::from(count);
        let is_linear = beyond.iter().zip(last.after).all(|(a, b)| a.is_none() || *a == b)
            && last.gap == first.gap + step * i128::from(count)
            && i128::from(last.address) == i128::from(first.address) + distance;
        let stride = (stride as i64).unsigned_abs();
        let mostly_stores = stride >= self.instructions.len() as u64;
        (is_linear && mostly_stores && self.goes_on(first.gap)).then_some((
            first.address,
            last.address,
            stride,
        ))
    }
}

/// Where a thread will write to every `page`, unless its loop is cut short. `code` begins at `start`.
pub fn store_loop(code: &[u8], start: u64, thread: &Snapshot, page: Bytes) -> Option<StoreLoop> {
    let decode = |ip: u64| {
        let code = code.get(ip.wrapping_sub(start) as usize..).unwrap_or_default();
        Decoder::with_ip(64, code, ip, DecoderOptions::NONE).decode()
    };
    let (store, general) = (decode(thread.ip.0), &thread.general);
    let writes = InstructionInfoFactory::new().info(&store).op0_access();
    let may_be_masked = store.op_count() > 2 || store.op_mask() != Register::None;
    let (first, last, stride) = match (store.op0_kind(), writes) {
        (OpKind::MemoryESRDI, _) if store.has_rep_prefix() && !thread.descends => {
            let (at, size) = (general[Register::RDI.number()], store.memory_size().size() as u64);
            (at, at.checked_add(general[Register::RCX.number()].checked_mul(size)?)?, size)
        }
        (OpKind::Memory, OpAccess::Write | OpAccess::ReadWrite) if !may_be_masked => {
            Body::around(thread.ip.0, &decode)?
                .addresses(std::array::from_fn(|r| Some(general[r])))?
        }
        _ => return None,
    };
    let range = Range::new(Address(first.min(last)), Address(first.max(last)));
    (stride <= page.0).then_some(StoreLoop { range, descending: last < first })
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const TABLE: u64 = 1 << 40;
    const MIB: u64 = 1 << 20;
    const RAX: usize = 0;
    const RCX: usize = 1;
    const RDX: usize = 2;
    const RDI: usize = 7;

    fn thread(store: u64, registers: &[(usize, u64)]) -> Snapshot {
        let mut thread = Snapshot { ip: Address(0x1000 + store), ..Snapshot::default() };
        registers.iter().for_each(|&(r, value)| thread.general[r] = value);
        thread
    }

    /// The first and the last address, from the start of the table.
    fn written_by(code: &[u8], thread: &Snapshot) -> Option<(u64, u64)> {
        let StoreLoop { range, descending } = store_loop(code, 0x1000, thread, Bytes::kib(4))?;
        let (low, high) = (range.start.0 - TABLE, range.end.0 - TABLE);
        Some(if descending { (high, low) } else { (low, high) })
    }

    /// With `rdi` at the table, and `rdx` a MiB further.
    fn up_to_rdx(code: &[u8]) -> Option<(u64, u64)> {
        written_by(code, &thread(0, &[(RDI, TABLE), (RDX, TABLE + MIB)]))
    }

    #[test]
    fn a_string_store_writes_its_count_unless_it_goes_backwards() {
        let (forwards, rep_stosq) = (thread(0, &[(RDI, TABLE), (RCX, MIB)]), [0xf3, 0x48, 0xab]);
        assert_eq!(written_by(&rep_stosq, &forwards), Some((0, 8 * MIB)));
        assert_eq!(written_by(&rep_stosq, &Snapshot { descends: true, ..forwards }), None);
        assert_eq!(written_by(&rep_stosq[1..], &forwards), None);
        // repe cmpsb
        assert_eq!(written_by(&[0xf3, 0xa6], &forwards), None);
    }

    #[test]
    fn a_vector_loop_is_found_from_any_of_its_stores() {
        // 1: vmovntdq [rdi], ymm0; vmovntdq [rdi + 32], ymm0; sub rdi, -64; cmp rdi, rdx; jb 1b
        let code = b"\xc5\xfd\xe7\x07\xc5\xfd\xe7\x47\x20\x48\x83\xef\xc0\x48\x39\xd7\x72\xee";
        assert_eq!(up_to_rdx(code), Some((0, MIB - 64)));
        let second = thread(4, &[(RDI, TABLE), (RDX, TABLE + MIB)]);
        assert_eq!(written_by(code, &second), Some((32, MIB - 32)));
    }

    #[test]
    fn a_loop_may_leave_by_its_branch_and_count_down() {
        // 1: mov [rdi + rcx*8], rax; imul rax, rax; dec rcx; je 2f; jmp 1b; 2: ret
        let code = b"\x48\x89\x04\xcf\x48\x0f\xaf\xc0\x48\xff\xc9\x74\x02\xeb\xf1\xc3";
        assert_eq!(written_by(code, &thread(0, &[(RDI, TABLE), (RCX, MIB)])), Some((8 * MIB, 8)));
    }

    #[test]
    fn a_count_may_end_when_it_turns_negative() {
        // 1: mov [rdi], rdx; sub rax, 1; add rdi, 8; test rax, rax; jns 1b
        let code = b"\x48\x89\x17\x48\x83\xe8\x01\x48\x83\xc7\x08\x48\x85\xc0\x79\xf0";
        assert_eq!(written_by(code, &thread(0, &[(RDI, TABLE), (RAX, 100)])), Some((0, 8 * 99)));
    }

    #[test]
    fn a_loop_whose_end_is_not_certain_gives_nothing() {
        // Each has `cmp rdi, rdx; jb 1b` after it.
        let with_end = |body: &[u8]| {
            up_to_rdx(&[body, &[0x48, 0x39, 0xd7, 0x72, (-5 - body.len() as i8) as u8]].concat())
        };
        // 1: mov [rdi], al; add rdi, 16
        assert_eq!(with_end(b"\x88\x07\x48\x83\xc7\x10"), Some((0, MIB - 16)));
        // and with `vptest ymm0, ymm0` before the comparison
        assert!(with_end(b"\x88\x07\x48\x83\xc7\x10\xc4\xe2\x7d\x17\xc0").is_some());
        for (why, body) in [
            ("a load", &b"\x8a\x07\x48\x83\xc7\x10"[..]),
            ("a call", b"\x88\x07\x48\x83\xc7\x10\xff\xd3"),
            ("a system call", b"\x88\x07\x48\x83\xc7\x10\x0f\x05"),
            ("a second branch", b"\x88\x07\x48\x83\xc7\x10\x84\xc0\x75\x40"),
            ("a stride in memory", b"\x88\x07\x48\x03\x3b"),
            ("a limit in memory", b"\x88\x07\x48\x83\xc7\x10\x48\x8b\x13"),
            ("a stride that grows", b"\x88\x07\x48\x83\xc1\x10\x48\x01\xcf"),
            ("a stride of two pages", b"\x88\x07\x48\x81\xc7\x00\x20\x00\x00"),
            ("more instructions than bytes", b"\x88\x07\x48\xff\xc7"),
            ("a masked store", b"\xc4\xe2\x75\x8e\x07\x48\x83\xc7\x20"),
        ] {
            assert_eq!(with_end(body), None, "{why}");
        }
    }

    #[test]
    fn an_index_that_wraps_gives_nothing() {
        // 1: mov [rdi + rcx*8], al; inc rax; movzx ecx, ax; cmp rax, rdx; jb 1b
        let code = b"\x88\x04\xcf\x48\xff\xc0\x0f\xb7\xc8\x48\x39\xd0\x72\xf2";
        let up_to = |limit| written_by(code, &thread(0, &[(RDI, TABLE), (RDX, limit)]));
        assert_eq!((up_to(1000), up_to(MIB)), (Some((0, 8 * 999)), None));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 3000, rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_loop_writes_all_that_it_is_said_to(start in -300..300_i32, limit in -300..300_i32, step in -9..9_i8, condition in 0..16_u8) {
            // 1: mov [rdi], al; add rdi, 16; add eax, step; cmp eax, edx; jcc 1b
            let code = [0x88, 0x07, 0x48, 0x83, 0xc7, 0x10, 0x83, 0xc0, step as u8, 0x39, 0xd0, 0x70 + condition, 0xf3];
            let registers = [(RDI, TABLE), (RAX, u64::from(start as u32)), (RDX, u64::from(limit as u32))];
            let repeats = |n: i32| {
                let (a, b) = (start + n * i32::from(step), limit);
                let (below, even) = ((a as u32) < b as u32, ((a - b) as u8).count_ones().is_multiple_of(2));
                let holds = [false, below, a == b, below || a == b, a < b, even, a < b, a <= b];
                holds[usize::from(condition / 2)] != (condition % 2 == 1)
            };
            let truly = (1..1000).take_while(|&n| repeats(n)).count() as u64;
            let said = written_by(&code, &thread(0, &registers)).map(|(_, last)| (last / 16).min(999));
            prop_assert!(said.is_none_or(|last| last <= truly), "{said:?} of {truly}");
            // jl
            let is_plain = condition == 12 && start >= 0 && step > 0 && truly > 2;
            prop_assert!(!is_plain || said >= Some(truly - 1), "{said:?} of {truly}");
        }

        #[test]
        fn any_body_and_any_registers_are_safe_to_read(body in prop::collection::vec(any::<u8>(), 0..12), general: [u64; 32]) {
            // 1: mov [rdi], al; add rdi, rax; the body; cmp rdi, rdx; jne 1b
            let code = [b"\x88\x07\x48\x01\xc7", &body[..], b"\x48\x39\xd7\x75", &[(-10 - body.len() as i8) as u8]].concat();
            let found = store_loop(&code, 0, &Snapshot { general, ..Snapshot::default() }, Bytes::MAX);
            prop_assert!(found.is_none_or(|found| [found.range.start, found.range.end].contains(&Address(general[RDI]))));
        }
    }
}
