//! A finished lesson, and its text for a terminal.

use crate::report::frames::LEGEND;
use crate::runner::Engine;
use crate::runner::program::Program;
use crate::runner::program::demos::{DEMOS, Demo};
use crate::util::style::{Style, StyledText, styled};
use std::fmt::{self, Display, Formatter};
use textwrap::WordSplitter::NoHyphenation;

const PROSE_COLUMNS: usize = 92;

pub struct Lesson {
    pub demo: &'static Demo,
    pub engine: Engine,
    pub blocks: Vec<Block>,
    /// Where the engines disagree.
    pub differences: Vec<String>,
    /// One for each of the demo's variants.
    pub programs: Vec<Program>,
}

pub enum Block {
    /// A paragraph. Names from the program stand between backticks.
    Prose(String),
    /// Lines that keep their layout.
    Figure(StyledText),
}

impl Lesson {
    /// "Lesson 3: nested".
    pub fn format_title(&self) -> String {
        format!("Lesson {}: {}", self.get_index() + 1, self.demo.name)
    }

    /// The source with line numbers. An assembler's directives would drown the instructions.
    pub fn format_source(&self) -> StyledText {
        let numbered = (1..).zip(self.demo.source.lines());
        let mut shown: Vec<_> =
            numbered.filter(|(_, line)| !line.trim_start().starts_with('.')).collect();
        shown.dedup_by(|(_, line), (_, previous)| line.is_empty() && previous.is_empty());
        shown.pop_if(|(_, line)| line.is_empty());
        let mut text = StyledText::default();
        for (number, line) in shown {
            text.push(Style::Faint, format_args!("{number:4}"))
                .push_normal(format!("  {line}").trim_end())
                .push_normal("\n");
        }
        text
    }

    /// How to read the drawings, and where their bytes come from.
    pub fn format_footnote(&self) -> String {
        let origin = match (self.engine == Engine::Sim, self.differences.is_empty()) {
            (true, _) => "All figures come from a run in the sim.",
            (false, true) => "The bytes come from the kernel's stack in QEMU, and the sim agrees.",
            (false, false) => "The bytes come from the kernel's stack in QEMU.",
        };
        format!("{LEGEND}\n{origin}")
    }

    fn get_index(&self) -> usize {
        DEMOS.iter().position(|demo| demo.name == self.demo.name).unwrap_or_default()
    }
}

impl Display for Lesson {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Demo { name, summary, .. } = self.demo;
        writeln!(
            f,
            "{}\n{summary}.\n\n{}",
            styled(Style::Strong, self.format_title()),
            self.format_source()
        )?;
        for block in &self.blocks {
            match block {
                Block::Prose(text) => writeln!(f, "{}\n", wrap_paragraph(text))?,
                Block::Figure(lines) => writeln!(f, "{lines}")?,
            }
        }
        writeln!(f, "{}", styled(Style::Faint, self.format_footnote()))?;
        for difference in &self.differences {
            writeln!(f, "{} {difference}", styled(Style::Bad, "the engines differ:"))?;
        }
        writeln!(f, "\nStep through it: stackmon view demo:{name} -o {name}.html")?;
        match DEMOS.get(self.get_index() + 1) {
            Some(next) => writeln!(f, "Next lesson:     stackmon demo {}\n", next.name),
            None => writeln!(f),
        }
    }
}

/// Breaks lines neither between backticks nor around an equals sign.
fn wrap_paragraph(paragraph: &str) -> String {
    const TIE: &str = "\u{a0}";
    let parts = paragraph.split('`').enumerate().map(|(index, part)| match index % 2 {
        0 => part.replace(" = ", &format!("{TIE}={TIE}")),
        _ => part.replace(' ', TIE),
    });
    let options = textwrap::Options::new(PROSE_COLUMNS).word_splitter(NoHyphenation);
    textwrap::fill(&Vec::from_iter(parts).join("`"), options).replace(TIE, " ")
}
