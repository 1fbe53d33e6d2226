//! Text for a terminal. Names and output come from users' files, and must stay text.

use super::style::{Style, styled};
use anyhow::Result;
use serde::{Serialize, Serializer};
use std::fmt::{self, Display, Write as _};
use std::io::Write as _;

/// Shows control characters as escapes, so that the text stays on its line. Honours a width.
#[derive(Clone, Copy)]
pub struct Plain<'a>(pub &'a str);

/// Like [`Plain`], but keeps line ends and tabs.
#[derive(Clone, Copy)]
pub struct Lines<'a>(pub &'a str);

impl Display for Plain<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&escape_controls(self.0, &[]))
    }
}

impl Display for Lines<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&escape_controls(&self.0.replace("\r\n", "\n"), &['\n', '\t']))
    }
}

fn escape_controls(text: &str, kept: &[char]) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders_text = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if (c.is_control() || reorders_text) && !kept.contains(&c) {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// Decodes the next bytes of a binary log, and returns the lines that they complete.
pub type LineDecoder<'a> = Box<dyn FnMut(&[u8]) -> Vec<String> + 'a>;

/// A number with its thousands set apart: 524,288.
#[derive(Clone, Copy)]
pub struct Count(pub u64);

impl Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::new();
        write!(text, "{}", indicatif::HumanCount(self.0))?;
        f.pad(&text)
    }
}

/// An address, which JSON holds as a hex string.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address(pub u64);

impl Serialize for Address {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:#x}", self.0))
    }
}

/// Prints `value` on stdout as one line of JSON.
pub fn print_json(value: &impl Serialize) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{}", serde_json::to_string(value)?)?)
}

/// Prints `error` and its causes on stderr.
pub fn print_error(error: &anyhow::Error) {
    let (label, message) = (styled(Style::Bad, "stackmon:"), format!("{error:#}"));
    // With stderr gone there is nobody left to tell.
    let _ = writeln!(anstream::stderr(), "{label} {}", Lines(message.trim_end()));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terminal_escapes_stay_text() {
        assert_eq!(Plain("é\x1b[2J\n\u{9b}").to_string(), r"é\u{1b}[2J\n\u{9b}");
        assert_eq!(Lines("a\r\n\tb\rc").to_string(), "a\n\tb\\rc");
    }
}
