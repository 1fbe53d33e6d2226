//! Temporary directories and a foreground process, none of which outlives a signal that ends us.

use anyhow::{Context, Result};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use tempfile::TempDir;

/// The handler of Ctrl-C takes this lock, and keeps it until the process has ended.
static LIVE: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// The id of the [`Foreground`] process, or 0.
static FOREGROUND: AtomicU32 = AtomicU32::new(0);

/// A directory that is removed when this is dropped, or when a signal ends the process.
pub struct TempDirectory(Option<TempDir>);

impl TempDirectory {
    /// A new, empty one, which other users cannot enter.
    pub fn new() -> Result<Self> {
        let mut live = lock_directories();
        let builder = &mut tempfile::Builder::new();
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        let made = builder.prefix("stackmon-").tempdir();
        let made =
            made.context("cannot make a temporary folder; free some space, or set TMPDIR")?;
        live.push(made.path().to_owned());
        Ok(Self(Some(made)))
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        self.0.as_ref().expect("only `drop` takes it").path()
    }
}

impl Drop for TempDirectory {
    fn drop(&mut self) {
        let mut live = lock_directories();
        live.retain(|path| path != self.path());
        self.0.take();
    }
}

/// A process that shares our terminal, and for which Ctrl-C is meant from now on.
pub struct Foreground {
    /// The process. It is told to end when this is dropped.
    pub child: Child,
}

impl Foreground {
    /// Starts it.
    pub fn start(command: &mut Command) -> std::io::Result<Self> {
        let _live = lock_directories();
        let child = command.spawn()?;
        FOREGROUND.store(child.id(), Ordering::SeqCst);
        #[cfg(unix)]
        #[expect(unsafe_code)]
        // SAFETY: ignoring a signal runs no code. It comes after the spawn, which would inherit it.
        unsafe {
            libc::signal(libc::SIGINT, libc::SIG_IGN)
        };
        Ok(Self { child })
    }
}

impl Drop for Foreground {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            #[cfg(unix)]
            end_foreground();
            #[cfg(not(unix))]
            let _ = self.child.kill();
            let _ = self.child.wait();
        }
        FOREGROUND.store(0, Ordering::SeqCst);
    }
}

/// SIGTERM, unlike `Child::kill`, lets it restore the terminal.
#[cfg(unix)]
#[expect(unsafe_code)]
fn end_foreground() {
    if let id @ 1.. = FOREGROUND.swap(0, Ordering::SeqCst) {
        // SAFETY: it takes two numbers and touches no memory.
        unsafe { libc::kill(id as libc::pid_t, libc::SIGTERM) };
    }
}

/// Makes a Ctrl-C wait for short `work` that cleans up after itself. It must not make a [`TempDirectory`].
pub fn run_uninterrupted<T>(work: impl FnOnce() -> T) -> T {
    let _live = lock_directories();
    work()
}

fn lock_directories() -> MutexGuard<'static, Vec<PathBuf>> {
    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| {
        // Without a handler only the tidying is lost.
        let _ = ctrlc::set_handler(|| {
            // Only Unix can ignore Ctrl-C and still hear the other signals.
            if cfg!(not(unix)) && FOREGROUND.load(Ordering::SeqCst) != 0 {
                return;
            }
            let live = lock_directories();
            #[cfg(unix)]
            end_foreground();
            live.iter().for_each(|path| drop(std::fs::remove_dir_all(path)));
            std::process::exit(130)
        });
    });
    LIVE.lock().unwrap_or_else(PoisonError::into_inner)
}
