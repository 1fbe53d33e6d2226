//! Chooses which frames to draw, and redraws only those that changed.

use super::frame::Plan;
use super::frame_variables::FrameVariables;
use super::view::View;
use super::{FoldKind, Folded, Frame, Part, Slot, StackLayout, Trace, first_stack, overlaps};
use crate::runner::Snapshot;
use crate::runner::program::Program;
use crate::util::text::Address;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

/// How far from the outer end `main` is looked for, and the longest run of library frames.
const MAX_SCANNED: usize = 64;

/// How much a layout shows.
#[derive(Clone, Copy, Debug)]
pub struct Detail {
    /// The most frames. The rest are folded.
    pub frames: usize,
    /// Whether to draw the frames of libraries.
    pub libraries: bool,
    /// Whether to draw the innermost frame even if it is a library's.
    pub innermost: bool,
    /// Whether to draw argv and the environment, when no start-up code lies between.
    pub start: bool,
    /// Whether to draw start-up code, and every row of arrays and gaps.
    pub everything: bool,
    /// Where a variable's value is cut short.
    pub value_characters: usize,
}

/// Draws one trace, again and again.
pub struct LayoutBuilder<'a> {
    detail: Detail,
    main: Option<Range<u64>>,
    pub(super) variables: FrameVariables<'a>,
    /// By depth, with the memory that each was made from.
    frames: BTreeMap<usize, Drawn<Rc<Frame>>>,
    start: Option<Drawn<Rc<[Slot]>>>,
    /// The depths whose functions have been listed, and where each function first comes among them.
    listed: (Range<usize>, Vec<(usize, String)>),
}

struct Drawn<T> {
    drawing: T,
    read: Range<u64>,
    callee_end: u64,
}

impl Detail {
    /// As many as glibc, or Rust's runtime, puts above `main`.
    pub const START_UP_FRAMES: usize = 12;
}

impl Default for Detail {
    fn default() -> Self {
        Self {
            frames: 6,
            libraries: false,
            innermost: true,
            start: false,
            everything: false,
            value_characters: 200,
        }
    }
}

impl<'a> LayoutBuilder<'a> {
    /// A painter for a trace of `program`.
    pub fn new(program: &'a Program, detail: Detail) -> Self {
        Self {
            detail,
            main: program.binary.main_function().map(|main| main.addresses.clone()),
            variables: FrameVariables::new(program),
            frames: BTreeMap::new(),
            start: None,
            listed: (0..0, Vec::new()),
        }
    }

    /// The frames as they are now, with the bytes of `snapshot` if there is one.
    pub fn build_layout(&mut self, trace: &mut Trace, snapshot: Option<&Snapshot>) -> StackLayout {
        self.forget_what_changed(trace);
        let (innermost, first) = (trace.get_depth(), self.first_depth(trace));
        let Detail { frames, libraries, everything, .. } = self.detail;
        let outer = (frames / 3).min(innermost - first);
        let shows_innermost = self.detail.innermost;
        let is_hidden = |depth: usize| {
            !libraries
                && trace.get_running_site(depth).1.is_library
                && !(depth == innermost && shows_innermost)
        };

        let (mut parts, mut end, mut callee_end) = (Vec::new(), innermost + 1, 0);
        while end > first {
            let depths = if parts.len() == frames - outer && end > first + outer + 1 {
                parts.push(self.fold_frames(trace, first + outer..end, FoldKind::Deep));
                first + outer..end
            } else if is_hidden(end - 1) {
                let run =
                    (first..end).rev().take(MAX_SCANNED).take_while(|&depth| is_hidden(depth));
                let depths = end - run.count()..end;
                parts.push(self.fold_frames(trace, depths.clone(), FoldKind::Library));
                depths
            } else {
                let frame = self.get_frame(trace, snapshot, end - 1, callee_end);
                callee_end = frame.slots.first().map_or(0, |slot| slot.get_address_range().end);
                parts.push(Part::Frame((innermost + 1 - end) as u64, frame));
                end - 1..end
            };
            end = depths.start;
        }
        if first > 0 {
            parts.push(self.fold_frames(trace, 0..first, FoldKind::StartUp));
        } else if everything || (self.detail.start && !trace.get_running_site(0).1.is_library) {
            let view = View { snapshot, ..View::new(trace, 0) };
            let start = self.start.get_or_insert_with(|| Drawn {
                drawing: first_stack::build_slots(&view).into(),
                read: view.read.take(),
                callee_end: 0,
            });
            parts.push(Part::Start(start.drawing.clone()));
        }
        parts.reverse();
        // Frames that were folded away would otherwise pile up in a deep recursion.
        self.frames.retain(|_, drawn| Rc::strong_count(&drawn.drawing) > 1);
        StackLayout { parts }
    }

    fn forget_what_changed(&mut self, trace: &mut Trace) {
        trace.update_overruns();
        let overrun = trace.overruns.get_mut().take_changed();
        let dirty_ranges = std::mem::take(&mut trace.dirty_ranges);
        trace.dirty_ranges.shallowest = trace.get_depth();
        let changed = [&dirty_ranges.on_stack, &dirty_ranges.elsewhere, &overrun];
        let holds = |read: &Range<u64>| !changed.iter().any(|range| overlaps(read, range));
        self.frames.retain(|&depth, drawn| depth < dirty_ranges.shallowest && holds(&drawn.read));
        self.start.take_if(|drawn| !holds(&drawn.read));
        let (depths, names) = &mut self.listed;
        depths.end = depths.end.min(dirty_ranges.shallowest).max(depths.start);
        names.retain(|(depth, _)| depths.contains(depth));
    }

    /// The depth of `main`, unless what calls it is to be drawn too.
    fn first_depth(&self, trace: &Trace) -> usize {
        let mut depths = (0..=trace.get_depth()).take(MAX_SCANNED);
        let is_main = |&depth: &usize| {
            self.main.as_ref().is_some_and(|main| main.contains(&trace.get_running_site(depth).0))
        };
        let has_start_up = |&depth: &usize| depth > 1 || trace.get_running_site(0).1.is_library;
        depths.find(is_main).filter(has_start_up).filter(|_| !self.detail.everything).unwrap_or(0)
    }

    fn fold_frames(&mut self, trace: &Trace, depths: Range<usize>, kind: FoldKind) -> Part {
        let mut scratch = (0..0, Vec::new());
        let (listed, names) = if kind == FoldKind::Deep { &mut self.listed } else { &mut scratch };
        if listed.start != depths.start {
            (*listed, *names) = (depths.start..depths.start, Vec::new());
        }
        for depth in listed.end..depths.end {
            let function = &trace.get_running_site(depth).1.function;
            if names.len() < MAX_SCANNED && names.iter().all(|(_, name)| name != function) {
                names.push((depth, function.clone()));
            }
        }
        listed.end = listed.end.max(depths.end);
        let inside = names.iter().filter(|(depth, _)| depths.contains(depth));
        let low = if depths.end > trace.get_depth() {
            trace.registers().rsp()
        } else {
            trace.get_frame_top(depths.end)
        };
        Part::Folded(Folded {
            kind,
            count: depths.len() as u64,
            top: Address(trace.get_frame_top(depths.start)),
            bytes: trace.get_frame_top(depths.start).saturating_sub(low),
            functions: inside.map(|(_, name)| name.clone()).collect(),
        })
    }

    fn get_frame(
        &mut self,
        trace: &Trace,
        snapshot: Option<&Snapshot>,
        depth: usize,
        callee_end: u64,
    ) -> Rc<Frame> {
        if let Some(drawn) = self.frames.get(&depth).filter(|drawn| drawn.callee_end == callee_end)
        {
            return drawn.drawing.clone();
        }
        let (address, site) = trace.get_running_site(depth);
        let view = View { snapshot, ..View::new(trace, depth) };
        let variables = self.variables.get_variables(&view);
        let Detail { everything: shows_all, value_characters, .. } = self.detail;
        let plan = Plan {
            view: &view,
            address,
            site: &site,
            variables,
            callee_end,
            shows_all,
            value_characters,
        };
        let drawing = Rc::new(plan.build_frame());
        let mut read = view.read.take();
        drawing
            .slots
            .iter()
            .for_each(|slot| super::extend_range(&mut read, &slot.get_address_range()));
        self.frames.insert(depth, Drawn { drawing: drawing.clone(), read, callee_end });
        drawing
    }
}
