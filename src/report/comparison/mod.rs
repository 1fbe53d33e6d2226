//! The output of `stackmon compare`.

mod table;

pub use table::ComparisonTable;

use super::run::{Report, UnservedCalls};
use crate::analysis::comparison::{BuildAnalysis, Function, Inlined, Share};
use crate::analysis::run::Outcome;
use serde::Serialize;

/// Builds of one program. The fields are the JSON of `stackmon compare`.
#[derive(Serialize)]
#[allow(missing_docs, reason = "docs/frames.md describes the fields")]
pub struct Comparison {
    pub builds: Vec<Figures>,
    pub same_output: bool,
}

/// One build and its run.
#[derive(Serialize)]
#[allow(missing_docs, reason = "docs/frames.md describes the fields")]
pub struct Figures {
    pub flags: String,
    pub outcome: Outcome,
    pub exit_code: Option<u8>,
    #[serde(flatten)]
    pub own: Share,
    pub library: Share,
    pub has_lines: bool,
    pub peak_bytes: u64,
    pub peak_is_of_main: bool,
    pub functions: Vec<Function>,
    pub inlined: Vec<Inlined>,
    pub unserved: UnservedCalls,
    #[serde(skip)]
    pub report: Report,
}

impl Comparison {
    /// Sets `builds` beside each other.
    pub fn new(builds: Vec<Figures>) -> Self {
        let same_output = builds.windows(2).all(|two| two[0].report.stdout == two[1].report.stdout);
        Self { builds, same_output }
    }
}

impl Figures {
    /// The report on `analysis`, whose program was built with `flags`.
    pub fn new(flags: &str, analysis: BuildAnalysis) -> Self {
        let BuildAnalysis { own, library, has_lines, functions, inlined, run } = analysis;
        let main_peak_bytes = run.entry.as_ref().and_then(|main| main.peak_bytes);
        let peak_bytes = main_peak_bytes.unwrap_or(run.peak_bytes);
        let report = Report::from_sim(run);
        Self {
            flags: flags.to_owned(),
            outcome: report.outcome,
            exit_code: report.exit_code,
            own,
            library,
            has_lines,
            peak_bytes,
            peak_is_of_main: main_peak_bytes.is_some(),
            functions,
            inlined,
            unserved: report.unserved.clone(),
            report,
        }
    }
}
