//! QEMU's machine protocol, QMP.

use serde_json::{Value, json};
use std::cell::RefCell;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// QEMU answers in milliseconds, unless it is frozen.
const QMP_TIMEOUT: Duration = Duration::from_secs(60);

pub struct QmpClient {
    pub socket: UnixStream,
    reader: RefCell<BufReader<UnixStream>>,
    /// Why the machine shut down, once it has.
    shutdown: RefCell<Option<String>>,
}

impl QmpClient {
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_read_timeout(Some(QMP_TIMEOUT))?;
        let reader = RefCell::new(BufReader::new(socket.try_clone()?));
        Ok(Self { socket, reader, shutdown: RefCell::default() })
    }

    /// Gives `None` if QEMU refuses, and an error if it is gone.
    pub fn call(&self, command: &str, arguments: Value) -> io::Result<Option<Value>> {
        let request = json!({ "execute": command, "arguments": arguments });
        (&self.socket).write_all(format!("{request}\n").as_bytes())?;
        loop {
            let mut message = self.read_message()?;
            if message.get("return").is_some() || message.get("error").is_some() {
                // What came with the answer would never make the socket readable again.
                while !self.reader.borrow().buffer().is_empty() {
                    self.read_message()?;
                }
                return Ok(message.get_mut("return").map(Value::take));
            }
        }
    }

    /// Runs a command that has no arguments and no answer.
    pub fn send_command(&self, command: &str) -> io::Result<()> {
        self.call(command, json!({})).map(drop)
    }

    /// Runs a command of QEMU's monitor for people.
    pub fn run_monitor_command(&self, line: &str) -> io::Result<String> {
        let answer = self.call("human-monitor-command", json!({ "command-line": line }))?;
        Ok(answer.as_ref().and_then(Value::as_str).unwrap_or_default().to_owned())
    }

    /// Such as "guest-reset". Events are read on the way to an answer.
    pub fn shutdown_reason(&self) -> Option<String> {
        self.shutdown.borrow().clone()
    }

    fn read_message(&self) -> io::Result<Value> {
        let mut line = String::new();
        self.reader.borrow_mut().read_line(&mut line)?;
        let message: Value = serde_json::from_str(&line)?;
        // Our own `quit` causes a second event.
        if message["event"] == "SHUTDOWN" && self.shutdown.borrow().is_none() {
            self.shutdown.replace(message["data"]["reason"].as_str().map(str::to_owned));
        }
        Ok(message)
    }
}
