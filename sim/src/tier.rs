//! The choice between the interpreter and the JIT.

/// How [`Machine::run`](crate::Machine::run) executes instructions. All tiers give the same
/// results, except for the flags that the manuals leave undefined.
///
/// The JIT needs a 64-bit program and an x86-64 Linux host. Otherwise every tier interprets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Tier {
    /// Interprets everything.
    Interpreter,
    /// Translates code once it is hot, and backs off to the interpreter where that is faster.
    #[default]
    Adaptive,
    /// Translates code on its first execution. This is slower, and intended for tests.
    Eager,
}
