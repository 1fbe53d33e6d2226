//! Source files, and their languages.

use super::demos::Demo;
use crate::util::file::read_file;
use anyhow::{Result, bail};
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Language {
    C,
    Cpp,
    Assembly,
    PreprocessedAssembly,
    Rust,
}

pub struct Source {
    pub path: PathBuf,
    pub language: Language,
    /// What to compile, where that is not what the disk holds at `path`.
    pub replacement: Option<Vec<u8>>,
}

impl Language {
    fn from_path(path: &Path) -> Option<Self> {
        let extension = path.extension()?.to_str()?;
        Some(match extension.to_ascii_lowercase().as_str() {
            "c" => Self::C,
            "cpp" | "cc" | "cxx" | "c++" => Self::Cpp,
            "s" if extension == "S" => Self::PreprocessedAssembly,
            "s" => Self::Assembly,
            "rs" => Self::Rust,
            _ => return None,
        })
    }

    /// Its name after a C compiler's `-x`.
    pub fn driver_name(self) -> Option<&'static str> {
        match self {
            Self::C => Some("c"),
            Self::Cpp => Some("c++"),
            Self::Assembly => Some("assembler"),
            Self::PreprocessedAssembly => Some("assembler-with-cpp"),
            Self::Rust => None,
        }
    }
}

impl Source {
    pub fn has_source_extension(path: &Path) -> bool {
        Language::from_path(path).is_some()
    }

    pub fn read(path: &Path) -> Result<Self> {
        let (name, text) = (path.display(), read_file(path)?);
        let language = Self::require_language(path)?;
        if path.extension().is_some_and(|extension| extension == "C") {
            bail!("{name} could be C or C++; rename it to end in .c or .cpp");
        }
        if text.starts_with(&[0xff, 0xfe]) || text.starts_with(&[0xfe, 0xff]) {
            bail!("{name} is saved as UTF-16, which compilers do not read; save it as UTF-8");
        }
        // Compilers skip a byte order mark, but the assembler does not.
        let unmarked = text.strip_prefix("\u{feff}".as_bytes());
        let replacement = unmarked.filter(|_| language == Language::Assembly).map(<[u8]>::to_vec);
        Ok(Self { path: path.to_owned(), language, replacement })
    }

    pub fn from_demo(demo: &Demo) -> Result<Self> {
        let path = demo.get_path();
        Ok(Self {
            language: Self::require_language(&path)?,
            path,
            replacement: Some(demo.source.into()),
        })
    }

    fn require_language(path: &Path) -> Result<Language> {
        let Some(language) = Language::from_path(path) else {
            bail!(
                "{} is not a .c, .cpp, .s, .S or .rs file; several files make one program only if \
                 all are sources, and a program's own arguments go after `--`",
                path.display()
            );
        };
        Ok(language)
    }
}
