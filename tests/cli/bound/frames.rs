//! Each frame against what the compiler says of it.

use super::{Built, without_libc};
use crate::common::{CSMITH_FLAGS, Folder};
use stackmon_binary::Binary;
use stackmon_bound::{Entry, Settings};
use std::fs;

/// gcc's figure leaves out the red zone.
const FLAGS: &str = "-static -fno-pie -mno-red-zone -fstack-usage";

#[derive(Default)]
struct Comparison {
    gcc_count: usize,
    cfi_count: usize,
    /// The frames that are charged red zone which they are not seen to write.
    red_zone_count: usize,
    differences: Vec<String>,
}

impl Comparison {
    /// Compares the frames of the program at `path` with the lines of `usage`, and with its CFI.
    fn add_program(&mut self, path: &str, usage: &str) {
        let binary = Binary::parse(fs::read(path).unwrap()).unwrap();
        for line in usage.lines() {
            let [location, bytes, _] = line.split('\t').collect::<Vec<_>>()[..] else {
                panic!("{line}")
            };
            let name = location.rsplit(':').next().unwrap();
            let is_it = |symbol: &str| symbol.trim_end_matches(".0") == name.trim_end_matches(".0");
            // gcc also lists functions that it then merges with another.
            let Some(function) = binary.functions().iter().find(|one| is_it(&one.symbol)) else {
                continue;
            };
            let start = function.addresses.start;
            let bounds =
                stackmon_bound::analyse(&binary, &[Entry::at(start)], &Settings::default(), None)
                    .unwrap();
            let frame =
                bounds[0][0].frames.iter().find(|frame| frame.function == function.name()).unwrap();
            let seen_bytes = (frame.bytes - frame.red_zone_allowance_bytes) as i64;
            self.red_zone_count += usize::from(frame.red_zone_allowance_bytes > 0);

            let depths = binary.stack_rows(start).into_iter().map(|row| row.depth);
            let cfi_bytes =
                depths.collect::<Option<Vec<_>>>().and_then(|all| all.into_iter().max());
            self.gcc_count += 1;
            self.cfi_count += usize::from(cfi_bytes.is_some());
            for (witness, expected) in
                [("gcc", Some(bytes.parse().unwrap())), ("the CFI", cfi_bytes)]
            {
                if let Some(expected) = expected.filter(|&expected| expected != seen_bytes) {
                    self.differences
                        .push(format!("{name}: {seen_bytes} B, but {witness} has {expected} B"));
                }
            }
        }
    }
}

#[test]
fn frames_equal_gccs_stack_usage_and_the_cfi() {
    // In a frame that is realigned, gcc allows for a word more than can be needed. With this boundary
    // it realigns none.
    let levels = [
        "-O0",
        "-O2",
        "-O1 -m32 -mpreferred-stack-boundary=2",
        "-O3 -m32 -mpreferred-stack-boundary=2",
        "-Os",
    ];
    let (directory, mut comparison) = (Folder::new(), Comparison::default());
    for (seed, level) in super::soundness::seeds(4).zip(levels.iter().cycle()) {
        let compiler = without_libc(&format!("gcc {level} {FLAGS} {CSMITH_FLAGS}"));
        let program = directory.build("program", &compiler, &directory.csmith(seed));
        let usage =
            fs::read_to_string(directory.join(&format!("program-csmith{seed}.su"))).unwrap();
        comparison.add_program(&program, &usage);
        assert_eq!(comparison.differences, [""; 0], "seed {seed} {level}");
    }
    let Comparison { gcc_count, cfi_count, red_zone_count, .. } = comparison;
    println!(
        "{gcc_count} equal gcc's figure, {cfi_count} the CFI; {red_zone_count} are charged the red zone too"
    );
    assert!(gcc_count > 20 && cfi_count > 5);
}

#[test]
fn a_difference_from_gcc_or_the_cfi_is_reported() {
    // Neither gcc nor its CFI knows of these pushes.
    let source = "APART void hidden(void) { __asm__ volatile(\"push %rax; pop %rax\"); }
        int main(void) { hidden(); return zero; }";
    let built = Built::bare(&format!("gcc -O2 {FLAGS}"), source);
    let usage = fs::read_to_string(built.folder.join("program-program.su")).unwrap();
    let mut comparison = Comparison::default();
    comparison.add_program(&built.folder.join("program"), &usage);
    assert_eq!(
        comparison.differences,
        ["hidden: 16 B, but gcc has 8 B", "hidden: 16 B, but the CFI has 8 B"]
    );
}
