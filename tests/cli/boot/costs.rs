//! The size and stack usage that the monitor adds to a kernel. `--nocapture` prints the values for
//! docs/kernels.md.

use super::support::*;
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};
use stackmon::FAULT_STACK_BYTES;
use stackmon_binary::Binary;
use std::fs;

#[test]
fn monitor_fits_its_size_budget_and_adds_no_instruction_to_calls() {
    let directory = build("costs", "release", FRAME_POINTERS);
    let kernels = ["with", "without"]
        .map(|name| Binary::parse(fs::read(format!("{directory}/{name}")).unwrap()).unwrap());
    let measure_growth = |measure: &dyn Fn(&object::File) -> u64| {
        measure(&kernels[0].object()) - measure(&kernels[1].object())
    };
    let get_section_growth =
        |name| measure_growth(&|file| file.section_by_name(name).unwrap().size());
    let statics = measure_growth(&|file| {
        let is_static = |symbol: &object::Symbol| {
            let section = symbol.section_index().map(|index| file.section_by_index(index).unwrap());
            symbol.kind() == SymbolKind::Data
                && section.is_some_and(|section| matches!(section.name(), Ok(".data" | ".bss")))
        };
        file.symbols().filter(is_static).map(|symbol| symbol.size()).sum()
    });
    let code = get_section_growth(".text");
    let data = statics - FAULT_STACK_BYTES - 4096;
    let constants = get_section_growth(".rodata") + get_section_growth(".data.rel.ro");
    println!("code {code} B, constants {constants} B, data {data} B");
    // Each limit is about 20% above the measured size, so that no function is written to save bytes.
    assert!(code <= 24 << 10, "{code} B of code");
    assert!(constants <= 3584, "{constants} B of constants");
    assert!(data <= 3584, "{data} B of writable data");

    let [with, without] = kernels.each_ref().map(|kernel| {
        let code = &kernel.functions_named("costs::recurse")[0].addresses;
        let instructions = kernel.decoder_at(code.start).into_iter();
        instructions
            .take_while(|instruction| instruction.ip() < code.end)
            .map(|instruction| instruction.code())
            .collect::<Vec<_>>()
    });
    assert_eq!(with, without);

    let json = judged(boot(&["--json", &format!("{directory}/with")], b""), "overflow");
    assert_eq!(functions(&json)[0], "recurse");
}

/// `set_fault_stack` requires at least 16 KiB. The part that the monitor does not use is for the
/// kernel's hooks.
#[test]
fn fault_path_fits_its_stack_budget() {
    let optimised = format!("{}/measured", build("costs", "release", FRAME_POINTERS));
    let optimised = judged(boot(&["--json", &optimised], b""), "overflow");
    for (json, max_bytes) in
        [(optimised, 8 << 10), (scenario("stacks-hook irregular", "overflow"), 12 << 10)]
    {
        let faults =
            json["stacks"].as_array().unwrap().iter().find(|stack| stack["name"] == "faults");
        let touched = faults.unwrap()["touched_bytes"].as_u64().unwrap();
        println!("the fault path touched {touched} B");
        assert!((1024..max_bytes).contains(&touched));
    }
}
