//! The fatal reports of the monitor.

use super::finding::Finding;
use super::frames::Frames;
use stackmon::Report;
use stackmon_binary::Binary;
use std::rc::Rc;

/// A report after which a CPU stops.
pub enum Fatal {
    /// It is named later, when the whole stack may be at hand.
    Report(Option<Rc<Binary>>, Box<Report>),
    Nested(Box<Finding>),
}

impl Fatal {
    pub fn has_names(&self) -> bool {
        !matches!(self, Self::Report(None, _))
    }

    /// What the record alone tells.
    pub fn into_finding(self) -> Finding {
        match self {
            Self::Report(binary, report) => {
                let frames = binary.as_deref().map(|it| (it, Frames::from_record(it, &report)));
                Finding::from_report(&report, frames)
            }
            Self::Nested(finding) => *finding,
        }
    }
}
