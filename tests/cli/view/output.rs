//! Which existing files `view -o` and `demo --export` replace.

use crate::common::{Finished, Folder, stackmon};
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

const REFUSAL: &str = "stackmon did not write it, or it has been edited since";

/// A page of version 0.1.0, with most of its style and body removed.
const PAGE_WITHOUT_CHECKSUM: &str = r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>demo:add</title>
<style>
:root {
  color-scheme: light dark;
  --page: light-dark(#f3f4f6, #11141a);
}
</style>
</html>
"#;

fn run_view(output_path: &str) -> Finished {
    stackmon(["view", "demo:birth", "-o", output_path])
}

fn run_export(output_directory: &str) -> Finished {
    stackmon(["demo", "birth", "framed", "--on", "sim", "--export", output_directory])
}

#[test]
fn view_keeps_every_file_that_is_not_an_unmodified_page() {
    let directory = Folder::new();
    let path = directory.join("page.html");
    run_view(&path).exits(0);
    let page = fs::read_to_string(&path).unwrap();
    for contents in [
        b"int b;\n".to_vec(),
        b"\x7fELF\xff\xfe".to_vec(),
        b"<!doctype html>\n<html lang=\"en\">\n<p>Written by stackmon's user</p>\n</html>\n"
            .to_vec(),
        page.replace("<title>", "<title>Week 3: ").into_bytes(),
        format!("{page}<p>Homework</p>\n").into_bytes(),
        PAGE_WITHOUT_CHECKSUM.replace("#f3f4f6", "#ffffff").into_bytes(),
    ] {
        fs::write(&path, &contents).unwrap();
        run_view(&path).exits(2).says(&["page.html", REFUSAL]);
        assert_eq!(fs::read(&path).unwrap(), contents);
    }
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
}

#[test]
fn view_checks_the_output_path_before_it_compiles() {
    let directory = Folder::new();
    let source = directory.write("a.c", "syntax error");
    stackmon(["view", "-o", &directory.write("b.c", "int b;"), &source]).exits(2).says(&[REFUSAL]);
}

#[test]
fn view_replaces_pages_and_empty_files_and_keeps_their_permissions() {
    let directory = Folder::new();
    let page = run_view("/dev/stdout").exits(0).stdout;
    let other_page = stackmon(["view", "demo:framed", "-o", "/dev/stdout"]).exits(0).stdout;
    for contents in ["", PAGE_WITHOUT_CHECKSUM, &other_page] {
        let path = directory.write("page.html", contents);
        fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
        run_view(&path).exits(0);
        assert!(fs::read_to_string(&path).unwrap() == page);
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    }
}

#[test]
fn view_follows_a_symbolic_link_and_never_replaces_it() {
    let directory = Folder::new();
    let link = directory.join("link.html");
    symlink("target", &link).unwrap();
    run_view(&link).exits(2).says(&["symbolic link to a missing file"]);
    let target = directory.write("target", "notes");
    run_view(&link).exits(2).says(&[REFUSAL]);
    fs::write(&target, PAGE_WITHOUT_CHECKSUM).unwrap();
    run_view(&link).exits(0);
    assert!(fs::symlink_metadata(&link).unwrap().is_symlink());
    assert!(fs::read_to_string(&target).unwrap().contains("<title>demo:birth</title>"));
    fs::set_permissions(&target, Permissions::from_mode(0o444)).unwrap();
    run_view(&link).exits(2).says(&["read-only"]);
    run_view(&directory.join(".")).exits(2).says(&["not a regular file"]);
}

#[test]
fn export_writes_nothing_if_any_output_path_is_refused() {
    let exported = Folder::new();
    // The second export replaces the pages of the first.
    for _ in 0..2 {
        run_export(&exported.join(".")).exits(0);
    }
    let entries = fs::read_dir(exported.path()).unwrap();
    let file_names: Vec<_> = entries.map(|entry| entry.unwrap().file_name()).collect();
    assert_eq!(file_names.len(), 5);
    for file_name in file_names.iter().map(|name| name.to_str().unwrap()) {
        let directory = Folder::new();
        let path = directory.write(file_name, "mine");
        run_export(&directory.join(".")).exits(2).says(&[file_name, REFUSAL]);
        assert_eq!(fs::read_to_string(path).unwrap(), "mine");
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
    }
}
