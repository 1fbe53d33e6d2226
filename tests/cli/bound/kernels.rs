//! The example kernel against its own `stackmon.toml`, and the bounds against a real boot.

use crate::boot::support::{boot, cargo, judged, scenario};
use crate::common::{command, finish, repository_file};

#[test]
fn the_example_kernel_and_the_monitors_fault_path_fit_their_stacks() {
    let folder = repository_file("examples/kernel");
    finish(cargo(&folder).args(["build", "--locked"])).exits(0);
    let kernel = repository_file("target/tmp/kernels/x86_64-unknown-none/debug/example-kernel");
    let bound = finish(command().current_dir(folder).args(["bound", "--json", &kernel]));
    let entries = bound.exits(0).json()["entries"].take();
    let ended = judged(boot(&["--json", &kernel], b""), "pass");
    // The example does not show its fault stack after a fault. This kernel has the same monitor.
    let faulted = scenario("stacks-hook irregular", "overflow");

    for (index, run, stack) in [(0, &ended, "boot"), (1, &ended, "parser"), (2, &faulted, "faults")]
    {
        let (entry, stacks) = (&entries[index], run["stacks"].as_array().unwrap());
        let stack = stacks.iter().find(|one| one["name"] == stack).unwrap();
        let (touched, bytes) = (&stack["touched_bytes"], &entry["bytes"]);
        println!(
            "{}: touched {touched}, bound {bytes}, stack {}",
            entry["function"], stack["bytes"]
        );
        assert!((1024..=bytes.as_u64().unwrap()).contains(&touched.as_u64().unwrap()), "{stack}");
        assert!(
            entry["budget"]["bytes"].as_u64().unwrap() <= stack["bytes"].as_u64().unwrap(),
            "{stack}"
        );
    }
}
