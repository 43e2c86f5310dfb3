//! The bytes arrive on a socket. Each packet is then read as every kind that a peer could send.

use tokio::runtime::{Builder, Runtime};

use crate::link::{Link, ReadError};
use crate::wire::cells::{Cells, RowFormat};
use crate::wire::codec::Outbox;
use crate::wire::error::ServerError;
use crate::wire::handshake::{Algorithm, Greeting, Login};
use crate::wire::ok::OkPacket;
use crate::wire::reply::{Part, Scanner};
use crate::wire::rows::{Column, Rows, with_origin};
use crate::wire::statement::{PrepareOk, parse_params, write_execute};

const LIMIT: usize = 3000;

thread_local! {
    static RUNTIME: Runtime = Builder::new_current_thread().enable_io().build().unwrap();
}

pub fn read(bytes: &[u8]) {
    let packets = RUNTIME.with(|runtime| runtime.block_on(receive(bytes)));
    packets.iter().for_each(|packet| alone(packet));
    as_result(&packets);
}

async fn receive(bytes: &[u8]) -> Vec<Vec<u8>> {
    let [mut peer, mut link] = Link::pair().unwrap();
    peer.out.bytes = bytes.into();
    let send = async move { peer.flush().await };
    let receive = async move {
        let Ok(first) = link.first_packet(LIMIT).await else { return Vec::new() };
        match first.len() % 4 {
            1 => link.compress(Algorithm::Zlib),
            2 => link.compress(Algorithm::Zstd { level: 3 }),
            _ => {}
        }
        let (mut packets, mut packet) = (vec![first], Vec::new());
        loop {
            match link.packet(&mut packet, LIMIT).await {
                Ok(()) => packets.push(packet.clone()),
                Err(ReadError::TooLarge) if link.skip_packet().await.is_ok() => {}
                Err(_) => return packets,
            }
            assert!(packet.len() <= LIMIT);
            link.shrink(2000);
        }
    };
    tokio::join!(send, receive).1
}

fn alone(packet: &[u8]) {
    let mut out = Outbox::default();
    Greeting::parse(packet).ok();
    Login::parse(packet).ok();
    Login::parse_change_user(packet, u32::MAX, 255).ok();
    PrepareOk::parse(packet).ok();
    with_origin(packet, |_| Some(("shop", "item")));
    ServerError::parse(packet).map(|error| error.noting("a note").write(&mut out)).ok();
    if let Ok(mut ok) = OkPacket::parse(packet) {
        ok.absorb(&ok.clone());
        ok.write(&mut out);
    }
    let mut out = Outbox::default();
    if let [count, body @ ..] = packet
        && let Ok(params) = parse_params(body, (*count).into(), &mut Vec::new(), &[])
    {
        write_execute(1, 0, &params, &mut out);
        let again = parse_params(&out.bytes[14..], params.len(), &mut Vec::new(), &[]);
        assert_eq!(again.as_ref(), Ok(&params), "parameters must reach MySQL as they came");
        params.iter().for_each(|param| _ = param.integer());
    }
}

fn as_result(packets: &[Vec<u8>]) {
    let (mut scanner, mut rows) = (Scanner::default(), Rows::default());
    for packet in packets {
        match scanner.next(packet) {
            Ok(Part::Column) => rows.columns.extend(Column::parse(packet)),
            Ok(Part::Row) => {
                rows.push_text_row(packet).ok();
                for binary in [false, true] {
                    let layout = RowFormat { columns: rows.columns.clone(), binary };
                    let mut cells = Cells::default();
                    cells.packet = packet.clone();
                    if layout.split(&mut cells).is_ok() {
                        layout.put(layout.columns.len(), |at| cells.get(at), &mut Vec::new());
                    }
                }
            }
            _ => {}
        }
    }
}
