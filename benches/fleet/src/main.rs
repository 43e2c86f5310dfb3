//! Thousands of scripted MySQL servers in one process, on loopback.
//!
//! `fleet COUNT` prints their ports on one line. It then answers each line of its input with one, and
//! ends with its input.
//!
//! | Line     | Does                                                                 |
//! |----------|----------------------------------------------------------------------|
//! | `probes` | Prints how often each server has been asked for its position         |
//! | `kill N` | Closes the port and the connections of the server of that number     |

mod packets;
mod script;
mod session;

use std::io;
use std::sync::{Arc, Mutex};

use opensrv_mysql::AsyncMysqlIntermediary;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncBufReadExt, BufReader, BufWriter};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::packets::OnePacketPerRead;
use crate::script::{Fleet, Server};
use crate::session::Session;

/// Its connections end with it.
async fn serve(listener: TcpListener, fleet: Arc<Mutex<Fleet>>, number: usize) -> io::Result<()> {
    let mut sessions = JoinSet::new();
    loop {
        let (socket, _) = listener.accept().await?;
        socket.set_nodelay(true)?;
        let (reader, writer) = socket.into_split();
        let session = Session { fleet: fleet.clone(), number };
        let (reader, writer) = (OnePacketPerRead::new(reader), BufWriter::new(writer));
        sessions.spawn(AsyncMysqlIntermediary::run_on(session, reader, writer));
        while sessions.try_join_next().is_some() {}
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let count: usize = std::env::args().nth(1).ok_or("usage: fleet COUNT")?.parse()?;
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    let (fleet, mut tasks) = (Arc::new(Mutex::new(Fleet::default())), Vec::new());
    for number in 0..count {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        fleet.lock().unwrap().add(listener.local_addr()?.port());
        tasks.push(tokio::spawn(serve(listener, fleet.clone(), number)));
    }
    let print = |figure: fn(&Server) -> u64| {
        let all =
            Vec::from_iter(fleet.lock().unwrap().servers.iter().map(|own| figure(own).to_string()));
        println!("{}", all.join(" "));
    };
    print(|server| server.port.into());
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    while let Some(line) = lines.next_line().await? {
        match line.split_once(' ') {
            None if line == "probes" => print(|server| server.probes),
            Some(("kill", number)) => {
                let number: usize = number.parse()?;
                tasks.get(number).ok_or("there is no such server")?.abort();
                fleet.lock().unwrap().servers[number].is_dead = true;
                println!();
            }
            _ => return Err(format!("`{line}` is no command").into()),
        }
    }
    Ok(())
}
