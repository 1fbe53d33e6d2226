//! The monitor's plain rbp walk, per frame. Every walker reads the same array through the same function.

use super::Section;
use crate::Bench;
use crate::measure::Cost;
use crate::table::{Goal, Pair, Row};
use anyhow::{Result, ensure};
use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use stackmon::{Chain, Width};
use std::hint::black_box;
use std::time::Instant;

pub const SECTION: Section = Section { name: "walk", needs: &[], measure };

const LOW: u64 = 0x7000_0000;
const CODE: u64 = 0x40_0000;
const FRAMES_A_TRY: u64 = 1 << 20;
const TRIES: u32 = 40;

/// Frames of 16 to 64 bytes, which return to 16 places.
struct Stack {
    words: Vec<u64>,
    frames: u64,
    sum_of_return_addresses: u64,
}

impl Stack {
    fn new(frames: u64) -> Self {
        let (mut words, mut sum_of_return_addresses) = (Vec::new(), 0);
        for index in 0..frames {
            let site = index.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 60;
            let (return_address, next) = (CODE + site * 40, words.len() as u64 + 2 + site % 4 * 2);
            words.extend([LOW + next * 8, return_address]);
            words.resize(next as usize, 0);
            sum_of_return_addresses += return_address;
        }
        // Start-up code leaves this link, which is where framehop stops.
        words.extend([0, 0]);
        Self { words, frames, sum_of_return_addresses }
    }

    #[inline]
    fn read(&self, address: u64) -> Option<u64> {
        self.words.get(address.wrapping_sub(LOW) as usize / 8).copied()
    }

    /// The quickest try of `walk`, which must add up every return address.
    fn time(&self, mut walk: impl FnMut(&Self) -> u64) -> Result<Cost> {
        let (walks, mut seconds) = (FRAMES_A_TRY / self.frames, f64::INFINITY);
        for _ in 0..TRIES {
            let start = Instant::now();
            for _ in 0..walks {
                ensure!(walk(black_box(self)) == self.sum_of_return_addresses, "a walk is wrong");
            }
            seconds = seconds.min(start.elapsed().as_secs_f64() / (walks * self.frames) as f64);
        }
        Ok(Cost { seconds, bytes: None })
    }
}

fn measure(bench: &mut Bench) -> Result<()> {
    let (unwinder, mut cache) = (UnwinderX86_64::<Vec<u8>>::new(), CacheX86_64::new());
    let (mut against_framehop, mut against_chase) = (Vec::new(), Vec::new());
    for frames in [32, 512, 8192] {
        let stack = Stack::new(frames);
        let ours = stack.time(|stack| {
            let extent = LOW..LOW + stack.words.len() as u64 * 8;
            let chain = Chain::new(Width::Bits64, LOW, extent, |address| stack.read(address));
            chain.map(|link| link.return_address).sum()
        })?;
        let framehop = stack.time(|stack| {
            let mut read = |address| stack.read(address).ok_or(());
            let registers = UnwindRegsX86_64::new(0, LOW, LOW);
            let (mut frames, mut sum) =
                (unwinder.iter_frames(0, registers, &mut cache, &mut read), 0);
            while let Ok(Some(frame)) = frames.next() {
                sum += frame.address();
            }
            sum
        })?;
        let chase = stack.time(|stack| {
            let (mut rbp, mut sum) = (LOW, 0);
            while let (Some(next), Some(return_address)) = (stack.read(rbp), stack.read(rbp + 8)) {
                (rbp, sum) = (next, sum + return_address);
            }
            sum
        })?;
        against_framehop.push(Pair::new(format!("{frames} frames"), ours, framehop));
        against_chase.push(Pair::new(format!("{frames} frames"), ours, chase));
    }
    let what = "The monitor's plain rbp walk, per frame";
    bench.tables.rows.extend([
        Row { what, peer: "framehop", goal: Goal::Faster(2.0), pairs: against_framehop },
        Row { what, peer: "A bare pointer chase", goal: Goal::Ideal, pairs: against_chase },
    ]);
    Ok(())
}
