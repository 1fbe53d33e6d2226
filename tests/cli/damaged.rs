//! A damaged program gets a report or an error, never a panic.

use crate::common::{Folder, stackmon, test_program};
use object::{Object, ObjectSection};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use std::fs;
use std::ops::Range;

/// The parts of the file that we parse: its headers and every section.
fn parts(file: &[u8]) -> Vec<Range<usize>> {
    let object = object::File::parse(file).unwrap();
    let sections = object.sections().filter_map(|section| section.file_range());
    let sections = sections.map(|(start, length)| start as usize..(start + length) as usize);
    let headers = [0..64, 64..400, file.len() - 600..file.len()];
    sections.filter(|part| !part.is_empty()).chain(headers).collect()
}

#[test]
fn changed_bytes_never_cause_a_panic() {
    let folder = Folder::new();
    for width in ["-m64", "-m32"] {
        let compiler = format!("gcc {width} -O1 -g -static -nostdlib -fno-pie");
        let whole = fs::read(folder.build("whole", &compiler, &test_program("chain.c"))).unwrap();
        let byte = prop_oneof![Just(0), Just(0xff), Just(0x80), any::<u8>()];
        let changes = prop::collection::vec((select(parts(&whole)), any::<Index>(), byte), 1..8);
        let config =
            Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
        let outcome = TestRunner::new(config).run(&changes, |changes| {
            let mut damaged = whole.clone();
            for (part, index, byte) in changes {
                damaged[part.start + index.index(part.len())] = byte;
            }
            let path = folder.write("damaged", damaged);
            let run = stackmon(["run", "--stack=4K", "--timeout=0.2", &path]);
            prop_assert!(matches!(run.status, Some(0..=2)), "{}", run.stderr);
            Ok(())
        });
        outcome.unwrap();
    }
}
