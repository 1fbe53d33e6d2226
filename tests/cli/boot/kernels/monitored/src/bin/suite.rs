//! Tests of the monitor that the kernel can check without the host.

#![no_std]
#![no_main]

use monitored::code;
use monitored::memory::{self, KernelMapper};
use stackmon::{
    Diagnosis, Error, Exception, Extent, Mapper, Registers, Report, Slots, Stack, Width, catch,
};

stackmon::entry_point!(main);

fn main(boot_info: &'static mut stackmon::bootloader_api::BootInfo) -> ! {
    memory::init_mapper(boot_info);
    unsafe { stackmon::run_tests(memory::map_stack("test", 256 << 10), &[TESTS]) }
}

/// Runs `work` on a new stack named "probe", and returns the report of its fault.
fn run_until_fault(work: impl FnOnce(Extent)) -> Report {
    let mut stack = memory::map_stack("probe", 16 << 10);
    let extent = stack.extent();
    let report = unsafe { stack.measure(|| work(extent)) }.unwrap_err();
    assert_eq!(report.stack.as_ref().unwrap().name, "probe");
    report
}

fn get_diagnosis(report: &Report) -> Diagnosis {
    report.caught().unwrap().diagnosis
}

fn is_registered(name: &str) -> bool {
    stackmon::stacks().any(|stack| stack.name == name)
}

stackmon::tests! {
    fn a_mapped_guard_is_rejected() {
        let extent = memory::reserve_extent(8192);
        for page in [extent.low - 4096, extent.low, extent.low + 4096] {
            assert!(KernelMapper.map(page));
        }
        let adopted = unsafe { Stack::adopt("bad", extent, |address| KernelMapper.is_mapped(address)) };
        assert_eq!(adopted.unwrap_err(), Error::GuardIsMapped);
        assert_eq!(Stack::map("bad", extent, &mut KernelMapper).unwrap_err(), Error::GuardIsMapped);
        assert!(!is_registered("bad"));
    }

    fn invalid_stacks_are_rejected() {
        let extent = memory::reserve_extent(8192);
        let adopt = |extent| unsafe { Stack::adopt("bad", extent, |address| KernelMapper.is_mapped(address)) }.unwrap_err();
        assert_eq!(adopt(extent), Error::NotMapped);
        assert_eq!(adopt(Extent { low: extent.low + 16, ..extent }), Error::GuardIsPartial);
        assert_eq!(adopt(Extent { guard_bytes: 0, ..extent }), Error::GuardIsPartial);
        assert_eq!(adopt(Extent { high: extent.low - 4096, ..extent }), Error::TooSmall);
        let first = Stack::map("first", extent, &mut KernelMapper).unwrap();
        assert_eq!(adopt(first.extent()), Error::InUse);
        let [once, twice] = [(); 2].map(|()| stackmon::static_stack!("static", 4096));
        assert!(!KernelMapper.is_mapped(once.unwrap().extent().low - 1));
        assert_eq!(twice.unwrap_err(), Error::InUse);
    }

    fn a_stray_write_into_the_guard_is_no_overflow() {
        let report = run_until_fault(|stack| unsafe { code::write_with_rsp(stack.low - 8, stack.low + 8192) });
        assert_eq!(get_diagnosis(&report), Diagnosis::StrayAccess);
    }

    fn a_stray_write_from_another_stack_names_the_accessed_stack() {
        let other_stack = memory::map_stack("victim", 4096);
        let guard = (other_stack.extent().low - 8) as *mut u8;
        let report = unsafe { catch(|| guard.write_volatile(0)) }.unwrap_err();
        assert_eq!(get_diagnosis(&report), Diagnosis::StrayAccess);
        assert_eq!(report.stack.unwrap().name, "victim");
    }

    fn a_red_zone_in_the_guard_is_an_overflow() {
        for free_bytes in [96, 32, 0] {
            let report = run_until_fault(|stack| unsafe { code::write_with_rsp(stack.low - 8, stack.low + free_bytes) });
            assert!(report.is_overflow());
        }
    }

    fn a_null_access_is_no_overflow_even_just_above_the_guard() {
        for free_bytes in [8192, 32, 0] {
            let report = run_until_fault(|stack| unsafe { code::write_with_rsp(0, stack.low + free_bytes) });
            assert_eq!(get_diagnosis(&report), Diagnosis::Other);
            assert_eq!(report.caught().unwrap().fault.address, Some(0));
        }
    }

    fn leave_with_a_corrupted_rbp_is_no_overflow() {
        for rbp in [0x4141_4141_4141_4141, 0x4141_4141] {
            assert_eq!(get_diagnosis(&run_until_fault(|_| unsafe { code::leave_with_rbp(rbp) })), Diagnosis::Other);
        }
        assert!(!run_until_fault(|stack| unsafe { code::leave_with_rbp(stack.low - 64) }).is_overflow());
    }

    fn stacks_are_painted_and_measured_to_the_last_byte() {
        for bytes in [4096, 4096 + 16, 65536] {
            let stack = memory::map_stack("measured", bytes);
            assert_eq!(stack.usage().touched_bytes, Some(0));
            for depth in [1, 7, 8, 9, bytes - 1, bytes] {
                unsafe { ((stack.extent().high - depth) as *mut u8).write_volatile(0) };
                assert_eq!(stack.usage().touched_bytes, Some(depth));
                assert_eq!(stack.usage().margin_bytes(), Some(bytes - depth));
            }
        }
    }

    fn touched_misses_what_is_reserved_but_not_written() {
        let mut stack = memory::map_stack("sparse", 16 << 10);
        let mut rsp: u64 = 0;
        let work = || unsafe {
            core::arch::asm!("mov r12, rsp", "call {}", sym code::reserve_2k, out("r12") rsp, clobber_abi("C"));
        };
        let ((), usage) = unsafe { stack.measure(work) }.unwrap();
        // The return address, rbp and 32 bytes.
        assert_eq!(usage.touched_bytes, Some(usage.extent.high - rsp + 48));
    }

    fn measure_returns_a_value_after_an_overflow() {
        let mut stack = memory::map_stack("reused", 8192);
        for iteration in 0..3 {
            assert!(unsafe { stack.measure(|| code::recurse(0)) }.unwrap_err().is_overflow());
            let (value, usage) = unsafe { stack.measure(|| iteration * 2) }.unwrap();
            assert_eq!(value, iteration * 2);
            assert!(usage.touched_bytes < Some(1024));
        }
    }

    fn recovery_clears_a_direction_flag_that_the_fault_left() {
        let report = run_until_fault(|_| unsafe { code::recurse_with_df() });
        assert_ne!(report.registers.rflags & 1 << 10, 0);
        assert_eq!(x86_64::registers::rflags::read_raw() & 1 << 10, 0);
    }

    fn an_escalated_overflow_keeps_the_first_fault_and_the_stacks_bytes() {
        unsafe { stackmon::escalate_overflows(true) };
        let without_space = (32, Exception::DOUBLE_FAULT);
        let with_space = (96, Exception::PAGE_FAULT);
        for (free_bytes, handler) in [without_space, with_space, without_space] {
            let report = run_until_fault(|stack| unsafe { code::write_with_rsp(stack.low - 8, stack.low + free_bytes) });
            let caught = report.caught().unwrap();
            let stack = report.stack.unwrap();
            assert_eq!((caught.handler, caught.fault.exception), (handler, Exception::PAGE_FAULT));
            assert_eq!(caught.fault.address, Some(stack.extent.low - 8));
            assert!(stack.touched_bytes < Some(1024));
        }
        unsafe { stackmon::escalate_overflows(false) };
    }

    fn add_slots_extends_the_table_and_drop_unregisters() {
        static MORE: [Slots; 1] = [Slots::new()];
        let mut stacks = [const { None }; 40];
        let free = 32 - stackmon::stacks().count();
        for (index, stack) in stacks.iter_mut().enumerate() {
            if index == free {
                let result = Stack::map("many", memory::reserve_extent(4096), &mut KernelMapper);
                assert_eq!(result.unwrap_err(), Error::NoFreeSlot);
                stackmon::add_slots(&MORE);
            }
            *stack = Some(memory::map_stack("many", 4096));
        }
        assert_eq!(stackmon::stacks().filter(|stack| stack.name == "many").count(), 40);
        assert!(run_until_fault(|_| _ = code::recurse(0)).is_overflow());
        drop(stacks);
        assert!(!is_registered("many"));
    }

    fn backtrace_of_a_suspended_task_is_written_to_any_writer() {
        struct Counter(usize);
        impl core::fmt::Write for Counter {
            fn write_str(&mut self, text: &str) -> core::fmt::Result {
                self.0 += usize::from(text == "stopped");
                Ok(())
            }
        }
        let stack = memory::map_stack("stopped", 4096);
        let site = code::recurse_minimal as *const () as u64 + 1;
        let rsp = stack.extent().high - 32;
        unsafe { (rsp as *mut [u64; 4]).write([rsp + 16, site + 1, 0, site + 2]) };
        let registers = Registers { general: [rsp; 16], rip: site, rflags: 0 };
        let report = Report::from_registers(&registers, Width::Bits64);
        assert!(report.backtrace.iter_runs().map(|run| run.frames[0].address - site).eq(0..3));
        let mut name_count = Counter(0);
        report.write_to(&mut name_count).unwrap();
        assert_eq!(name_count.0, 1);
    }

    fn a_long_name_is_truncated_at_a_character_boundary() {
        assert_eq!(memory::map_stack("aéééééééééééé", 4096).usage().name, "aééééééééééé");
    }
}
