//! Interrupts and signals: what their arrival costs, and which handlers to propose.

use super::{Explainer, Reached, Roots};
use crate::frame::{Interruption, Target};
use crate::graph::{Assumed, Gap};
use crate::pointers::Class;
use crate::report::quoted;
use crate::{Frame, Location, Setting, libc};
use std::collections::BTreeSet;

/// What lies between a handler and what it interrupts.
pub(super) struct Arrival {
    pub frame: Frame,
    /// The same at the top of a stack.
    pub first_bytes: u64,
    pub assumed: Option<Assumed<'static>>,
}

impl Explainer<'_, '_> {
    pub(super) fn arrival(&self, roots: &Roots, reached: &[Reached], is_handler: bool) -> Arrival {
        let is_signal = (is_handler || !roots.interrupts.is_empty())
            && (self.image.has_libc() || !self.places(reached, Interruption::Signal).is_empty());
        // The handler's own count has the return address. In 64-bit mode the CPU first aligns rsp,
        // and always saves ss and rsp; in both it saves the flags, cs and perhaps an error code.
        let (name, bytes) = match self.image.word {
            _ if is_signal => ("(signal frame)", libc::SIGNAL_FRAME_BYTES),
            8 => ("(interrupt frame)", 6 * 8),
            _ => ("(interrupt frame)", 3 * 4),
        };
        let given = roots.entry.interrupt_frame_bytes;
        // From ring 3, a 32-bit CPU changes stacks and saves ss and esp too.
        let switch_bytes = if self.image.word == 4 && !is_signal { 2 * 4 } else { 0 };
        let location = Location { function: name.to_owned(), ..Location::default() };
        Arrival {
            frame: Frame {
                location,
                bytes: given.unwrap_or(bytes),
                repeat: 1,
                tail_call: false,
                guessed: false,
            },
            first_bytes: given.unwrap_or(bytes + switch_bytes),
            assumed: (is_signal && given.is_none()).then_some(Assumed::SignalFrame),
        }
    }

    /// The likely handlers, for an entry that lets some in and does not say which.
    pub(super) fn handlers_setting(
        &mut self,
        roots: &Roots,
        reached: &[Reached],
    ) -> Option<Setting> {
        let [enabling, installing] =
            [Interruption::Cpu, Interruption::Signal].map(|cause| self.places(reached, cause));
        // A signal can land on any thread, whichever installed its handler.
        let of_thread = if roots.is_thread { roots.unlisted_handlers.as_ref() } else { None };
        if roots.entry.interrupts.is_some()
            || enabling.is_empty() && installing.is_empty() && of_thread.is_none()
        {
            return None;
        }
        let (image, pointers, own) =
            (self.image, self.pointers, self.nodes[roots.function].function());
        let names = |targets: &mut dyn Iterator<Item = Target>| {
            BTreeSet::from_iter(targets.filter_map(|target| match target {
                Target::Function(start) if Some(start) != own => Some(quoted(&image.name(start))),
                _ => None,
            }))
        };
        let installers = installing.iter().filter_map(|&site| image.extent_at(site));
        let taken = installers.flat_map(|installer| pointers.taken_in(installer.addresses));
        let mut taken = taken.chain(of_thread.into_iter().flatten().copied().map(Target::Function));
        let mut levels = Vec::from_iter(names(&mut taken));

        let mut ending = pointers.members(Class::Loose).filter(|&target| {
            !enabling.is_empty()
                && matches!(target, Target::Function(start) if self.frames.summary(start).ends_interrupt)
        });
        // An interrupt gate keeps other interrupts out, so they make one level.
        let gates = Vec::from_iter(names(&mut ending));
        levels.extend((!gates.is_empty()).then(|| format!("[{}]", gates.join(", "))));
        // No function has this name, so the line is refused until it is filled in.
        levels.extend(levels.is_empty().then(|| quoted("HANDLER")));
        let value = format!("[{}]", levels.join(", "));
        let key = roots
            .name
            .clone()
            .or(own.map(|start| image.name(start)))
            .unwrap_or_else(|| "main".to_owned());
        Some(Setting { table: "entry", key, value })
    }

    fn places(&self, reached: &[Reached], cause: Interruption) -> Vec<u64> {
        let gaps = reached.iter().flat_map(|one| &self.nodes[one.id].gaps);
        gaps.filter(|&&(_, gap)| gap == Gap::Handler(cause)).map(|&(site, _)| site).collect()
    }
}
