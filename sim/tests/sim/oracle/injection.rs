//! Checks that the oracle reports a wrong result of the sim, on a host of any vendor.

use super::engines::State;
use super::tolerances::Vendor;
use super::{FormResult, Oracle};
use iced_x86::Code;
use stackmon::{Exception, Fault, Width};

type Injection = fn(&mut State);

/// Checks the form `code` as on a non-AMD host, with `inject` applied to each result of the sim.
fn run_with_injection(code: Code, inject: Injection) -> (Result<FormResult, String>, Oracle) {
    let mut oracle = Oracle { inject, ..Oracle::new(Width::Bits64, Vendor::Other, 1) };
    (oracle.check_form(code), oracle)
}

#[test]
fn a_difference_from_the_cpu_in_each_part_of_the_state_is_reported() {
    let injections: [(&str, Injection); 9] = [
        ("fault", |state| state.fault = Some(Fault { exception: Exception(6), address: None })),
        ("rip", |state| state.registers.rip += 1),
        ("register", |state| state.registers.general[15] ^= 1 << 63),
        ("flags", |state| state.registers.rflags ^= 0x10),
        ("x87 or SSE register", |state| state.fxsave[32] ^= 1),
        ("x87 or SSE register", |state| state.fxsave[415] ^= 1),
        ("status word", |state| state.fxsave[2] ^= 1),
        ("control word, tags and MXCSR", |state| state.fxsave[24] ^= 1),
        ("memory", |state| *state.data.last_mut().unwrap() ^= 1),
    ];
    assert!(run_with_injection(Code::Add_rm64_r64, |_| {}).0.is_ok());
    for (expected, inject) in injections {
        let failure = run_with_injection(Code::Add_rm64_r64, inject).0.unwrap_err();
        assert!(failure.starts_with(expected), "{expected}: {failure}");
    }
}

#[test]
fn the_recording_reports_a_difference_that_another_vendors_cpu_cannot() {
    let injections: [(Code, Injection); 3] = [
        (Code::Bswap_r16, |state| state.registers.general[0] ^= 1),
        (Code::Fstpnce_sti, |state| state.data[0] ^= 1),
        (Code::Add_rm64_r64, |state| {
            state.fault.iter_mut().for_each(|fault| fault.address = Some(1))
        }),
    ];
    for (code, inject) in injections {
        let recorded = run_with_injection(code, |_| {}).1.recording.to_string();
        let (result, oracle) = run_with_injection(code, inject);
        assert!(result.is_ok(), "{code:?}: {result:?}");
        let differences = Vec::from_iter(oracle.recording.find_differences(&recorded));
        assert_eq!(differences, [format!("{:?}", code.mnemonic())]);
    }
}

#[test]
fn a_form_with_no_cases_fails() {
    for vendor in [Vendor::Amd, Vendor::Other] {
        let mut oracle = Oracle::new(Width::Bits64, vendor, 0);
        for code in [Code::Bswap_r16, Code::Endbr64] {
            assert_eq!(oracle.check_form(code).unwrap_err(), "only 0 cases");
        }
    }
}
