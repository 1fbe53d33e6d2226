//! Tells functions from other labels in hand-written assembly, where symbols have no type or size.

use crate::Binary;
use crate::symbols::CodeSymbol;
use iced_x86::FlowControl;
use std::collections::HashSet;

/// Whether `symbol` has the suffix of a function's cold part: `.cold`, or `.cold.N`. Two dots are part
/// of a mangled Rust name.
pub fn is_cold_part(symbol: &str) -> bool {
    let without_number = symbol.trim_end_matches(|c: char| c.is_ascii_digit()).strip_suffix('.');
    let parent = without_number.unwrap_or(symbol).strip_suffix(".cold");
    parent.is_some_and(|parent| !parent.ends_with('.'))
}

/// Drops from the sorted `symbols` each label that lies inside a function.
///
/// A bare label starts a function if something calls it, or if nothing jumps or falls into it.
pub(crate) fn keep_functions(binary: &Binary, symbols: &mut Vec<CodeSymbol>) {
    let mut sized_end = 0;
    symbols.retain(|symbol| {
        let is_inside = symbol.address < sized_end && symbol.end.is_none();
        sized_end = sized_end.max(symbol.end.unwrap_or(0));
        !is_inside
    });
    if symbols.iter().all(|symbol| symbol.is_function) {
        return;
    }

    let (mut called, mut flowed_into) = (HashSet::new(), HashSet::new());
    for (index, symbol) in symbols.iter().enumerate().filter(|(_, symbol)| symbol.end.is_none()) {
        let end = symbol.end_before(symbols.get(index + 1));
        let code = binary.decoder_at(symbol.address).into_iter();
        for instruction in code.take_while(|instruction| instruction.ip() < end) {
            let (flow, target) = (instruction.flow_control(), instruction.near_branch_target());
            match flow {
                FlowControl::Call if !binary.pops_own_address(&instruction) => {
                    called.insert(target)
                }
                FlowControl::Call | FlowControl::UnconditionalBranch => flowed_into.insert(target),
                FlowControl::ConditionalBranch => flowed_into.insert(target),
                _ => false,
            };
            let falls = matches!(flow, FlowControl::Next | FlowControl::ConditionalBranch);
            let is_padding = instruction.mnemonic() == iced_x86::Mnemonic::Nop;
            if falls && !is_padding && instruction.next_ip() == end {
                flowed_into.insert(end);
            }
        }
    }
    symbols.retain(|symbol| {
        let address = &symbol.address;
        symbol.is_function || called.contains(address) || !flowed_into.contains(address)
    });
}
