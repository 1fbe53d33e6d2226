//! gdb takes its breakpoints out at every stop and puts them back to go on. Each new one costs the
//! sim its decoded code, so a removed one stays in the sim until it is next hit.

use rustc_hash::FxHashSet;
use stackmon_sim::Machine;

#[derive(Default)]
pub struct Breakpoints {
    wanted: FxHashSet<u64>,
}

impl Breakpoints {
    pub fn add(&mut self, machine: &mut Machine, address: u64) {
        self.wanted.insert(address);
        machine.add_breakpoint(address);
    }

    pub fn remove(&mut self, address: u64) -> bool {
        self.wanted.remove(&address)
    }

    /// Whether gdb wants to hear of the breakpoint at which `machine` has stopped.
    pub fn is_hit(&self, machine: &mut Machine) -> bool {
        let address = machine.registers().rip;
        let is_wanted = self.wanted.contains(&address);
        if !is_wanted {
            machine.remove_breakpoint(address);
        }
        is_wanted
    }

    /// Puts them into a new machine.
    pub fn restore(&self, machine: &mut Machine) {
        self.wanted.iter().for_each(|&address| machine.add_breakpoint(address));
    }
}
