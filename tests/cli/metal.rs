//! The kernel, judged by QEMU's exit code, and `check`, shown a sim that is wrong.

use crate::common::{Folder, test_program};
use stackmon::{Backtrace, Diagnosis, Width};
use stackmon_cli::analysis::check::lockstep::lockstep;
use stackmon_cli::analysis::check::{Difference, ExpectedState, compare};
use stackmon_cli::runner::metal::Metal;
use stackmon_cli::runner::program::{Build, Program};
use stackmon_cli::runner::sim::Sim;
use stackmon_cli::runner::{Launch, MetalRun, Pipes, Recording};
use stackmon_process::{Memory, Termination};
use std::time::Duration;

fn program(path: &str) -> Program {
    Program::obtain(&[path.into()], &Build::default()).unwrap()
}

fn exit_code_after(body: &str) -> anyhow::Result<u32> {
    let folder = Folder::new();
    let text = format!(".intel_syntax noprefix\n.globl _start\n_start: {body}\n");
    let (program, mut metal) = (program(&folder.write("body.s", text)), Metal::start()?);
    let launch = Launch::with_stack(64 << 10);
    metal.run(&launch.task(&program), &Recording::default(), Duration::from_secs(60))?;
    metal.quit()
}

#[test]
fn qemus_exit_code_tells_how_the_program_ended() {
    assert_eq!(exit_code_after("mov eax, 60\nsyscall").unwrap(), 0x10);
    assert_eq!(exit_code_after("call _start").unwrap(), 0x12);
    assert_eq!(exit_code_after("mov rax, [0]").unwrap(), 0x13);
}

#[test]
fn a_triple_fault_fails_although_qemu_exits_with_0() {
    let error = exit_code_after("push 0\npush 0\nlidt [rsp]\nud2").unwrap_err();
    assert!(error.to_string().contains("triple fault"), "{error:#}");
}

#[test]
fn check_catches_a_sim_that_is_wrong_and_says_where() {
    let (program, mut metal) = (program(&test_program("endless.s")), Metal::start().unwrap());
    let launch = Launch::with_stack(4096);
    let task = launch.task(&program);
    let on_metal = metal.run(&task, &Recording::default(), Duration::from_secs(60)).unwrap();
    let difference = |midway: &dyn Fn(&mut Sim), at_the_end: &dyn Fn(&mut ExpectedState)| {
        let mut sim = Sim::new(&task, Pipes::default()).unwrap();
        sim.run_to(100).unwrap();
        midway(&mut sim);
        let run = sim.finish().map(|end| sim.capture_run(end)).unwrap();
        let mut claim = ExpectedState::from_sim(&sim, run);
        at_the_end(&mut claim);
        compare(&program.binary, &on_metal, &claim).err().as_ref().map(Difference::to_string)
    };
    assert_eq!(difference(&|_| {}, &|_| {}), None);

    let wrong_result = |sim: &mut Sim| {
        let mut registers = sim.machine.registers();
        registers.general[3] = 7;
        sim.machine.set_registers(&registers);
    };
    assert_eq!(
        difference(&wrong_result, &|_| {}).unwrap(),
        "rbx is 0x0 on metal and 0x7 in the sim"
    );

    let wrong_byte =
        |sim: &mut Sim| sim.machine.memory_mut().get_bytes_mut(0xf000_0fe7..0xf000_0fe8)[0] = 1;
    assert_eq!(
        difference(&wrong_byte, &|_| {}).unwrap(),
        "the stack byte at 0xf0000fe7 is 0x00 on metal and 0x01 in the sim, in the frame of a, endless.s:7"
    );

    // 256 calls are live, so the 56th is 201 frames from the innermost.
    let wrong_frame = difference(&|_| {}, &|claim| claim.calls[55].return_address -= 5).unwrap();
    assert!(
        wrong_frame.starts_with("walked frame #201 is 0x40100e (a, endless.s:7)"),
        "{wrong_frame}"
    );
    let lost_frame = difference(&|_| {}, &|claim| _ = claim.calls.remove(55)).unwrap();
    assert!(lost_frame.contains("frame #255"), "{lost_frame}");
    let wrong_output = difference(&|_| {}, &|claim| claim.run.stdout.push(b'x')).unwrap();
    assert_eq!(wrong_output, r#"stdout from byte 0 is "" on metal and "x" in the sim"#);
}

#[test]
fn lockstep_names_the_first_instruction_that_differs() {
    let folder = Folder::new();
    let lines = [
        ".intel_syntax noprefix\n.globl _start",
        "_start: mov ecx, 3000",
        "1: loop 1b",
        "add ebx, 0x11",
        "mov byte ptr [rsp - 200], 0x22",
        "pinsrw xmm3, [_start + 1], 0x3",
        "xor ebx, ebx\nmov eax, 60\nsyscall\n",
    ];
    let (program, mut metal) =
        (program(&folder.write("steps.s", lines.join("\n"))), Metal::start().unwrap());
    let launch = Launch::with_stack(4096);
    let task = launch.task(&program);
    // Changes the last byte of an instruction, in the sim alone.
    let mut steps_with_wrong = |mnemonic: Option<iced_x86::Mnemonic>, nth: usize| {
        let mut sim = Sim::new(&task, Pipes::default()).unwrap();
        let code = program.binary.decoder_at(program.binary.entry()).into_iter();
        if let Some(end) =
            code.filter(|one| Some(one.mnemonic()) == mnemonic).nth(nth).map(|one| one.next_ip())
        {
            sim.machine.memory_mut().get_bytes_mut(end - 1..end)[0] += 1;
        }
        let hidden = indicatif::ProgressBar::hidden();
        lockstep(&mut metal, &mut sim, |_| true, &hidden)
            .unwrap()
            .map_err(|found| found.to_string())
    };
    assert_eq!(steps_with_wrong(None, 0), Ok(3006));
    for (mnemonic, nth, start, end) in [
        (
            iced_x86::Mnemonic::Add,
            0,
            "rbx is 0x11 on metal and 0x12 in the sim, after step 3002",
            "steps.s:5",
        ),
        (
            iced_x86::Mnemonic::Mov,
            1,
            "the value stored at 0xf0000f38 is 0x22 on metal and 0x23",
            "steps.s:6",
        ),
        (iced_x86::Mnemonic::Pinsrw, 0, "xmm3 is 0xbb8000000000000 on metal", "steps.s:7"),
    ] {
        let found = steps_with_wrong(Some(mnemonic), nth).unwrap_err();
        assert!(found.starts_with(start) && found.ends_with(end), "{found}");
    }
}

/// The stack of `run`, as a faulty walk might see it.
struct StackCopy<'a> {
    run: &'a MetalRun,
    /// The words at these addresses are replaced.
    replaced: [(u64, u64); 3],
}

impl stackmon::Memory for StackCopy<'_> {
    fn stack_at(&self, address: u64) -> Option<std::ops::Range<u64>> {
        Some(self.run.run.last.layout.get_stack_range()).filter(|stack| stack.contains(&address))
    }

    fn read(&self, address: u64, _: Width) -> Option<u64> {
        let replacement = self.replaced.iter().find(|(replaced, _)| *replaced == address);
        replacement.map(|&(_, word)| word).or_else(|| self.run.run.last.read_word(address))
    }
}

#[test]
fn check_catches_a_kernel_that_is_wrong() {
    let directory = Folder::new();
    let source = directory.write(
        "null.s",
        ".intel_syntax noprefix\n.globl _start
         _start: sub rsp, 64; xor ebp, ebp; call crash
         crash: push rbp; mov rbp, rsp; mov al, [0]\n",
    );
    let program = program(&source);
    let task = Launch::with_stack(4096).task(&program);
    let mut sim = Sim::new(&task, Pipes::default()).unwrap();
    let end = sim.finish().unwrap();
    let claim = ExpectedState::from_sim(&sim, sim.capture_run(end));
    let mut metal = Metal::start().unwrap();
    let mut compare_after = |edit: &dyn Fn(&mut MetalRun)| {
        let mut on_metal = metal.repeat_run(&sim, end).unwrap();
        edit(&mut on_metal);
        compare(&program.binary, &on_metal, &claim).map_err(|difference| difference.to_string())
    };
    assert_eq!(compare_after(&|_| {}).unwrap().walked_frames, 1);

    let wrong_diagnosis =
        |run: &mut MetalRun| run.caught.as_mut().unwrap().diagnosis = Diagnosis::Overflow;
    assert_eq!(
        compare_after(&wrong_diagnosis).unwrap_err(),
        "the fault handler's diagnosis is a stack overflow on metal and a fault that does not \
         concern the stack in the sim"
    );

    let extra_frame = |run: &mut MetalRun| {
        let registers = run.run.last.registers;
        let link = registers.rbp() + 32;
        let replaced = [(registers.rbp(), link), (link, 0), (link + 8, 0x40_1005)];
        run.walk = Backtrace::new(&registers, Width::Bits64, &StackCopy { run, replaced });
    };
    let found = compare_after(&extra_frame).unwrap_err();
    assert!(
        found.starts_with("walked frame #2 is 0x401005") && found.ends_with("missing in the sim"),
        "{found}"
    );

    // One timeout is no difference, unless the output shows one.
    let timeout = |run: &mut MetalRun| run.run.end = Termination::Timeout;
    assert!(!compare_after(&timeout).unwrap().final_state);
    let extra_output = |run: &mut MetalRun| {
        timeout(run);
        run.run.stdout.push(b'x');
    };
    assert!(compare_after(&extra_output).unwrap_err().starts_with("stdout from byte 0"));
}

#[test]
fn lockstep_compares_every_store_of_an_instruction() {
    let directory = Folder::new();
    // `enter` pushes rbp, then copies of the two words below it, then the new rbp.
    let source = directory.write(
        "stores.s",
        ".intel_syntax noprefix\n.globl _start
         _start: lea rbp, [words + 16]; enter 0, 3
         mov eax, 60; xor edi, edi; syscall
         .data; words: .quad 1, 2\n",
    );
    let program = program(&source);
    let task = Launch::with_stack(4096).task(&program);
    let mut sim = Sim::new(&task, Pipes::default()).unwrap();
    let words = program.binary.symbol_address("words").unwrap();
    sim.machine.memory_mut().get_bytes_mut(words..words + 1)[0] = 7;
    let hidden = indicatif::ProgressBar::hidden();
    let result = lockstep(&mut Metal::start().unwrap(), &mut sim, |_| true, &hidden).unwrap();
    let found = result.unwrap_err().to_string();
    let expected = "the byte stored at 0xf0000fe8 is 0x1 on metal and 0x7 in the sim, after step 2";
    assert!(found.starts_with(expected), "{found}");
}
