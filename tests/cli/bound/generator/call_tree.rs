//! The language-independent shape of a generated program: a tree of functions.
//!
//! Function `fN` takes a string. Its first letter selects a child (`a` is the first), which gets the
//! rest of the string. `main` calls `f0` once for each argument, so argv can drive every path.

use fastrand::Rng;

/// A way to call one of several children.
pub trait Construct: Copy + 'static {
    /// Whether it takes the address of the children, or may be a tail call through a pointer.
    fn uses_pointers(self) -> bool;
}

pub struct Function<C> {
    pub index: usize,
    /// `None` for a leaf.
    pub construct: Option<C>,
    pub children: Vec<usize>,
    /// The size of its local array, or 0 if it has none.
    pub local_bytes: u32,
}

/// Callees come before their callers.
pub struct CallTree<C> {
    pub functions: Vec<Function<C>>,
    /// One argument for each path from `f0` to a leaf.
    pub paths: Vec<String>,
}

/// Where a function is in the tree.
struct Position {
    path: String,
    allows_pointers: bool,
}

struct TreeBuilder<'a, C> {
    random: &'a mut Rng,
    constructs: &'a [C],
    /// Pointer calls below pointer calls look recursive, so such a program only tests the edges.
    nests_pointers: bool,
    function_count: usize,
    tree: CallTree<C>,
}

const MAX_DEPTH: usize = 3;
const MAX_FUNCTIONS: usize = 18;

impl<C: Construct> CallTree<C> {
    pub fn generate(random: &mut Rng, constructs: &[C]) -> Self {
        let nests_pointers = random.u8(..8) == 0;
        let tree = Self { functions: Vec::new(), paths: Vec::new() };
        let mut builder =
            TreeBuilder { random, constructs, nests_pointers, function_count: 0, tree };
        builder.add_function(Position { path: String::new(), allows_pointers: true });
        builder.tree
    }
}

impl<C: Construct> TreeBuilder<'_, C> {
    fn add_function(&mut self, Position { path, allows_pointers }: Position) -> usize {
        let index = self.function_count;
        self.function_count += 1;
        let is_leaf = path.len() == MAX_DEPTH
            || index >= MAX_FUNCTIONS
            || !path.is_empty() && self.random.u8(..5) < 2;
        let mut function =
            Function { index, construct: None, children: Vec::new(), local_bytes: 0 };
        if is_leaf {
            function.local_bytes = 1 << self.random.u32(4..16);
            function.local_bytes += self.random.u32(..function.local_bytes / 2);
            self.tree.paths.push(path);
        } else {
            let allowed =
                self.constructs.iter().filter(|it| allows_pointers || !it.uses_pointers());
            let construct = *self.random.choice(Vec::from_iter(allowed)).unwrap();
            function.construct = Some(construct);
            function.local_bytes = if self.random.bool() { 0 } else { self.random.u32(1..600) };
            for letter in ('a'..).take(self.random.usize(2..=5)) {
                function.children.push(self.add_function(Position {
                    path: format!("{path}{letter}"),
                    allows_pointers: self.nests_pointers
                        || allows_pointers && !construct.uses_pointers(),
                }));
            }
        }
        self.tree.functions.push(function);
        index
    }
}

impl<C> Function<C> {
    /// Joins what `format` makes of each child's position among its siblings and its index.
    pub fn join_children(&self, mut format: impl FnMut(usize, usize) -> String) -> String {
        self.children.iter().enumerate().map(|(position, &child)| format(position, child)).collect()
    }
}
