//! A reply's body, which holds its request's memory and its connection until its last byte has been written.

use super::activity::Busy;
use crate::share::Account;
use axum::body::{Body, Bytes};
use hyper::body::{Body as HttpBody, Frame, SizeHint};
use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

pub struct Outgoing {
    body: Body,
    held: Arc<(Account, Busy)>,
}

/// The server drops a body as soon as it has taken the last chunk, but a chunk only once it is written.
struct Chunk {
    bytes: Bytes,
    _held: Arc<(Account, Busy)>,
}

impl Outgoing {
    pub fn new(body: Body, account: Account, busy: Busy) -> Self {
        // Of a reply that is already whole, only its bytes are left.
        if let Some(length) = body.size_hint().exact() {
            account.keep_only(length as usize);
        }
        Self { body, held: Arc::new((account, busy)) }
    }
}

impl HttpBody for Outgoing {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let polled = Pin::new(&mut self.body).poll_frame(context);
        polled.map_ok(|frame| {
            frame.map_data(|bytes| Bytes::from_owner(Chunk { bytes, _held: self.held.clone() }))
        })
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl AsRef<[u8]> for Chunk {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
