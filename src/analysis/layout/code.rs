//! What is known of each instruction, looked up once.

use crate::backtrace::is_users;
use iced_x86::{
    Formatter, Instruction, IntelFormatter, MemorySizeOptions, Mnemonic, OpKind, Register,
};
use rustc_hash::FxHashMap;
use stackmon_binary::variables::little_endian;
use stackmon_binary::{Binary, Function, Place};
use stackmon_process::Memory;
use std::cell::RefCell;
use std::rc::Rc;

/// A program's instructions.
pub struct Code<'a> {
    /// The program.
    pub binary: &'a Binary,
    /// Without lines, nothing tells the user's code from libc, and all counts as the user's.
    has_lines: bool,
    sites: RefCell<FxHashMap<u64, Rc<Site>>>,
    leaves: RefCell<FxHashMap<u64, Option<u64>>>,
}

/// One address.
pub struct Site {
    /// Invalid if the file has no code there.
    pub instruction: Instruction,
    /// The function that owns the frame, or else the address.
    pub function: String,
    /// The inlined functions, and last the owner.
    pub places: Vec<Place>,
    /// Whether stepping passes over it.
    pub is_library: bool,
}

impl<'a> Code<'a> {
    /// Looks at nothing but `main` yet.
    pub fn new(binary: &'a Binary) -> Self {
        let first = binary.main_function().map_or(binary.entry(), |main| main.addresses.start);
        let has_lines = binary.places(first).last().is_some_and(is_users);
        Self { binary, has_lines, sites: RefCell::default(), leaves: RefCell::default() }
    }

    /// Whether the user's code can be told from libraries.
    pub fn has_lines(&self) -> bool {
        self.has_lines
    }

    /// The instruction at `address`.
    pub fn get_site(&self, address: u64) -> Rc<Site> {
        let look_up = || {
            let instruction = self.binary.instruction_at(address).unwrap_or_default();
            let places = self.binary.places(address);
            let owner = &places[places.len() - 1];
            // A macro can put a line of the user's into a library's function, and the reverse.
            let start = self.binary.function_at(address).map(|function| function.addresses.start);
            let is_library = match start {
                Some(start) if start != address => self.get_site(start).is_library,
                _ => self.has_lines && !is_users(owner) && !instruction.is_invalid(),
            };
            let function = match &owner.function {
                Some(name) if is_library => plain_name(name).into(),
                Some(name) => name.clone(),
                None => format!("{address:#x}"),
            };
            Rc::new(Site { instruction, function, places, is_library })
        };
        let known = self.sites.borrow().get(&address).cloned();
        known.unwrap_or_else(|| {
            let site = look_up();
            self.sites.borrow_mut().insert(address, site.clone());
            site
        })
    }

    /// The name of what a direct call or jump leads to, through the linker's stub if there is one.
    pub fn get_callee_name(&self, call: &Instruction, memory: &impl Memory) -> Option<String> {
        let target = self.get_site(Some(call.near_branch_target()).filter(|&target| target != 0)?);
        let stub = &target.instruction;
        if target.places[0].function.is_some() || !stub.is_jmp_near_indirect() {
            return Some(target.function.clone());
        }
        let entry = memory.get_readable_bytes(
            stub.memory_displacement64(),
            self.binary.width().get_byte_count(),
        )?;
        Some(self.get_site(little_endian(entry) as u64).function.clone())
    }

    /// An instruction in Intel's syntax, with the name of the function that it calls.
    pub fn format_instruction(&self, instruction: &Instruction, memory: &impl Memory) -> String {
        if instruction.is_invalid() {
            return "(no instruction)".to_owned();
        }
        let (mut formatter, mut text) = (IntelFormatter::new(), String::new());
        let options = formatter.options_mut();
        options.set_hex_prefix("0x");
        options.set_hex_suffix("");
        options.set_uppercase_hex(false);
        options.set_branch_leading_zeros(false);
        options.set_show_branch_size(false);
        options.set_space_after_operand_separator(true);
        options.set_memory_size_options(MemorySizeOptions::Minimal);
        let target = self.binary.function_at(instruction.near_branch_target());
        let leaves =
            instruction.is_call_near() || target != self.binary.function_at(instruction.ip());
        match leaves.then(|| self.get_callee_name(instruction, memory)).flatten() {
            Some(callee) => {
                formatter.format_mnemonic(instruction, &mut text);
                text.extend([" ", &callee]);
            }
            None => {
                // Offsets read best in decimal, as the drawing gives them.
                let is_small = |number: u64| {
                    (number as i32).unsigned_abs() < 0x10000
                        && (number as i32 as u64 == number || number >> 32 == 0)
                };
                let numbers = (0..instruction.op_count()).filter_map(|operand| {
                    match instruction.op_kind(operand) {
                        OpKind::Memory => Some(instruction.memory_displacement64()),
                        OpKind::NearBranch32 | OpKind::NearBranch64 => Some(instruction.ip()),
                        _ => instruction.try_immediate(operand).ok(),
                    }
                });
                if numbers.into_iter().all(is_small) && instruction.mnemonic() != Mnemonic::Int {
                    formatter.options_mut().set_number_base(iced_x86::NumberBase::Decimal);
                    formatter.options_mut().set_signed_immediate_operands(true);
                }
                formatter.format(instruction, &mut text);
            }
        }
        text
    }

    /// A function's instructions.
    pub fn iter_instructions(
        &self,
        function: &Function,
    ) -> impl Iterator<Item = Instruction> + use<'a> {
        let (code, end) =
            (self.binary.decoder_at(function.addresses.start), function.addresses.end);
        code.into_iter().take_while(move |instruction| instruction.ip() < end)
    }

    /// Whether `address` is past the prologue of a function that calls nothing.
    pub(super) fn is_in_body_of_leaf(&self, address: u64) -> bool {
        let Some(function) = self.binary.function_at(address) else { return false };
        let body = *self.leaves.borrow_mut().entry(function.addresses.start).or_insert_with(|| {
            let calls =
                self.iter_instructions(function).any(|one| one.mnemonic() == Mnemonic::Call);
            (!calls).then(|| self.binary.body_of(function))
        });
        body.is_some_and(|body| address >= body)
    }
}

impl Site {
    /// The innermost of the places that is in the user's own files, or else the owner.
    pub fn get_place(&self) -> &Place {
        self.places
            .iter()
            .find(|place| is_users(place))
            .unwrap_or(&self.places[self.places.len() - 1])
    }

    /// Whether `function` is a name, and not just the address.
    pub(super) fn is_named(&self) -> bool {
        self.places.last().is_some_and(|owner| owner.function.is_some())
    }

    /// The register that it pushes or stores.
    pub(super) fn stored_register(&self) -> Option<Register> {
        let instruction = &self.instruction;
        let register = match (instruction.mnemonic(), instruction.op0_kind()) {
            (Mnemonic::Push, OpKind::Register) => instruction.op0_register(),
            (Mnemonic::Mov, OpKind::Memory) => instruction.op1_register(),
            (Mnemonic::Enter, _) => Register::RBP,
            _ => return None,
        };
        Some(register).filter(|register| register.is_gpr())
    }

    /// Whether it fetches the stack protector's secret from where glibc keeps it.
    pub(super) fn loads_canary(&self) -> bool {
        let load = &self.instruction;
        let source = (load.segment_prefix(), load.memory_displacement64());
        (load.mnemonic(), load.op1_kind()) == (Mnemonic::Mov, OpKind::Memory)
            && matches!(source, (Register::FS, 0x28) | (Register::GS, 0x14))
    }
}

/// glibc picks `__strcpy_sse2` or the like when the program calls `strcpy`.
fn plain_name(name: &str) -> &str {
    let variant = ["_sse2", "_ia32", "_i686"].iter().find_map(|tag| name.split_once(tag));
    variant.map_or(name, |(stem, _)| stem.trim_start_matches('_'))
}
