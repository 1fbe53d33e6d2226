//! The results, as Markdown.

use crate::measure::Cost;
use std::fmt::{self, Display};

/// One job, done by us and by the peer.
#[derive(Clone)]
pub struct Pair {
    pub name: String,
    pub ours: Cost,
    pub peer: Cost,
    pub is_held_out: bool,
}

/// One line of the main table.
pub struct Row {
    pub what: &'static str,
    pub peer: &'static str,
    pub goal: Goal,
    pub pairs: Vec<Pair>,
}

#[derive(Clone, Copy)]
pub enum Goal {
    /// The geometric mean is this many times faster.
    Faster(f64),
    /// So it is, and no pair is slower.
    AlwaysFaster(f64),
    /// None: the peer is the best that could be, and the row says how much longer we take.
    Ideal,
}

/// A further table, whose columns are its own.
pub struct Detail {
    pub title: &'static str,
    pub columns: &'static [&'static str],
    pub lines: Vec<Vec<String>>,
}

#[derive(Default)]
pub struct Tables {
    pub rows: Vec<Row>,
    pub details: Vec<Detail>,
}

impl Pair {
    pub fn new(name: impl Into<String>, ours: Cost, peer: Cost) -> Self {
        Self { name: name.into(), ours, peer, is_held_out: false }
    }

    fn speedup(&self) -> f64 {
        self.peer.seconds / self.ours.seconds
    }
}

impl Row {
    fn cells(&self) -> Vec<String> {
        let mean = |pairs: &[&Pair], of: fn(&Pair) -> f64| {
            (pairs.iter().map(|pair| of(pair).ln()).sum::<f64>() / pairs.len() as f64).exp()
        };
        let ratio = |speedup: f64| match self.goal {
            Goal::Ideal => format!("{} its time", times(1.0 / speedup)),
            _ => times(speedup),
        };
        let all: Vec<_> = self.pairs.iter().collect();
        let held_out: Vec<_> = self.pairs.iter().filter(|pair| pair.is_held_out).collect();
        let worst = all.iter().min_by(|a, b| a.speedup().total_cmp(&b.speedup()));
        let (speedup, worst) = (mean(&all, Pair::speedup), worst.expect("the row has pairs"));
        let verdict = |is_met| if is_met { "" } else { " (**missed**)" };
        let goal = match self.goal {
            Goal::Faster(least) => format!("{least}×{}", verdict(speedup >= least)),
            Goal::AlwaysFaster(least) => {
                let is_met = speedup >= least && worst.speedup() >= 1.0;
                format!("{least}×, none under 1×{}", verdict(is_met))
            }
            Goal::Ideal => String::new(),
        };
        let [ours, peer] = [|pair: &Pair| pair.ours, |pair: &Pair| pair.peer]
            .map(|side| bytes(self.pairs.iter().filter_map(|pair| side(pair).bytes).max()));
        let [our_time, peer_time] =
            [mean(&all, |pair| pair.ours.seconds), mean(&all, |pair| pair.peer.seconds)].map(time);
        vec![
            self.what.into(),
            self.peer.into(),
            goal,
            format!("**{}**", ratio(speedup)),
            if held_out.is_empty() { "".into() } else { ratio(mean(&held_out, Pair::speedup)) },
            match all.len() {
                1 => String::new(),
                _ => format!("{} ({})", ratio(worst.speedup()), worst.name),
            },
            format!("{our_time} / {peer_time}"),
            format!("{ours} / {peer}"),
        ]
    }
}

impl Display for Tables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.rows.iter().filter(|row| !row.pairs.is_empty());
        let main = Detail {
            title: "Against other tools",
            columns: &[
                "What",
                "Peer",
                "Goal",
                "Times faster",
                "Held out",
                "Worst",
                "Time, ours / peer's",
                "Peak memory, ours / peer's",
            ],
            lines: rows.map(Row::cells).collect(),
        };
        let tables = [&main].into_iter().chain(&self.details);
        for Detail { title, columns, lines } in tables.filter(|table| !table.lines.is_empty()) {
            let rule = "---|".repeat(columns.len());
            writeln!(f, "\n### {title}\n\n| {} |\n|{rule}", columns.join(" | "))?;
            lines.iter().try_for_each(|line| writeln!(f, "| {} |", line.join(" | ")))?;
        }
        Ok(())
    }
}

pub fn times(ratio: f64) -> String {
    format!("{}×", rounded(ratio))
}

pub fn time(seconds: f64) -> String {
    let units = [(1.0, "s"), (1e-3, "ms"), (1e-6, "µs")];
    let (unit, name) = units.into_iter().find(|&(unit, _)| seconds >= unit).unwrap_or((1e-9, "ns"));
    format!("{} {name}", rounded(seconds / unit))
}

pub fn bytes(bytes: Option<u64>) -> String {
    bytes.map_or("–".into(), |bytes| format!("{:.0} MiB", bytes as f64 / f64::from(1 << 20)))
}

fn rounded(value: f64) -> String {
    format!("{value:.*}", usize::from(value < 10.0) + usize::from(value < 2.0))
}
