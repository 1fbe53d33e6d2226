//! Measures one build of a program: the work, code, frames and inlining of the user's functions.

mod functions;
mod work;

pub use functions::{Function, Inlined};

use super::run::{Entry, Scope, SimAnalysis, analyse_run};
use crate::runner::sim::Sim;
use anyhow::Result;
use functions::CodePartition;
use serde::Serialize;

/// One build and its run.
pub struct BuildAnalysis<'a> {
    /// The share of the user's code.
    pub own: Share,
    /// The share of the libraries.
    pub library: Share,
    /// Without line tables, all code counts as the user's.
    pub has_lines: bool,
    /// The user's functions.
    pub functions: Vec<Function>,
    /// The calls in them that were inlined.
    pub inlined: Vec<Inlined>,
    /// The run.
    pub run: SimAnalysis<'a>,
}

/// What falls to the user's code, or to the libraries.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Share {
    /// How many of its instructions ran.
    pub instructions: u64,
    /// How many of those were calls.
    pub calls: u64,
    /// The size of its functions.
    pub code_bytes: u64,
}

/// Runs `sim` from its start to its end.
pub fn analyse_build<'a>(sim: &'a mut Sim) -> Result<BuildAnalysis<'a>> {
    let binary = &sim.task.program.binary;
    let partition = CodePartition::new(binary);
    let main = Entry::find(binary, None)?;
    sim.machine.measure_all(main.into_iter().flat_map(|main| main.addresses));
    let [mut own, mut library] = work::count_work(sim, &partition)?;
    [own.code_bytes, library.code_bytes] = partition.code_bytes();
    Ok(BuildAnalysis {
        own,
        library,
        has_lines: partition.has_lines,
        run: analyse_run(sim, Scope::Main)?,
        functions: partition.analyse_functions()?,
        inlined: partition.list_inlined_calls(),
    })
}
