//! Output that libc still held when the program died. On a terminal the user would have seen it.

use crate::runner::sim::Sim;
use stackmon_process::Memory;

/// The words of glibc's `struct _IO_FILE` that hold `_IO_write_base` and `_IO_write_ptr`.
const PENDING_OUTPUT: [u64; 2] = [4, 5];

/// What is waiting in the buffer of glibc's `stdout`.
pub fn read_stdout_buffer(sim: &Sim) -> Option<String> {
    let file = sim.task.program.binary.symbol_address("_IO_2_1_stdout_")?;
    let [start, end] = PENDING_OUTPUT
        .map(|index| sim.read_word(file + index * sim.machine.width().get_byte_count()));
    let pending = sim.machine.memory().get_readable_bytes(start?, end?.checked_sub(start?)?)?;
    Some(String::from_utf8_lossy(pending).into_owned())
}
