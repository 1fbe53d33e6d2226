//! Makes, sorts and measures boxed trait objects.

trait Shape {
    fn area(&self) -> f64;
}

struct Disc(f64);
struct Rectangle(f64, f64);

impl Shape for Disc {
    fn area(&self) -> f64 {
        std::f64::consts::PI * self.0 * self.0
    }
}

impl Shape for Rectangle {
    fn area(&self) -> f64 {
        self.0 * self.1
    }
}

fn play(mut seed: u32) -> f64 {
    let mut random = move || {
        seed = seed.wrapping_mul(1664525).wrapping_add(1013904223);
        f64::from(seed >> 20)
    };
    let make = |_| -> Box<dyn Shape> {
        if random() < 2000.0 {
            Box::new(Disc(random()))
        } else {
            Box::new(Rectangle(random(), random()))
        }
    };
    let mut shapes: Vec<_> = (0..2000).map(make).collect();
    shapes.sort_by(|a, b| a.area().total_cmp(&b.area()));
    shapes.iter().step_by(7).map(|shape| shape.area().sqrt()).sum()
}

fn main() {
    let rounds = std::env::args().nth(1).map_or(1, |rounds| rounds.parse().unwrap());
    println!("{}", (0..rounds).map(play).sum::<f64>());
}
