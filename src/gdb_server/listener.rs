//! Where gdb connects. Whoever does can read the program and its input.

use anyhow::{Context, Result, bail};
use socket2::{SockAddr, Socket, Type};
use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::Child;
use std::thread;
use std::time::Duration;

pub struct GdbListener {
    listener: Socket,
    /// What follows gdb's `target extended-remote`.
    pub address: String,
}

impl GdbListener {
    /// Open to every user of this machine.
    pub fn on_loopback(port: u16) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
            .with_context(|| format!("cannot listen on port {port}; give --listen another"))?;
        Ok(Self { address: listener.local_addr()?.to_string(), listener: listener.into() })
    }

    /// Open to those who may enter `directory`.
    pub fn in_directory(directory: &Path) -> Result<Self> {
        let path = directory.join("gdb");
        let address =
            SockAddr::unix(&path).context("TMPDIR is too long for a socket; set it to /tmp")?;
        let listener = Socket::new(address.domain(), Type::STREAM, None)?;
        listener.bind(&address)?;
        listener.listen(1)?;
        Ok(Self { listener, address: path.display().to_string() })
    }

    /// Waits for anyone.
    pub fn accept(self) -> Result<Socket> {
        Ok(self.listener.accept()?.0)
    }

    /// Waits for as long as `gdb` is running.
    pub fn accept_from(self, gdb: &mut Child) -> Result<Socket> {
        self.listener.set_nonblocking(true)?;
        loop {
            match self.listener.accept() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                accepted => return Ok(accepted?.0),
            }
            if let Some(status) = gdb.try_wait()? {
                bail!("gdb ended before it connected ({status}); name a working one with --gdb");
            }
            thread::sleep(Duration::from_millis(5));
        }
    }
}
