//! Counts the instructions and calls of the user's code apart from those of libraries.
//!
//! The sim runs at full speed, and stops only where control may pass from one side to the other:
//! at a branch that crosses, at an indirect one, and where a crossing will return to.

use super::Share;
use super::functions::CodePartition;
use crate::runner::sim::Sim;
use anyhow::{Result, bail};
use iced_x86::FlowControl;
use rustc_hash::FxHashMap;
use stackmon_sim::Stop;

/// How many instructions, or stops, come between two looks at the clock.
const SLICE: u64 = 1 << 21;
const STOPS_PER_LOOK: u64 = 1 << 10;

/// Runs `sim` to its end. Gives the user's share, and then the libraries'.
pub fn count_work(sim: &mut Sim, partition: &CodePartition) -> Result<[Share; 2]> {
    let branches = find_crossing_branches(partition);
    for (&branch, &back) in &branches {
        [branch].into_iter().chain(back).for_each(|address| sim.machine.add_breakpoint(address));
    }
    let (mut shares, mut was_own, mut last_back) = ([Share::default(); 2], None, None);
    for turn in 1_u64.. {
        let (rip, instructions) = (sim.machine.registers().rip, sim.machine.instruction_count());
        let (is_own, calls) = (partition.is_own(rip), sim.machine.call_count());
        // After a tail jump across, the way back is the return address of an earlier call.
        if was_own.replace(is_own) != Some(is_own)
            && let Some(back) = sim.machine.shadow_stack().last().map(|call| call.return_address)
            && last_back.replace(back) != Some(back)
        {
            sim.machine.add_breakpoint(back);
        }
        let may_cross = branches.contains_key(&rip);
        let stop = if may_cross { sim.step()? } else { sim.run_slice(SLICE)? };
        let share = &mut shares[usize::from(!is_own)];
        share.instructions += sim.machine.instruction_count() - instructions;
        share.calls += sim.machine.call_count() - calls;
        if let Stop::Ended(_) = stop {
            break;
        }
        let looks = turn % STOPS_PER_LOOK == 0 || (stop == Stop::Budget && !may_cross);
        if looks && sim.is_out_of_time() {
            bail!("the run is out of time, and part of one cannot be compared; raise --timeout");
        }
    }
    Ok(shares)
}

/// Every branch that may lead to the other side and, for a call, its return address.
fn find_crossing_branches(partition: &CodePartition) -> FxHashMap<u64, Option<u64>> {
    let mut found = FxHashMap::default();
    for code in partition.iter_code_ranges() {
        let instructions = partition.binary.decoder_at(code.start).into_iter();
        for branch in instructions.take_while(|one| one.ip() < code.end) {
            let may_cross = match (branch.flow_control(), branch.near_branch_target()) {
                (FlowControl::IndirectBranch | FlowControl::IndirectCall, _) => true,
                (_, 0) => false,
                (_, target) => partition.is_own(target) != partition.is_own(branch.ip()),
            };
            if may_cross {
                let is_call = branch.is_call_near() || branch.is_call_near_indirect();
                found.insert(branch.ip(), is_call.then_some(branch.next_ip()));
            }
        }
    }
    found
}
