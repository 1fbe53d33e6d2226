//! Executes one instruction from a given state, on the host CPU and in the sim.

use crate::support::{CapturedOutput, build_program, create_gcc_command, get_source_path};
use stackmon::{Exception, Fault, Registers, Width};
use stackmon_process::{Image, Job, Memory, ProgramHeaders, Protection, Segment, Termination};
use stackmon_sim::{Error, Machine, Stop};
use std::io::{Read, Write};
use std::ops::Range;
use std::process::{Child, Command, Stdio};

pub const CODE: u64 = 0x1000_0000;
/// Writable. The page below is read-only, and the page above is unmapped.
pub const DATA: Range<u64> = 0x1002_0000..0x1002_2000;
pub const DATA_BYTES: usize = (DATA.end - DATA.start) as usize;
/// The oracle program's own image, which is mapped only on the host.
pub const ORACLE_IMAGE: Range<u64> = 0x1230_0000..0x1232_0000;
const PAGE_BYTES: u64 = 4096;

#[derive(Clone)]
pub struct State {
    pub registers: Registers,
    /// `None` if the only exception was the single-step trap.
    pub fault: Option<Fault>,
    pub fxsave: [u8; 512],
    pub code: [u8; 16],
    pub data: Vec<u8>,
}

fn ignore_single_step_trap(fault: Fault) -> Option<Fault> {
    (fault.exception != Exception::DEBUG).then_some(fault)
}

pub struct Host(Child);

impl Host {
    pub fn new(width: Width) -> Self {
        let link_flag = format!("-Wl,-Ttext-segment={:#x}", ORACLE_IMAGE.start);
        let program = build_program(
            create_gcc_command(width)
                .args(["-O1", "-nostdlib", &link_flag])
                .arg(get_source_path("oracle.c")),
        );
        Self(Command::new(&program).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
    }

    pub fn execute_instruction(&mut self, state: &State) -> State {
        let Registers { general, rip, rflags } = state.registers;
        let words = general.into_iter().chain([rip, rflags, 0, 0]);
        let words: Vec<u8> = words.flat_map(u64::to_le_bytes).collect();
        let mut bytes = [&words[..], &state.fxsave, &state.code, &state.data].concat();
        self.0.stdin.as_mut().unwrap().write_all(&bytes).unwrap();
        let result = self.0.stdout.as_mut().unwrap().read_exact(&mut bytes);
        result.unwrap_or_else(|_| {
            panic!("the oracle process died while executing {:02x?}", state.code)
        });

        let word = |index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
        let exception = Exception(word(18) as u8);
        let address = (exception == Exception::PAGE_FAULT).then(|| word(19));
        State {
            registers: Registers {
                general: std::array::from_fn(word),
                rip: word(16),
                rflags: word(17),
            },
            fault: ignore_single_step_trap(Fault { exception, address }),
            fxsave: bytes[words.len()..][..512].try_into().unwrap(),
            code: state.code,
            data: bytes[bytes.len() - DATA_BYTES..].to_vec(),
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // `wait` closes the child's standard input, which makes it exit.
        self.0.wait().unwrap();
    }
}

pub struct Sim(pub Machine);

impl Sim {
    pub fn new(width: Width) -> Self {
        let segment = |address, memory_bytes, protection| Segment {
            address,
            memory_bytes,
            contents: &[],
            protection,
        };
        let segments = [
            segment(CODE, PAGE_BYTES, Protection::new(true, false, true)),
            segment(DATA.start - PAGE_BYTES, PAGE_BYTES, Protection::new(true, false, false)),
            segment(DATA.start, DATA_BYTES as u64, Protection::READ_WRITE),
        ];
        let image = Image {
            width,
            entry: CODE,
            segments: segments.into_iter().collect(),
            program_headers: ProgramHeaders::default(),
            executable: stackmon_process::Executable::Marked,
        };
        let mut machine = Machine::new(&Job { image, arguments: b"\0", stack_bytes: 16 }).unwrap();
        let stack_low = machine.process().layout().stack_low;
        machine.memory_mut().set_protection(stack_low..stack_low + PAGE_BYTES, Protection::NONE);
        Self(machine)
    }

    /// Uses `Machine::step` if `is_single_step`, and `Machine::run` otherwise. They access memory
    /// by different paths.
    pub fn execute_instruction(
        &mut self,
        state: &State,
        is_single_step: bool,
    ) -> Result<State, Error> {
        let machine = &mut self.0;
        let selectors = machine.selectors();
        machine.memory_mut().get_bytes_mut(CODE..CODE + 16).copy_from_slice(&state.code);
        machine.memory_mut().get_bytes_mut(DATA).copy_from_slice(&state.data);
        machine.set_registers(&Registers::default());
        machine.set_registers(&state.registers);
        machine.fxrstor(&state.fxsave);
        let streams = &mut CapturedOutput::default();
        let fault =
            match if is_single_step { machine.step(streams)? } else { machine.run(streams, 1)? } {
                Stop::Ended(Termination::Fault(fault)) => ignore_single_step_trap(fault),
                Stop::Budget => None,
                stop => panic!("{stop:?} after {:02x?}", state.code),
            };
        let registers = machine.registers();
        let fxsave = machine.fxsave();
        let data = machine.memory().get_bytes(DATA).to_vec();
        if machine.selectors() != selectors {
            *self = Self::new(machine.width());
        }
        Ok(State { registers, fault, fxsave, code: state.code, data })
    }
}
