//! Text with styles. A style names a meaning, which each renderer maps to a colour or a CSS class.

use anstyle::AnsiColor;
use std::fmt::{self, Display};

/// What a span of text means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    /// Ordinary text.
    Normal,
    /// A defect or an error.
    Bad,
    /// A check that passed.
    Good,
    /// The words to read first.
    Strong,
    /// Detail.
    Faint,
    /// A stack slot that holds an argument.
    Argument,
    /// A stack slot that holds a local variable.
    Local,
    /// A stack slot that holds a return address.
    ReturnAddress,
    /// A stack slot that holds a saved register.
    SavedRegister,
    /// A stack slot that holds a canary.
    Canary,
}

/// Spans of text with their styles. It displays with ANSI escapes, as [`styled`] does.
#[derive(Clone, Debug, Default)]
pub struct StyledText {
    spans: Vec<(Style, String)>,
}

impl Style {
    fn to_ansi(self) -> anstyle::Style {
        match self {
            Self::Normal => anstyle::Style::new(),
            Self::Bad => AnsiColor::Red.on_default().bold(),
            Self::Good => AnsiColor::Green.on_default().bold(),
            Self::Strong => anstyle::Style::new().bold(),
            Self::Faint => anstyle::Style::new().dimmed(),
            Self::Argument => AnsiColor::Cyan.on_default(),
            Self::Local => AnsiColor::Green.on_default(),
            Self::ReturnAddress => AnsiColor::Magenta.on_default(),
            Self::SavedRegister => AnsiColor::Blue.on_default(),
            Self::Canary => AnsiColor::Yellow.on_default(),
        }
    }
}

/// `text` in `style`. Write it to an `anstream` stream, which drops colour where it is unsupported.
pub fn styled(style: Style, text: impl Display) -> impl Display {
    let ansi = style.to_ansi();
    fmt::from_fn(move |f| {
        write!(f, "{ansi}")?;
        text.fmt(f)?;
        write!(f, "{ansi:#}")
    })
}

impl StyledText {
    /// Appends `text` in `style`.
    pub fn push(&mut self, style: Style, text: impl Display) -> &mut Self {
        let text = text.to_string();
        match self.spans.last_mut() {
            Some((last_style, last_text)) if *last_style == style => last_text.push_str(&text),
            _ if text.is_empty() => {}
            _ => self.spans.push((style, text)),
        }
        self
    }

    /// Appends `text` in [`Style::Normal`].
    pub fn push_normal(&mut self, text: impl Display) -> &mut Self {
        self.push(Style::Normal, text)
    }

    /// Appends the spans of `other`.
    pub fn append(&mut self, other: &Self) -> &mut Self {
        other.spans.iter().fold(self, |all, (style, text)| all.push(*style, text))
    }

    /// The spans in order. None is empty, and neighbours differ in style.
    pub fn spans(&self) -> &[(Style, String)] {
        &self.spans
    }

    /// The text without its styles.
    pub fn to_plain_string(&self) -> String {
        self.spans.iter().map(|(_, text)| text.as_str()).collect()
    }

    /// A copy with `prefix` before each line that is not empty.
    pub fn indent(&self, prefix: &str) -> Self {
        let mut indented = Self::default();
        let mut is_line_start = true;
        for (style, text) in &self.spans {
            for part in text.split_inclusive('\n') {
                if is_line_start && part != "\n" {
                    indented.push_normal(prefix);
                }
                indented.push(*style, part);
                is_line_start = part.ends_with('\n');
            }
        }
        indented
    }
}

impl Display for StyledText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.spans.iter().try_for_each(|(style, text)| write!(f, "{}", styled(*style, text)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn indentation_skips_empty_lines_and_takes_no_style() {
        let mut text = StyledText::default();
        text.push(Style::Strong, "a").push_normal(" b\n\n").push(Style::Faint, "c");
        assert_eq!(text.indent("  ").to_plain_string(), "  a b\n\n  c");
        assert_eq!(text.indent("  ").to_string(), "  \x1b[1ma\x1b[0m b\n\n  \x1b[2mc\x1b[0m");
    }
}
