//! The lessons as pages, for a class that has installed nothing.

use super::lesson::{Block, Lesson};
use super::lesson_builder::LessonBuilder;
use crate::analysis::capture::StackCapturer;
use crate::analysis::window::StepRange;
use crate::report::page::{Escaped, Page, check_output_path, render_document, write_page};
use crate::runner::program::demos::{Demo, Variant};
use crate::runner::{Launch, Recording};
use crate::util::style::{Style, StyledText};
use crate::util::text::Plain;
use anyhow::{Context, Result};
use std::io::Write as _;
use std::path::{Path, PathBuf};

const STYLE: &str = include_str!("lesson.css");
/// Enough for the whole of every demo that fits a small stack.
const MAX_STEPS: u32 = 30_000;

const INDEX_STEM: &str = "index";

/// A page and its file name, without the extension.
struct ExportedPage {
    stem: String,
    html: String,
}

/// Fails if exporting `demos` to `output_directory` would replace a file that is not a page.
pub fn check_output_paths(demos: &[&'static Demo], output_directory: &Path) -> Result<()> {
    if !output_directory.is_dir() {
        return Ok(());
    }
    let check_stem = |stem: &str| check_output_path(&get_page_path(output_directory, stem));
    check_stem(INDEX_STEM)?;
    for demo in demos {
        check_stem(demo.name)?;
        for variant in demo.variants {
            check_stem(&get_stepping_stem(demo, variant))?;
        }
    }
    Ok(())
}

/// Builds every page before it writes the first, so a lesson that fails leaves no partial export.
/// Returns whether the engines agree in all lessons.
pub fn write_lessons(
    demos: &[&'static Demo],
    capturer: &mut StackCapturer,
    output_directory: &Path,
) -> Result<bool> {
    let mut pages = Vec::new();
    let mut index_rows = String::new();
    let mut all_agree = true;
    for (index, demo) in demos.iter().enumerate() {
        let lesson = LessonBuilder::build_lesson(demo, capturer)?;
        let links = add_stepping_pages(&lesson, &mut pages)?;
        let html = render_lesson_page(&lesson, &links, demos.get(index + 1).copied());
        pages.push(ExportedPage { stem: demo.name.to_owned(), html });
        let title = render_link(demo.name, &lesson.format_title());
        index_rows += &format!("<tr><th>{title}</th><td>{}</td></tr>\n", Escaped(demo.summary));
        all_agree &= lesson.differences.is_empty();
    }
    let body = format!(
        "<h1>How calls use the stack</h1>\n<p>Each lesson is a small program, with its frames \
         drawn from a real run and a page that steps through that run.</p>\n<table>\n{index_rows}</table>\n"
    );
    let html = render_document("How calls use the stack", STYLE, &body);
    pages.push(ExportedPage { stem: INDEX_STEM.to_owned(), html });

    std::fs::create_dir_all(output_directory).with_context(|| {
        format!("cannot make the directory {}; give --export another", output_directory.display())
    })?;
    for ExportedPage { stem, html } in &pages {
        write_page(&get_page_path(output_directory, stem), html)?;
    }
    let index_path = get_page_path(output_directory, INDEX_STEM);
    writeln!(
        std::io::stderr(),
        "wrote the lessons; open {}",
        Plain(&index_path.to_string_lossy())
    )?;
    Ok(all_agree)
}

/// Adds to `pages` a stepping page for each variant of `lesson`, and returns the links to them.
fn add_stepping_pages(lesson: &Lesson, pages: &mut Vec<ExportedPage>) -> Result<String> {
    let mut links = Vec::new();
    for (variant, program) in lesson.demo.variants.iter().zip(&lesson.programs) {
        let task = Launch::with_stack(variant.stack_bytes).task(program);
        let title = lesson.demo.format_title(variant);
        let page = Page::new(&task, &Recording::default(), &StepRange::at_most(MAX_STEPS), &title)?;
        let stem = get_stepping_stem(lesson.demo, variant);
        links.push(render_link(&stem, &format!("▶ Step through {title}")));
        pages.push(ExportedPage { stem, html: page.html });
    }
    Ok(links.join("\n"))
}

fn get_stepping_stem(demo: &Demo, variant: &Variant) -> String {
    let title = demo.format_title(variant);
    let words = title.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    Vec::from_iter(words.chain(["steps"])).join("-")
}

fn get_page_path(output_directory: &Path, stem: &str) -> PathBuf {
    output_directory.join(format!("{stem}.html"))
}

fn render_lesson_page(lesson: &Lesson, steps: &str, next: Option<&Demo>) -> String {
    let (title, summary) = (lesson.format_title(), Escaped(lesson.demo.summary));
    let next = next.map(|demo| render_link(demo.name, &format!("Next: {} →", demo.name)));
    let nav = format!(
        "<nav>{}{}</nav>",
        render_link(INDEX_STEM, "All lessons"),
        next.unwrap_or_default()
    );
    let block = |block: &Block| match block {
        Block::Prose(text) => render_paragraph(text),
        Block::Figure(lines) => render_listing(lines),
    };
    let (source, blocks) =
        (render_listing(&lesson.format_source()), lesson.blocks.iter().map(block));
    let differences =
        lesson.differences.iter().map(|it| render_paragraph(&format!("The engines differ: {it}")));
    let (blocks, footnote) =
        (String::from_iter(blocks.chain(differences)), lesson.format_footnote());
    let body = format!(
        "{nav}\n<h1>{}</h1>\n<p>{summary}.</p>\n<p class=\"steps\">{steps}</p>\n{source}{blocks}\
         <p class=\"faint\">{}</p>\n{nav}\n",
        Escaped(&title),
        Escaped(&footnote),
    );
    render_document(&title, STYLE, &body)
}

fn render_link(stem: &str, text: &str) -> String {
    format!("<a href=\"{stem}.html\">{}</a>", Escaped(text))
}

fn render_paragraph(text: &str) -> String {
    let part = |(index, part)| match index % 2 {
        0 => Escaped(part).to_string(),
        _ => format!("<code>{}</code>", Escaped(part)),
    };
    format!("<p>{}</p>\n", String::from_iter(text.split('`').enumerate().map(part)))
}

/// Each style becomes a CSS class of lesson.css.
fn render_listing(lines: &StyledText) -> String {
    let spans = lines.spans().iter().map(|(style, text)| {
        let class = match style {
            Style::Normal => return Escaped(text).to_string(),
            Style::Bad => "bad",
            Style::Strong => "strong",
            Style::Faint => "faint",
            Style::Argument => "argument",
            Style::Local | Style::Good => "local",
            Style::ReturnAddress => "return",
            Style::SavedRegister => "saved",
            Style::Canary => "canary",
        };
        format!("<span class=\"{class}\">{}</span>", Escaped(text))
    });
    format!("<pre>{}</pre>\n", String::from_iter(spans))
}
