//! The layers of src/ depend on each other in one direction only.

use crate::common::repository_file;
use std::fs;
use std::path::{Path, PathBuf};

/// The top-level modules of src/, highest first.
const LAYERS: [&str; 9] = [
    "commands",
    "lessons",
    "gdb_server",
    "report",
    "analysis",
    "runner",
    "qemu",
    "backtrace",
    "util",
];

fn list_rust_files(directory: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(list_rust_files(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    files
}

/// The lines of `source` that break the layering. `path` is relative to src/.
fn find_violations<'a>(path: &Path, source: &'a str) -> Vec<&'a str> {
    let index = LAYERS.iter().position(|layer| path.starts_with(layer));
    let index = index.unwrap_or_else(|| panic!("{} is in none of {LAYERS:?}", path.display()));
    // This many `super::` lead to the crate's root, and would bypass the check of `crate::`.
    let depth = path.components().count() - usize::from(path.ends_with("mod.rs"));
    let path_to_root = "super::".repeat(depth);
    let is_allowed = |target: &str| LAYERS[index..].iter().any(|layer| target.starts_with(layer));
    let is_violation = |line: &&str| {
        !line.split("crate::").skip(1).all(is_allowed)
            || line.contains(&path_to_root) && line.trim() != "use super::*;"
            || index > 0 && line.contains("clap::")
    };
    source.lines().filter(is_violation).collect()
}

#[test]
fn no_module_uses_a_higher_layer_and_only_commands_use_clap() {
    let root = PathBuf::from(repository_file("src"));
    for file in list_rust_files(&root) {
        let path = file.strip_prefix(&root).unwrap();
        if path != "lib.rs" && path != "main.rs" {
            let source = fs::read_to_string(&file).unwrap();
            let violations = find_violations(path, &source);
            assert!(violations.is_empty(), "src/{}: {violations:#?}", path.display());
        }
    }
}

#[test]
fn each_kind_of_violation_is_detected() {
    let path = Path::new("analysis/run/mod.rs");
    for line in [
        "use crate::report::run::Report;",
        "use crate::{report, runner};",
        "use super::super::report;",
        "#[derive(clap::Args)]",
    ] {
        assert_eq!(find_violations(path, line), [line]);
    }
    assert!(find_violations(path, "use crate::runner::Run;\nuse super::corruption;").is_empty());
}
