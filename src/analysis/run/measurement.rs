//! Runs a program in the sim while measuring the entry's peak, and what that peak leaves out.

use super::Entry;
use crate::backtrace::{Backtrace, is_users};
use crate::runner::sim::Sim;
use anyhow::Result;
use stackmon::Width;
use stackmon_binary::{Binary, Function, Linked};
use stackmon_process::Termination;
use stackmon_sim::{Peak, Stop};
use std::collections::BTreeSet;

/// Constructors, destructors and exit handlers that libc, libgcc and libstdc++ add to any program.
const RUNTIME_CALLBACKS: [&str; 7] = [
    "frame_dummy",
    "__do_global_dtors_aux",
    "init_cacheinfo",
    "init_cpu_features",
    "call_fini",
    "__libc_csu_fini",
    "_GLOBAL__sub_I_eh_alloc.cc",
];
/// Functions whose first argument is called after `main` returns. `atexit` calls the first.
const REGISTRATION_FUNCTIONS: [&str; 3] = ["__cxa_atexit", "on_exit", "__cxa_thread_atexit"];

/// What is measured apart from the whole program.
#[derive(Clone, Copy, Debug)]
pub enum Scope<'a> {
    /// `main`.
    Main,
    /// `main`, and separately the program's code that runs before and after it.
    ProgramCode,
    /// The function of this name.
    Function(&'a str),
}

/// A finished run.
pub(super) struct Measurement {
    pub end: Termination,
    pub entry_peak: Option<Peak>,
    /// For [`Scope::ProgramCode`], the peak of the deepest call that `main` did not make.
    pub outside_peak: Option<Peak>,
}

/// A call to a constructor, a destructor or an exit handler.
#[derive(Clone, Debug)]
pub struct OutsideCall {
    /// What was called.
    pub function: String,
    /// From the rsp just before the call.
    pub peak_bytes: u64,
}

impl OutsideCall {
    pub(super) fn new(binary: &Binary, peak: &Peak) -> Self {
        let start = peak.address.wrapping_add(peak.bytes);
        let call = peak.calls.iter().find(|call| call.slot < start);
        let address = call.map_or(peak.rip, |call| call.target);
        let function = binary.function_at(address).map_or(format!("{address:#x}"), Function::name);
        Self { function, peak_bytes: peak.bytes }
    }
}

impl<'a> Scope<'a> {
    /// The function that the user named, if any.
    pub fn get_function_name(self) -> Option<&'a str> {
        match self {
            Self::Function(name) => Some(name),
            Self::Main | Self::ProgramCode => None,
        }
    }
}

/// Runs `sim` to its end.
pub(super) fn measure_peaks(
    sim: &mut Sim,
    entry: Option<&mut Entry>,
    scope: Scope,
) -> Result<Measurement> {
    let end = match (entry, scope) {
        (None, _) => run_to_end(sim, |_, _| {})?,
        (Some(entry), Scope::ProgramCode) => return measure_program_code(sim, entry),
        (Some(entry), Scope::Function(_)) => measure_function(sim, entry)?,
        (Some(entry), Scope::Main) => {
            sim.machine.measure_all(entry.addresses.iter().copied());
            run_to_end(sim, |_, _| {})?
        }
    };
    Ok(Measurement { end, entry_peak: sim.machine.measured_peak(), outside_peak: None })
}

/// Calls `on_breakpoint` with the address of each breakpoint that is hit.
fn run_to_end(sim: &mut Sim, mut on_breakpoint: impl FnMut(&mut Sim, u64)) -> Result<Termination> {
    loop {
        match sim.resume()? {
            Stop::Ended(end) => {
                sim.count_overflow_in_peak(end);
                return Ok(end);
            }
            _ if sim.is_out_of_time() => return Ok(Termination::Timeout),
            _ => {
                let rip = sim.machine.registers().rip;
                on_breakpoint(sim, rip);
            }
        }
    }
}

/// Also notes in `entry` whether an inlined copy of it ran outside the measured calls.
fn measure_function(sim: &mut Sim, entry: &mut Entry) -> Result<Termination> {
    let binary = &sim.task.program.binary;
    let function = binary.function_at(entry.addresses[0]);
    let copies = function.and_then(|function| binary.find_inlined_copies(function));
    entry.has_debug_info = copies.is_some();
    let copies = copies.unwrap_or_default();
    sim.machine.measure_all(entry.addresses.iter().copied());
    copies.iter().for_each(|&address| sim.machine.add_breakpoint(address));
    run_to_end(sim, |sim, rip| {
        if !sim.machine.is_measuring() {
            entry.inlined_into = binary.places(rip).pop().and_then(|owner| owner.function);
            copies.iter().for_each(|&address| _ = sim.machine.remove_breakpoint(address));
        }
    })
}

/// Measures three phases in turn: constructors, `main`, and what runs after `main` has returned.
/// A measured function is slower to call, so those of the last phase are not measured earlier.
fn measure_program_code(sim: &mut Sim, entry: &Entry) -> Result<Measurement> {
    let binary = &sim.task.program.binary;
    let registrations: Vec<_> =
        REGISTRATION_FUNCTIONS.iter().filter_map(|name| binary.symbol_address(name)).collect();
    for &address in registrations.iter().chain(&entry.addresses) {
        sim.machine.add_breakpoint(address);
    }
    sim.machine.measure_all(find_constructors_and_destructors(binary));

    let mut exit_handlers = BTreeSet::new();
    let (mut before_main, mut of_main) = (None, None);
    let mut main_return_address = None;
    let end = run_to_end(sim, |sim, rip| {
        if registrations.contains(&rip) {
            let handler = read_first_argument(sim).filter(|&it| !is_runtime_callback(binary, it));
            if handler.is_some_and(|it| exit_handlers.insert(it)) && of_main.is_some() {
                sim.machine.measure_all(handler);
            }
        } else if entry.addresses.contains(&rip) {
            entry.addresses.iter().for_each(|&it| _ = sim.machine.remove_breakpoint(it));
            before_main = sim.machine.finish_measuring();
            sim.machine.measure_all(entry.addresses.iter().copied());
            main_return_address = sim.machine.shadow_stack().last().map(|it| it.return_address);
            main_return_address.iter().for_each(|&it| sim.machine.add_breakpoint(it));
        } else if main_return_address == Some(rip) && !sim.machine.is_measuring() {
            sim.machine.remove_breakpoint(rip);
            of_main = sim.machine.finish_measuring();
            let functions = binary.functions().iter().map(|function| function.addresses.start);
            let user_functions = functions.filter(|&address| is_user_function(binary, address));
            let callbacks = find_constructors_and_destructors(binary).chain(exit_handlers.clone());
            sim.machine.measure_all(user_functions.chain(callbacks));
        }
    })?;

    let last_phase = sim.machine.measured_peak();
    let has_entered_main = entry.addresses.iter().all(|&it| !sim.machine.remove_breakpoint(it));
    let (entry_peak, other_peak) = match of_main {
        None if has_entered_main => (last_phase, None),
        _ => (of_main, last_phase),
    };
    let outside_peak = before_main.into_iter().chain(other_peak).max_by_key(|peak| peak.bytes);
    Ok(Measurement { end, entry_peak, outside_peak })
}

/// Whether `peak`, whose calls are `path`, was reached before or after `main`, and by more than the
/// C runtime's start-up.
pub(super) fn is_outside_main(binary: &Binary, peak: &Peak, path: &Backtrace) -> bool {
    let Some(main) = binary.main_function() else { return false };
    if peak.calls.iter().any(|call| call.target == main.addresses.start) {
        return false;
    }
    let mut callbacks =
        find_constructors_and_destructors(binary).chain(binary.symbol_address("exit"));
    path.has_user_frame() || callbacks.any(|it| peak.calls.iter().any(|call| call.target == it))
}

/// The functions in `.preinit_array`, `.init_array` and `.fini_array`, without the C runtime's own.
fn find_constructors_and_destructors(binary: &Binary) -> impl Iterator<Item = u64> {
    let word_bytes = binary.width().get_byte_count();
    let sections = binary.sections().into_iter();
    let tables = sections
        .filter(|section| section.name.ends_with("init_array") || section.name == ".fini_array");
    let slots: Vec<_> =
        tables.flat_map(|table| table.addresses.step_by(word_bytes as usize)).collect();
    let relocations = binary.relocations().unwrap_or_default();
    let functions = slots.into_iter().filter_map(move |slot| {
        match relocations.iter().find(|relocation| relocation.slot == slot).map(|it| it.value) {
            Some(Linked::Address(address)) => Some(address),
            _ => binary.number_at(slot, word_bytes),
        }
    });
    functions.filter(|&address| !is_runtime_callback(binary, address))
}

fn is_runtime_callback(binary: &Binary, address: u64) -> bool {
    binary.function_at(address).is_some_and(|function| {
        RUNTIME_CALLBACKS.contains(&&*function.symbol) || function.name().starts_with("std::sys::")
    })
}

fn is_user_function(binary: &Binary, address: u64) -> bool {
    binary.has_line(address) && binary.places(address).last().is_some_and(is_users)
}

/// At a function's first instruction.
fn read_first_argument(sim: &Sim) -> Option<u64> {
    const RDI: usize = 7;
    let registers = sim.machine.registers();
    match sim.machine.width() {
        Width::Bits64 => Some(registers.general[RDI]),
        Width::Bits32 => sim.read_word(registers.rsp() + 4),
    }
}
