//! One thing on which the engines differ.

use crate::runner::register_name;
use crate::util::text::Plain;
use serde::Serialize;
use stackmon::{Registers, Width};
use std::fmt::{self, Display};

/// CF, PF, AF, ZF, SF, DF and OF. The rest belong to the system.
pub const PROGRAM_FLAGS: u64 = 0xcd5;

/// What differs, and both values.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Difference {
    /// Such as "rax" or "stdout from byte 7".
    pub what: String,
    /// Its value on metal.
    pub metal: String,
    /// Its value in the sim.
    pub sim: String,
    /// The frame or the instruction that it belongs to.
    pub place: Option<String>,
    /// An earlier instruction whose result differs between CPUs, so that this proves nothing.
    pub not_comparable_after: Option<String>,
}

impl Difference {
    pub(super) fn new(what: impl Display, metal: impl Display, sim: impl Display) -> Self {
        let (what, metal, sim) = (what.to_string(), metal.to_string(), sim.to_string());
        Self { what, metal, sim, place: None, not_comparable_after: None }
    }

    pub(super) fn from_numbers(
        what: impl Display,
        metal: impl Into<u128>,
        sim: impl Into<u128>,
    ) -> Self {
        Self::new(what, format!("{:#x}", metal.into()), format!("{:#x}", sim.into()))
    }

    pub(super) fn with_place(self, place: String) -> Self {
        Self { place: Some(place), ..self }
    }
}

impl Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [what, metal, sim] = [&self.what, &self.metal, &self.sim].map(|text| Plain(text));
        write!(f, "{what} is {metal} on metal and {sim} in the sim")?;
        if let Some(place) = &self.place {
            write!(f, ", {}", Plain(place))?;
        }
        match &self.not_comparable_after {
            Some(cause) => write!(f, ". The result of {} differs between CPUs", Plain(cause)),
            None => Ok(()),
        }
    }
}

/// The first integer register that differs.
pub fn register_difference(
    metal: &Registers,
    sim: &Registers,
    undefined_flags: u64,
    width: Width,
) -> Result<(), Difference> {
    let [metal_flags, sim_flags] =
        [metal, sim].map(|all| all.rflags & PROGRAM_FLAGS & !undefined_flags);
    if metal.rip != sim.rip {
        Err(Difference::from_numbers("the instruction pointer", metal.rip, sim.rip))
    } else if let Some(at) = (0..16).find(|&at| metal.general[at] != sim.general[at]) {
        Err(Difference::from_numbers(register_name(at, width), metal.general[at], sim.general[at]))
    } else if metal_flags != sim_flags {
        Err(Difference::from_numbers("the flags register", metal_flags, sim_flags))
    } else {
        Ok(())
    }
}
