//! x86-64 instructions as steps.

use super::{Expr, Site, Step};
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory};
use iced_x86::{Mnemonic, OpAccess, OpKind, Register};

/// Decodes around `ip`, given the code that ends there and the code that starts there.
pub fn site(before: &[u8], after: &[u8], ip: u64) -> Site {
    let mut factory = InstructionInfoFactory::new();
    // Instructions have no marked start, but a decoder that begins in the middle of one falls
    // into step within a few. So the longest run that ends exactly at `ip` is taken.
    let run = (0..before.len()).find_map(|skip| {
        let code = &before[skip..];
        let decoder =
            Decoder::with_ip(64, code, ip.wrapping_sub(code.len() as u64), DecoderOptions::NONE);
        decoder.into_iter().map(|i| (!i.is_invalid()).then_some(i)).collect::<Option<Vec<_>>>()
    });
    let earlier: Vec<Step> =
        run.unwrap_or_default().iter().map(|i| step(i, &mut factory)).collect();
    let at = Decoder::with_ip(64, after, ip, DecoderOptions::NONE).decode();
    Site::new(&earlier, (!at.is_invalid()).then(|| step(&at, &mut factory)))
}

fn register(register: Register) -> Expr {
    let high_byte = (Register::AH..=Register::BH).contains(&register);
    match register {
        Register::None => Expr::Constant(0),
        r if r.is_gpr() && !high_byte => {
            Expr::Register(r.full_register().number() as u8).extend(8 * r.size() as u8, false)
        }
        // A gather's indices are in a vector register, which is not sampled.
        _ => Expr::Unknown,
    }
}

pub(super) fn address(i: &Instruction) -> Expr {
    let displacement = Expr::Constant(i.memory_displacement64());
    if matches!(i.segment_prefix(), Register::FS | Register::GS) {
        Expr::Unknown
    } else if i.is_ip_rel_memory_operand() {
        displacement
    } else if i.memory_index() == Register::None {
        register(i.memory_base()).plus(displacement)
    } else {
        register(i.memory_base())
            .plus(register(i.memory_index()).times(i.memory_index_scale().into()))
            .plus(displacement)
    }
}

/// An operand's value, extended from its own width.
pub(super) fn operand(i: &Instruction, n: u32, signed: bool) -> Expr {
    match i.op_kind(n) {
        OpKind::Register if signed => {
            register(i.op_register(n)).extend(8 * i.op_register(n).size() as u8, true)
        }
        OpKind::Register => register(i.op_register(n)),
        OpKind::Memory => Expr::Load(address(i).into())
            .extend(8 * i.memory_size().size().clamp(1, 8) as u8, signed),
        _ => i.try_immediate(n).map_or(Expr::Unknown, Expr::Constant),
    }
}

pub(super) fn definition(i: &Instruction) -> Option<(u8, Expr)> {
    if i.mnemonic() == Mnemonic::Cdqe {
        return Some((0, Expr::Register(0).extend(32, true)));
    }
    let target = Some(i.op0_register())
        .filter(|r| i.op0_kind() == OpKind::Register && r.is_gpr() && r.size() >= 4)?;
    let value = match i.mnemonic() {
        Mnemonic::Mov | Mnemonic::Movzx => operand(i, 1, false),
        Mnemonic::Movsx | Mnemonic::Movsxd => operand(i, 1, true),
        Mnemonic::Lea => address(i),
        Mnemonic::Add => register(target).plus(operand(i, 1, false)),
        Mnemonic::Sub => register(target).plus(match operand(i, 1, false) {
            Expr::Constant(value) => Expr::Constant(value.wrapping_neg()),
            other => other.times(u64::MAX),
        }),
        Mnemonic::Inc => register(target).plus(Expr::Constant(1)),
        Mnemonic::Dec => register(target).plus(Expr::Constant(u64::MAX)),
        Mnemonic::And => Expr::And(register(target).into(), operand(i, 1, false).into()),
        Mnemonic::Shl | Mnemonic::Sal => {
            register(target).times(1 << (i.try_immediate(1).ok()? & 63))
        }
        Mnemonic::Imul if i.op_count() == 3 => operand(i, 1, false).times(i.try_immediate(2).ok()?),
        _ => return None,
    };
    Some((target.number() as u8, value.extend(8 * target.size() as u8, false)))
}

/// A bit for each general register that it may change.
pub(super) fn written(i: &Instruction, factory: &mut InstructionInfoFactory) -> u32 {
    let written = factory.info(i).used_registers().iter().filter(|used| {
        used.register().is_gpr() && !matches!(used.access(), OpAccess::Read | OpAccess::CondRead)
    });
    written.fold(0, |mask, used| mask | 1 << used.register().full_register().number())
}

fn step(i: &Instruction, factory: &mut InstructionInfoFactory) -> Step {
    let accesses = i.op_kinds().any(|kind| kind == OpKind::Memory)
        && !matches!(i.mnemonic(), Mnemonic::Lea | Mnemonic::Nop);
    let local = i.is_ip_rel_memory_operand()
        || i.memory_base() == Register::RSP
        || address(i) == Expr::Unknown;
    Step {
        access: (accesses && !local).then(|| address(i)),
        writes: written(i, factory),
        defines: definition(i),
        length: i.len() as u64,
        leaves: !matches!(i.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch),
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::values;
    use super::*;

    const RAX: u64 = 1 << 20;
    const RCX: u64 = 2 << 20;
    const RDX: u64 = 3 << 20;
    const RBX: u64 = 4 << 20;

    fn before(code: &[u8]) -> Vec<(u64, bool)> {
        values(&site(&[&[0x90; 16], code].concat(), &[0x90], 0x1000).before)
    }

    #[test]
    fn a_load_with_its_registers_intact_is_exact() {
        // add rax, [rdx + rcx*8 + 16]; inc rbx
        assert_eq!(
            before(&[0x48, 0x03, 0x44, 0xca, 0x10, 0x48, 0xff, 0xc3]),
            [(RDX + RCX * 8 + 16, true)]
        );
    }

    #[test]
    fn pointer_chasing_yields_the_next_node() {
        // mov rax, [rax]
        assert_eq!(before(&[0x48, 0x8b, 0x00]), [(0, false), (RAX, true)]);
    }

    #[test]
    fn an_overwritten_index_leaves_the_array() {
        // mov eax, [rdx + rax*4]
        assert_eq!(before(&[0x8b, 0x04, 0x82]), [(RDX, false)]);
    }

    #[test]
    fn an_overwritten_base_is_rebuilt_from_memory() {
        // mov rax, [rbx + 8]; lea rax, [rax + rcx*4]; mov eax, [rax]
        let code = [0x48, 0x8b, 0x43, 0x08, 0x48, 0x8d, 0x04, 0x88, 0x8b, 0x00];
        assert_eq!(before(&code), [(RBX + 9 + RCX * 4, true)]);
    }

    #[test]
    fn nothing_is_read_across_a_call_or_from_the_stack() {
        // mov rcx, [rdx]; call rax; mov rbx, [rsp]
        assert_eq!(before(&[0x48, 0x8b, 0x0a, 0xff, 0xd0, 0x48, 0x8b, 0x1c, 0x24]), []);
    }
}
