//! The conversation with gdb.

use super::session::{Session, stopped_by};
use anyhow::{Result, anyhow};
use gdbstub::common::Signal;
use gdbstub::conn::Connection;
use gdbstub::stub::state_machine::GdbStubStateMachine as State;
use gdbstub::stub::{GdbStub, GdbStubError};
use socket2::Socket;
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Write};

/// The crate's own connection makes a system call for each byte.
struct BufferedConnection {
    input: BufReader<Socket>,
    output: BufWriter<Socket>,
}

type Failure = GdbStubError<anyhow::Error, io::Error>;

/// Answers gdb until it hangs up. The end of the program is not the end, since `run` starts it again.
pub fn serve(session: &mut Session, stream: Socket) -> Result<()> {
    stream.set_nonblocking(false)?;
    if stream.local_addr()?.is_ipv4() {
        stream.set_tcp_nodelay(true)?;
    }
    let connection = BufferedConnection {
        input: BufReader::new(stream.try_clone()?),
        output: BufWriter::new(stream),
    };
    match serve_connection(session, connection) {
        Err(failure) if !failure.is_connection_error() => {
            let unexpected = anyhow!("cannot go on with gdb: {failure}");
            Err(failure.into_target_error().unwrap_or(unexpected))
        }
        _ => Ok(()),
    }
}

fn serve_connection(session: &mut Session, connection: BufferedConnection) -> Result<(), Failure> {
    let mut state = GdbStub::new(connection).run_state_machine(session)?;
    loop {
        state = match state {
            State::Idle(mut gdb) => match gdb.borrow_conn().read() {
                Ok(byte) => gdb.incoming_data(session, byte)?,
                Err(_) => return Ok(()),
            },
            State::Running(mut gdb) => match session.advance() {
                Some(reason) => gdb.report_stop(session, reason)?,
                None => match gdb.borrow_conn().read_if_ready() {
                    Ok(byte) => gdb.incoming_data(session, byte)?,
                    Err(error) if error.kind() == ErrorKind::WouldBlock => gdb.into(),
                    Err(_) => return Ok(()),
                },
            },
            State::CtrlCInterrupt(gdb) => {
                let reason = stopped_by(Signal::SIGINT);
                gdb.interrupt_handled(session, Some(reason))?
            }
            State::Disconnected(gdb) => gdb.return_to_idle(),
        };
    }
}

impl BufferedConnection {
    fn read(&mut self) -> io::Result<u8> {
        let mut byte = [0];
        self.output.flush()?;
        self.input.read_exact(&mut byte).map(|()| byte[0])
    }

    fn read_if_ready(&mut self) -> io::Result<u8> {
        self.output.flush()?;
        self.input.get_ref().set_nonblocking(true)?;
        let byte = self.read();
        self.input.get_ref().set_nonblocking(false)?;
        byte
    }
}

impl Connection for BufferedConnection {
    type Error = io::Error;

    fn write(&mut self, byte: u8) -> io::Result<()> {
        self.output.write_all(&[byte])
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}
