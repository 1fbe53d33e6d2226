//! Compares the engines after every instruction.
//!
//! The sim runs a batch ahead and notes where each instruction stored. Metal then takes the same
//! steps with the trap flag, and leaves its raw state after each in shared RAM. That is cheaper than
//! hashing under software emulation, and a mismatch needs no replay.
//!
//! A step's record holds one store of up to 16 bytes. An instruction or system call that stores more
//! ends its batch, and its stores are compared in the memory of the two paused engines.

use super::difference::{Difference, PROGRAM_FLAGS, register_difference};
use crate::backtrace::describe_address;
use crate::runner::metal::Metal;
use crate::runner::sim::Sim;
use crate::runner::truncate_registers;
use anyhow::Result;
use iced_x86::{CpuidFeature, Decoder, DecoderOptions, Instruction, Mnemonic};
use indicatif::ProgressBar;
use stackmon::{Registers, Width};
use stackmon_binary::variables::little_endian;
use stackmon_kernel::{Batch, Step, StepWatch};
use stackmon_process::Memory;
use stackmon_process::layout::ADDRESS_SPACE_BYTES;
use stackmon_sim::Stop;

/// The sim's state after one instruction.
struct Expected {
    instruction: Instruction,
    registers: Registers,
    undefined_flags: u64,
    /// For an instruction that uses the x87 or SSE registers.
    vector: Option<Box<[u8; 512]>>,
    /// Where it stored, or 0.
    store: u64,
    stored: heapless::Vec<u8, 16>,
    /// Where QEMU is known to store something else than a CPU, the bits that must still be equal.
    /// Metal then gets the sim's bytes.
    stored_mask: Option<u64>,
    /// Whether `stored` holds only the start of what it stored.
    has_further_stores: bool,
    is_inexact: bool,
}

/// Steps `sim`, which has not begun, and metal together, up to the last instruction or for as long
/// as `goes_on` says. Gives how many steps were equal, or the first difference.
pub fn lockstep(
    metal: &mut Metal,
    sim: &mut Sim,
    goes_on: impl Fn(&Sim) -> bool,
    progress: &ProgressBar,
) -> Result<Result<u64, Difference>> {
    metal.begin_lockstep(sim.task, &sim.pipes.input)?;
    let (mut batch, mut equal) = (Vec::with_capacity(Batch::MAX_STEPS), 0);
    loop {
        let is_last = run_ahead(sim, &mut batch)? || !goes_on(sim);
        let watched: Vec<_> = batch.iter().map(Expected::get_watch).collect();
        let (taken, has_ended) = metal.take_steps(&watched)?;
        let steps = &taken.steps[..taken.completed_count as usize];
        let width = sim.machine.width();
        let difference = batch.iter().enumerate().find_map(|(index, expected)| {
            let ended = || Difference::new("the program", "over", "still running");
            let found =
                steps.get(index).map_or_else(|| Err(ended()), |step| expected.compare(step, width));
            found
                .err()
                .map(|difference| expected.add_location(difference, equal + index as u64, sim))
        });
        let difference = difference.or_else(|| {
            let last = batch.last().filter(|last| last.has_further_stores)?;
            let found = last.compare_all_stores(metal, sim).err()?;
            Some(last.add_location(found, equal + batch.len() as u64 - 1, sim))
        });
        equal += batch.len() as u64;
        progress.set_position(equal);
        if is_last || difference.is_some() {
            if !has_ended {
                metal.stop_program()?;
            }
            return Ok(difference.map_or(Ok(equal), Err));
        }
        if batch.last().is_some_and(|last| last.stored_mask.is_some()) {
            for store in sim.machine.last_writes() {
                metal.write_program_memory(
                    store.start,
                    sim.machine.memory().get_bytes(store.clone()),
                );
            }
        }
    }
}

/// Fills `batch`, and says whether the program has ended.
fn run_ahead(sim: &mut Sim, batch: &mut Vec<Expected>) -> Result<bool> {
    batch.clear();
    let mut rip = sim.machine.registers().rip;
    while batch.len() < Batch::MAX_STEPS
        && batch.last().is_none_or(|last| last.stored_mask.is_none() && !last.has_further_stores)
    {
        let instruction = instruction_at(sim, rip);
        if let Stop::Ended(_) = sim.step()? {
            return Ok(true);
        }
        let (machine, memory) = (&sim.machine, sim.machine.memory());
        let store = machine.last_writes().first().cloned().unwrap_or_default();
        let stored = memory.get_bytes(store.clone()).iter().take(16).copied().collect();
        let registers = truncate_registers(&machine.registers(), machine.width());
        let stored_mask = match instruction.mnemonic() {
            // The trap flag is ours.
            Mnemonic::Pushf | Mnemonic::Pushfd | Mnemonic::Pushfq => {
                Some(PROGRAM_FLAGS & !machine.undefined_flags())
            }
            // Of a saved x87 environment, the control word.
            _ => (machine.last_was_inexact() && !store.is_empty()).then_some(0xffff),
        };
        batch.push(Expected {
            instruction,
            registers,
            undefined_flags: machine.undefined_flags(),
            vector: uses_vector_registers(&instruction).then(|| Box::new(machine.fxsave())),
            store: store.start,
            stored,
            stored_mask,
            has_further_stores: machine.last_writes().len() > 1 || store.end - store.start > 16,
            is_inexact: machine.last_was_inexact(),
        });
        rip = registers.rip;
    }
    Ok(false)
}

fn instruction_at(sim: &Sim, rip: u64) -> Instruction {
    const LONGEST_BYTES: u64 = 15;
    let [start, end] =
        [rip, rip.saturating_add(LONGEST_BYTES)].map(|at| at.min(ADDRESS_SPACE_BYTES));
    let code = sim.machine.memory().get_bytes(start..end);
    Decoder::with_ip(sim.machine.width().get_bit_count(), code, rip, DecoderOptions::NONE).decode()
}

fn uses_vector_registers(instruction: &Instruction) -> bool {
    use CpuidFeature::{FPU, FPU287, FPU387, FXSR, MMX, SSE, SSE2};
    instruction
        .cpuid_features()
        .iter()
        .any(|one| matches!(one, FPU | FPU287 | FPU387 | FXSR | MMX | SSE | SSE2))
}

impl Expected {
    fn get_watch(&self) -> StepWatch {
        StepWatch {
            store_address: self.store as u32,
            uses_vector_registers: self.vector.is_some().into(),
        }
    }

    fn compare(&self, metal: &Step, width: Width) -> Result<(), Difference> {
        let registers = Registers { general: metal.general, rip: metal.rip, rflags: metal.rflags };
        register_difference(
            &truncate_registers(&registers, width),
            &self.registers,
            self.undefined_flags,
            width,
        )?;
        if let Some(vector) = &self.vector {
            vector_difference(&metal.fxsave_area, vector, width)?;
        }
        let mask = self.stored_mask.map_or(u128::MAX, u128::from);
        let [ours, theirs] = [&metal.memory[..self.stored.len()], &self.stored]
            .map(|bytes| little_endian(bytes) & mask);
        if ours != theirs {
            return Err(Difference::from_numbers(
                format!("the value stored at {:#x}", self.store),
                ours,
                theirs,
            ));
        }
        Ok(())
    }

    /// Both engines must be paused just after this instruction.
    fn compare_all_stores(&self, metal: &Metal, sim: &Sim) -> Result<(), Difference> {
        // In a saved x87 environment, `compare` has checked all that QEMU stores as a CPU does.
        if self.stored_mask.is_some() {
            return Ok(());
        }
        for store in sim.machine.last_writes() {
            let metal_bytes = metal.read_program_memory(store.clone());
            let sim_bytes = sim.machine.memory().get_bytes(store.clone());
            let mut pairs = store.clone().zip(metal_bytes.iter().zip(sim_bytes));
            if let Some((address, (&metal_byte, &sim_byte))) = pairs.find(|(_, (a, b))| a != b) {
                let what = format!("the byte stored at {address:#x}");
                return Err(Difference::from_numbers(what, metal_byte, sim_byte));
            }
        }
        Ok(())
    }

    fn add_location(&self, difference: Difference, earlier_steps: u64, sim: &Sim) -> Difference {
        let (text, address) = (self.instruction, self.instruction.ip());
        let line = describe_address(&sim.task.program.binary, address);
        let place = format!("after step {}, `{text}` at {address:#x} in {line}", earlier_steps + 1);
        let not_comparable_after = self.is_inexact.then(|| format!("`{text}`"));
        Difference { not_comparable_after, ..difference.with_place(place) }
    }
}

/// Compares two `fxsave` images. QEMU does not keep the exception flags and condition codes as a CPU
/// does, so those count only once a program reads them.
fn vector_difference(metal: &[u8; 512], sim: &[u8; 512], width: Width) -> Result<(), Difference> {
    let field = |name: &dyn std::fmt::Display, start: usize, length: usize, mask: u128| {
        let [ours, theirs] =
            [metal, sim].map(|image| little_endian(&image[start..start + length]) & mask);
        if ours == theirs { Ok(()) } else { Err(Difference::from_numbers(name, ours, theirs)) }
    };
    field(&"the x87 control word", 0, 2, !0)?;
    field(&"the x87 status word", 2, 2, 0x3800)?;
    field(&"the x87 tag word", 4, 1, !0)?;
    field(&"mxcsr", 24, 2, 0xffc0)?;
    let (top, tags) = (usize::from(sim[3] >> 3 & 7), sim[4]);
    for index in (0..8).filter(|index| tags >> ((top + index) % 8) & 1 != 0) {
        field(&format_args!("st({index})"), 32 + 16 * index, 10, !0)?;
    }
    let xmm = 160..160 + 16 * if width == Width::Bits64 { 16 } else { 8 };
    if metal[xmm.clone()] != sim[xmm.clone()] {
        for (index, start) in xmm.step_by(16).enumerate() {
            field(&format_args!("xmm{index}"), start, 16, !0)?;
        }
    }
    Ok(())
}
