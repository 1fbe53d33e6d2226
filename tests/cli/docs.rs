//! The commands in the docs work and print what the docs show, and relative links resolve.
//!
//! A page's `sh` blocks run in order in one shell, in a temporary directory. A line that should find
//! something ends in `# exits 1`. A block marked with a file name, as in `c tree.c`, is saved first.
//! Blocks marked `sh checkout` build the project, so the scripts in `.ci` must hold them instead.
//!
//! A `text` block directly after an `sh` block is the exact stdout and stderr of that block. In it,
//! a line `...` matches any number of lines. `UPDATE_DOCS=1` rewrites the blocks that do not match.

use crate::common::{Folder, finish, repository_file};

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

const UPDATE_COMMAND: &str = "UPDATE_DOCS=1 cargo test --test cli docs::";

struct Block {
    info: String,
    text: String,
    /// The byte offsets of `text` in the page.
    range: Range<usize>,
    /// Whether only blank lines separate it from an `sh` block before it.
    follows_commands: bool,
}

/// A block of output that differs from what its commands print.
struct Mismatch {
    range: Range<usize>,
    actual: String,
}

#[derive(Default)]
struct PageResult {
    command_count: usize,
    output_block_count: usize,
    mismatches: Vec<Mismatch>,
}

fn pages() -> Vec<PathBuf> {
    let docs = fs::read_dir(repository_file("docs")).unwrap().map(|entry| entry.unwrap().path());
    let docs = docs.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    docs.chain([repository_file("README.md").into()]).collect()
}

fn parse_blocks(markdown: &str) -> Vec<Block> {
    const FENCE: &str = "\n```";
    let fences: Vec<_> = markdown.match_indices(FENCE).map(|(offset, _)| offset).collect();
    let mut blocks = Vec::<Block>::new();
    for &[open, close] in fences.as_chunks().0 {
        let (info, text) = markdown[open + FENCE.len()..=close].split_once('\n').unwrap();
        let follows_commands = blocks.last().is_some_and(|previous| {
            previous.info == "sh" && markdown[previous.range.end..open].trim() == "```"
        });
        let range = close + 1 - text.len()..close + 1;
        blocks.push(Block { info: info.into(), text: text.into(), range, follows_commands });
    }
    blocks
}

/// Each `sh` block also writes its output to a file in `$OUTPUT_DIRECTORY`, named by its index.
fn build_script(blocks: &[Block]) -> String {
    // The trace goes to descriptor 3, so that it stays out of the captured output.
    let mut script = String::from("exec 3>&2\nBASH_XTRACEFD=3\nset -euxo pipefail\n");
    for (index, Block { info, text, .. }) in blocks.iter().enumerate() {
        match info.split_whitespace().collect::<Vec<_>>()[..] {
            ["sh"] => {
                script += "{\n";
                for line in text.lines() {
                    let ending = line.strip_suffix("# exits 1");
                    script += &ending.map_or(line.into(), |command| {
                        format!("{command} && status=0 || status=$?; [ $status = 1 ]")
                    });
                    script.push('\n');
                }
                script += &format!("}} > \"$OUTPUT_DIRECTORY/{index}\" 2>&1\n");
            }
            [language, file] if language != "sh" => {
                script += &format!("mkdir -p \"$(dirname {file})\"\n");
                script += &format!("cat > {file} <<'END OF FILE'\n{text}END OF FILE\n");
            }
            _ => {}
        }
    }
    script
}

/// Runs the commands of `markdown`, and panics if one has an unexpected exit status.
fn run_page(name: &str, markdown: &str) -> PageResult {
    let command_directory = Path::new(env!("CARGO_BIN_EXE_stackmon")).parent().unwrap();
    let search_path = format!("{}:{}", command_directory.display(), env::var("PATH").unwrap());
    let working_directory = Folder::new();
    let output_directory = Folder::new();
    let copy = ["-R", &repository_file("demos"), &working_directory.join("demos")];
    finish(Command::new("cp").args(copy)).exits(0);

    let blocks = parse_blocks(markdown);
    let mut bash = Command::new("bash");
    bash.args(["-c", &build_script(&blocks)]).current_dir(working_directory.path());
    bash.env("PATH", search_path).env("OUTPUT_DIRECTORY", output_directory.path());
    let run = finish(bash.env("NO_COLOR", "1").env_remove("CC").stdin(Stdio::null()));
    let read_output = |index: usize| fs::read_to_string(output_directory.join(&index.to_string()));
    let last_output = (0..blocks.len()).rev().find_map(|index| read_output(index).ok());
    assert_eq!(run.status, Some(0), "{name}:\n{}{}", run.stderr, last_output.unwrap_or_default());

    let command_count = run.stderr.lines().filter(|line| line.starts_with("+ stackmon ")).count();
    let mut result = PageResult { command_count, ..PageResult::default() };
    for (index, block) in blocks.iter().enumerate() {
        if block.info == "text" && block.follows_commands {
            let actual = read_output(index - 1).unwrap();
            result.output_block_count += 1;
            if !matches_output(&split_lines(&block.text), &split_lines(&actual)) {
                result.mismatches.push(Mismatch { range: block.range.clone(), actual });
            }
        }
    }
    result
}

fn split_lines(text: &str) -> Vec<&str> {
    text.trim_end().lines().map(str::trim_end).collect()
}

fn matches_output(expected: &[&str], actual: &[&str]) -> bool {
    match expected {
        [] => actual.is_empty(),
        [first, rest @ ..] if first.trim() == "..." => {
            (0..=actual.len()).any(|skipped| matches_output(rest, &actual[skipped..]))
        }
        [first, rest @ ..] => actual.first() == Some(first) && matches_output(rest, &actual[1..]),
    }
}

fn update_page(markdown: &str, mismatches: &[Mismatch]) -> String {
    let mut updated = markdown.to_owned();
    for Mismatch { range, actual } in mismatches.iter().rev() {
        updated.replace_range(range.clone(), &(split_lines(actual).join("\n") + "\n"));
    }
    updated
}

fn describe_mismatch(name: &str, markdown: &str, Mismatch { range, actual }: &Mismatch) -> String {
    let line_number = markdown[..range.start].lines().count() + 1;
    format!(
        "{name}:{line_number} shows:\n{}\nbut its commands print:\n{actual}\n\
         If that output is correct, update the page with:\n    {UPDATE_COMMAND}\n\n",
        &markdown[range.clone()]
    )
}

#[test]
fn the_commands_of_every_page_run_and_print_the_output_shown() {
    let mut command_count = 0;
    let mut output_block_count = 0;
    let mut failures = String::new();
    for page in pages() {
        let name = page.display().to_string();
        let markdown = fs::read_to_string(&page).unwrap();
        let result = run_page(&name, &markdown);
        command_count += result.command_count;
        output_block_count += result.output_block_count;
        let mismatches = result.mismatches;
        if env::var_os("UPDATE_DOCS").is_none() {
            failures.extend(mismatches.iter().map(|it| describe_mismatch(&name, &markdown, it)));
        } else if !mismatches.is_empty() {
            fs::write(&page, update_page(&markdown, &mismatches)).unwrap();
        }
    }
    assert!(failures.is_empty(), "{failures}");
    assert!(command_count >= 10, "only {command_count} commands were found");
    assert!(output_block_count >= 4, "only {output_block_count} blocks of output were found");
}

#[test]
fn output_that_differs_from_the_page_is_reported_and_can_be_updated() {
    let build_page = |shown: &str| {
        format!("# Page\n\n```sh\necho 16 B; echo 32 B >&2; echo end\n```\n\n```text\n{shown}```\n")
    };
    let correct_page = build_page("16 B\n32 B\nend\n");
    for markdown in [&correct_page, &build_page("16 B\n  ...\n"), &build_page("...\nend\n")] {
        let result = run_page("page.md", markdown);
        assert_eq!((result.output_block_count, result.mismatches.len()), (1, 0), "{markdown}");
    }
    for shown in ["16 B\n48 B\nend\n", "16 B\nend\n", "16 B\n32 B\n", "...\n48 B\n...\n", ""] {
        let markdown = build_page(shown);
        let mismatches = run_page("page.md", &markdown).mismatches;
        assert_eq!(update_page(&markdown, &mismatches), correct_page);
        let message = describe_mismatch("page.md", &markdown, &mismatches[0]);
        assert!(message.starts_with("page.md:8 ") && message.contains(UPDATE_COMMAND), "{message}");
    }
}

#[test]
#[should_panic(expected = "the cause")]
fn a_command_that_fails_is_reported_with_its_output() {
    run_page("page.md", "\n```sh\nprintf 'the %s' cause; false\ntrue\n```\n");
}

#[test]
fn the_commands_that_build_the_project_are_steps_of_ci() {
    let scripts = fs::read_dir(repository_file(".ci")).unwrap();
    let ci: String =
        scripts.map(|script| fs::read_to_string(script.unwrap().path()).unwrap()).collect();
    let all = pages().into_iter().flat_map(|page| parse_blocks(&fs::read_to_string(page).unwrap()));
    let text: String =
        all.filter(|block| block.info == "sh checkout").map(|one| one.text).collect();
    let lines = text.lines().map(|line| line.split(" #").next().unwrap());
    let commands: Vec<_> = lines.flat_map(|line| line.split("&&")).map(str::trim).collect();
    assert!(commands.contains(&"cargo test"), "{commands:?}");
    for command in commands {
        assert!(ci.contains(command), "no script in .ci has `{command}`");
    }
}

#[test]
fn every_relative_link_leads_to_a_file() {
    for page in pages() {
        for link in fs::read_to_string(&page).unwrap().split("](").skip(1) {
            let file = link.split(['#', ')']).next().unwrap();
            let is_sound = file.contains("://") || page.parent().unwrap().join(file).exists();
            assert!(is_sound, "{} links to {file}", page.display());
        }
    }
}
