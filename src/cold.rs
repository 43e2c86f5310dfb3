//! Keeps the code and the state of seldom taken ways out of the common way of a query. After a wait
//! for the network little is left in the processor's caches, so that way costs what it touches.

use std::pin::Pin;
use std::task::{Context, Poll};

pub struct ColdFuture<F>(Pin<Box<F>>);

#[cold]
#[inline(never)]
pub fn cold<F: Future>(future: F) -> ColdFuture<F> {
    ColdFuture(Box::pin(future))
}

impl<F: Future> Future for ColdFuture<F> {
    type Output = F::Output;

    #[cold]
    #[inline(never)]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        self.0.as_mut().poll(cx)
    }
}
