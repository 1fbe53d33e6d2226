//! How a function returns that has no summary yet, because it is on a cycle of calls.
//!
//! The answer comes from a scan of its code alone, so it is the same wherever the cycle is entered.

use super::summary::{Exit, Target};
use super::walk::is_padding;
use crate::image::{Image, Word};
use crate::libc;
use iced_x86::{FlowControl, Mnemonic};

/// `None` if neither the function at `start` nor any code that it jumps to can return.
pub(super) fn scan_for_exit(image: &Image, start: u64) -> Option<Exit> {
    let standard = Exit::standard(image.word);
    let (mut pending, mut scanned) = (vec![start], Vec::new());
    let mut may_return = false;
    while let Some(address) = pending.pop() {
        let extent = match Target::of(Word::Number(address), image) {
            Some(Target::Function(address)) => image.extent_at(address),
            Some(import) if libc::never_returns(import.symbol(image)) => continue,
            _ => None,
        };
        let Some(extent) = extent else { return Some(standard) };
        if scanned.contains(&extent.addresses.start) {
            continue;
        }
        scanned.push(extent.addresses.start);
        let mut is_closed = false;
        for instruction in image.binary.decode_range(extent.addresses.clone()) {
            let flow = instruction.flow_control();
            match flow {
                FlowControl::Return if instruction.mnemonic() == Mnemonic::Ret => {
                    let popped_bytes =
                        i64::from(instruction.stack_pointer_increment()) - image.word as i64;
                    return Some(Exit { popped_bytes, ..standard });
                }
                FlowControl::Return | FlowControl::IndirectBranch => may_return = true,
                FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => {
                    let target = instruction.near_branch_target();
                    if !extent.addresses.contains(&target) {
                        pending.push(target);
                    }
                }
                _ => may_return |= instruction.is_invalid(),
            }
            if !is_padding(&instruction) {
                is_closed = match instruction.mnemonic() {
                    Mnemonic::Jmp | Mnemonic::Ud2 | Mnemonic::Hlt | Mnemonic::Int3 => true,
                    mnemonic => mnemonic == Mnemonic::Call && extent.has_size,
                };
            }
        }
        // A `catch` in a cold part can return, though no jump leads there.
        let has_pads = image.binary.landing_pads(address).is_none_or(|pads| !pads.is_empty());
        if may_return || has_pads || !is_closed {
            return Some(standard);
        }
    }
    None
}
