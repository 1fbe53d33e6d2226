//! Names for the slots of hand-written assembly, from comments between a function's label and its
//! first instruction:
//!
//! ```text
//! store:
//!         # slot ebp+8   int width
//!         # slot ebp-12  char buffer[8]
//! ```

use stackmon::Width;
use stackmon_binary::variables::{Shape, Type, Variable};
use std::rc::Rc;

pub struct NamedSlot {
    /// From rsp just before the call.
    offset: i64,
    name: String,
    of_type: Rc<Type>,
}

/// The slots of the function whose first instruction is on `first_line` of `source`.
pub fn parse(source: &str, first_line: u32, width: Width) -> Vec<NamedSlot> {
    let above: Vec<_> = source.lines().take(first_line as usize).collect();
    let is_label =
        |line: &&str| line.split(['#', '/']).next().is_some_and(|code| code.contains(':'));
    let own = &above[above.iter().rposition(is_label).unwrap_or(0)..];
    own.iter().filter_map(|line| NamedSlot::parse(line.split_once("# slot ")?.1, width)).collect()
}

impl NamedSlot {
    pub fn to_variable(&self, top: u64) -> Variable {
        let address = top.wrapping_add_signed(self.offset);
        Variable::at(address, &self.name, self.of_type.clone(), self.offset >= 0)
    }

    fn parse(text: &str, width: Width) -> Option<Self> {
        let (place, declaration) = text.trim().split_once(char::is_whitespace)?;
        let (register, offset) = place.split_at_checked(3)?;
        // The frame pointer is as the usual prologue sets it, and the stack pointer as at entry.
        let words_below_top = match register.to_ascii_lowercase().as_str() {
            "ebp" | "rbp" => 2,
            "esp" | "rsp" => 1,
            _ => return None,
        };
        let offset = i64::from(offset.parse::<i32>().ok()?)
            - words_below_top * width.get_byte_count() as i64;
        let (declaration, length) = match declaration.split_once('[') {
            Some((rest, length)) => (rest, Some(length.strip_suffix(']')?.parse::<u32>().ok()?)),
            None => (declaration, None),
        };
        let (type_name, name) = declaration.split_at(declaration.rfind([' ', '*'])? + 1);
        let mut of_type = Rc::new(parse_scalar_type(type_name.trim(), width)?);
        if let Some(length) = length {
            of_type = Rc::new(Type::array(
                format!("{} [{length}]", of_type.name),
                of_type,
                length.into(),
            ));
        }
        Some(Self { offset, name: name.to_owned(), of_type })
    }
}

fn parse_scalar_type(name: &str, width: Width) -> Option<Type> {
    let signed = !name.starts_with("unsigned");
    let (bytes, shape) = match name.trim_start_matches("unsigned").trim_start() {
        "char" => (1, Shape::Character { signed }),
        "short" => (2, Shape::Integer { signed }),
        "int" | "" => (4, Shape::Integer { signed }),
        "long" => (width.get_byte_count(), Shape::Integer { signed }),
        "long long" => (8, Shape::Integer { signed }),
        "float" => (4, Shape::Float),
        "double" => (8, Shape::Float),
        pointer => {
            let to_text = pointer.strip_suffix('*')?.trim_end().ends_with("char");
            (width.get_byte_count(), Shape::Pointer { to_text })
        }
    };
    Some(Type { name: name.to_owned(), bytes, shape })
}
