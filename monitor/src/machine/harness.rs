//! Runs tests inside a kernel, on stable Rust.

use super::{Output, Stack, arguments, catch, exit_qemu};
use crate::test_filter::TestFilter;
use crate::{Cause, Report, Usage};
use core::fmt::{self, Write};

/// Defines each function, and `TESTS`, the list of them for [`run_tests`].
///
/// | Attribute | The test passes if |
/// |---|---|
/// | none | it returns |
/// | `#[should_panic]` | it panics |
/// | `#[should_overflow]` | a stack overflows |
/// | `#[budget(BYTES)]` | it has also touched no more stack than that |
/// | `#[ignore]` | it runs only with `--ignored` or `--include-ignored` |
///
/// ```no_run
/// stackmon::tests! {
///     #[budget(1024)]
///     fn sums_in_little_stack() {
///         assert_eq!((1..=4).sum::<u32>(), 10);
///     }
/// }
///
/// let stack = stackmon::static_stack!("test", 64 * 1024).unwrap();
/// // SAFETY: no test relies on what another one left undone.
/// unsafe { stackmon::run_tests(stack, &[TESTS]) }
/// ```
#[macro_export]
macro_rules! tests {
    ($($(#[$attribute:ident $(($argument:expr))? $(= $value:expr)?])* fn $name:ident() $body:block)*) => {
        $(fn $name() $body)*

        /// The tests of this module.
        pub static TESTS: &[$crate::Test] = &[$(
            $crate::Test::new(concat!(module_path!(), "::", stringify!($name)), $name)
                $(.$attribute($($argument)? $($value)?))*
        ),*];
    };
}

/// One entry of [`tests!`](crate::tests).
#[derive(Clone, Copy, Debug)]
pub struct Test {
    path: &'static str,
    function: fn(),
    expected: Outcome,
    budget_bytes: u64,
    is_ignored: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outcome {
    Return,
    Panic,
    Overflow,
    Fault,
}

/// `tests!` turns each attribute into a call of the method with the same name.
#[doc(hidden)]
impl Test {
    pub const fn new(path: &'static str, function: fn()) -> Self {
        Self {
            path,
            function,
            expected: Outcome::Return,
            budget_bytes: u64::MAX,
            is_ignored: false,
        }
    }

    pub const fn should_panic(self) -> Self {
        Self { expected: Outcome::Panic, ..self }
    }

    pub const fn should_overflow(self) -> Self {
        Self { expected: Outcome::Overflow, ..self }
    }

    pub const fn budget(self, budget_bytes: u64) -> Self {
        Self { budget_bytes, ..self }
    }

    pub const fn ignore(self) -> Self {
        Self { is_ignored: true, ..self }
    }

    pub const fn doc(self, _: &str) -> Self {
        self
    }
}

/// Runs the tests that the command line selects, prints the results in the format of `cargo test`,
/// and exits QEMU. `stack` is repainted for each test. The panic handler must call
/// [`report_panic`](crate::report_panic).
///
/// # Safety
/// `stack` must be writable and unused. A test that does not return is abandoned, as under
/// [`catch`], and the next one runs in the state that it left.
pub unsafe fn run_tests(mut stack: Stack, modules: &[&[Test]]) -> ! {
    let arguments = arguments();
    let filter = TestFilter::from_arguments(&arguments).unwrap_or_else(|option| {
        print_text(format_args!("error: unrecognized or incomplete option {option}\n"));
        exit_qemu(false)
    });
    let all_tests = || modules.iter().copied().flatten();
    let selected =
        || all_tests().filter(|test| filter.includes_test(test.get_name(), test.is_ignored));
    let count = selected().count();
    let plural = if count == 1 { "" } else { "s" };
    if filter.is_listing {
        selected().for_each(|test| print_text(format_args!("{}: test\n", test.get_name())));
        print_text(format_args!("\n{count} test{plural}, 0 benchmarks\n"));
        exit_qemu(true);
    }

    print_text(format_args!("\nrunning {count} test{plural}\n"));
    let mut failed_count = 0;
    let mut ignored_count = 0;
    let mut failed_names = heapless::Vec::<&str, 64>::new();
    for test in selected() {
        print_text(format_args!("test {test} ... "));
        if test.is_ignored && !filter.runs_ignored {
            ignored_count += 1;
            print_text(format_args!("ignored\n"));
            continue;
        }
        // SAFETY: guaranteed by the caller. `catch` covers faults on other stacks.
        let result = unsafe { catch(|| test.run_on_stack(&mut stack)) };
        if !result.unwrap_or_else(|report| test.report_result(Some(&report), &stack.usage())) {
            failed_count += 1;
            _ = failed_names.push(test.get_name());
        }
    }
    if failed_count > 0 {
        print_text(format_args!("\nfailures:\n"));
        failed_names.iter().for_each(|name| print_text(format_args!("    {name}\n")));
    }
    let result = if failed_count == 0 { "ok" } else { "FAILED" };
    let passed_count = count - failed_count - ignored_count;
    print_text(format_args!(
        "\ntest result: {result}. {passed_count} passed; {failed_count} failed; {ignored_count} ignored; 0 measured; \
         {} filtered out\n\n",
        all_tests().count() - count
    ));
    exit_qemu(failed_count == 0)
}

impl Test {
    /// The test's path without the crate name, as `cargo test` prints it.
    fn get_name(&self) -> &'static str {
        self.path.split_once("::").map_or(self.path, |(_, name)| name)
    }

    unsafe fn run_on_stack(&self, stack: &mut Stack) -> bool {
        // SAFETY: guaranteed by the caller of `run_tests`.
        match unsafe { stack.measure(self.function) } {
            Ok(((), usage)) => self.report_result(None, &usage),
            Err(report) => self.report_result(Some(&report), &stack.usage()),
        }
    }

    /// Prints the test's result, and returns whether it passed.
    fn report_result(&self, report: Option<&Report>, usage: &Usage) -> bool {
        let outcome = match report {
            None if usage.is_canary_broken => Outcome::Overflow,
            None => Outcome::Return,
            Some(report) if report.is_overflow() => Outcome::Overflow,
            Some(report) if report.cause == Cause::Panic => Outcome::Panic,
            Some(_) => Outcome::Fault,
        };
        let touched = usage.touched_bytes.unwrap_or(0);
        let budget = self.budget_bytes;
        if outcome != self.expected {
            print_text(format_args!("FAILED\n"));
            match report {
                Some(report) => report.print(),
                None if usage.is_canary_broken => print_text(format_args!(
                    "note: the test overflowed its stack and overwrote the canary\n"
                )),
                None => print_text(format_args!("note: the test returned\n")),
            }
        } else if touched > budget {
            print_text(format_args!(
                "FAILED\nnote: the test touched {touched} B of stack; its budget is {budget} B\n"
            ));
        } else {
            print_text(format_args!("ok\n"));
        }
        outcome == self.expected && touched <= budget
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.get_name())?;
        f.write_str(match self.expected {
            Outcome::Panic => " - should panic",
            Outcome::Overflow => " - should overflow",
            Outcome::Return | Outcome::Fault => "",
        })
    }
}

fn print_text(text: fmt::Arguments<'_>) {
    _ = Output.write_fmt(text);
}
