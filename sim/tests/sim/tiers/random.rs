//! Compares the tiers on random code, resuming after each fault. `RANDOM_PROGRAMS=20000` tests more
//! programs.

use super::generator::{DATA_BYTES, FUNCTION_BYTES, FUNCTIONS, Generator};
use super::{assert_same, set_defined_registers};
use crate::support::{TestRun, create_machine};
use fastrand::Rng;
use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic};
use stackmon::Width;
use stackmon_process::{Memory, Termination};
use stackmon_sim::{Machine, Stop, Tier};

const CODE_BYTES: u64 = FUNCTIONS * FUNCTION_BYTES;
const COMPARISON_COUNT: usize = 40;

#[test]
fn tiers_agree_on_random_code() {
    let count = std::env::var("RANDOM_PROGRAMS").map_or(500, |count| count.parse().unwrap());
    let text =
        format!("nop; .balign 4096; functions: .skip {CODE_BYTES}, 0xcc; data: .skip {DATA_BYTES}");
    let mut template = TestRun::from_asm(Width::Bits64, &text);
    let mut total = 0;
    let mut translated = 0;
    let mut fault_count = 0;
    for seed in 0..count {
        let code = template.get_address("functions");
        let data = template.get_address("data");
        let generator = Generator { rng: Rng::with_seed(seed), code, data };
        let (machine, new_faults) =
            compare_tiers(&mut template, generator, &format!("seed {seed}"));
        total += machine.instruction_count();
        translated += machine.jit_instruction_count();
        fault_count += new_faults;
    }
    println!(
        "{translated} of {total} instructions ran in translated code, with {fault_count} faults"
    );
    assert!(translated > total / 3 && fault_count > count);
}

fn compare_tiers(template: &mut TestRun, mut generator: Generator, case: &str) -> (Machine, u64) {
    let mut machines = [(); 2].map(|()| create_machine(&template.binary, 16 << 10));
    let memory = generator.code..generator.data + DATA_BYTES;
    let mut segments: Vec<_> = (0..FUNCTIONS)
        .map(|index| {
            (generator.get_function_address(index), generator.generate_function(index).unwrap())
        })
        .collect();
    let data = (0..DATA_BYTES / 8).flat_map(|_| generator.random_value().to_le_bytes()).collect();
    segments.push((generator.data, data));
    let mut start = machines[0].registers();
    start.general[5] = start.rsp();
    start.rip = generator.code;
    let measured = generator.code + FUNCTION_BYTES * generator.rng.u64(..2 * FUNCTIONS);
    for (machine, tier) in machines.iter_mut().zip([Tier::Interpreter, Tier::Eager]) {
        for (address, bytes) in &segments {
            machine
                .memory_mut()
                .get_bytes_mut(*address..address + bytes.len() as u64)
                .copy_from_slice(bytes);
        }
        machine.set_registers(&start);
        machine.measure(measured);
        machine.set_tier(tier);
    }

    let [mut reference, mut jit] = machines;
    let mut fault_count = 0;
    for _ in 0..COMPARISON_COUNT {
        // The reference single-steps, so that it can stop before it reads an undefined flag.
        let start_count = reference.instruction_count();
        let mut stop = Ok(Stop::Budget);
        for step in 0..generator.rng.u32(1..1000) {
            if !matches!(stop, Ok(Stop::Budget)) || step > 0 && uses_undefined_flag(&reference) {
                break;
            }
            stop = reference.step(&mut template.output);
        }
        let has_stopped = !matches!(stop, Ok(Stop::Budget));
        let budget =
            reference.instruction_count() - start_count + if has_stopped { 1000 } else { 0 };
        let actual = jit.run(&mut template.output, budget);
        assert_eq!(format!("{actual:x?}"), format!("{stop:x?}"), "{case}");
        assert_same(&reference, &jit, memory.clone(), case);
        if matches!(stop, Ok(Stop::Ended(end)) if !matches!(end, Termination::Fault(_))) {
            break;
        }

        let mut registers = reference.registers();
        if has_stopped {
            fault_count += 1;
            let next = decode_next_instruction(&reference);
            if next.is_invalid() || next.is_stack_instruction() || next.mnemonic() == Mnemonic::Int3
            {
                registers.rip = start.rip;
                registers.general[4] = start.rsp();
            } else {
                // Replaces the faulting instruction with `nop`, so that later iterations get past
                // it.
                for machine in [&mut reference, &mut jit] {
                    machine.memory_mut().get_bytes_mut(next.ip()..next.next_ip()).fill(0x90);
                }
            }
        }
        for machine in [&mut reference, &mut jit] {
            set_defined_registers(machine, &registers);
        }
    }
    (jit, fault_count)
}

fn decode_next_instruction(machine: &Machine) -> Instruction {
    let rip = machine.registers().rip;
    let bytes = machine.memory().get_readable_bytes(rip, 15).unwrap_or_default();
    Decoder::with_ip(64, bytes, rip, DecoderOptions::AMD).decode()
}

fn uses_undefined_flag(machine: &Machine) -> bool {
    use iced_x86::RflagsBits as Bits;
    let read = decode_next_instruction(machine).rflags_read();
    [(Bits::CF, 0), (Bits::PF, 2), (Bits::AF, 4), (Bits::ZF, 6), (Bits::SF, 7), (Bits::OF, 11)]
        .into_iter()
        .any(|(flag, bit)| read & flag != 0 && machine.undefined_flags() >> bit & 1 != 0)
}
