//! Sizes and durations, as people type and read them.

use super::text::Count;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

/// A number of bytes. It prints exactly: `64 KiB`, but `65,544 B`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

const UNITS: [(&str, u32); 3] = [("GiB", 30), ("MiB", 20), ("KiB", 10)];

impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_ascii_lowercase();
        let bytes = if let Some(digits) = text.strip_prefix("0x") {
            u64::from_str_radix(digits, 16).ok()
        } else {
            let digits = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
            let shift = match &text[digits.len()..] {
                "" | "b" => Some(0),
                "k" | "kb" | "kib" => Some(10),
                "m" | "mb" | "mib" => Some(20),
                "g" | "gb" | "gib" => Some(30),
                _ => None,
            };
            let number = digits.trim_end().parse::<u64>().ok();
            number.zip(shift).and_then(|(number, shift)| number.checked_mul(1 << shift))
        };
        bytes
            .map(Self)
            .ok_or("it is not a size; write a whole number, such as 4096, 64K, 8MiB or 0x4000")
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fits = |&(_, shift): &(_, u32)| self.0 > 0 && self.0.trailing_zeros() >= shift;
        let (unit, shift) = UNITS.into_iter().find(fits).unwrap_or(("B", 0));
        f.pad(&format!("{} {unit}", Count(self.0 >> shift)))
    }
}

/// Reads the value of `--timeout`.
pub fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    const A_YEAR: f64 = 365.0 * 86_400.0;
    let seconds = text.trim().parse().ok().filter(|&seconds| 0.0 < seconds && seconds <= A_YEAR);
    seconds
        .map(Duration::from_secs_f64)
        .ok_or("give a positive number of seconds, such as 60 or 0.5")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_spelling_is_read() {
        for text in ["65536", "64K", "64k", "64KiB", "64 kb", " 0x10000", "0X10000", "65536B"] {
            assert_eq!(text.parse(), Ok(Size(65536)), "{text}");
        }
        assert_eq!("8m".parse(), Ok(Size(8 << 20)));
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["", "K", "-1", "1.5M", "64Q", "0x", "99999999999999G", "６４K", "1e3"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_print_exactly() {
        let printed = [0, 48, 65536, 65544, 8 << 20].map(|bytes| Size(bytes).to_string());
        assert_eq!(printed, ["0 B", "48 B", "64 KiB", "65,544 B", "8 MiB"]);
    }
}
