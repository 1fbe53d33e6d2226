//! Every instruction form that the sim supports, run on the host's CPU and in the sim.
//!
//! The forms come from the decoder's own list, so a newly supported one is tested at once.
//! `ORACLE_ROUNDS=50` makes the test 50 times as long. `UPDATE_ORACLE=1` rewrites the
//! [recording] on an AMD host.

mod cases;
mod compare;
mod engines;
mod injection;
mod recording;
mod tolerances;
mod values;

use cases::generate_case;
use engines::{Host, ORACLE_IMAGE, Sim, State};
use fastrand::Rng;
use iced_x86::{Code, CpuidFeature, EncodingKind, Mnemonic};
use recording::{Recording, get_recording_path};
use stackmon::Width;
use stackmon_sim::Error;
use std::{env, fs};
use tolerances::Vendor;

/// These results come from the sim's model of a CPU and of Linux, not from the host. `faults.rs`
/// has a test for each.
const MODELLED: [Mnemonic; 5] =
    [Mnemonic::Syscall, Mnemonic::Cpuid, Mnemonic::Rdtsc, Mnemonic::Tzcnt, Mnemonic::Lzcnt];

/// A form that the sim runs must have at least this many compared cases.
const MIN_CASES: u32 = 10;

struct Oracle {
    host: Host,
    sim: Sim,
    vendor: Vendor,
    round_count: u32,
    /// The digests of the first round of each form.
    recording: Recording,
    /// Applied to each result of the sim. Only the oracle's own tests change a result.
    inject: fn(&mut State),
}

#[derive(Debug)]
enum FormResult {
    Compared {
        case_count: u32,
    },
    /// The sim reported every case as unsupported.
    Unsupported,
}

#[test]
fn every_supported_64_bit_form_behaves_as_on_the_cpu() {
    check_all_forms(Width::Bits64);
}

#[test]
fn every_supported_32_bit_form_behaves_as_on_the_cpu() {
    check_all_forms(Width::Bits32);
}

fn check_all_forms(width: Width) {
    let round_count = env::var("ORACLE_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap());
    let mut oracle = Oracle::new(width, Vendor::from_host(), round_count);
    let mut failures = Vec::new();
    let mut case_counts = Vec::new();
    for code in Code::values()
        .filter(|&code| is_valid_form(code, width) && !MODELLED.contains(&code.mnemonic()))
    {
        match oracle.check_form(code) {
            Ok(FormResult::Compared { case_count }) => case_counts.push(case_count),
            Ok(FormResult::Unsupported) if !is_documented(code, width) => {}
            Ok(FormResult::Unsupported) => {
                failures.push(format!("{code:?}: the sim lacks this baseline form"))
            }
            Err(failure) => failures.push(format!("{code:?}: {failure}")),
        }
    }
    println!("{} cases of {} forms agree", case_counts.iter().sum::<u32>(), case_counts.len());
    assert!(failures.is_empty(), "{} forms differ:\n{}", failures.len(), failures.join("\n"));

    let path = get_recording_path(width);
    if env::var_os("UPDATE_ORACLE").is_some() {
        assert!(oracle.vendor == Vendor::Amd, "UPDATE_ORACLE needs a host with an AMD CPU");
        fs::write(&path, oracle.recording.to_string()).unwrap();
    }
    let differences = oracle.recording.find_differences(&fs::read_to_string(&path).unwrap());
    assert!(
        differences.is_empty(),
        "the sim's results for {differences:?} differ from {path}. If the cases changed, as after an \
         upgrade of fastrand or iced-x86, record them on an AMD host with:\n    \
         UPDATE_ORACLE=1 cargo test -p stackmon-sim oracle::"
    );
}

fn is_valid_form(code: Code, width: Width) -> bool {
    let form = code.op_code();
    let is_on_amd =
        if width == Width::Bits64 { form.amd_decoder64() } else { form.amd_decoder32() };
    // The decoder yields these only for an 8086, or with an address size that a VIA CPU accepts.
    let is_undecodable = matches!(code, Code::Popw_CS | Code::Montmul_16 | Code::Montmul_64);
    // The decoder treats `wait` and the following instruction as two instructions.
    form.is_instruction()
        && form.is_available_in_mode(width.get_bit_count())
        && form.encoding() == EncodingKind::Legacy
        && form.decoder_option() == 0
        && !form.fwait()
        && is_on_amd
        && !is_undecodable
}

/// Whether the docs say that the sim supports this form.
fn is_documented(code: Code, width: Width) -> bool {
    use CpuidFeature::*;
    use Mnemonic::*;
    #[rustfmt::skip]
    const SEGMENTED: &[Mnemonic] = &[
        Retf, Iret, Iretd, Iretq, Lds, Les, Lfs, Lgs, Lss, Arpl, Lar, Lsl, Verr, Verw, Sgdt, Sidt,
        Sldt, Smsw, Str,
    ];
    #[rustfmt::skip]
    const BASELINE: &[CpuidFeature] = &[
        INTEL8086, INTEL186, INTEL286, INTEL386, INTEL486, X64, CMOV, CX8, MULTIBYTENOP, PAUSE,
        CLFSH, FPU, FPU287, FPU387, FXSR, MMX, SSE, SSE2,
    ];
    let is_far = code.is_jmp_far()
        || code.is_call_far()
        || code.is_jmp_far_indirect()
        || code.is_call_far_indirect();
    let is_excluded =
        is_far || SEGMENTED.contains(&code.mnemonic()) || code == Code::Enterw_imm16_imm8;
    let needs_extension = width == Width::Bits64 && [Lahf, Sahf].contains(&code.mnemonic());
    code.cpuid_features().iter().all(|feature| BASELINE.contains(feature))
        && !(is_excluded || needs_extension)
}

impl Oracle {
    fn new(width: Width, vendor: Vendor, round_count: u32) -> Self {
        Self {
            host: Host::new(width),
            sim: Sim::new(width),
            vendor,
            round_count,
            recording: Recording::default(),
            inject: |_| {},
        }
    }

    fn check_form(&mut self, code: Code) -> Result<FormResult, String> {
        let rounds_floats = code.cpuid_features().iter().any(|feature| {
            matches!(
                feature,
                CpuidFeature::FPU | CpuidFeature::FPU387 | CpuidFeature::SSE | CpuidFeature::SSE2
            )
        });
        let cases_per_round = if rounds_floats { 160 } else { 80 };
        let mut rng = Rng::with_seed(code as u64);
        let mut was_unsupported = false;
        let mut was_run = false;
        let mut case_count = 0;
        for index in 0..self.round_count * cases_per_round {
            let Some(case) = generate_case(&mut rng, code, self.sim.0.width()) else { break };
            if tolerances::is_unsuitable(&case) {
                continue;
            }
            let mut result = match self.sim.execute_instruction(&case.state, rng.bool()) {
                Ok(result) => result,
                Err(Error::Unsupported { feature: Some(_), .. }) if !was_run => {
                    return Ok(FormResult::Unsupported);
                }
                Err(_) => {
                    was_unsupported = true;
                    continue;
                }
            };
            was_run = true;
            let fault_address = result.fault.and_then(|fault| fault.address);
            if fault_address.is_some_and(|address| ORACLE_IMAGE.contains(&address)) {
                continue;
            }
            (self.inject)(&mut result);
            if self.vendor == Vendor::Amd || !tolerances::depends_on_vendor(&case) {
                let expected = self.host.execute_instruction(&case.state);
                compare::compare_states(&case, &expected, &result, &self.sim.0, self.vendor)
                    .map_err(|difference| {
                        format!("{difference}\n  {}", compare::describe_case(&case, &expected))
                    })?;
            }
            if index < cases_per_round {
                let undefined_flags = self.sim.0.undefined_flags();
                self.recording.add_case(code.mnemonic(), &case.state, &result, undefined_flags);
            }
            case_count += 1;
        }
        match case_count {
            MIN_CASES.. => Ok(FormResult::Compared { case_count }),
            _ if was_unsupported && !was_run => Ok(FormResult::Unsupported),
            _ => Err(format!("only {case_count} cases")),
        }
    }
}
