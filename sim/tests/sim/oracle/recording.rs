//! Digests of the sim's results, recorded on an AMD host after its CPU agreed with every one.
//!
//! The sim models an AMD CPU, and other vendors differ in some cases. The recording lets a host of
//! any vendor detect a change in the result of any case.

use super::engines::State;
use iced_x86::Mnemonic;
use stackmon::Width;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

#[derive(Default)]
pub struct Recording(BTreeMap<Mnemonic, Digest>);

struct Digest {
    case_count: u32,
    /// 64-bit FNV-1a, which no library upgrade can change.
    hash: u64,
}

impl Recording {
    /// Adds the case that turned `before` into `after`, without the bits `undefined_flags` of rflags.
    pub fn add_case(
        &mut self,
        mnemonic: Mnemonic,
        before: &State,
        after: &State,
        undefined_flags: u64,
    ) {
        const CHUNK_BYTES: usize = 64;
        let digest =
            self.0.entry(mnemonic).or_insert(Digest { case_count: 0, hash: 0xcbf2_9ce4_8422_2325 });
        digest.case_count += 1;
        let registers = &after.registers;
        let exception = after.fault.map_or(u64::MAX, |fault| fault.exception.0.into());
        let fault_address = after.fault.and_then(|fault| fault.address).unwrap_or(u64::MAX);
        let other_words =
            [registers.rip, registers.rflags & !undefined_flags, exception, fault_address];
        for word in registers.general.iter().chain(&other_words) {
            digest.add_bytes(&word.to_le_bytes());
        }
        digest.add_bytes(&after.fxsave);
        let chunks = before.data.chunks(CHUNK_BYTES).zip(after.data.chunks(CHUNK_BYTES));
        for (index, (old, new)) in (0u8..).zip(chunks) {
            if old != new {
                digest.add_bytes(&[index]);
                digest.add_bytes(new);
            }
        }
    }

    /// The mnemonics whose line in this recording is not in the text `recorded`, or the reverse.
    pub fn find_differences(&self, recorded: &str) -> BTreeSet<String> {
        let actual = self.to_string();
        let [actual, recorded] =
            [actual.as_str(), recorded].map(|text| BTreeSet::from_iter(text.lines()));
        let lines = actual.symmetric_difference(&recorded);
        lines.filter_map(|line| line.split(' ').next()).map(str::to_owned).collect()
    }
}

/// One line for each mnemonic: its name, the number of cases, and their hash.
impl fmt::Display for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(mnemonic, Digest { case_count, hash })| {
            writeln!(f, "{mnemonic:?} {case_count} {hash:016x}")
        })
    }
}

impl Digest {
    fn add_bytes(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            self.hash = (self.hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        }
    }
}

pub fn get_recording_path(width: Width) -> String {
    format!(
        "{}/tests/sim/oracle/amd_results_{}.txt",
        env!("CARGO_MANIFEST_DIR"),
        width.get_bit_count()
    )
}
