//! Compares the end of a run on metal with the end of the same run in the sim.

use super::difference::{Difference, register_difference};
use super::frames;
use crate::analysis::run::Outcome;
use crate::runner::sim::Sim;
use crate::runner::{MetalRun, Run};
use iced_x86::{FlowControl, Mnemonic};
use stackmon::{Diagnosis, Exception, Fault, Registers};
use stackmon_binary::Binary;
use stackmon_process::Termination;
use stackmon_process::layout::RED_ZONE_BYTES;
use stackmon_sim::Call;

/// The sim's final state, which metal's is compared with.
pub struct ExpectedState {
    /// What any engine can tell.
    pub run: Run,
    /// The shadow stack at the end, outermost first.
    pub calls: Vec<Call>,
    /// The flags that the manuals leave undefined there.
    pub undefined_flags: u64,
    /// Why the stack's bytes cannot give the shadow stack's frames, if they cannot.
    pub frames_incomparable_because: Option<&'static str>,
}

impl ExpectedState {
    /// The state of a sim that has ended in `run`, with its frames intact.
    pub fn from_sim(sim: &Sim, run: Run) -> Self {
        Self {
            run,
            calls: sim.machine.shadow_stack().iter().collect(),
            undefined_flags: sim.machine.undefined_flags(),
            frames_incomparable_because: None,
        }
    }
}

/// What was found equal.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct Compared {
    /// Whether both runs reached their end, so that more than their output could be compared.
    pub final_state: bool,
    /// Of stdout and stderr together.
    pub output_bytes: usize,
    /// The live bytes of the stack.
    pub stack_bytes: u64,
    /// The calls that the kernel's rbp walk found.
    pub walked_frames: usize,
    /// The calls that unwind rules found in metal's stack bytes.
    pub unwound_frames: usize,
    /// The calls on the sim's shadow stack, which is the most that either method can find.
    pub live_frames: usize,
    /// Why no frame was compared, although there are live ones.
    pub frames_incomparable_because: Option<&'static str>,
    /// The steps after which all registers were compared.
    pub lockstep_instructions: Option<u64>,
}

/// Finds the first thing that differs.
pub fn compare(
    binary: &Binary,
    metal: &MetalRun,
    sim: &ExpectedState,
) -> Result<Compared, Difference> {
    let on_metal = as_on_a_real_cpu(binary, &metal.run, &sim.run);
    let (ends, outcomes) =
        ([on_metal.end, sim.run.end], [&on_metal, &sim.run].map(Outcome::from_run));
    // A run that timed out stopped at an arbitrary point, so only the start of its output counts.
    let has_timed_out = ends.map(|end| end == Termination::Timeout);
    let is_cut_short = has_timed_out.contains(&true);
    if !is_cut_short && (ends[0] != ends[1] || outcomes[0] != outcomes[1]) {
        let [metal, sim] =
            [0, 1].map(|engine| describe_termination(ends[engine], outcomes[engine]));
        return Err(Difference::new("outcome", metal, sim));
    }
    let output_bytes =
        compare_output("stdout", [&on_metal.stdout, &sim.run.stdout], has_timed_out)?
            + compare_output("stderr", [&on_metal.stderr, &sim.run.stderr], has_timed_out)?;
    if is_cut_short {
        return Ok(Compared { output_bytes, ..Compared::default() });
    }

    let (ours, theirs) = (&on_metal.last, &sim.run.last);
    register_difference(&ours.registers, &theirs.registers, sim.undefined_flags, ours.width)?;
    let live_start = theirs.registers.rsp().saturating_sub(RED_ZONE_BYTES);
    // With a wild rsp, any byte may be live.
    let live_start = if live_start < theirs.stack_end() { live_start } else { 0 };
    let live = live_start.max(theirs.layout.stack_low)..theirs.stack_end();
    // QEMU's `call` has pushed by the time that it faults on its target.
    let pushed_early = metal.run.last.registers.rsp()..ours.registers.rsp();
    let mut compared = live.clone().filter(|address| !pushed_early.contains(address));
    if let Some(address) =
        compared.find(|&address| ours.read_byte(address) != theirs.read_byte(address))
    {
        let place = frames::describe_owner(binary, sim, address);
        let [metal, sim] = [ours, theirs].map(|state| state.read_byte(address).unwrap_or_default());
        let what = format!("the stack byte at {address:#x}");
        return Err(
            Difference::new(what, format!("{metal:#04x}"), format!("{sim:#04x}")).with_place(place)
        );
    }
    if ours.touched_bytes != theirs.touched_bytes && pushed_early.is_empty() {
        return Err(Difference::new("touched", ours.touched_bytes, theirs.touched_bytes));
    }

    compare_diagnosis(metal, sim)?;

    let mut compared = Compared {
        final_state: true,
        output_bytes,
        stack_bytes: live.end - live.start,
        live_frames: sim.calls.len(),
        frames_incomparable_because: sim.frames_incomparable_because,
        ..Compared::default()
    };
    if sim.frames_incomparable_because.is_none() {
        if metal.run.last.registers.rsp() == theirs.registers.rsp() {
            compared.walked_frames = frames::compare_walk(binary, &metal.walk, sim)?;
        }
        compared.unwound_frames = frames::compare_unwound(binary, ours, sim)?;
    }
    Ok(compared)
}

/// The kernel's fault handler has no unwind info, so its diagnosis is compared with the one that
/// the sim's fault and registers give by themselves.
fn compare_diagnosis(metal: &MetalRun, sim: &ExpectedState) -> Result<(), Difference> {
    let last = &sim.run.last;
    let expected = match sim.run.end {
        Termination::Fault(fault) => {
            Some(last.layout.get_extent().diagnose(fault, &last.registers, last.width))
        }
        _ => None,
    };
    let actual = metal.caught.map(|caught| caught.diagnosis);
    if actual == expected {
        return Ok(());
    }
    let [actual, expected] = [actual, expected].map(|diagnosis| match diagnosis {
        Some(Diagnosis::Overflow) => "a stack overflow",
        Some(Diagnosis::StrayAccess) => "an invalid access to the guard",
        Some(Diagnosis::ExceptionFrameDoesNotFit) => "no space for an exception frame",
        Some(Diagnosis::Other) => "a fault that does not concern the stack",
        None => "no fault",
    });
    Err(Difference::new("the fault handler's diagnosis", actual, expected))
}

/// Undoes the two ways in which QEMU is known to report a fault otherwise than a CPU.
pub fn as_on_a_real_cpu(binary: &Binary, metal: &Run, sim: &Run) -> Run {
    let mut real = metal.clone();
    let fault = |exception| Termination::Fault(Fault { exception, address: None });
    if metal.end != fault(Exception::GENERAL_PROTECTION) {
        return real;
    }
    // A non-canonical address based on rsp or rbp raises #SS on a CPU, and #GP in QEMU.
    if sim.end == fault(Exception::STACK_SEGMENT) {
        real.end = sim.end;
    }
    // A CPU faults at a branch to a non-canonical address. QEMU takes it, and faults there.
    let registers = &mut real.last.registers;
    let is_canonical = (registers.rip as i64) << 16 >> 16 == registers.rip as i64;
    let branch = binary.instruction_at(sim.last.registers.rip).filter(|instruction| {
        let indirect = [FlowControl::IndirectBranch, FlowControl::IndirectCall];
        indirect.contains(&instruction.flow_control())
            || instruction.mnemonic() == Mnemonic::Ret
                && sim.last.read_word(sim.last.registers.rsp()) == Some(registers.rip)
    });
    if let Some(branch) = branch.filter(|_| !is_canonical) {
        registers.rip = branch.ip();
        registers.general[Registers::RSP] =
            registers.rsp().wrapping_sub(branch.stack_pointer_increment() as u64);
    }
    real
}

fn describe_termination(end: Termination, outcome: Outcome) -> String {
    match end {
        Termination::Exit(code) => format!("exit {code}"),
        Termination::Signal(signal) => signal.to_string(),
        Termination::Fault(Fault { exception, address: Some(address) }) => {
            let overflow = if outcome == Outcome::Overflow { "an overflow, " } else { "" };
            format!("{overflow}{exception} at {address:#x}")
        }
        Termination::Fault(Fault { exception, address: None }) => exception.to_string(),
        Termination::Timeout => "timeout".to_owned(),
        Termination::Unsupported(refusal) => refusal.to_string(),
    }
}

/// Compares metal's output with the sim's, and gives the number of equal bytes. The output of an
/// engine that `has_timed_out` only has to be a prefix of the other's.
fn compare_output(
    name: &str,
    [metal, sim]: [&[u8]; 2],
    [has_metal_timed_out, has_sim_timed_out]: [bool; 2],
) -> Result<usize, Difference> {
    const SHOWN_BYTES: usize = 24;
    let same = metal.iter().zip(sim).take_while(|(ours, theirs)| ours == theirs).count();
    let [is_metal_prefix, is_sim_prefix] = [metal, sim].map(|output| output.len() == same);
    if is_metal_prefix && (is_sim_prefix || has_metal_timed_out)
        || is_sim_prefix && has_sim_timed_out
    {
        return Ok(same);
    }
    let [metal, sim] = [metal, sim].map(|output| {
        format!("\"{}\"", output[same..output.len().min(same + SHOWN_BYTES)].escape_ascii())
    });
    Err(Difference::new(format!("{name} from byte {same}"), metal, sim))
}
