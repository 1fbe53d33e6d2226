//! The output of `stackmon frames`.

mod drawing;
mod json;

pub use drawing::{Drawing, LEGEND};

use crate::analysis::capture::StackCapture;
use crate::analysis::layout::MAX_TRACED;
use crate::runner::Engine;
use crate::util::style::{Style, styled};
use crate::util::text::{Count, Lines};

/// The drawing of `capture` under `title`, with its legend and the origin of its bytes.
pub fn format_titled_drawing(title: &str, capture: &StackCapture) -> String {
    let title = styled(Style::Strong, Lines(title));
    let mut text = format!("{title}, after {} instructions\n\n", Count(capture.instructions));
    text += &format!("{}\n{}\n", Drawing::with_chain(capture), styled(Style::Faint, LEGEND));
    if capture.instructions > MAX_TRACED {
        let traced = Count(MAX_TRACED);
        text += &format!("Writers are known only for the last {traced} instructions.\n");
    }
    if capture.engine != Engine::Sim {
        text += &match &capture.difference {
            None => "The bytes are the kernel's own, and equal the sim's.\n".to_owned(),
            Some(difference) => format!("{} {difference}\n", styled(Style::Bad, "differ:")),
        };
    }
    text
}
