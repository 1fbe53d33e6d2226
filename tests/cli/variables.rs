//! The arguments and locals that `frames` gives, held against gdb on the native run.

use crate::common::{Folder, finish, stackmon, test_program};
use serde_json::Value;
use std::collections::BTreeMap;
use std::process::Command;

const FUNCTIONS: [&str; 2] = ["inner", "outer"];
const GONE: &str = "<optimised away>";

/// Values by function and name.
type Variables = BTreeMap<(String, String), String>;

fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.strip_prefix("0x")?, 16).ok()
}

/// The two stacks lie at different addresses, so pointers into them are given from rsp.
fn relative(value: &str, rsp: u64) -> String {
    match hex(value).and_then(|address| address.checked_sub(rsp)) {
        Some(offset @ ..4096) => format!("rsp+{offset}"),
        _ => value.to_owned(),
    }
}

fn in_gdb(program: &str) -> Variables {
    let mut gdb = Command::new("gdb");
    gdb.args(["-nx", "-batch", program]);
    let settings = ["null-stop on", "repeats unlimited", "frame-arguments none"];
    let mut commands = Vec::from(settings.map(|setting| format!("set print {setting}")));
    commands.extend(["break *stop", "run", "printf \"rsp = %#lx\\n\", $sp"].map(str::to_owned));
    for function in FUNCTIONS {
        let listing =
            ["up-silently", &format!("echo frame = {function}\\n"), "info args", "info locals"];
        commands.extend(listing.map(str::to_owned));
    }
    let said = finish(gdb.args(commands.iter().flat_map(|command| ["-ex", command]))).exits(0);
    let (mut found, mut rsp, mut function) = (Variables::new(), 0, "");
    for (name, value) in said.stdout.lines().filter_map(|line| line.split_once(" = ")) {
        match name {
            "rsp" => rsp = hex(value).unwrap(),
            "frame" => function = value,
            _ if function.is_empty() || name.starts_with("__") => {}
            _ => {
                let value = relative(value, rsp).replace("<optimized out>", GONE);
                found.insert((function.to_owned(), name.to_owned()), value);
            }
        }
    }
    found
}

fn in_stackmon(program: &str) -> Variables {
    let shot = stackmon(["frames", program, "--at", "stop", "--json"]).exits(0).json();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let frames = shot["frames"].as_array().unwrap();
    let rsp = hex(&text(&frames[0]["slots"][0]["address"])).unwrap();
    let mut found = Variables::new();
    for frame in &frames[1..=FUNCTIONS.len()] {
        for variable in frame["variables"].as_array().unwrap() {
            let key = (text(&frame["function"]), text(&variable["name"]));
            found.insert(key, relative(&text(&variable["value"]), rsp));
        }
    }
    found
}

/// gdb prints more digits than a float needs, and escapes a character in octal.
fn is_same(ours: &str, gdbs: &str) -> bool {
    let words = |text: &str| {
        let words = text.split([' ', ',', '{', '}']).filter(|word| !word.starts_with("'\\"));
        words.map(str::to_owned).collect::<Vec<_>>()
    };
    let is_same_word =
        |(ours, gdbs): (&String, &String)| match (ours.parse::<f64>(), gdbs.parse::<f64>()) {
            (Ok(one), Ok(other)) if ours.contains('.') => {
                // Nine digits and a sign or two are all that gdb gives a `float`.
                one == other || (gdbs.len() <= 12 && one as f32 == other as f32)
            }
            _ => ours == gdbs,
        };
    let (ours, gdbs) = (words(ours), words(gdbs));
    ours.len() == gdbs.len() && ours.iter().zip(&gdbs).all(is_same_word)
}

/// What we find and what gdb finds.
fn both(compiler: &str) -> [Variables; 2] {
    let folder = Folder::new();
    let command = format!("{compiler} -g -static -fno-pie -no-pie");
    let program = folder.build("variables", &command, &test_program("variables.c"));
    let (ours, gdbs) = (in_stackmon(&program), in_gdb(&program));
    assert!(gdbs.len() >= 25, "{compiler}: gdb found only {gdbs:#?}");
    assert_eq!(Vec::from_iter(ours.keys()), Vec::from_iter(gdbs.keys()), "{compiler}");
    [ours, gdbs]
}

#[test]
fn variables_equal_gdbs_and_what_is_optimised_away_is_said_to_be() {
    for compiler in ["gcc", "gcc -m32", "clang", "clang -m32"] {
        let [ours, plain] = both(&format!("{compiler} -O0"));
        for (name, value) in &ours {
            assert!(is_same(value, &plain[name]), "{compiler}: {name:?} {value} {}", plain[name]);
        }

        let [ours, gdbs] = both(&format!("{compiler} -O2"));
        assert!(ours.values().any(|value| value == GONE), "{compiler}: {ours:#?}");
        // clang 14 describes a spilled `bool` without loading it, so no debugger can be right.
        let described = ours.iter().filter(|((_, name), _)| name != "f" || compiler != "clang");
        for (name, value) in described {
            // The sim remembers registers that a call has destroyed, and gdb does not.
            let is_right = is_same(value, &gdbs[name]) || is_same(value, &plain[name]);
            assert!(is_right, "{compiler} -O2: {name:?} {value} {}", gdbs[name]);
        }
    }
}
