//! Buffered frames over a transport. The input buffer grows with the bytes that really arrive, not
//! with what a frame's header promises, and shrinks again afterwards.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use atomic_waker::AtomicWaker;
use rustls_pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncReadExt, Interest, ReadBuf};
use tokio::net::TcpStream;
use tokio::task::coop::poll_proceed;
use tokio::time::Sleep;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::compression::Compression;
use super::transport::Transport;
use crate::wire::codec::{HEADER, MAX_FRAME, Outbox, frame_header};
use crate::wire::handshake::Algorithm;

const FIRST_BUFFER: usize = 1 << 10;
/// How far a buffer grows merely because reads keep filling it.
const BULK_BUFFER: usize = 64 << 10;
/// How often a peer that has sent bytes ahead is checked for having hung up behind them.
const HANGUP_INTERVAL: Duration = Duration::from_millis(250);

/// Ends a link's reads and writes from another task, without a timer on each of them.
#[derive(Debug, Default)]
pub struct Interrupt {
    raised: AtomicBool,
    aborts_on_stall: AtomicBool,
    waker: AtomicWaker,
}

impl Interrupt {
    pub fn raise(&self) {
        self.raised.store(true, Ordering::Release);
        self.waker.wake();
    }

    /// Whether the link is given up if its server's commits stall for want of a replica.
    pub fn set_abort_on_stall(&self, abort: bool) {
        self.aborts_on_stall.store(abort, Ordering::Relaxed);
    }

    pub fn handle_stall(&self) {
        if self.aborts_on_stall.load(Ordering::Relaxed) {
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
    compression: Option<Box<Compression>>,
    /// The envelope that is being sent, and how much of it has been.
    envelope: (Vec<u8>, usize),
    hangup_timer: Option<Pin<Box<Sleep>>>,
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
            compression: None,
            envelope: (Vec::new(), 0),
            hangup_timer: None,
        }
    }

    /// All that follows is compressed, in both directions.
    pub fn compress(&mut self, algorithm: Algorithm) {
        let received = self.input[self.start..self.end].to_vec();
        self.end = self.start;
        self.compression = Some(Box::new(Compression::new(algorithm, received)));
    }

    /// For a packet that answers no request.
    pub fn restart_sequence(&mut self) {
        self.out.sequence = 0;
        if let Some(compression) = &mut self.compression {
            compression.sequence = 0;
        }
    }

    /// Whether [`Self::frame`] has one.
    pub fn has_frame(&self) -> bool {
        let header = frame_header(&self.input[self.start..self.end]);
        header.is_some_and(|(length, _)| HEADER + length <= self.end - self.start)
    }

    /// The next frame's payload, if all of it is here.
    #[inline]
    pub fn frame(&mut self) -> Option<&[u8]> {
        let buffered = self.input.get(self.start..self.end)?;
        let (length, sequence) = frame_header(buffered)?;
        let payload = buffered.get(HEADER..HEADER + length)?;
        self.start += HEADER + length;
        // A reply goes on from the number of the request's last envelope, if it came in some.
        self.out.sequence = match &self.compression {
            None => sequence.wrapping_add(1),
            Some(compression) => compression.sequence,
        };
        Some(payload)
    }

    /// Reads more bytes.
    pub fn fill(&mut self) -> impl Future<Output = io::Result<()>> {
        let was_filled = self.end == self.input.len();
        if self.start > 0 {
            self.input.copy_within(self.start..self.end, 0);
            self.end -= self.start;
            self.start = 0;
        }
        let is_small = self.input.len() < BULK_BUFFER;
        if self.compression.is_none() && (self.end == self.input.len() || (was_filled && is_small))
        {
            self.input.resize((self.input.len() * 4).min(MAX_FRAME + HEADER + 1), 0);
        }
        poll_fn(|cx| {
            let poll = match self.compression {
                None => self.poll_fill(cx),
                Some(_) => self.poll_unpack(cx),
            };
            self.interrupt.guard(cx, poll)
        })
    }

    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.end += ready!(poll_read(&mut self.transport, cx, &mut self.input[self.end..]))?;
        Poll::Ready(Ok(()))
    }

    /// Adds the content of one envelope to the input.
    #[cold]
    fn poll_unpack(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        const READ_BYTES: usize = 16 << 10;
        let Some(compression) = &mut self.compression else { return Poll::Ready(Ok(())) };
        loop {
            ready!(poll_proceed(cx)).made_progress();
            if let Some(content) = compression.unpack()? {
                // Unpacking counts against the task's turn as reading so many bytes would.
                for _ in 0..content.len() / READ_BYTES {
                    let Poll::Ready(turn) = poll_proceed(cx) else { break };
                    turn.made_progress();
                }
                self.input.truncate(self.end);
                self.input.extend(content);
                self.end = self.input.len();
                return Poll::Ready(Ok(()));
            }
            let mut bytes = [0; READ_BYTES];
            let count = ready!(poll_read(&mut self.transport, cx, &mut bytes))?;
            compression.received.extend_from_slice(&bytes[..count]);
        }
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
        let mut sent = 0;
        let mut stalled = None;
        poll_fn(move |cx| {
            let before = (sent, self.envelope.1);
            let poll = match self.compression {
                None => self.poll_flush(cx, &mut sent),
                Some(_) => self.poll_flush_packed(cx, &mut sent),
            };
            if let (Poll::Pending, Some(timeout)) = (&poll, self.write_timeout) {
                stalled.take_if(|_| (sent, self.envelope.1) != before);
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
        ready!(poll_write_all(&mut self.transport, cx, &self.out.bytes, sent))?;
        ready!(self.transport.poll_flush(cx))?;
        self.out.bytes.clear();
        Poll::Ready(Ok(()))
    }

    /// `packed` counts the bytes of [`Self::out`] that have gone into envelopes.
    #[cold]
    fn poll_flush_packed(
        &mut self,
        cx: &mut Context<'_>,
        packed: &mut usize,
    ) -> Poll<io::Result<()>> {
        loop {
            let (envelope, sent) = &mut self.envelope;
            ready!(poll_write_all(&mut self.transport, cx, envelope, sent))?;
            self.envelope = (Vec::new(), 0);
            let (Some(compression), Some(rest @ [_, ..])) =
                (&mut self.compression, self.out.bytes.get(*packed..))
            else {
                return self.poll_flush(cx, packed);
            };
            let (envelope, count) = compression.pack(rest)?;
            self.envelope = (envelope, 0);
            *packed += count;
        }
    }

    /// Gives back the memory of buffers that have grown past `keep` bytes.
    pub fn shrink(&mut self, keep: usize) {
        if self.input.len() > keep && self.start == self.end {
            self.input = vec![0; FIRST_BUFFER];
            self.start = 0;
            self.end = 0;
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

    /// Whether the peer has sent something that has not been taken yet.
    pub fn has_input(&self) -> bool {
        let mut context = Context::from_waker(Waker::noop());
        let mut byte = [0];
        let peeked = self.transport.socket().poll_peek(&mut context, &mut ReadBuf::new(&mut byte));
        self.start != self.end || peeked.is_ready()
    }

    /// Ready once the peer has hung up. It reads nothing, and makes no system call.
    pub fn poll_hangup(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match self.transport.socket().poll_read_ready(cx) {
            Poll::Pending => Poll::Pending,
            Poll::Ready(_) => self.poll_hangup_behind_input(cx),
        }
    }

    /// A socket that has input stays ready, and so wakes nobody when it closes.
    #[cold]
    fn poll_hangup_behind_input(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match pin!(self.transport.socket().ready(Interest::READABLE)).poll(cx) {
            Poll::Ready(Ok(ready)) if !ready.is_read_closed() => {}
            Poll::Ready(_) => return Poll::Ready(()),
            Poll::Pending => {}
        }
        let timer =
            self.hangup_timer.get_or_insert_with(|| Box::pin(tokio::time::sleep(HANGUP_INTERVAL)));
        if timer.as_mut().poll(cx).is_ready() {
            timer.as_mut().reset(tokio::time::Instant::now() + HANGUP_INTERVAL);
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }

    /// Moves the socket to the current thread.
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

/// Returns how many bytes it has read, which is at least one.
fn poll_read(
    transport: &mut Transport,
    cx: &mut Context<'_>,
    buffer: &mut [u8],
) -> Poll<io::Result<usize>> {
    let mut buffer = ReadBuf::new(buffer);
    ready!(Pin::new(transport).poll_read(cx, &mut buffer))?;
    Poll::Ready(match buffer.filled().len() {
        0 => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "connection closed")),
        count => Ok(count),
    })
}

fn poll_write_all(
    transport: &mut Transport,
    cx: &mut Context<'_>,
    bytes: &[u8],
    sent: &mut usize,
) -> Poll<io::Result<()>> {
    while let Some(rest @ [_, ..]) = bytes.get(*sent..) {
        match ready!(transport.poll_write(cx, rest))? {
            0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
            count => *sent += count,
        }
    }
    Poll::Ready(Ok(()))
}
