//! The value that a function returns, in words.

use super::view::View;
use super::{Code, format_number};
use iced_x86::{FlowControl, InstructionInfoFactory, OpAccess, Register};
use stackmon_binary::variables::{FrameView, FunctionResult, Home, Values};

/// How many instructions after a call are searched for a use of its result.
const MAX_LOOKAHEAD: usize = 16;
const VALUE_CHARACTERS: usize = 40;

/// "15 in eax", for the frame `view`, which is about to run a `ret`. `None` if the function has no
/// scalar result, or if neither its type nor its caller shows that it has one.
pub fn describe_result(view: &View, result: FunctionResult) -> Option<String> {
    let code = &view.trace.code;
    let is_read = |register| {
        view.get_call()
            .is_some_and(|call| is_read_before_written(code, call.return_address, register))
    };
    match result {
        FunctionResult::Undescribed if is_read(Register::RAX) => {
            let rax = view.register(0)?;
            Some(match u32::try_from(rax) {
                Ok(_) => format!("{} in eax", format_number(rax, 4)),
                Err(_) => format!("{} in rax", format_number(rax, 8)),
            })
        }
        FunctionResult::Scalar(scalar) if scalar.follows_abi || is_read(scalar.register) => {
            let values =
                Values { binary: code.binary, frame: view, most_characters: VALUE_CHARACTERS };
            let names = scalar.variable.pieces.iter().rev().filter_map(|piece| match piece.home {
                Home::Register(name, _) => Some(name),
                _ => None,
            });
            Some(format!(
                "{} in {}",
                scalar.variable.value(&values),
                Vec::from_iter(names).join(":")
            ))
        }
        _ => None,
    }
}

/// Whether the code at `address` reads `register` before it writes it or makes a call. Conditional
/// branches are assumed not taken.
fn is_read_before_written(code: &Code, mut address: u64, register: Register) -> bool {
    let mut factory = InstructionInfoFactory::new();
    for _ in 0..MAX_LOOKAHEAD {
        let instruction = code.get_site(address).instruction;
        let used = factory.info(&instruction).used_registers().iter();
        let mut accesses = used
            .filter(|used| used.register().full_register() == register.full_register())
            .map(|used| used.access())
            .peekable();
        if accesses.peek().is_some() {
            return accesses.any(|access| !matches!(access, OpAccess::Write | OpAccess::CondWrite));
        }
        address = match instruction.flow_control() {
            FlowControl::Next | FlowControl::ConditionalBranch => instruction.next_ip(),
            FlowControl::UnconditionalBranch => instruction.near_branch_target(),
            _ => return false,
        };
    }
    false
}
