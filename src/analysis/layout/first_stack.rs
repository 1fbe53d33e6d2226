//! What the loader puts above the first frame: argc, argv, the environment and the rest.

use super::view::View;
use super::{Role, Slot};
use stackmon_binary::variables::{Shape, Type, Values};
use std::ops::Range;

/// The rest of a longer list is one row.
const MAX_POINTERS: u64 = 8;

/// From high addresses to low.
pub fn build_slots(view: &View) -> Vec<Slot> {
    let (word, end) = (view.width().get_byte_count(), view.trace.stack().end);
    let values = Values { binary: view.trace.code.binary, frame: view, most_characters: 40 };
    let mut slots = Vec::new();
    let mut add = |addresses: Range<u64>, role, name: &str, shape: Option<Shape>| {
        let of_type = shape.map(|shape| Type { name: String::new(), bytes: word, shape });
        let value = of_type.map(|of_type| values.at(addresses.start, &of_type)).unwrap_or_default();
        let slot = view.create_slot(addresses.clone(), role, name.to_owned());
        let written = vec![Some(true); slot.written.len()];
        slots.extend((!addresses.is_empty()).then_some(Slot {
            value,
            written,
            red_zone: false,
            ..slot
        }));
    };
    // The program may have changed them, but where they lie is fixed.
    let start = view.trace.get_frame_top(0);
    let arguments = view.trace.sim.task.to_job().arguments;
    let argc = arguments.iter().filter(|&&byte| byte == 0).count() as u64;
    let variables = stackmon_process::ENVIRONMENT.iter().filter(|&&byte| byte == 0).count() as u64;

    add(start..start + word, Role::Argv, "argc", Some(Shape::Integer { signed: true }));
    let mut next = start + word;
    for (role, name, count) in [(Role::Argv, "argv", argc), (Role::Environment, "envp", variables)]
    {
        let at = |index| next + index * word;
        let shown = count.min(MAX_POINTERS);
        for index in (0..shown).chain([count]) {
            if index == count {
                add(at(shown)..at(count), role, &format!("{name}[{shown}..{}]", count - 1), None);
            }
            let pointer = Some(Shape::Pointer { to_text: true });
            add(at(index)..at(index + 1), role, &format!("{name}[{index}]"), pointer);
        }
        next = at(count + 1);
    }
    let environment = end - stackmon_process::ENVIRONMENT.len() as u64;
    let argument_text = environment - arguments.len() as u64;
    add(next..argument_text, Role::Auxiliary, "auxiliary vector", None);
    add(argument_text..environment, Role::Argv, "text of argv", None);
    add(environment..end, Role::Environment, "text of envp", None);
    slots.reverse();
    slots
}
