//! A relay on loopback between the gate and MySQL, which spoils one chosen exchange of the gate's
//! pooled connections. It stands in for what MySQL cannot be made to do at an exact moment.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{SyncSender, sync_channel};

use parking_lot::Mutex;

const QUERY: u8 = 0x03;
const PREPARE: u8 = 0x16;
const EXECUTE: u8 = 0x17;
const CLOSE_STATEMENT: u8 = 0x19;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// The connection breaks, and MySQL never has the request.
    CutBefore,
    /// MySQL runs the request, and the connection breaks instead of its reply.
    CutAfter,
    /// MySQL rolls the transaction back for a deadlock, or else fails the request.
    Deadlock,
    /// MySQL refuses the request as a server that has been made read-only does.
    Fenced,
}

pub const FAULTS: [Fault; 4] = [Fault::CutBefore, Fault::CutAfter, Fault::Deadlock, Fault::Fenced];

#[derive(Default)]
struct Plan {
    /// The fault, and how many exchanges pass before it.
    armed: Option<(Fault, usize)>,
    /// The request that it has struck.
    struck: Option<String>,
}

#[derive(Clone, Default)]
pub struct Injector(Arc<Mutex<Plan>>);

fn read_packet(from: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut packet = vec![0; 4];
    from.read_exact(&mut packet)?;
    packet.resize(4 + u32::from_le_bytes([packet[0], packet[1], packet[2], 0]) as usize, 0);
    from.read_exact(&mut packet[4..])?;
    Ok(packet)
}

fn packet(sequence: u8, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32 | u32::from(sequence) << 24).to_le_bytes(), payload].concat()
}

fn error(code: u16, state: &str) -> Vec<u8> {
    packet(1, &[&[0xff][..], &code.to_le_bytes(), b"#", state.as_bytes(), b"injected"].concat())
}

/// Passes MySQL's packets on. While `swallows` is set, it drops one and says so instead.
fn pass_replies(
    mut server: TcpStream,
    mut gate: TcpStream,
    swallows: &AtomicBool,
    swallowed: &SyncSender<()>,
) -> io::Result<()> {
    loop {
        let reply = read_packet(&mut server)?;
        if !swallows.load(Ordering::SeqCst) {
            gate.write_all(&reply)?;
        } else if swallowed.send(()).is_err() {
            return Ok(());
        }
    }
}

impl Injector {
    pub fn arm(&self, fault: Fault, after_exchanges: usize) {
        *self.0.lock() = Plan { armed: Some((fault, after_exchanges)), struck: None };
    }

    /// Returns the request that the fault has struck, if it came to that.
    pub fn disarm(&self) -> Option<String> {
        std::mem::take(&mut *self.0.lock()).struck
    }

    fn fault_for(&self, request: &[u8]) -> Option<Fault> {
        let mut plan = self.0.lock();
        let (fault, left) = plan.armed.take()?;
        if left > 0 {
            plan.armed = Some((fault, left - 1));
            return None;
        }
        plan.struck = Some(format!("{:.90}", request.escape_ascii().to_string()));
        Some(fault)
    }

    /// Returns the relay's port.
    pub fn relay_to(&self, port: u16) -> u16 {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let own_port = listener.local_addr().unwrap().port();
        let injector = self.clone();
        std::thread::spawn(move || {
            for gate in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(("127.0.0.1", port)) else { continue };
                let injector = injector.clone();
                std::thread::spawn(move || {
                    drop(
                        injector
                            .pass_requests(gate.try_clone().unwrap(), server.try_clone().unwrap()),
                    );
                    for socket in [gate, server] {
                        socket.shutdown(Shutdown::Both).ok();
                    }
                });
            }
        });
        own_port
    }

    fn pass_requests(&self, mut gate: TcpStream, mut server: TcpStream) -> io::Result<()> {
        gate.set_nodelay(true).and(server.set_nodelay(true))?;
        let swallows = Arc::new(AtomicBool::new(false));
        let (swallowed, was_swallowed) = sync_channel(0);
        let ends = (server.try_clone()?, gate.try_clone()?, swallows.clone());
        std::thread::spawn(move || {
            drop(pass_replies(ends.0, ends.1.try_clone().unwrap(), &ends.2, &swallowed));
            ends.1.shutdown(Shutdown::Both).ok();
        });
        let login = read_packet(&mut gate)?;
        let is_pooled = login[36..].starts_with(b"sg_");
        server.write_all(&login)?;
        loop {
            let request = read_packet(&mut gate)?;
            let has_reply = request[3] == 0 && request.get(4) != Some(&CLOSE_STATEMENT);
            let fault = if is_pooled && has_reply { self.fault_for(&request[4..]) } else { None };
            let mut run_unheard = |request: &[u8]| {
                swallows.store(true, Ordering::SeqCst);
                server.write_all(request)?;
                was_swallowed.recv().map_err(io::Error::other)
            };
            match fault {
                None => server.write_all(&request)?,
                Some(Fault::CutBefore) => return Ok(()),
                Some(Fault::CutAfter) => return run_unheard(&request),
                Some(Fault::Deadlock) if opens_table(&request[4..]) => {
                    run_unheard(&packet(0, b"\x03ROLLBACK"))?;
                    swallows.store(false, Ordering::SeqCst);
                    gate.write_all(&error(1213, "40001"))?;
                }
                Some(Fault::Deadlock) => gate.write_all(&error(1041, "HY000"))?,
                Some(Fault::Fenced) => gate.write_all(&error(1290, "HY000"))?,
            }
        }
    }
}

/// Whether the request could wait for a lock on one of the scripts' tables.
fn opens_table(request: &[u8]) -> bool {
    let sql = String::from_utf8_lossy(request).to_lowercase();
    let names_table = sql.contains("entry") || sql.contains("seed");
    matches!(request[0], QUERY | PREPARE if names_table) || request[0] == EXECUTE
}
