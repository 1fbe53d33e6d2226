//! From the start of `run` to its report, on a program that does next to nothing.

use super::{MASSIF, Section, VALGRIND, massif};
use crate::measure::{Clock, succeed};
use crate::programs::{GCC, build};
use crate::table::{Goal, Pair, Row};
use crate::{Bench, in_checkout, stackmon};
use anyhow::Result;

pub const SECTION: Section = Section { name: "tiny", needs: &[GCC, VALGRIND], measure };

const TRIES: u32 = 30;

fn measure(bench: &mut Bench) -> Result<()> {
    let elf = build(bench, in_checkout("demos/add.c"), 0, &[])?;
    let ours = succeed(stackmon(&["run"]).arg(&elf), Clock::Wall, TRIES)?.cost;
    let peer = succeed(massif().arg(&elf), Clock::Wall, TRIES)?.cost;
    let (what, pairs) =
        ("`run` on a tiny ELF, start to report", vec![Pair::new("add", ours, peer)]);
    bench.tables.rows.push(Row { what, peer: MASSIF, goal: Goal::Faster(3.0), pairs });
    Ok(())
}
