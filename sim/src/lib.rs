//! An x86 emulator that tracks every frame. It runs a static Linux program, 64- or 32-bit, and
//! maintains a shadow call stack and the exact peak of the stack.
//!
//! It depends on `process` for loading and system calls, and on the monitor for CPU value types. It
//! never prints, and runs on any 64-bit host. On x86-64 Linux, a JIT translates hot code. Start at
//! [`Machine`].

#![deny(missing_docs)]

mod access;
mod blocks;
mod call_path;
mod calls;
mod cpu;
mod decode;
mod dispatch;
mod flags;
mod float;
mod fpu;
mod guest;
mod instructions;
#[cfg_attr(not(all(target_arch = "x86_64", target_os = "linux")), path = "jit/unsupported.rs")]
mod jit;
mod machine;
mod memory;
mod op;
mod rsp_jump;
mod stack;
mod stop;
mod tier;
mod watch;

pub use call_path::{CallPath, Calls};
pub use calls::{Call, DamagedReturn, Peak};
pub use guest::InexactInstruction;
pub use machine::Machine;
pub use memory::GuestMemory;
pub use stop::{Error, Stop};
pub use tier::Tier;
pub use watch::{Watch, WatchHit};
