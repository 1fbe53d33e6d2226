//! Tells an address that is passed around from one that is put in a register only to be called.

use super::mentions::Mention;
use crate::frame::{Exit, argument_positions, register_number, writes};
use crate::image::Image;
use iced_x86::{FlowControl, InstructionInfoFactory, Mnemonic, OpAccess};
use std::collections::BTreeSet;

/// After this many instructions, the address is taken to escape.
const MAX_STEPS: usize = 2000;

/// The calls and jumps that use the address of `mention`, unless it may go anywhere else too.
pub(super) fn only_called_at(
    image: &Image,
    mention: &Mention,
    info: &mut InstructionInfoFactory,
) -> Option<Vec<u64>> {
    let register = mention.register?;
    let is_preserved = Exit::standard(image.word).preserved >> register & 1 == 1;
    let function =
        image.extent_at(mention.instruction.start).map_or(0..u64::MAX, |one| one.addresses);
    let (mut pending, mut seen) = (vec![mention.instruction.end], BTreeSet::new());
    let is_argument = image.word == 8 && argument_positions(image.word).contains(&(register as u8));
    // A preserved register is still there at a landing pad.
    let pads = if is_preserved {
        image.binary.landing_pads(mention.instruction.start)?
    } else {
        Vec::new()
    };
    let (mut sites, mut steps) = (Vec::new(), 0..MAX_STEPS);
    while let Some(start) = pending.pop() {
        let mut follows_null_test = false;
        for instruction in image.binary.decoder_at(start) {
            steps.next()?;
            // A weak function is tested before it is called. The other way, there is no address to escape.
            if follows_null_test && instruction.mnemonic() == Mnemonic::Je {
                follows_null_test = false;
                continue;
            }
            follows_null_test = instruction.mnemonic() == Mnemonic::Test
                && [instruction.op0_register(), instruction.op1_register()].map(register_number)
                    == [Some(register); 2];

            let flow = instruction.flow_control();
            let is_indirect =
                matches!(flow, FlowControl::IndirectCall | FlowControl::IndirectBranch);
            let is_target =
                is_indirect && register_number(instruction.op0_register()) == Some(register);
            if matches!(flow, FlowControl::Call | FlowControl::IndirectCall)
                && let Some(pad) = pads.iter().find(|pad| pad.calls.contains(&instruction.ip()))
                && seen.insert(pad.address)
            {
                pending.push(pad.address);
            }
            if is_target && is_argument {
                // The function may be given its own address.
                return None;
            } else if is_target {
                sites.push(instruction.ip());
            } else if !matches!(instruction.mnemonic(), Mnemonic::Cmp | Mnemonic::Test) {
                let used = info.info(&instruction).used_registers().iter();
                let mut used =
                    used.filter(|used| register_number(used.register()) == Some(register));
                if used
                    .clone()
                    .any(|used| !matches!(used.access(), OpAccess::Write | OpAccess::CondWrite))
                {
                    return None;
                }
                if used.any(|used| writes(used.access()) && used.access() != OpAccess::CondWrite) {
                    break;
                }
            }
            match flow {
                _ if is_target && !(is_preserved && flow == FlowControl::IndirectCall) => break,
                FlowControl::Next => {}
                FlowControl::Exception => break,
                FlowControl::Interrupt if instruction.mnemonic() == Mnemonic::Int3 => break,
                FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch => {
                    let target = Some(instruction.near_branch_target())
                        .filter(|to| function.contains(to))?;
                    pending.extend(seen.insert(target).then_some(target));
                    if flow == FlowControl::UnconditionalBranch {
                        break;
                    }
                }
                // A retpoline takes its target in any register.
                FlowControl::Call if is_retpoline(image, instruction.near_branch_target()) => {
                    return None;
                }
                FlowControl::Call | FlowControl::IndirectCall if is_preserved => {
                    if instruction.next_ip() >= function.end {
                        break;
                    }
                }
                // In 32-bit code, a function of the C library takes its arguments on the stack.
                FlowControl::Call
                    if image.word == 4
                        && is_libc_import(image, instruction.near_branch_target()) =>
                {
                    break;
                }
                // It may be an argument or a result.
                _ => return None,
            }
        }
    }
    Some(sites)
}

/// Whether the code at `start` begins with a call, or a jump through a register, as such thunks do.
fn is_retpoline(image: &Image, start: u64) -> bool {
    let mut code = image.binary.decoder_at(start).into_iter();
    let first = code.find(|one| {
        !matches!(one.mnemonic(), Mnemonic::Endbr32 | Mnemonic::Endbr64 | Mnemonic::Lfence)
    });
    first.is_some_and(|first| {
        first.is_jmp_near_indirect() && first.op0_register().is_gpr()
            || first.is_call_near() && first.near_branch_target().wrapping_sub(start) < 32
    })
}

fn is_libc_import(image: &Image, stub: u64) -> bool {
    image
        .stub_slot(stub)
        .and_then(|slot| image.import_at(slot))
        .is_some_and(|symbol| image.is_from_libc(symbol))
}
