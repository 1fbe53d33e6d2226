//! A frame's parameters and locals, from DWARF: their types, where they are, and their values.

mod declarations;
mod locate;
mod results;
mod spelling;
mod types;
mod value;

pub use results::{FunctionResult, ScalarResult};
pub use types::{Field, Shape, Type};
pub use value::{Values, little_endian, quoted};

use crate::Binary;
use crate::entries::{Entry, EntryId};
use declarations::Declarations;
use locate::Locator;
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

/// Where `fxsave` puts st0.
pub const X87_OFFSET: usize = 32;
/// Where it puts xmm0.
pub const XMM_OFFSET: usize = 160;

/// One frame of a stopped program. Whatever is not known is `None`.
pub trait FrameView {
    /// A general register, by its index in [`stackmon::Registers::general`].
    fn register(&self, index: usize) -> Option<u64>;
    /// The same register when the function was called.
    fn register_at_call(&self, index: usize) -> Option<u64>;
    /// The x87 and SSE registers, as `fxsave` lays them out.
    fn float_registers(&self) -> Option<[u8; 512]>;
    /// The same when the function was called.
    fn float_registers_at_call(&self) -> Option<[u8; 512]>;
    /// rsp just before the call.
    fn top(&self) -> u64;
    /// The program's memory.
    fn read(&self, addresses: Range<u64>) -> Option<Vec<u8>>;
}

/// A parameter or a local.
#[derive(Clone, Debug)]
pub struct Variable {
    /// As in the source.
    pub name: Rc<str>,
    /// The function that declares it, if that was inlined into the frame's.
    pub inlined_from: Option<Rc<str>>,
    /// Whether the caller gives its value.
    pub is_parameter: bool,
    /// False for a variable of another block, which keeps its slot all the same.
    pub in_scope: bool,
    /// Its type.
    pub of_type: Rc<Type>,
    /// Where its bytes are. The optimiser may have split it.
    pub pieces: Vec<Piece>,
}

/// Some of a variable's bytes.
#[derive(Clone, Debug)]
pub struct Piece {
    /// Which ones.
    pub offsets: Range<u64>,
    /// Where they are.
    pub home: Home,
}

/// Where bytes are kept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Home {
    /// From this address up.
    Memory(u64),
    /// In the register with this name.
    Register(&'static str, Vec<u8>),
    /// Nowhere, but the compiler says how to work them out.
    Computed(Vec<u8>),
    /// Nowhere.
    OptimisedAway,
    /// Finding them takes a register or memory that is not known.
    Unknown,
}

/// Finds variables, and remembers what it has parsed.
pub struct Variables<'a> {
    binary: &'a Binary,
    at_address: HashMap<u64, Option<Rc<Declarations<'a>>>>,
    of_function: HashMap<EntryId, Rc<Declarations<'a>>>,
    types: types::Cache,
}

impl<'a> Variables<'a> {
    /// Reads nothing yet.
    pub fn new(binary: &'a Binary) -> Self {
        let (at_address, of_function, types) = Default::default();
        Self { binary, at_address, of_function, types }
    }

    /// Those of the frame that is running the instruction at `address`, in the order of their
    /// declaration. `None` if the file does not describe that function.
    pub fn of(&mut self, address: u64, frame: &dyn FrameView) -> Option<Vec<Variable>> {
        let declarations = self.declarations(address)?;
        let address = address.wrapping_sub(self.binary.load_offset());
        let locator = Locator::new(self.binary, &declarations, address, frame);
        let variables = declarations.all.iter().filter_map(|declared| {
            let in_scope = declared.is_in_scope(address);
            if !in_scope && !declared.has_fixed_home() {
                return None;
            }
            let of_type = self.types.get(declared.type_entry.as_ref(), &locator);
            let pieces = locator.pieces(&declared.location, of_type.bytes);
            let (name, inlined_from) = (declared.name.clone(), declared.inlined_from.clone());
            let is_parameter = declared.is_parameter;
            let variable = Variable { name, inlined_from, is_parameter, in_scope, of_type, pieces };
            Some(variable).filter(|variable| in_scope || variable.address().is_some())
        });
        Some(variables.collect())
    }

    fn declarations(&mut self, address: u64) -> Option<Rc<Declarations<'a>>> {
        let parse = |function: Entry<'a>| {
            let known = self.of_function.entry(function.id());
            known.or_insert_with(|| Rc::new(Declarations::of(&function))).clone()
        };
        let known = self.at_address.entry(address);
        known.or_insert_with(|| self.binary.function_entry(address).map(parse)).clone()
    }
}

impl Variable {
    /// A variable that is all in memory.
    pub fn at(address: u64, name: &str, of_type: Rc<Type>, is_parameter: bool) -> Self {
        let pieces = vec![Piece { offsets: 0..of_type.bytes, home: Home::Memory(address) }];
        let name = name.into();
        Self { name, inlined_from: None, is_parameter, in_scope: true, of_type, pieces }
    }

    /// Its address, if it is all in one place in memory.
    pub fn address(&self) -> Option<u64> {
        match self.pieces[..] {
            [Piece { home: Home::Memory(address), ref offsets }]
                if *offsets == (0..self.of_type.bytes) =>
            {
                Some(address)
            }
            _ => None,
        }
    }

    /// Its value, written as in C.
    pub fn value(&self, values: &Values) -> String {
        let is_lost = self.pieces.iter().any(|piece| piece.home == Home::Unknown);
        let missing = if is_lost || self.address().is_some() { "<unknown>" } else { GONE };
        if self.pieces.iter().all(|piece| matches!(piece.home, Home::OptimisedAway | Home::Unknown))
        {
            return missing.to_owned();
        }
        values.format(&self.of_type, &|offsets| self.bytes(offsets, values.frame), missing)
    }

    fn bytes(&self, wanted: Range<u64>, frame: &dyn FrameView) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        for Piece { offsets, home } in &self.pieces {
            let start = wanted.start.max(offsets.start) - offsets.start;
            let end = wanted.end.min(offsets.end).saturating_sub(offsets.start);
            match home {
                _ if start >= end => {}
                Home::Memory(at) => {
                    bytes.extend(frame.read(at.checked_add(start)?..at.checked_add(end)?)?);
                }
                Home::Register(_, held) | Home::Computed(held) => {
                    bytes.extend(held.get(start as usize..end as usize)?);
                }
                Home::OptimisedAway | Home::Unknown => return None,
            }
        }
        Some(bytes).filter(|bytes| bytes.len() as u64 == wanted.end - wanted.start)
    }
}

const GONE: &str = "<optimised away>";
