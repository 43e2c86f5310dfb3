//! A bare MySQL client that shares no code with the gate. It can send what drivers never would,
//! and it shows replies in a form that can be compared with a plain server's.

use std::io::{BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use mysql_common::scramble::{scramble_native, scramble_sha256};

pub const FOUND_ROWS: u32 = 2;
pub const MULTI_STATEMENTS: u32 = 1 << 16;
pub const SESSION_TRACK: u32 = 1 << 23;
pub const DEPRECATE_EOF: u32 = 1 << 24;
const ALWAYS: u32 = 1 | 8 | 1 << 7 | 1 << 9 | 1 << 13 | 1 << 15 | 1 << 17 | 1 << 18 | 1 << 19;
const FRAME: usize = 0xff_ffff;
const PATIENCE: Option<Duration> = Some(Duration::from_secs(120));

pub trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

#[derive(Debug, Clone, Copy)]
pub struct Login<'a> {
    pub user: &'a str,
    pub password: &'a str,
    pub database: &'a str,
    pub flags: u32,
    pub collation: u8,
    pub plugin: &'a str,
}

pub const APP: Login<'static> = Login {
    user: "app",
    password: "app",
    database: "commerce",
    flags: DEPRECATE_EOF,
    collation: 255,
    plugin: "caching_sha2_password",
};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Reply {
    /// Names and type codes.
    pub columns: Vec<(String, u8)>,
    pub rows: Vec<Vec<u8>>,
    pub affected: u64,
    pub insert_id: u64,
    pub warnings: u16,
    /// The bits for transactions, further results, cursors, escapes and OUT parameters.
    pub status: u16,
    pub error: Option<u16>,
    /// The error's text, or the OK's.
    pub message: String,
    pub sqlstate: String,
    /// What session tracking has reported, as `name=value`, `schema:name` and `changed`, sorted.
    pub changes: Vec<String>,
}

fn integer(bytes: &mut &[u8]) -> u64 {
    let width = match bytes.split_off_first().unwrap() {
        0xfc => 2,
        0xfd => 3,
        0xfe => 8,
        small => return (*small).into(),
    };
    bytes.split_off(..width).unwrap().iter().rev().fold(0, |sum, byte| sum << 8 | u64::from(*byte))
}

fn string<'a>(bytes: &mut &'a [u8]) -> &'a [u8] {
    let length = integer(bytes) as usize;
    bytes.split_off(..length).unwrap()
}

fn word(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([bytes[at], bytes[at + 1]])
}

fn changes(mut entries: &[u8]) -> Vec<String> {
    let mut all = Vec::new();
    while let Some(kind) = entries.split_off_first() {
        let mut entry = string(&mut entries);
        let mut text = || String::from_utf8_lossy(string(&mut entry)).into_owned();
        all.push(match kind {
            0 => format!("{}={}", text(), text()),
            1 => format!("schema:{}", text()),
            _ => "changed".into(),
        });
    }
    all.sort();
    all
}

impl Reply {
    /// Whether it is an error after which the request may be applied, in whole or in part.
    pub fn is_in_doubt(&self) -> bool {
        matches!(self.sqlstate.as_str(), "SG002" | "SG003")
    }

    /// The values of a text row.
    pub fn cells(&self, mut row: &[u8]) -> Vec<String> {
        let cell = |_| match row[0] {
            0xfb => row.split_off_first().map(|_| "NULL".into()).unwrap(),
            _ => String::from_utf8_lossy(string(&mut row)).into_owned(),
        };
        (0..self.columns.len()).map(cell).collect()
    }

    /// Text rows as `a,b`, sorted, joined by spaces.
    pub fn text(&self) -> String {
        let mut rows: Vec<String> = self.rows.iter().map(|row| self.cells(row).join(",")).collect();
        rows.sort();
        rows.join(" ")
    }

    fn end(mut self, packet: &[u8], old_eof: bool) -> Self {
        let mut rest = &packet[1..];
        if packet[0] == 0xff {
            let text = if packet[3] == b'#' { &packet[9..] } else { &packet[3..] };
            return Self {
                error: Some(word(packet, 1)),
                message: String::from_utf8_lossy(text).into(),
                sqlstate: String::from_utf8_lossy(packet.get(4..9).unwrap_or_default()).into(),
                ..self
            };
        } else if old_eof {
            (self.warnings, self.status) = (word(rest, 0), self.status | word(rest, 2));
        } else {
            (self.affected, self.insert_id) = (integer(&mut rest), integer(&mut rest));
            (self.status, self.warnings) = (word(rest, 0), word(rest, 2));
            rest = &rest[4..];
            if !rest.is_empty() {
                self.message = String::from_utf8_lossy(string(&mut rest)).into();
            }
            if self.status & 1 << 14 != 0 && !rest.is_empty() {
                self.changes = changes(string(&mut rest));
            }
        }
        self.status &= 0b0011_0010_1100_1011;
        self
    }
}

pub struct Client {
    pub stream: BufReader<Box<dyn Stream>>,
    pub id: u32,
    pub sequence: u8,
    flags: u32,
    nonce: Vec<u8>,
}

impl Client {
    /// Connects and reads the greeting.
    pub fn greeted(port: u16) -> Self {
        let socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
        socket.set_read_timeout(PATIENCE).and(socket.set_nodelay(true)).unwrap();
        Self::over(Box::new(socket))
    }

    fn over(stream: Box<dyn Stream>) -> Self {
        let mut client = Self {
            stream: BufReader::new(stream),
            id: 0,
            sequence: 0,
            flags: 0,
            nonce: Vec::new(),
        };
        let greeting = client.read().unwrap();
        let rest = &greeting[greeting.iter().position(|byte| *byte == 0).unwrap() + 1..];
        client.id = u32::from_le_bytes(rest[..4].try_into().unwrap());
        client.nonce = [&rest[4..12], &rest[31..43]].concat();
        client
    }

    pub fn connect(port: u16, login: Login<'_>) -> Result<Self, Box<Reply>> {
        Self::greeted(port).log_in(login)
    }

    pub fn root(socket: &Path, login: Login<'_>) -> Self {
        let socket = UnixStream::connect(socket).unwrap();
        socket.set_read_timeout(PATIENCE).unwrap();
        Self::over(Box::new(socket)).log_in(Login { user: "root", password: "", ..login }).unwrap()
    }

    fn proof(&self, login: Login<'_>) -> Vec<u8> {
        let password = login.password.as_bytes();
        match login.plugin {
            "mysql_native_password" => scramble_native(&self.nonce, password).map(Vec::from),
            _ => scramble_sha256(&self.nonce, password).map(Vec::from),
        }
        .unwrap_or_default()
    }

    fn credentials(&self, login: Login<'_>) -> Vec<u8> {
        let proof = self.proof(login);
        [login.user.as_bytes(), &[0, proof.len() as u8], &proof, login.database.as_bytes(), &[0]]
            .concat()
    }

    fn log_in(mut self, login: Login<'_>) -> Result<Self, Box<Reply>> {
        self.flags = login.flags;
        let head =
            [&(ALWAYS | login.flags).to_le_bytes()[..], &[0, 0, 0, 64, login.collation], &[0; 23]]
                .concat();
        self.write(&[&head, &self.credentials(login), login.plugin.as_bytes(), &[0]].concat());
        let reply = self.finish_login(login);
        if reply.error.is_some() { Err(reply.into()) } else { Ok(self) }
    }

    pub fn change_user(&mut self, login: Login<'_>) -> Reply {
        self.send(
            0x11,
            &[&self.credentials(login), &[login.collation, 0][..], login.plugin.as_bytes(), &[0]]
                .concat(),
        );
        self.finish_login(login)
    }

    fn finish_login(&mut self, login: Login<'_>) -> Reply {
        loop {
            match self.read().unwrap().as_slice() {
                [0x01, 0x03] => {}
                [0xfe, switch @ ..] => {
                    let (plugin, nonce) =
                        switch.split_at(switch.iter().position(|byte| *byte == 0).unwrap());
                    self.nonce = nonce[1..21].to_vec();
                    self.write(
                        &self.proof(Login { plugin: str::from_utf8(plugin).unwrap(), ..login }),
                    );
                }
                packet => return Reply::default().end(packet, false),
            }
        }
    }

    /// Silence fails the test, and does not pass for a closed connection.
    fn fill(&mut self, bytes: &mut [u8]) -> Option<()> {
        let Err(error) = self.stream.read_exact(bytes) else { return Some(()) };
        assert!(
            !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut),
            "the server is silent"
        );
        None
    }

    /// `None` when the connection is closed.
    pub fn read(&mut self) -> Option<Vec<u8>> {
        let mut packet = Vec::new();
        loop {
            let mut header = [0; 4];
            self.fill(&mut header)?;
            assert_eq!(header[3], self.sequence, "packets out of order");
            self.sequence = header[3].wrapping_add(1);
            let (start, length) = (packet.len(), u32::from_le_bytes(header) as usize & FRAME);
            packet.resize(start + length, 0);
            self.fill(&mut packet[start..])?;
            if length < FRAME {
                return Some(packet);
            }
        }
    }

    pub fn write(&mut self, packet: &[u8]) {
        for frame in
            packet.chunks(FRAME).chain(packet.len().is_multiple_of(FRAME).then_some(&[][..]))
        {
            let header = (frame.len() as u32 | u32::from(self.sequence) << 24).to_le_bytes();
            self.stream.get_mut().write_all(&[&header, frame].concat()).unwrap();
            self.sequence = self.sequence.wrapping_add(1);
        }
    }

    pub fn send(&mut self, command: u8, body: &[u8]) {
        self.sequence = 0;
        self.write(&[&[command], body].concat());
    }

    pub fn command(&mut self, command: u8, body: &[u8]) -> Reply {
        self.send(command, body);
        self.reply()
    }

    pub fn reply(&mut self) -> Reply {
        let (first, mut reply) = (self.read().expect("the connection is closed"), Reply::default());
        if matches!(first[0], 0x00 | 0xfe | 0xff) {
            return reply.end(&first, first[0] == 0xfe && self.flags & DEPRECATE_EOF == 0);
        }
        for _ in 0..integer(&mut first.as_slice()) {
            let definition = self.read().unwrap();
            let mut rest = definition.as_slice();
            let names: Vec<&[u8]> = (0..6).map(|_| string(&mut rest)).collect();
            reply.columns.push((String::from_utf8_lossy(names[4]).into(), rest[7]));
        }
        if self.flags & DEPRECATE_EOF == 0 {
            let eof = reply.clone().end(&self.read().unwrap(), true);
            if eof.status & 0x40 != 0 || eof.error.is_some() {
                return eof;
            }
            reply.status = eof.status & 0x1000;
        }
        self.rows(reply)
    }

    /// Reads packets up to the end of a result set.
    pub fn rows(&mut self, mut reply: Reply) -> Reply {
        loop {
            let packet = self.read().unwrap();
            if packet[0] == 0xff || (packet[0] == 0xfe && packet.len() < FRAME) {
                return reply.end(&packet, self.flags & DEPRECATE_EOF == 0);
            }
            reply.rows.push(packet);
        }
    }

    /// Every result of the request that was sent last.
    pub fn replies(&mut self) -> Vec<Reply> {
        let mut replies = vec![self.reply()];
        while replies.last().is_some_and(|last| last.status & 8 != 0) {
            replies.push(self.reply());
        }
        replies
    }

    pub fn query(&mut self, sql: impl AsRef<[u8]>) -> Reply {
        self.send(0x03, sql.as_ref());
        self.replies().remove(0)
    }

    /// Runs a `LOAD DATA LOCAL`.
    pub fn load(&mut self, sql: &str, file: &[u8]) -> Reply {
        self.send(0x03, sql.as_bytes());
        let request = self.read().unwrap();
        if request[0] != 0xfb {
            return Reply::default().end(&request, false);
        }
        file.chunks(1 << 16).chain([&[][..]]).for_each(|piece| self.write(piece));
        self.reply()
    }

    /// The rows of a statement that must succeed, sorted as text: an ORDER BY does not show.
    #[track_caller]
    pub fn ok(&mut self, sql: &str) -> String {
        let reply = self.query(sql);
        assert_eq!(reply.error, None, "{}: {}", &sql[..sql.len().min(200)], reply.message);
        reply.text()
    }

    /// The message of a statement that must fail with `code`.
    #[track_caller]
    pub fn fails(&mut self, code: u16, sql: &str) -> String {
        let reply = self.query(sql);
        assert_eq!(reply.error, Some(code), "{}: {}", &sql[..sql.len().min(200)], reply.message);
        reply.message
    }

    pub fn prepare(&mut self, sql: &str) -> Result<[u8; 4], Box<Reply>> {
        self.send(0x16, sql.as_bytes());
        let head = self.read().unwrap();
        if head[0] == 0xff {
            return Err(Reply::default().end(&head, false).into());
        }
        for count in [word(&head, 7), word(&head, 5)].map(usize::from) {
            (0..count + usize::from(count > 0 && self.flags & DEPRECATE_EOF == 0))
                .for_each(|_| drop(self.read()));
        }
        Ok(head[1..5].try_into().unwrap())
    }

    /// `params` is all that follows the iteration count.
    pub fn execute(&mut self, id: [u8; 4], flags: u8, params: &[u8]) -> Vec<Reply> {
        self.send(0x17, &[&id, &[flags, 1, 0, 0, 0][..], params].concat());
        self.replies()
    }
}

/// Parameters that are all unsigned BIGINTs, with or without their types.
pub fn integers(values: &[u64], with_types: bool) -> Vec<u8> {
    let types = if with_types { [8, 0x80].repeat(values.len()) } else { Vec::new() };
    let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    [vec![0; values.len().div_ceil(8)], vec![with_types.into()], types, bytes].concat()
}
