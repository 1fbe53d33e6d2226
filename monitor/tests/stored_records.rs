//! Records of format version 1 decode, and encode to the same lines. The monitor of commit 95b421c
//! wrote the log, and the expected values are those of its `[stackmon]` text lines.

use stackmon::record::{Line, MARK, Record};

const LOG: &str = include_str!("data/records-version-1.log");

fn read_records() -> Vec<Record> {
    let mut records = Vec::new();
    let mut bytes = Vec::new();
    for line in LOG.lines().filter_map(|line| Line::find(line.as_bytes())) {
        bytes.extend(line.bytes());
        if line.is_last {
            records.push(Record::read(&std::mem::take(&mut bytes)).unwrap());
        }
    }
    records
}

#[test]
fn stored_records_have_the_values_of_their_text() {
    let records = read_records();
    let [Record::Report { is_fatal: true, report, .. }, Record::Stack(boot), Record::Stack(faults)] =
        &records[..]
    else {
        panic!("{records:?}")
    };
    assert!(report.is_overflow());
    assert_eq!(report.caught().unwrap().fault.address, Some(0x180_0000_0fe8));
    assert_eq!(report.registers.rip, 0x100_0000_b0ba);
    assert!(report.backtrace.iter_runs().map(|run| run.repeat_count).eq([1, 1278, 1, 1]));
    assert_eq!(report.stack.as_ref(), Some(boot));
    assert_eq!((faults.name.as_str(), faults.touched_bytes), ("faults", Some(10_128)));
}

#[test]
fn stored_records_encode_to_the_same_lines() {
    let mut encoded = String::new();
    for record in read_records() {
        record.write(&mut encoded).unwrap();
    }
    assert!(encoded.lines().eq(LOG.lines().filter(|line| line.starts_with(MARK))), "{encoded}");
}
