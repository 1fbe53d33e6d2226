//! Why a file is of no use. Each message reads on from the file's name.

/// What is wrong with a file.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("it is not an ELF file; give a program that was linked for x86 Linux, or its source")]
    NotElf,
    #[error("it is truncated or damaged ({0}); build or copy it again")]
    Damaged(String),
    #[error("it is for {0}, not x86-64 or i386; build it for x86, or give its source")]
    Foreign(String),
    #[error(
        "it is an object file, which is not linked yet; link it with `gcc -static`, or give its source"
    )]
    ObjectFile,
    #[error("it is a core dump; give the program itself")]
    CoreDump,
    #[error(
        "it is dynamically linked; link it with `-static` (Rust: `-C target-feature=+crt-static`), \
         or give its source"
    )]
    Dynamic,
    #[error("it is a shared library; link a program that calls it with `-static`")]
    SharedLibrary,
    #[error(
        "it has more than {} segments; link it with the default script",
        stackmon_process::MAX_SEGMENTS
    )]
    TooManySegments,
}

impl From<object::Error> for Error {
    fn from(error: object::Error) -> Self {
        Self::Damaged(error.to_string().to_lowercase())
    }
}
