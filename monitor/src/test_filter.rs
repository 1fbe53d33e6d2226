//! Which tests a command line selects, by the rules of `cargo test`.

/// A validated test command line.
#[derive(Default)]
pub(crate) struct TestFilter<'a> {
    arguments: &'a str,
    is_exact: bool,
    is_only_ignored: bool,
    pub runs_ignored: bool,
    pub is_listing: bool,
}

enum Argument<'a> {
    Filter(&'a str),
    Skip(&'a str),
    Flag(&'a str),
}

impl<'a> TestFilter<'a> {
    /// Parses `arguments`, which has one argument on each line. The error is the unknown or
    /// incomplete option.
    pub fn from_arguments(arguments: &'a str) -> Result<Self, &'a str> {
        let mut filter = Self { arguments, ..Self::default() };
        for argument in split_arguments(arguments) {
            let Argument::Flag(flag) = argument else { continue };
            match flag {
                "--exact" => filter.is_exact = true,
                "--list" => filter.is_listing = true,
                "--include-ignored" => filter.runs_ignored = true,
                "--ignored" => {
                    filter.is_only_ignored = true;
                    filter.runs_ignored = true;
                }
                // Tests run one at a time here, and their output is never captured.
                "--nocapture" | "--no-capture" | "--show-output" | "--quiet" | "-q" => {}
                unknown => return Err(unknown),
            }
        }
        Ok(filter)
    }

    pub fn includes_test(&self, name: &str, is_ignored: bool) -> bool {
        let matches =
            |pattern| if self.is_exact { name == pattern } else { name.contains(pattern) };
        let mut has_filter = false;
        let mut matches_filter = false;
        for argument in split_arguments(self.arguments) {
            match argument {
                Argument::Filter(pattern) => {
                    has_filter = true;
                    matches_filter |= matches(pattern);
                }
                Argument::Skip(pattern) if matches(pattern) => return false,
                _ => {}
            }
        }
        (matches_filter || !has_filter) && (is_ignored || !self.is_only_ignored)
    }
}

fn split_arguments(arguments: &str) -> impl Iterator<Item = Argument<'_>> {
    let mut words = arguments.lines();
    core::iter::from_fn(move || {
        loop {
            let word = words.next()?;
            let (option, value) = word.split_once('=').map_or((word, None), |(a, b)| (a, Some(b)));
            return Some(match option {
                "--skip" | "--test-threads" | "--color" | "--format" => {
                    match value.or_else(|| words.next()) {
                        Some(pattern) if option == "--skip" => Argument::Skip(pattern),
                        Some(_) => continue,
                        None => Argument::Flag(word),
                    }
                }
                _ if word.starts_with('-') => Argument::Flag(word),
                _ => Argument::Filter(word),
            });
        }
    })
}

#[cfg(test)]
mod tests {
    use super::TestFilter;

    #[test]
    fn filters_follow_cargo_test() {
        let tests = [("heap::grows", false), ("heap::grows_far", true), ("timer", false)];
        for (arguments, expected) in [
            ("", [true, true, true]),
            ("grows", [true, true, false]),
            ("grows\n--exact", [false, false, false]),
            ("--exact\nheap::grows\ntimer", [true, false, true]),
            ("heap\n--skip\nfar", [true, false, false]),
            ("--skip=heap\n--test-threads\n1", [false, false, true]),
            ("--ignored", [false, true, false]),
        ] {
            let filter = TestFilter::from_arguments(arguments).unwrap();
            let actual = tests.map(|(name, is_ignored)| filter.includes_test(name, is_ignored));
            assert_eq!(actual, expected, "{arguments:?}");
        }
        assert_eq!(TestFilter::from_arguments("a\n--frobnicate").err(), Some("--frobnicate"));
        assert_eq!(TestFilter::from_arguments("--skip").err(), Some("--skip"));
    }
}
