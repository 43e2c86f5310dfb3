//! Buffered frames over a transport. Buffers grow with the bytes that really arrive, never with
//! what a header promises, and shrink again afterwards.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use atomic_waker::AtomicWaker;
use rustls_pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::transport::Transport;
use crate::wire::codec::{HEADER, MAX_FRAME, Outbox, frame_header};

const FIRST_BUFFER: usize = 1 << 10;
/// How far a buffer grows merely because reads keep filling it.
const BULK_BUFFER: usize = 64 << 10;

/// Ends a link's reads and writes from another task, without a timer on each of them.
#[derive(Debug, Default)]
pub struct Interrupt {
    raised: AtomicBool,
    marked: AtomicBool,
    waker: AtomicWaker,
}

impl Interrupt {
    pub fn raise(&self) {
        self.raised.store(true, Ordering::Release);
        self.waker.wake();
    }

    pub fn mark(&self, marked: bool) {
        self.marked.store(marked, Ordering::Relaxed);
    }

    pub fn raise_if_marked(&self) {
        if self.marked.load(Ordering::Relaxed) {
            self.raise();
        }
    }

    pub fn is_raised(&self) -> bool {
        self.raised.load(Ordering::Acquire)
    }

    fn guard<T>(&self, cx: &Context<'_>, poll: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        if poll.is_pending() {
            self.waker.register(cx.waker());
            if self.is_raised() {
                return Poll::Ready(Err(io::Error::new(
                    io::ErrorKind::ConnectionAborted,
                    "given up by the gate",
                )));
            }
        }
        poll
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("packet too large")]
    TooLarge,
    #[error(transparent)]
    Io(#[from] io::Error),
}

#[derive(Debug)]
pub struct Link {
    transport: Transport,
    input: Vec<u8>,
    start: usize,
    end: usize,
    pub out: Outbox,
    pub interrupt: Arc<Interrupt>,
    /// How long a write may make no progress.
    pub write_timeout: Option<Duration>,
}

impl Link {
    pub fn new(socket: TcpStream) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        let keepalive = socket2::TcpKeepalive::new().with_time(Duration::from_secs(60));
        socket2::SockRef::from(&socket).set_tcp_keepalive(&keepalive)?;
        Ok(Self::over(socket))
    }

    /// Two links that are joined within this process.
    pub fn pair() -> io::Result<[Self; 2]> {
        // Reads and writes are the same for any stream socket.
        let link = |socket: std::os::unix::net::UnixStream| {
            socket.set_nonblocking(true)?;
            TcpStream::from_std(std::os::fd::OwnedFd::from(socket).into()).map(Self::over)
        };
        let (one, other) = std::os::unix::net::UnixStream::pair()?;
        Ok([link(one)?, link(other)?])
    }

    fn over(socket: TcpStream) -> Self {
        Self {
            transport: Transport::Plain(socket),
            input: vec![0; FIRST_BUFFER],
            start: 0,
            end: 0,
            out: Outbox::default(),
            interrupt: Arc::default(),
            write_timeout: None,
        }
    }

    /// The next frame's payload, if all of it is here.
    #[inline]
    pub fn frame(&mut self) -> Option<&[u8]> {
        let buffered = self.input.get(self.start..self.end)?;
        let (length, sequence) = frame_header(buffered)?;
        let payload = buffered.get(HEADER..HEADER + length)?;
        self.start += HEADER + length;
        self.out.sequence = sequence.wrapping_add(1);
        Some(payload)
    }

    /// Reads more bytes.
    pub fn fill(&mut self) -> impl Future<Output = io::Result<()>> {
        let was_filled = self.end == self.input.len();
        if self.start > 0 {
            self.input.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if self.end == self.input.len() || (was_filled && self.input.len() < BULK_BUFFER) {
            self.input.resize((self.input.len() * 4).min(MAX_FRAME + HEADER + 1), 0);
        }
        poll_fn(|cx| {
            let poll = self.poll_fill(cx);
            self.interrupt.guard(cx, poll)
        })
    }

    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut free = ReadBuf::new(&mut self.input[self.end..]);
        ready!(Pin::new(&mut self.transport).poll_read(cx, &mut free))?;
        if free.filled().is_empty() {
            return Poll::Ready(Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "connection closed",
            )));
        }
        self.end += free.filled().len();
        Poll::Ready(Ok(()))
    }

    /// Reads one whole packet of at most `limit` bytes.
    pub async fn packet(&mut self, into: &mut Vec<u8>, limit: usize) -> Result<(), ReadError> {
        into.clear();
        loop {
            if let Some((length, sequence)) = frame_header(&self.input[self.start..self.end])
                && into.len() + length > limit
            {
                self.out.sequence = sequence.wrapping_add(1);
                return Err(ReadError::TooLarge);
            }
            match self.frame() {
                Some(payload) => {
                    into.extend_from_slice(payload);
                    if payload.len() < MAX_FRAME {
                        return Ok(());
                    }
                }
                None => self.fill().await?,
            }
        }
    }

    /// Throws away the rest of a packet that was too large, so that its sender can read the error.
    pub async fn skip_packet(&mut self) -> io::Result<()> {
        loop {
            match self.frame() {
                Some(payload) if payload.len() < MAX_FRAME => return Ok(()),
                Some(_) => {}
                None => self.fill().await?,
            }
        }
    }

    /// Sends all of [`Self::out`].
    pub fn flush(&mut self) -> impl Future<Output = io::Result<()>> {
        let (mut sent, mut stalled) = (0, None);
        poll_fn(move |cx| {
            let before = sent;
            let poll = self.poll_flush(cx, &mut sent);
            if let (Poll::Pending, Some(timeout)) = (&poll, self.write_timeout) {
                stalled.take_if(|_| sent > before);
                if stalled
                    .get_or_insert_with(|| Box::pin(tokio::time::sleep(timeout)))
                    .as_mut()
                    .poll(cx)
                    .is_ready()
                {
                    return Poll::Ready(Err(io::Error::new(
                        io::ErrorKind::TimedOut,
                        "the peer stopped reading",
                    )));
                }
            }
            self.interrupt.guard(cx, poll)
        })
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>, sent: &mut usize) -> Poll<io::Result<()>> {
        while let Some(rest @ [_, ..]) = self.out.bytes.get(*sent..) {
            match ready!(self.transport.poll_write(cx, rest))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => *sent += count,
            }
        }
        ready!(self.transport.poll_flush(cx))?;
        self.out.bytes.clear();
        Poll::Ready(Ok(()))
    }

    /// Gives back the memory of buffers that have grown past `keep` bytes.
    pub fn shrink(&mut self, keep: usize) {
        if self.input.len() > keep && self.start == self.end {
            (self.input, self.start, self.end) = (vec![0; FIRST_BUFFER], 0, 0);
        }
        if self.out.bytes.capacity() > keep {
            self.out.bytes.shrink_to(FIRST_BUFFER);
        }
    }

    /// Whether the peer has neither hung up nor spoken. It makes no system call when that is so.
    pub fn is_quiet(&mut self) -> bool {
        if self.start != self.end || self.interrupt.is_raised() {
            return false;
        }
        let mut byte = [0];
        let mut context = Context::from_waker(Waker::noop());
        Pin::new(&mut self.transport)
            .poll_read(&mut context, &mut ReadBuf::new(&mut byte))
            .is_pending()
    }

    pub fn adopt(&mut self) -> io::Result<()> {
        self.transport.adopt()
    }

    /// Reads the first packet of a client and not a byte more, since TLS may start after it.
    pub async fn first_packet(&mut self, limit: usize) -> Result<Vec<u8>, ReadError> {
        let mut header = [0; HEADER];
        self.transport.read_exact(&mut header).await?;
        let (length, sequence) = frame_header(&header).unwrap_or_default();
        self.out.sequence = sequence.wrapping_add(1);
        if length > limit {
            return Err(ReadError::TooLarge);
        }
        let mut payload = vec![0; length];
        self.transport.read_exact(&mut payload).await?;
        Ok(payload)
    }

    pub async fn accept_tls(self, acceptor: &TlsAcceptor) -> io::Result<Self> {
        let Transport::Plain(socket) = self.transport else { return Ok(self) };
        Ok(Self {
            transport: Transport::Tls(Box::new(acceptor.accept(socket).await?.into())),
            ..self
        })
    }

    pub async fn connect_tls(
        self,
        connector: &TlsConnector,
        name: ServerName<'static>,
    ) -> io::Result<Self> {
        let Transport::Plain(socket) = self.transport else { return Ok(self) };
        let transport = Transport::Tls(Box::new(connector.connect(name, socket).await?.into()));
        // Whatever came before the handshake was not protected by it.
        Ok(Self { transport, start: 0, end: 0, ..self })
    }
}
