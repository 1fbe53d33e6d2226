//! `stackmon view` and the exported lessons, in headless Chromium.

mod browser;
mod output;
mod sentences;

use crate::common::{Folder, repository_file, stackmon};
use browser::Browser;
use std::fs;
use std::sync::{Mutex, PoisonError};

/// Starting Chromium costs more than all else here, so one runs at a time.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

fn with_browser(test: impl FnOnce(&mut Browser, &Folder)) {
    let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    let (folder, mut browser) = (Folder::new(), Browser::start());
    test(&mut browser, &folder);
    browser.assert_quiet();
}

/// Writes a page and opens it. Gives its size.
fn open(browser: &mut Browser, folder: &Folder, arguments: &[&str]) -> u64 {
    let page = folder.join(&format!("{}.html", fs::read_dir(folder.path()).unwrap().count()));
    stackmon(["view", "-o", &page].iter().chain(arguments)).exits(0);
    browser.open(&page);
    fs::metadata(page).unwrap().len()
}

#[track_caller]
fn shows(browser: &mut Browser, selector: &str, part: &str) {
    let text = browser.text(selector);
    assert!(text.contains(part), "no {part:?} in {selector}:\n{text}");
}

#[test]
fn it_steps_both_ways_by_keyboard_and_mouse() {
    with_browser(|browser, folder| {
        open(browser, folder, &["demo:add"]);
        shows(browser, "#sentence", "main is about to run");
        let mut states = Vec::new();
        for _ in 0..12 {
            states.push(browser.text("#sentence, main"));
            browser.press("ArrowRight");
        }
        assert!(states.windows(2).all(|pair| pair[0] != pair[1]));
        while let Some(state) = states.pop() {
            browser.click("[data-move=instruction][data-by='-1']");
            assert_eq!(browser.text("#sentence, main"), state, "step {}", states.len());
        }

        browser.press("ArrowDown");
        shows(browser, "#source .next", "int x = 5;");
        browser.click("[data-move=line][data-by='1']");
        shows(browser, "#sentence", "main sets x to 5");
        assert_eq!(browser.text(".changed .new"), "05\n00\n00\n00");
        browser.press("Shift+ArrowRight");
        shows(browser, "#sentence", "main calls add");
        browser.press("ArrowDown");
        shows(browser, ".red-zone .name", "a int");
        assert_eq!(browser.evaluate("document.querySelectorAll('#arrows path').length"), 1);
        browser.click("[data-move=call][data-by='1']");
        shows(browser, "#sentence", "add returns to main with 15");
        browser.press("Shift+ArrowLeft");
        shows(browser, "#sentence", "main calls add");
        browser.press("ArrowUp");
        shows(browser, "#source .next", "int u = add(x, y);");

        let background = "getComputedStyle(document.body).backgroundColor";
        let before = browser.evaluate(background);
        browser.press("t");
        assert_ne!(browser.evaluate(background), before);
    });
}

#[test]
fn a_step_by_line_gives_only_current_register_values() {
    with_browser(|browser, folder| {
        open(browser, folder, &["demo:add"]);
        browser.press("Shift+ArrowRight");
        (0..2).for_each(|_| browser.press("ArrowDown"));
        assert_eq!(
            browser.text("#sentence"),
            "add reads b. After 1 more instruction, eax is now 15."
        );
        shows(browser, "#registers .changed", "rax15");
        browser.press("ArrowLeft");
        assert_eq!(browser.text("#sentence"), "add reads b; eax is now 10.");
        shows(browser, "#registers .changed", "rax10");
    });
}

#[test]
fn after_an_exit_system_call_the_next_function_has_no_frame() {
    with_browser(|browser, folder| {
        open(browser, folder, &["demo:birth"]);
        browser.press("End");
        assert_eq!(browser.text(".title b"), "from the loader\n_start");
        assert_eq!(browser.text("#function"), "_start");
        shows(browser, "#listing .ran", "int 0x80");
        assert_eq!(browser.text(".next"), "");
    });
}

#[test]
fn it_jumps_to_the_damage_the_peak_and_the_crash() {
    with_browser(|browser, folder| {
        open(browser, folder, &["demo:neighbour"]);
        browser.click("#to-damage");
        assert_eq!(browser.text("#sentence"), "strcpy ran past login.buf into login.ok.");
        shows(browser, ".damaged", "overrun from login.buf");
        browser.press("End");
        shows(browser, "#output", "access granted");

        open(browser, folder, &["demo:overrun"]);
        browser.click("#crash-mark");
        shows(browser, "#ending", "the return address of greet was overwritten in");

        open(browser, folder, &["demo:infinite", "--stack", "64K"]);
        browser.click("#crash-mark");
        shows(browser, "#ending", "stack overflow");
        shows(browser, ".fold", "more frames: a");

        let source = repository_file("demos/birth.s");
        open(
            browser,
            folder,
            &[&folder.build("stripped", "cc -m32 -static -nostdlib -s", &source)],
        );
        (0..2).for_each(|_| browser.press("ArrowRight"));
        shows(browser, "#sentence", "push lowers esp by 4, and then saves the caller's ebp");

        open(browser, folder, &["demo:birth"]);
        browser.click("#peak-mark");
        // Two return addresses, two saved ebp, two arguments and a local.
        shows(browser, "#depth-now", "28 B");
    });
}

#[test]
fn a_long_run_gives_a_small_page_and_a_longer_one_a_window() {
    with_browser(|browser, folder| {
        let source = "long fib(long n) { return n < 2 ? n : fib(n - 1) + fib(n - 2); }\n\
                      int main(void) { return fib(N) + *(volatile int *)0; }";
        let source = folder.write("fib.c", source);
        let bytes = open(browser, folder, &[&source, "--cflags=-DN=22"]);
        assert!(bytes < 5_000_000, "{bytes}");
        shows(browser, "#position", "of 100,000");
        shows(browser, "#notice", "a window of 100,000 steps, up to the crash");
        browser.press("End");
        shows(browser, "#ending", "a null pointer");
        browser.click("#seek");
        shows(browser, ".title", "fib");

        open(browser, folder, &["demo:too-deep", "--steps", "1000"]);
        shows(browser, "#notice", "with the peak");
    });
}

#[test]
fn markup_and_escapes_stay_text() {
    const HOSTILE: &str = "</script><img src=x onerror=alert(1)>'\"&amp;<!--";
    with_browser(|browser, folder| {
        let source = format!(
            "#include <stdio.h>\n\
             void odd(const char *text) __asm__(\"\\\"<u>\\033[31m<i>\\\"\");\n\
             void odd(const char *text) {{ puts(text); fflush(stdout); }} // \x1b[2J {HOSTILE}\n\
             int main(void) {{ odd({HOSTILE:?} \"\\033[2J\"); }}\n"
        );
        let source = folder.write("<b>&'.c", source);
        open(browser, folder, &[&source]);
        shows(browser, "#title", "<b>&'.c");
        shows(browser, "#source", &format!(r"// \u{{1b}}[2J {HOSTILE}"));
        browser.press("Shift+ArrowRight");
        shows(browser, "#sentence", r"<u>\u{1b}[31m<i>");
        (0..4).for_each(|_| browser.press("ArrowRight"));
        shows(browser, "#table", "</script><img");
        assert_eq!(browser.evaluate("document.querySelectorAll('img, u').length"), 0);
        browser.press("End");
        shows(browser, "#output", &format!(r"{HOSTILE}\u{{1b}}[2J"));

        for arguments in [&["frames", "--at", "<b>&'.c:3"][..], &["compare", "--flags=-O0"]] {
            let mut command = crate::common::command();
            command.args(arguments).arg(&source).env_remove("NO_COLOR").env("CLICOLOR_FORCE", "1");
            let said = crate::common::finish(&mut command).exits(0).says(&[r"<u>\u{1b}[31m<i>"]);
            assert!(!said.stdout.contains("\x1b[2J") && !said.stdout.contains("\x1b[31m<"));
        }
    });
}

#[test]
fn every_exported_page_opens_and_every_link_leads_to_one() {
    with_browser(|browser, folder| {
        stackmon(["demo", "--on", "sim", "--export", &folder.join("class")]).exits(0);
        let (mut pages, mut next) = (vec!["index.html".to_owned()], 0);
        while let Some(page) = pages.get(next) {
            browser.open(&folder.join(&format!("class/{page}")));
            let links = browser.evaluate("[...document.links].map((a) => a.getAttribute('href'))");
            for link in links.as_array().unwrap().iter().map(|link| link.as_str().unwrap()) {
                pages.extend((!pages.iter().any(|page| page == link)).then(|| link.to_owned()));
            }
            next += 1;
        }
        assert_eq!(pages.len(), fs::read_dir(folder.join("class")).unwrap().count());
        assert!(pages.len() > 2 * stackmon_cli::runner::program::demos::DEMOS.len());
        browser.open(&folder.join("class/bytes.html"));
        shows(browser, "pre", "00 02 00 00");
    });
}

#[test]
fn what_cannot_be_done_is_refused_and_nothing_is_written() {
    let folder = Folder::new();
    let (source, page) = (folder.write("a.c", "int main(void) {}"), folder.join("a.html"));
    stackmon(["view", &source, "-o", &source]).exits(2).says(&["is an input"]);
    stackmon(["view", &source, "-o", &folder.join("no/a.html")]).exits(2).says(&["cannot write"]);
    stackmon(["view", &source, "-o", &page, "--steps", "1000001"]).exits(2).says(&["1000000"]);
    stackmon(["view", &source, "-o", &page, "--from", "absent"]).exits(2).says(&["no function"]);
    stackmon(["demo", "--on", "sim", "--export", &source]).exits(2).says(&["cannot make the"]);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}
