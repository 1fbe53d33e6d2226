//! What a newcomer does: follow the docs, and run the example.

use super::support::cargo;
use crate::common::{Folder, finish, repository_file};
use std::fs;

/// The page's blocks in this language. One whose first line names a file is that file.
fn blocks(language: &str) -> Vec<String> {
    let page = fs::read_to_string(repository_file("docs/kernels.md")).unwrap();
    let fenced = page.split("```").skip(1).step_by(2);
    fenced.filter_map(|it| it.strip_prefix(language)?.strip_prefix('\n')).map(From::from).collect()
}

#[test]
fn the_docs_kernel_reports_names_and_lines_and_runs_their_tests() {
    let folder = Folder::new();
    std::os::unix::fs::symlink(repository_file(""), folder.join("stackmon")).unwrap();
    let kernel = folder.path().join("my kernel, é");
    let (rust, toml) = (blocks("rust"), blocks("toml"));
    let [main, snippets @ .., tests] = &rust[..] else { panic!("{rust:?}") };
    for block in toml.iter().chain([main]) {
        let file = kernel.join(block.lines().next().unwrap().split_once(' ').unwrap().1);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, block).unwrap();
    }
    // The same versions, so that little is built twice.
    fs::copy(repository_file("examples/kernel/Cargo.lock"), kernel.join("Cargo.lock")).unwrap();

    let line = main.lines().position(|line| line.contains("depth(n + 1)")).unwrap() + 1;
    let without_monitor = main
        .replace("stackmon::entry_point!", "stackmon::bootloader_api::entry_point!")
        .replace("stackmon::report_panic(info)", "loop { core::hint::black_box(info); }");
    let shown_with_monitor = blocks("console")[0].replace("$ cargo run\n", "");
    for (source, shown) in [(main, &shown_with_monitor), (&without_monitor, &blocks("text")[0])] {
        fs::write(kernel.join("src/main.rs"), source).unwrap();
        let run = finish(cargo(&kernel).args(["run", "--quiet", "--", "--timeout=120"])).exits(1);
        assert_eq!(run.stderr.trim(), shown.trim());
        run.says(&[&format!("my_kernel::depth, main.rs:{line}")]);
    }

    let main =
        main.replace("stackmon::exit_qemu(", "#[cfg(test)] tests::run(); stackmon::exit_qemu(");
    let source = format!("{main} mod tests {{ {tests} }} {}", snippets.concat());
    fs::write(kernel.join("src/main.rs"), source).unwrap();
    let program = "[[bin]]\nname = 'my-kernel'\npath = 'src/main.rs'\nharness = false";
    fs::write(kernel.join("Cargo.toml"), format!("{}{program}", toml[0])).unwrap();
    finish(cargo(&kernel).arg("test")).exits(0).says(&["ok. 2 passed"]);
}

#[test]
fn the_example_runs_overflows_and_passes_its_tests() {
    let example = |arguments: &str| {
        finish(cargo(repository_file("examples/kernel")).args(arguments.split(' ')))
    };
    example("run --locked -- --timeout 120").exits(0).says(&[
        "parser: 100 levels",
        "sleeper: awake",
        "margin",
    ]);
    let overflow = ["stack overflow: stack \"parser\" (16 KiB)", "example_kernel::tasks::run_task"];
    let overflow = example("run --locked -- --timeout 120 overflow").exits(1).says(&overflow);
    assert!(!overflow.stderr.contains("stops here"), "{}", overflow.stderr);
    example("test --locked").exits(0).says(&["ok. 4 passed"]);
    example("test --locked infinite").exits(0).says(&["ok. 1 passed", "3 filtered out"]);
}
