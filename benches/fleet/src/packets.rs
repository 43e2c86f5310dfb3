//! opensrv-mysql 0.7 uses freed memory when one read gives it two packets, so it never gets that.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, ReadBuf};

const HEADER: usize = 4;

pub struct OnePacketPerRead<R> {
    inner: R,
    received: Vec<u8>,
    /// How much of the packet at the start of `received` has yet to be passed on.
    left: usize,
}

impl<R> OnePacketPerRead<R> {
    pub fn new(inner: R) -> Self {
        Self { inner, received: Vec::new(), left: 0 }
    }
}

impl<R: AsyncRead + Unpin> AsyncRead for OnePacketPerRead<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.left == 0 {
            if let [a, b, c, _, ref rest @ ..] = self.received[..]
                && let length = u32::from_le_bytes([a, b, c, 0]) as usize
                && rest.len() >= length
            {
                self.left = HEADER + length;
                break;
            }
            let mut room = [0; 2048];
            let mut more = ReadBuf::new(&mut room);
            ready!(Pin::new(&mut self.inner).poll_read(cx, &mut more))?;
            if more.filled().is_empty() {
                return Poll::Ready(Ok(()));
            }
            self.received.extend_from_slice(more.filled());
        }
        let count = self.left.min(out.remaining());
        out.put_slice(&self.received[..count]);
        self.received.drain(..count);
        self.left -= count;
        Poll::Ready(Ok(()))
    }
}
