//! A panic that unwinds through destructors and is caught.

use std::collections::HashMap;

unsafe extern "C" {
    fn backtrace(addresses: *mut usize, capacity: i32) -> i32;
}

/// Prints the return addresses that the C library's unwinder finds above its caller.
#[unsafe(no_mangle)]
#[inline(never)]
fn checkpoint() {
    let mut addresses = [0; 64];
    // SAFETY: `addresses` has the 64 elements that `backtrace` may write.
    let count = unsafe { backtrace(addresses.as_mut_ptr(), 64) } as usize;
    let callers = addresses[1..count].iter().map(|address| format!(" {address:x}"));
    println!("at{}", callers.collect::<String>());
}

struct Guard;

impl Drop for Guard {
    fn drop(&mut self) {
        checkpoint();
    }
}

fn recurse_until_panic(depth: u32, table: &HashMap<u32, f64>) -> f64 {
    let _guard = Guard;
    table[&depth] + recurse_until_panic(depth + 1, table)
}

fn main() {
    let table: HashMap<u32, f64> = (0..4).map(|key| (key, f64::from(key).sqrt())).collect();
    let failed = std::panic::catch_unwind(|| recurse_until_panic(0, &table)).is_err();
    checkpoint();
    println!("{failed} {}", table[&3]);
}
