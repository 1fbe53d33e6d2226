//! What one more program adds to a `check`, against a `check` of its own.

use super::{QEMU, Section};
use crate::measure::{Clock, Cost, succeed};
use crate::programs::{GCC, build};
use crate::table::{Goal, Pair, Row};
use crate::{Bench, in_checkout, stackmon};
use anyhow::Result;

pub const SECTION: Section = Section { name: "check", needs: &[GCC, QEMU], measure };

const FURTHER: usize = 200;

fn measure(bench: &mut Bench) -> Result<()> {
    let elves = ["demos/add.c", "demos/many-args.c", "demos/nested.c", "demos/inline.c"]
        .map(|source| build(bench, in_checkout(source), 0, &[]));
    let elves: Vec<_> = elves.into_iter().collect::<Result<_>>()?;
    let check = |count| {
        succeed(stackmon(&["check"]).args(elves.iter().cycle().take(count)), Clock::Wall, 3)
    };
    let (alone, many) = (check(1)?.cost, check(1 + FURTHER)?.cost);
    let each = Cost { seconds: (many.seconds - alone.seconds) / FURTHER as f64, ..many };
    bench.tables.rows.push(Row {
        what: "Each further small ELF in one `check`",
        peer: "A boot of its own",
        goal: Goal::Faster(10.0),
        pairs: vec![Pair::new("demos", each, alone)],
    });
    Ok(())
}
