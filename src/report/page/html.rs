//! One file with everything in it. The program's own text travels packed, and never as markup.

use crate::util::text::Lines;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use std::fmt::{self, Display, Write as _};
use std::io::{self, BufRead};

/// The colours and type of every page, light and dark.
const THEME: &str = include_str!("assets/theme.css");
const LAYOUT: &str = include_str!("assets/layout.css");
const BODY: &str = include_str!("assets/body.html");
const SCRIPTS: [&str; 5] = [
    include_str!("assets/run.js"),
    include_str!("assets/code.js"),
    include_str!("assets/stack.js"),
    include_str!("assets/chart.js"),
    include_str!("assets/main.js"),
];

/// A page begins with this, and then the CRC-32 of everything after that line.
const CHECKSUM_PREFIX: &str = "<!doctype html><!-- Written by stackmon. CRC-32: ";

/// Pages of version 0.1.0 have no checksum. They begin with these two, around the title.
const LEGACY_PREFIX: &str = r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>"#;
const LEGACY_AFTER_TITLE: &str = "</title>
<style>
:root {
  color-scheme: light dark;
  --page: light-dark(#f3f4f6, #11141a);
";

/// Text that stays text in HTML.
pub struct Escaped<'a>(pub &'a str);

impl Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Lines(self.0).to_string().chars().try_for_each(|character| match character {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", u32::from(character)),
            _ => f.write_char(character),
        })
    }
}

/// JSON, deflated and in base64.
pub fn compress_json(json: &str) -> String {
    BASE64_STANDARD.encode(miniz_oxide::deflate::compress_to_vec(json.as_bytes(), 5))
}

pub fn render_page(title: &str, head: &str, blocks: &[String]) -> String {
    let (blocks, scripts) = (blocks.join("\n"), SCRIPTS.concat());
    let body = format!(
        r#"{BODY}<script type="text/plain" id="data">{head}
{blocks}</script>
<script type="module">
{scripts}</script>
"#
    );
    render_document(title, LAYOUT, &body)
}

/// A whole page, which may fetch nothing.
pub fn render_document(title: &str, style: &str, body: &str) -> String {
    let title = Escaped(title);
    let contents = format!(
        r#"<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>{title}</title>
<style>
{THEME}{style}</style>
{body}</html>
"#
    );
    format_first_line(contents.as_bytes()) + &contents
}

/// Whether `file` holds a page from [`document`] whose checksum matches, or one of version 0.1.0.
pub fn is_unmodified_page(mut file: impl BufRead) -> io::Result<bool> {
    let start = file.fill_buf()?;
    if ![CHECKSUM_PREFIX, LEGACY_PREFIX].iter().any(|prefix| start.starts_with(prefix.as_bytes())) {
        return Ok(false);
    }
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    let Ok(page) = str::from_utf8(&bytes) else { return Ok(false) };
    Ok(match page.strip_prefix(LEGACY_PREFIX) {
        Some(rest) => {
            let after_title = rest.trim_start_matches(|character| character != '<');
            after_title.starts_with(LEGACY_AFTER_TITLE) && after_title.ends_with("</html>\n")
        }
        None => {
            let contents = page.split_once('\n').unwrap_or_default().1;
            page.starts_with(&format_first_line(contents.as_bytes()))
        }
    })
}

fn format_first_line(contents: &[u8]) -> String {
    format!("{CHECKSUM_PREFIX}{:08x} -->\n", crc32fast::hash(contents))
}
