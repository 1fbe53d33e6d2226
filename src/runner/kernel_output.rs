//! Splits what comes out of a serial port into text, defmt frames and the monitor's records.

use anyhow::Result;
use stackmon::record::{Line, MARK, MAX_BYTES, Record, TEXT_MARK, VERSION};
use std::mem::take;

/// A line is handed on in pieces once it is this long.
const MAX_LINE_BYTES: usize = 64 << 10;
const ESCAPE: u8 = 0x1b;

#[derive(Debug, PartialEq)]
pub enum Event {
    /// The kernel's own text, with `\n` for every kind of line end.
    Text(String),
    /// A line in which the monitor repeats its latest record for people.
    Echo(String),
    /// Bytes for the defmt decoder.
    Log(Vec<u8>),
    Record(Box<Record>),
    /// A record that cannot be read, and why.
    Unreadable(String),
}

pub struct Stream {
    /// Whether the kernel has a defmt table. Its frames end with a zero and may hold any other byte.
    has_log: bool,
    pending: Vec<u8>,
    is_after_carriage_return: bool,
    /// The record that has begun and not ended.
    record: Option<Vec<u8>>,
    events: Vec<Event>,
}

impl Stream {
    pub fn new(has_log: bool) -> Self {
        let (pending, events) = Default::default();
        Self { has_log, pending, is_after_carriage_return: false, record: None, events }
    }

    pub fn feed(&mut self, bytes: &[u8]) -> Vec<Event> {
        for &byte in bytes {
            if take(&mut self.is_after_carriage_return) && !matches!(byte, b'\r' | b'\n') {
                self.end_line();
            }
            match byte {
                0 if self.has_log => {
                    self.pending.push(0);
                    self.events.push(Event::Log(take(&mut self.pending)));
                }
                0 => {}
                b'\r' if self.is_line() => self.is_after_carriage_return = true,
                b'\n' if self.is_line() || self.is_short_line() => self.end_line(),
                _ => self.pending.push(byte),
            }
            if self.pending.len() >= MAX_LINE_BYTES {
                self.hand_on(self.get_unambiguous_length().max(MAX_LINE_BYTES / 2));
            }
        }
        take(&mut self.events)
    }

    /// Hands on an unfinished line, such as a prompt, as far as more bytes cannot change its meaning.
    pub fn pause(&mut self) -> Vec<Event> {
        if !self.has_log || reads_as_text(&self.pending) {
            self.hand_on(self.get_unambiguous_length());
        }
        take(&mut self.events)
    }

    pub fn finish(&mut self) -> Vec<Event> {
        if self.is_after_carriage_return || has_mark(&self.pending) {
            self.end_line();
        }
        self.hand_on(self.pending.len());
        if self.record.take().is_some() {
            self.events.push(Event::Unreadable("is cut short".into()));
        }
        take(&mut self.events)
    }

    fn is_line(&self) -> bool {
        !self.has_log || reads_as_text(&self.pending) || has_mark(&self.pending)
    }

    /// No defmt frame is likely to start with text and CRLF, however short.
    fn is_short_line(&self) -> bool {
        self.pending.ends_with(b"\r") && is_printable(&self.pending)
    }

    /// How many pending bytes come before any that may begin a mark, an escape or a character.
    fn get_unambiguous_length(&self) -> usize {
        let may_change = |start: usize| {
            let rest = &self.pending[start..];
            let may_be = |mark: &str| rest.iter().zip(mark.bytes()).all(|(a, b)| *a == b);
            let is_open_escape = rest[0] == ESCAPE && !rest.iter().any(u8::is_ascii_alphabetic);
            let is_open_character = rest.len() < rest[0].leading_ones() as usize && rest[0] >= 0xc0;
            may_be(MARK) || may_be(TEXT_MARK) || is_open_escape || is_open_character
        };
        (0..self.pending.len()).find(|&start| may_change(start)).unwrap_or(self.pending.len())
    }

    fn hand_on(&mut self, count: usize) {
        if count > 0 {
            self.events.push(Event::Text(decode_text(self.pending.drain(..count).as_slice())));
        }
    }

    fn end_line(&mut self) {
        let bytes = take(&mut self.pending);
        if let Some(line) = Line::find(&bytes) {
            return self.add_to_record(line);
        }
        let line = decode_text(&bytes).trim_end_matches('\r').to_owned() + "\n";
        self.events.push(if is_echo(&bytes) { Event::Echo(line) } else { Event::Text(line) });
    }

    fn add_to_record(&mut self, line: Line) {
        if line.is_first {
            if self.record.replace(Vec::new()).is_some() {
                self.events.push(Event::Unreadable("is cut short".into()));
            }
            // Before later lines there are only timestamps. Half a defmt frame is of no use.
            if !line.before.is_empty() && (!self.has_log || reads_as_text(line.before)) {
                self.events.push(Event::Text(decode_text(line.before) + "\n"));
            }
        }
        let record = self.record.get_or_insert_default();
        record.extend(line.bytes().take(MAX_BYTES.saturating_sub(record.len())));
        if line.is_last {
            let record = self.record.take().and_then(|bytes| Record::read(&bytes));
            self.events.push(match record {
                _ if line.version != VERSION => Event::Unreadable(format!(
                    "has format {}, and this command reads format {VERSION}; use the same version \
                     of the crate and the command",
                    line.version
                )),
                Some(record) => Event::Record(Box::new(record)),
                None => Event::Unreadable("is damaged".into()),
            });
        }
    }
}

fn decode_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace('\u{feff}', "")
}

fn is_echo(line: &[u8]) -> bool {
    line.windows(TEXT_MARK.len()).any(|at| at.eq_ignore_ascii_case(TEXT_MARK.as_bytes()))
}

fn has_mark(line: &[u8]) -> bool {
    Line::find(line).is_some() || is_echo(line)
}

/// A defmt frame starts with a small number, and has a control byte among its first eight or so.
fn reads_as_text(bytes: &[u8]) -> bool {
    bytes.len() >= 8 && is_printable(bytes)
}

fn is_printable(bytes: &[u8]) -> bool {
    let is_control = |&byte: &u8| byte < b' ' && !matches!(byte, b'\t' | b'\r' | b'\n' | ESCAPE);
    !bytes.iter().any(is_control) && str::from_utf8(bytes).is_ok()
}

/// Receives a kernel's output as it arrives.
pub trait OutputSink {
    /// Whether the output may contain defmt frames.
    fn has_log(&self) -> bool;
    /// Handles the next part of the output.
    fn take(&mut self, event: Event) -> Result<()>;
    /// Writes what is buffered.
    fn flush(&mut self) -> Result<()>;
    /// How many fatal reports it has received.
    fn get_fatal_count(&self) -> usize;
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::{Config, RngSeed};
    use stackmon::{Extent, Report, Usage};

    fn record() -> (String, Event) {
        let extent = Extent { low: 0x1000, high: 0x5000, guard_bytes: 0x1000 };
        let name = "task".try_into().unwrap();
        let usage = Usage { name, extent, touched_bytes: Some(96), is_canary_broken: false };
        let (record, mut lines) = (Record::<Report>::Stack(usage), String::new());
        record.write(&mut lines).unwrap();
        (lines, Event::Record(Box::new(record)))
    }

    /// Random bytes never hold a mark, so half of this is pieces of what the reader looks for.
    fn noise() -> impl Strategy<Value = Vec<u8>> {
        const PIECES: &[&str] = &[
            "@stackmon1<",
            "@stackmon1+",
            "@stackmon1=",
            "@stackmon7=",
            "@stack",
            TEXT_MARK,
            "0123abcd",
            "\r",
            "\n",
            "\0",
            "\x1b[",
            "é",
            "plain text",
        ];
        let piece = select(PIECES).prop_map(|piece| piece.as_bytes().to_vec());
        vec(prop_oneof![piece, vec(any::<u8>(), 1..4)], 0..24).prop_map(|pieces| pieces.concat())
    }

    proptest! {
        #![proptest_config(Config {
            cases: 2000,
            rng_seed: RngSeed::Fixed(4),
            failure_persistence: None,
            ..Config::default()
        })]

        #[test]
        fn a_record_in_any_noise_is_read_once_however_it_arrives(
            before in noise(), after in noise(), chunk in 1..40usize, has_log: bool, pauses: bool,
        ) {
            let (lines, expected) = record();
            let (mut stream, mut events) = (Stream::new(has_log), Vec::new());
            for bytes in [&before, lines.as_bytes(), &after].concat().chunks(chunk) {
                events.extend(stream.feed(bytes));
                if pauses {
                    events.extend(stream.pause());
                }
            }
            events.extend(stream.finish());
            events.retain(|event| matches!(event, Event::Record(_)));
            prop_assert_eq!(events, [expected]);
        }
    }

    #[test]
    fn a_record_survives_a_pause_after_any_byte() {
        let (lines, expected) = record();
        let mut stream = Stream::new(false);
        let mut events = Vec::new();
        for byte in format!("é@{lines}").replace('\n', "\r\n").bytes() {
            events.extend(stream.feed(&[byte]).into_iter().chain(stream.pause()));
        }
        assert_eq!(events, [Event::Text("é".into()), Event::Text("@".into()), expected]);
    }

    #[test]
    fn no_changed_digit_goes_unnoticed() {
        let (lines, _) = record();
        for (index, _) in lines.match_indices(|c: char| c.is_ascii_digit()) {
            let mut bytes = lines.clone().into_bytes();
            bytes[index] ^= 1;
            let events = Stream::new(false).feed(&bytes);
            let is_version = lines[..index].ends_with(MARK);
            let is_read = events.iter().any(|event| matches!(event, Event::Record(_)));
            assert!(!is_read || is_version, "at {index}: {events:?}");
        }
    }

    #[test]
    fn a_record_is_read_after_half_a_defmt_frame() {
        let (lines, expected) = record();
        let bytes = [b"\x03\n\r\x02\0plain text\r\n\x04\x01\n", lines.as_bytes()].concat();
        let frame = Event::Log(b"\x03\n\r\x02\0".into());
        assert_eq!(
            Stream::new(true).feed(&bytes),
            [frame, Event::Text("plain text\n".into()), expected]
        );
    }
}
