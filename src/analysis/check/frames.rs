//! Holds the frames that metal's bytes give against the sim's shadow stack.

use super::compare::ExpectedState;
use super::difference::Difference;
use crate::backtrace::describe_address;
use crate::runner::Snapshot;
use stackmon::Backtrace;
use stackmon_binary::Binary;
use stackmon_binary::unwind::Stop;
use std::iter;

/// The kernel's walk must give exactly the calls that rbp links. Gives how many that is.
///
/// Code without frame pointers may leave any address in rbp. The walk may then go on through words
/// that are no frames, but only through those that the sim's stack holds too.
pub fn compare_walk(
    binary: &Binary,
    walk: &Backtrace,
    sim: &ExpectedState,
) -> Result<usize, Difference> {
    let (linked, last_rbp) = find_linked_return_addresses(sim);
    let allowed = [linked.clone(), follow_raw_chain(&sim.run.last, last_rbp)].concat();
    let mut matched = 0;
    for run in walk.iter_runs() {
        let walked = run.frames.iter().cycle().take((run.get_end_depth() - run.depth) as usize);
        for (depth, frame) in (run.depth as usize..).zip(walked).filter(|&(depth, _)| depth > 0) {
            let expected = allowed.get(depth - 1).copied();
            if expected != Some(frame.address) {
                return Err(create_difference(
                    binary,
                    "walked",
                    depth,
                    Some(frame.address),
                    expected,
                ));
            }
            matched += usize::from(depth <= linked.len());
        }
    }
    let depth = walk.depth() as usize;
    match linked.get(depth - 1) {
        Some(&missed) => Err(create_difference(binary, "walked", depth, None, Some(missed))),
        None => Ok(matched),
    }
}

/// Unwind rules must give every call, or the innermost ones and a reason. Gives how many.
pub fn compare_unwound(
    binary: &Binary,
    metal: &Snapshot,
    sim: &ExpectedState,
) -> Result<usize, Difference> {
    let mut unwinder = metal.create_unwinder(binary);
    let mut calls = sim.calls.iter().rev().map(|call| call.return_address);
    let mut depth = 0;
    for frame in unwinder.by_ref().skip(1) {
        depth += 1;
        let expected = calls.next();
        if expected != Some(frame.rip) {
            return Err(create_difference(binary, "unwound", depth, Some(frame.rip), expected));
        }
    }
    match calls.next().filter(|_| unwinder.stop() == Some(Stop::Entry)) {
        Some(missed) => Err(create_difference(binary, "unwound", depth + 1, None, Some(missed))),
        None => Ok(depth),
    }
}

/// Which frame holds the stack byte at `address`.
pub fn describe_owner(binary: &Binary, sim: &ExpectedState, address: u64) -> String {
    let last = &sim.run.last;
    if address >= last.layout.stack_start {
        return "among the arguments".to_owned();
    }
    let callee = sim.calls.iter().find(|call| call.slot + last.width.get_byte_count() <= address);
    let inside = callee.map_or(last.registers.rip, |call| call.return_address - 1);
    format!("in the frame of {}", describe_address(binary, inside))
}

/// A frame is linked if rbp points just below its return address or, where gcc realigns the stack,
/// below a copy of it. Gives them innermost first, and the rbp that the outermost one has saved.
fn find_linked_return_addresses(sim: &ExpectedState) -> (Vec<u64>, u64) {
    let mut rbp = sim.run.last.registers.rbp();
    let linked = sim.calls.iter().rev().filter(|call| {
        let above = rbp.wrapping_add(sim.run.last.width.get_byte_count());
        let is_linked = above == call.slot
            || above < call.slot && sim.run.last.read_word(above) == Some(call.return_address);
        if is_linked {
            rbp = call.frame_pointer;
        }
        is_linked
    });
    (linked.map(|call| call.return_address).collect(), rbp)
}

/// The word above each link of the rising chain of stack addresses that starts at `rbp`.
fn follow_raw_chain(state: &Snapshot, rbp: u64) -> Vec<u64> {
    iter::successors(Some(rbp), |&link| state.read_word(link).filter(|&next| next > link))
        .map_while(|link| state.read_word(link.checked_add(state.width.get_byte_count())?))
        .collect()
}

fn create_difference(
    binary: &Binary,
    how: &str,
    depth: usize,
    metal: Option<u64>,
    sim: Option<u64>,
) -> Difference {
    let [metal, sim] = [metal, sim].map(|return_address| match return_address {
        Some(address) => {
            format!("{address:#x} ({})", describe_address(binary, address.wrapping_sub(1)))
        }
        None => "missing".to_owned(),
    });
    Difference::new(format!("{how} frame #{depth}"), metal, sim)
}
