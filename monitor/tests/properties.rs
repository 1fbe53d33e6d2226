//! Property tests of the hardware-independent code, with a fixed seed.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use stackmon::record::{Build, Line, MAX_BYTES, Record};
use stackmon::*;
use std::cell::Cell;
use std::ops::Range;

const CODE: u64 = 0x40_0000;

/// Stacks of equal size. A read outside the selected stack panics.
struct Stacks {
    starts: Vec<u64>,
    bytes: Vec<u8>,
    selected_index: Cell<usize>,
}

impl Stacks {
    fn new(starts: &[u64], words: &[u64], width: Width) -> Self {
        let word =
            |word: &u64| word.to_le_bytes().into_iter().take(width.get_byte_count() as usize);
        let bytes = words.iter().flat_map(word).collect();
        Self { starts: starts.to_vec(), bytes, selected_index: Cell::new(usize::MAX) }
    }

    fn get_stack_bytes(&self) -> u64 {
        (self.bytes.len() / self.starts.len()) as u64
    }
}

impl Memory for Stacks {
    fn stack_at(&self, address: u64) -> Option<Range<u64>> {
        let ranges = self.starts.iter().map(|&start| start..start + self.get_stack_bytes());
        let (index, range) = ranges.enumerate().find(|(_, range)| range.contains(&address))?;
        self.selected_index.set(index);
        Some(range)
    }

    fn read(&self, address: u64, width: Width) -> Option<u64> {
        let size = self.get_stack_bytes() as usize;
        let stack = &self.bytes[self.selected_index.get() * size..][..size];
        let offset = (address - self.starts[self.selected_index.get()]) as usize;
        assert!(address.is_multiple_of(width.get_byte_count()));
        let bytes = &stack[offset..offset + width.get_byte_count() as usize];
        Some(bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)))
    }
}

fn build_registers(rip: u64, rsp: u64, rbp: u64) -> Registers {
    let mut registers = Registers { rip, ..Default::default() };
    registers.general[Registers::RSP] = rsp;
    registers.general[Registers::RBP] = rbp;
    registers
}

fn any_width() -> impl Strategy<Value = Width> {
    prop_oneof![Just(Width::Bits32), Just(Width::Bits64)]
}

/// The last stack ends just below the top of the address space.
const STARTS: [u64; 3] = [0x1_0000, 0x1_0200, u64::MAX - 0x20f];

/// Uniformly random words rarely form a chain, so most words resemble those of links and interrupt
/// frames.
fn any_word() -> impl Strategy<Value = u64> {
    prop_oneof![
        6 => (0..3usize, 0..66u64).prop_map(|(stack, slot)| STARTS[stack].saturating_add(slot * 8)),
        3 => CODE..CODE + 3,
        4 => proptest::sample::select(&[0, 1, 8, 0x10, 0x33, 0x2b, 0x202, u64::MAX][..]),
        1 => any::<u64>(),
    ]
}

/// Builds a stack whose frames, innermost first, return to `sites`. Each site determines its
/// frame's size.
fn build_chain(sites: &[u64], width: Width) -> (Stacks, Registers) {
    let mut words = Vec::new();
    for (index, &site) in sites.iter().enumerate() {
        let locals = site % 3;
        let next = STARTS[0] + (words.len() as u64 + 2 + locals) * width.get_byte_count();
        words.extend([if index + 1 == sites.len() { 0 } else { next }, CODE + site]);
        words.extend((0..locals).map(|_| 0x5555));
    }
    (Stacks::new(&STARTS[..1], &words, width), build_registers(CODE - 1, STARTS[0], STARTS[0]))
}

fn fold_items<const WINDOW: usize>(items: &[u64]) -> Vec<(Vec<u64>, u64)> {
    let mut runs = Vec::new();
    let mut folder =
        Folder::<u64, _, WINDOW>::new(|iteration, repeat| runs.push((iteration.to_vec(), repeat)));
    items.iter().for_each(|&item| folder.push(item));
    folder.finish();
    drop(folder);
    runs
}

fn build_report(backtrace: Backtrace, registers: Registers, words: &[u64]) -> Report {
    let extent = Extent { low: words[0], high: words[1], guard_bytes: words[2] };
    let name = "größte".try_into().unwrap();
    let usage = Usage { name, extent, touched_bytes: Some(words[3]), is_canary_broken: true };
    let fault = Fault { exception: Exception(words[4] as u8), address: Some(words[5]) };
    let diagnosis = extent.diagnose(fault, &registers, Width::Bits64);
    let caught =
        CaughtException { fault, error_code: words[6], handler: Exception(200), diagnosis };
    let excerpt = Excerpt { address: words[7], words: words.iter().copied().take(128).collect() };
    Report {
        cause: Cause::Fault(caught),
        stack: Some(usage),
        width: Width::Bits64,
        registers,
        backtrace,
        excerpt,
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 2000,
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn walk_of_arbitrary_bytes_stays_in_bounds_and_terminates(
        words in vec(any_word(), 192),
        start in [any_word(), any_word(), any_word()],
        width in any_width(),
    ) {
        let stacks = Stacks::new(&STARTS, &words, width);
        let mut count = 0;
        walk(&build_registers(start[0], start[1], start[2]), width, &stacks, |_| {
            count += 1;
            // No two frames share a word.
            assert!(count <= words.len() / 2 + 1);
        });
    }

    #[test]
    fn report_formats_and_round_trips_through_its_record(
        words in vec(any_word(), 192),
        sites in vec(0..4u64, 1..200),
        general in proptest::array::uniform16(any_word()),
    ) {
        let (stacks, start) = build_chain(&sites, Width::Bits64);
        let backtrace = Backtrace::new(&start, Width::Bits64, &stacks);
        let report = build_report(backtrace, Registers { general, ..start }, &words);
        prop_assert!(report.to_string().lines().count() <= 48);

        let build = Build { code: words[8], data: words[9], checksum: words[10] };
        let record = Record::Report { build, is_fatal: true, report };
        let mut text = String::new();
        record.write(&mut text).unwrap();
        let lines = text.lines().map(|line| Line::find(line.as_bytes()).unwrap());
        let bytes: Vec<_> = lines.flat_map(|line| line.bytes()).collect();
        prop_assert!(bytes.len() <= MAX_BYTES);
        prop_assert_eq!(Record::read(&bytes), Some(record));
    }

    #[test]
    fn arbitrary_bytes_are_rejected_or_format_without_panic(bytes in vec(prop_oneof![0..3u8, any::<u8>()], 0..300)) {
        prop_assert_eq!(Record::read(&bytes), None);
        if let Ok(report) = postcard::from_bytes::<Backtrace>(&bytes) {
            prop_assert!(report.to_string().lines().count() <= 128);
        }
    }

    #[test]
    fn backtrace_counts_all_frames_and_stores_correct_runs(
        sites in vec(0..4u64, 1..300),
        width in any_width(),
    ) {
        let (stacks, start) = build_chain(&sites, width);
        let addresses: Vec<_> = [CODE - 1].into_iter().chain(sites.iter().map(|site| CODE + site)).collect();
        let backtrace = Backtrace::new(&start, width, &stacks);
        prop_assert_eq!((backtrace.depth() as usize, backtrace.stop()), (addresses.len(), Stop::Null));
        for run in backtrace.iter_runs() {
            let iteration: Vec<_> = run.frames.iter().map(|frame| frame.address).collect();
            let expected = &addresses[run.depth as usize..run.get_end_depth() as usize];
            prop_assert_eq!(iteration.repeat(run.repeat_count as usize), expected);
        }
        prop_assert_eq!(backtrace.iter_runs().next().unwrap().depth, 0);
        prop_assert_eq!(backtrace.iter_runs().last().unwrap().get_end_depth(), backtrace.depth());
    }

    #[test]
    fn recursion_count_survives_eviction(
        inner in 0..60u64, period in 1..=12u64, iteration_count in 2..200usize, outer in 2..60u64,
    ) {
        let cycle: Vec<_> = (100..100 + period).collect();
        let sites = [(0..inner).collect(), cycle.repeat(iteration_count), (200..200 + outer).collect()].concat();
        let (stacks, start) = build_chain(&sites, Width::Bits64);
        let backtrace = Backtrace::new(&start, Width::Bits64, &stacks);
        let recursion = backtrace.iter_runs().find(|run| run.repeat_count > 1).unwrap();
        prop_assert_eq!((recursion.frames.len(), recursion.repeat_count as usize), (cycle.len(), iteration_count));
    }

    #[test]
    fn folding_is_lossless(items in vec(0..3u64, 0..200)) {
        for runs in [fold_items::<2>(&items), fold_items::<7>(&items), fold_items::<24>(&items)] {
            let unfolded = runs.iter().flat_map(|(iteration, repeat)| iteration.repeat(*repeat as usize));
            prop_assert_eq!(&unfolded.collect::<Vec<_>>(), &items);
        }
    }

    #[test]
    fn cycle_with_inner_repeats_folds_into_one_run(cycle in vec(0..2u64, 1..=12), iteration_count in 24..60usize) {
        prop_assert_eq!(fold_items::<24>(&cycle.repeat(iteration_count)).len(), 1);
    }

    #[test]
    fn touched_reaches_the_deepest_changed_byte(writes in vec((0..256usize, any::<u8>()), 0..4)) {
        let mut stack = [PAINT; 256];
        writes.iter().for_each(|&(index, byte)| stack[index] = byte);
        let expected = stack.iter().skip_while(|&&byte| byte == PAINT).count() as u64;
        prop_assert_eq!(touched_bytes(stack.as_chunks().0.iter().copied()), expected);
    }

    #[test]
    fn stack_with_free_bytes_is_never_diagnosed_as_overflow(
        free_bytes in 192..=0x4000u64, rbp in any_word(), address in any_word(), vector in 0..32u8,
    ) {
        let stack = Extent { low: STARTS[1], high: STARTS[1] + 0x4000, guard_bytes: 0x1000 };
        let fault = Fault { exception: Exception(vector), address: Some(address) };
        let diagnosis = stack.diagnose(fault, &build_registers(CODE, stack.low + free_bytes, rbp), Width::Bits64);
        prop_assert!(matches!(diagnosis, Diagnosis::Other | Diagnosis::StrayAccess));
    }
}

/// Walks from a handler on one stack, `padding` words below the interrupt frame, to the interrupted
/// code on another.
fn walk_from_handler(padding: &[u64], cs: u64) -> (Vec<(u64, FrameState)>, Stop) {
    let mut words = vec![0; 128];
    let link = 64 - 5 - padding.len() - 1;
    let frame = [CODE + 1, cs, 0x202, STARTS[1], cs & 3];
    words[link..64].copy_from_slice(&[&[STARTS[1] + 16], padding, &frame].concat());
    words[64 + 3] = CODE + 2;
    let stacks = Stacks::new(&STARTS[..2], &words, Width::Bits64);
    let rbp = STARTS[0] + 8 * link as u64;
    let mut frames = Vec::new();
    let emit = |frame: Frame| frames.push((frame.address - CODE, frame.state));
    let stop = walk(&build_registers(CODE, rbp, rbp), Width::Bits64, &stacks, emit);
    (frames, stop)
}

#[test]
fn a_walk_crosses_an_interrupt_frame_and_stops_at_user_mode() {
    let all_frames =
        [(0, FrameState::Innermost), (1, FrameState::Interrupted), (2, FrameState::Calling)];
    for padding in [&[][..], &[2], &[0xdead_beef, 2]] {
        assert_eq!(walk_from_handler(padding, 8), (all_frames.to_vec(), Stop::Null));
        assert_eq!(walk_from_handler(padding, 0x33), (all_frames[..2].to_vec(), Stop::UserMode));
    }
}

#[test]
fn fault_is_attributed_to_the_overflowed_stack() {
    let upper = Extent { low: 0x10_0000, high: 0x10_4000, guard_bytes: 0x1000 };
    let lower = Extent { low: 0xf_b000, high: 0xf_f000, guard_bytes: 0x1000 };
    for (rsp, rbp, address, expected) in [
        (0x10_0000, 0x10_0000, 0xf_fff8, (Diagnosis::Overflow, Some(upper))),
        (0xf_b000, 0, 0xf_aff8, (Diagnosis::Overflow, Some(lower))),
        // A large frame skips the guard and the other stack.
        (0xe_0000, 0x10_2000, 0xe_0000, (Diagnosis::Overflow, Some(upper))),
        // The code has switched to the lower stack, and rbp is stale.
        (0xf_e000, 0x10_2000, 0xf_f800, (Diagnosis::Other, Some(lower))),
        // Code on the lower stack accesses memory above its top.
        (0xf_e000, 0xf_e010, 0xf_f000, (Diagnosis::StrayAccess, Some(upper))),
        (0xf_b020, 0xf_b020, 0, (Diagnosis::Other, Some(lower))),
        (0x4141_4141, 0x4141_4141, 0x4141_4141, (Diagnosis::Other, None)),
    ] {
        let fault = Fault { exception: Exception::PAGE_FAULT, address: Some(address) };
        let actual =
            diagnose([upper, lower], fault, &build_registers(CODE, rsp, rbp), Width::Bits64);
        assert_eq!(actual, expected, "rsp {rsp:#x}");
    }
}
