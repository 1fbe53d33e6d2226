//! Logs that were captured without stackmon.

use super::support::*;
use crate::common::{Finished, Folder, stackmon};
use proptest::collection::vec;
use proptest::prelude::{Strategy, any};
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use stackmon::record::{Line, Record};
use std::fs;
use std::sync::OnceLock;

/// What plain QEMU's serial port gives for an overflow.
fn log() -> &'static str {
    static LOG: OnceLock<String> = OnceLock::new();
    LOG.get_or_init(|| capture_serial_log("recurse"))
}

fn decode(options: &[&str], kernel: &str, log: impl AsRef<[u8]>) -> Finished {
    let folder = Folder::new();
    stackmon([&["decode", kernel, &folder.write("serial.log", log)], options].concat())
}

#[test]
fn the_log_can_be_read_without_any_tool() {
    assert!(
        log().contains("[stackmon] stack overflow: stack \"boot\" ran into its guard page\r\n")
    );
    assert!(log().lines().any(|line| line.contains("#") && line.ends_with(" times")));
    assert!(log().ends_with("end: the chain of frame pointers ends\r\n"));
}

#[test]
fn a_log_gives_the_frames_that_the_paused_machine_does() {
    let decoded = decode(&["--json"], &monitored("scenarios"), log()).exits(0).json();
    let live = scenario("recurse", "overflow");
    assert_eq!(decoded["verdict"], "overflow");
    assert_eq!(functions(&decoded), functions(&live));
    assert_eq!(total(&decoded, "recurse"), total(&live, "recurse"));
    assert_eq!(decoded["backtrace_complete"], true);
}

#[test]
fn noise_timestamps_and_line_ends_change_nothing() {
    let kernel = monitored("scenarios");
    let each_line =
        |edit: &dyn Fn(&str) -> String| log().lines().map(edit).collect::<String>().into_bytes();
    let expected = decode(&["--json"], &kernel, log()).stdout;
    for variant in [
        each_line(&|line| format!("{line}\n")),
        each_line(&|line| format!("{line}\r")),
        each_line(&|line| format!("[2031-02-03 12:00:01.250] {line} \r\r\n")),
        each_line(&|line| format!("\x1b[0m{line}\x1b[0m\r\neth0: link up @ 1000\r\n\r\n")),
        [b"\xff\x80\xfe\x01 junk", log().to_uppercase().as_bytes()].concat(),
        format!("\u{feff}{}", log()).encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ] {
        let decoded = decode(&["--json"], &kernel, &variant).exits(0).stdout;
        assert_eq!(decoded, expected, "{}", String::from_utf8_lossy(&variant));
    }
}

#[test]
fn the_rest_of_the_log_stays_and_the_raw_report_goes() {
    let text = decode(&[], &monitored("scenarios"), format!("booting up\n{}the last words", log()))
        .exits(0)
        .stdout;
    assert!(text.starts_with("booting up\nstack overflow: stack \"boot\" (80 KiB)"), "{text}");
    assert!(text.ends_with("\nthe last words\n") && !text.contains("stackmon]"), "{text}");
}

#[test]
fn a_damaged_record_leaves_the_raw_report() {
    let lines = log().split_inclusive('\n').enumerate();
    let damaged: String = lines.filter(|(index, _)| *index != 3).map(|(_, line)| line).collect();
    let said = ["is damaged", "[stackmon] stack overflow", "no intact record"];
    decode(&[], &monitored("scenarios"), damaged).exits(2).says(&said);
}

#[test]
fn a_log_of_another_build_is_refused() {
    let folder = Folder::new();
    // The same layout, with one other byte of code.
    let mut kernel = fs::read(monitored("scenarios")).unwrap();
    let object = object::File::parse(&*kernel).unwrap();
    let text = object::Object::section_by_name(&object, ".text").unwrap();
    let start = object::ObjectSection::file_range(&text).unwrap().0 as usize;
    kernel[start + 100] ^= 1;
    for other in [monitored("suite"), folder.write("edited", kernel)] {
        let refused = decode(&[], &other, log()).exits(2).says(&["another build"]);
        assert!(!refused.stdout.contains("recurse"));
    }
    decode(&[], &stock(), log()).exits(2).says(&["lacks the monitor's symbols"]);
}

/// A kernel with damaged memory sends nonsense with a good checksum.
#[test]
fn records_with_arbitrary_values_each_give_a_report() {
    let lines = log().lines().filter_map(|line| Line::find(line.as_bytes()));
    let bytes: Vec<_> = lines.flat_map(|line| line.bytes()).collect();
    // The build, which must stay as it is, comes first. Most of the excerpt is never looked at.
    let edits = vec(vec((32..400usize, any::<u8>()), 1..4), 1500);
    let (mut text, mut count) = (String::new(), 0);
    for edits in edits.new_tree(&mut TestRunner::deterministic()).unwrap().current() {
        let mut edited = bytes.clone();
        edits
            .into_iter()
            .for_each(|(index, byte)| edited[index] = edited[index] & 0x80 | byte & 0x7f);
        if let Ok(record) = postcard::from_bytes::<Record>(&edited) {
            record.write(&mut text).unwrap();
            count += 1;
        }
    }
    assert!(count > 500, "{count}");
    assert_eq!(
        decode(&["--json"], &monitored("scenarios"), &text).exits(0).json_lines().len(),
        count
    );
}
