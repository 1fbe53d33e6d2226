//! Runs a static ELF in the sim with no input, and prints its peak and the sim's speed.
//!
//! `cargo run --release -p stackmon-sim --example emulate -- PROGRAM [ARG…]`

use stackmon_binary::Binary;
use stackmon_process::{Job, Stream, Streams};
use stackmon_sim::Machine;
use std::error::Error;
use std::time::Instant;

struct Printer;

impl Streams for Printer {
    fn read(&mut self, _: usize) -> &[u8] {
        &[]
    }

    fn write(&mut self, _: Stream, bytes: &[u8]) {
        print!("{}", String::from_utf8_lossy(bytes));
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args_os()
        .nth(1)
        .ok_or("usage: emulate PROGRAM [ARG…], where PROGRAM is a static ELF file")?;
    let binary = Binary::parse_program(std::fs::read(path)?)?;
    let arguments: String = std::env::args().skip(1).map(|argument| argument + "\0").collect();
    let job = Job { image: binary.image()?, arguments: arguments.as_bytes(), stack_bytes: 8 << 20 };
    let mut machine = Machine::new(&job)?;
    let start = Instant::now();
    let stop = machine.run(&mut Printer, u64::MAX)?;
    let seconds = start.elapsed().as_secs_f64();
    let instruction_count = machine.instruction_count();
    let corrupted_rip = machine.first_damaged_return().map(|corrupted| corrupted.rip);
    eprintln!("{stop:x?} at {:#x}, corrupted return: {corrupted_rip:x?}", machine.registers().rip);
    eprintln!("peak {} bytes, {} calls live", machine.peak().bytes, machine.shadow_stack().len());
    eprintln!(
        "{instruction_count} instructions, {:.0} million per second",
        instruction_count as f64 / seconds / 1e6
    );
    Ok(())
}
