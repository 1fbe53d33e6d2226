//! A damaged file gets a result or an error: no panic, and no endless run.

use super::{Built, PRELUDE};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use stackmon_binary::Binary;
use stackmon_bound::{Entry, Settings};
use std::cell::Cell;
use std::fs;

const SOURCE: &str = "
    struct Shape { virtual int area(int n) { return n ? area(n - 1) + one : 0; } } shape, *volatile any = &shape;
    APART int pick(int n) {
        volatile char room[n];
        switch (n) { case 0: throw 1; case 1: return zero; case 2: return any->area(n); case 3: return one;
            case 4: USE(9000) case 5: room[0] = 1; }
        return room[1];
    }
    int main(int count, char **) { try { return pick(count); } catch (int) { return 1; } }";

#[test]
fn damaged_files_give_a_result_or_an_error() {
    let (results, errors) = (Cell::new(0), Cell::new(0));
    for compiler in ["g++ -O2 -g", "g++ -m32 -no-pie -fno-pie -s"] {
        // Without the padding between segments, most changes hit something that is read.
        let compiler = format!("{compiler} -Wl,-z,noseparate-code,-z,norelro");
        let built = Built::new(&compiler, "program.cpp", &format!("{PRELUDE}{SOURCE}"));
        let intact = fs::read(built.folder.join("program")).unwrap();
        let byte = prop_oneof![any::<u8>(), Just(0), Just(0xff), Just(0x80)];
        let changes = prop::collection::vec((0..intact.len(), byte, 1..9usize), 1..12);
        let config = Config {
            cases: 1500,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        };
        let outcome = TestRunner::new(config).run(&changes, |changes| {
            let mut file = intact.clone();
            for (start, byte, length) in changes {
                file[start..].iter_mut().take(length).for_each(|old| *old = byte);
            }
            let analysed = Binary::parse(file).ok().and_then(|binary| {
                let starts = binary.described_functions().filter(|code| code.start < code.end);
                let mut entries: Vec<_> =
                    starts.take(12).map(|code| Entry::at(code.start)).collect();
                entries.extend(stackmon_bound::default_entry(&binary));
                stackmon_bound::analyse(&binary, &entries, &Settings::default(), Some(1 << 20)).ok()
            });
            if analysed.is_some() { &results } else { &errors }.update(|count| count + 1);
            Ok(())
        });
        outcome.unwrap();
    }
    assert!(results.get() > 500 && errors.get() > 100, "{results:?} {errors:?}");
}

#[test]
fn what_is_no_linked_program_gets_a_clear_error() {
    let built = Built::hosted("gcc", "int main(void) { return puts(\"\"); }");
    built.bound("--entry puts").exits(2).says(&["`puts` is in another file"]);
    built.bound("--entry absent").exits(2).says(&["no function matches `absent`"]);
    let whole = fs::read(built.folder.join("program")).unwrap();
    built.folder.write("program", &whole[..whole.len() / 2]);
    built.bound("").exits(2).says(&["truncated or damaged"]);
    Built::hosted("gcc -c", "int main(void) {}").bound("").exits(2).says(&["object file"]);
}
