//! Loads and runs one program, and builds the reply.

use crate::memory::ProgramMemory;
use crate::shared_memory::{BatchAccess, Pipes, SharedMemory};
use crate::switch::{Thread, Trap};
use crate::tables::{CODE_32, CODE_64};
use crate::{cpu, serial};
use stackmon::{Report, Stack, Width};
use stackmon_kernel::{Command, Mode, Notification, Reply};
use stackmon_process::layout::ADDRESS_SPACE_BYTES;
use stackmon_process::{Convention, Effect, Image, Memory, Process, Termination};
use x86_64::VirtAddr;
use x86_64::registers::model_specific::{FsBase, GsBase};
use x86_64::registers::rflags::RFlags;

struct RunningProgram<'a> {
    process: Process,
    thread: Thread,
    memory: &'a mut ProgramMemory,
    pipes: Pipes<'a>,
}

/// Runs the program of the host's current request.
#[expect(unsafe_code)]
pub fn run_program(memory: &mut ProgramMemory, shared_memory: &mut SharedMemory) -> Reply {
    let (request, pipes, mut steps) = shared_memory.read_request();
    let width = request.job.image.width;
    memory.unmap_all();
    cpu::reset_state(width);
    let (process, registers) =
        Process::load_job(&request.job, memory).expect("the sim loaded the same job");
    let layout = process.layout();
    defmt::info!(
        "running {=u64:#x} on {=u64} bytes of stack",
        registers.rip,
        request.job.stack_bytes
    );

    // SAFETY: no system call makes the stack unreadable, and it is dropped below.
    let stack = unsafe {
        Stack::adopt("main", layout.get_extent(), |address| memory.get_protection(address).read)
    };
    let _registered = stack.expect("the loader maps the stack but not its guard");
    stackmon::set_code_range(get_code_range(&request.job.image));

    let code_segment = if width == Width::Bits32 { CODE_32 } else { CODE_64 };
    let mut program =
        RunningProgram { process, thread: Thread { registers, code_segment }, memory, pipes };
    let work = || match request.mode {
        Mode::Continuous => Some(program.run_to_termination()),
        Mode::Lockstep => Some(program.run_in_lockstep(&mut steps)),
        Mode::Until { address, hit_count } => program.run_to_breakpoint(address, hit_count),
    };
    // SAFETY: only the program faults. The kernel is then in `Thread::resume_until_trap`, and holds
    // no lock or resource.
    let outcome = unsafe { stackmon::catch(work) };
    cpu::set_breakpoint(None);

    let (termination, report) = match outcome {
        Ok(termination) => (termination, Report::from_registers(&program.thread.registers, width)),
        Err(report) => {
            defmt::warn!("{}", report);
            (report.caught().map(|caught| Termination::Fault(caught.fault)), report)
        }
    };
    let words = program.memory.get_bytes(layout.get_stack_range()).as_chunks().0;
    Reply {
        termination,
        caught: report.caught(),
        registers: report.registers,
        backtrace: report.backtrace,
        touched_bytes: stackmon::touched_bytes(words.iter().copied()),
        stack_end: program.process.stack_end(),
        output_bytes: program.pipes.written_bytes,
        unsupported_syscalls: program.process.unsupported_syscalls().iter().copied().collect(),
    }
}

/// A walk stops at a return address outside this range. It has no upper limit, because a program
/// can generate code at any address.
fn get_code_range(image: &Image) -> core::ops::Range<u64> {
    let lowest_address = image.segments.iter().map(|segment| segment.address).min();
    lowest_address.unwrap_or(0)..ADDRESS_SPACE_BYTES
}

impl RunningProgram<'_> {
    fn run_to_termination(&mut self) -> Termination {
        loop {
            if let Err(termination) = self.run_to_trap() {
                return termination;
            }
        }
    }

    fn run_to_breakpoint(&mut self, address: u64, mut hit_count: u64) -> Option<Termination> {
        cpu::set_breakpoint(Some(address));
        loop {
            match self.run_to_trap() {
                Ok(Trap::Debug) if hit_count == 1 => return None,
                Ok(Trap::Debug) => {
                    hit_count -= 1;
                    self.thread.registers.rflags |= RFlags::RESUME_FLAG.bits();
                }
                Ok(_) => {}
                Err(termination) => return Some(termination),
            }
        }
    }

    fn run_in_lockstep(&mut self, steps: &mut BatchAccess) -> Termination {
        loop {
            serial::notify_host(Notification::Waiting);
            if serial::wait_for_command() != Command::Step {
                return Termination::Timeout;
            }
            let batch = steps.get_batch();
            batch.completed_count = 0;
            for (step, &watch) in
                batch.steps.iter_mut().zip(&batch.watches).take(batch.requested_count as usize)
            {
                if let Err(termination) = self.execute_step() {
                    return termination;
                }
                let registers = &self.thread.registers;
                step.general = registers.general;
                step.rip = registers.rip;
                step.rflags = registers.rflags;
                if watch.store_address != 0 {
                    let store_address = u64::from(watch.store_address);
                    step.memory
                        .copy_from_slice(self.memory.get_bytes(store_address..store_address + 16));
                }
                if watch.uses_vector_registers != 0 {
                    cpu::save_vector_registers(step);
                }
                batch.completed_count += 1;
            }
        }
    }

    /// A system call clears the trap flag, so it ends a step without a debug trap.
    fn execute_step(&mut self) -> Result<(), Termination> {
        const RCX: usize = 1;
        let rip = self.thread.registers.rip;
        let repeat_count = self.thread.registers.general[RCX] as u32;
        self.thread.registers.rflags |= RFlags::TRAP_FLAG.bits();
        while self.run_to_trap()? == Trap::Serial {}
        // After the last iteration of a `rep` instruction, a CPU traps at the next instruction.
        // QEMU 10 traps at the same one, and needs a further step to leave it.
        let registers = &self.thread.registers;
        if registers.rip == rip && repeat_count == 1 && registers.general[RCX] as u32 == 0 {
            return self.execute_step();
        }
        Ok(())
    }

    /// Runs the program until the next trap, and handles that trap.
    fn run_to_trap(&mut self) -> Result<Trap, Termination> {
        let trap = self.thread.resume_until_trap();
        let convention = match trap {
            Trap::Syscall => Convention::Syscall,
            Trap::Int80 => Convention::Int80,
            Trap::Serial if serial::poll_command() == Some(Command::Stop) => {
                return Err(Termination::Timeout);
            }
            Trap::Serial | Trap::Debug => return Ok(trap),
        };
        let registers = &mut self.thread.registers;
        match self.process.handle_syscall(convention, registers, self.memory, &mut self.pipes) {
            Effect::None => {}
            Effect::FsBase(base) => FsBase::write(VirtAddr::new_truncate(base)),
            Effect::GsBase(base) => GsBase::write(VirtAddr::new_truncate(base)),
            Effect::ThreadArea(base) => cpu::set_thread_area(base),
            Effect::Terminate(termination) => return Err(termination),
        }
        Ok(trap)
    }
}
