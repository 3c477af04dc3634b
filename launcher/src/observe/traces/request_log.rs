//! The one line that a request leaves in the log if it is refused, fails, or is given up by its client.
//!
//! Whatever learns of a failure notes it in the request's [`Entry`], which writes the line when the request is
//! over. So a request with many generations, or whose error passes several layers, still has one line.

use crate::observe::logs::request_line;
use axum::{
    body::{Body, Bytes, HttpBody},
    extract::Request,
    http::StatusCode,
    middleware::Next,
    response::Response,
};
use hyper::body::{Frame, SizeHint};
use std::{
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    task::{Context, Poll},
    time::Instant,
};
use tonic::Code;
use tracing::{info, warn};

const MAX_ROUTE_CHARS: usize = 128;
/// The `error_type` of `/health`. A probe that is told 503 is no news.
const PROBE: &str = "healthcheck";

tokio::task_local! {
    /// The entry of the request whose handler or reply is being polled.
    static CURRENT: Arc<Entry>;
}

pub struct Reason {
    pub status: StatusCode,
    pub error_type: &'static str,
    /// It holds none of the client's text.
    pub text: String,
}

pub(super) struct Entry {
    id: String,
    route: String,
    began: Instant,
    notes: Mutex<Notes>,
}

#[derive(Default)]
pub(super) struct Notes {
    reason: Option<Reason>,
    grpc_status: Option<Code>,
    pub trace_id: Option<String>,
    /// The `outcome` and the prompt's tokens of the first generation that did not finish.
    pub ended_early: Option<(&'static str, usize)>,
}

/// Serves the request with an entry, which lasts until the reply has been sent or given up.
pub async fn follow(id: &str, request: Request, next: Next) -> Response {
    let route = request.uri().path().escape_default().take(MAX_ROUTE_CHARS).collect();
    let entry = Arc::new(Entry { id: id.into(), route, began: Instant::now(), notes: Mutex::default() });
    let response = CURRENT.scope(entry.clone(), next.run(request)).await;
    let status = response.status();
    if let Some(grpc) = response.extensions().get() {
        entry.note_grpc(grpc);
    } else if status.is_client_error() || status.is_server_error() {
        // A refusal by one of axum's own extractors has not been noted.
        let text = status.canonical_reason().unwrap_or_default().into();
        entry.notes().reason.get_or_insert(Reason { status, error_type: "route", text }).status = status;
    }
    response.map(|body| Body::new(Followed { body, entry }))
}

/// Notes why the current request fails. A later note replaces an earlier one.
pub fn note(reason: Reason) {
    let _ = CURRENT.try_with(|entry| entry.notes().reason = Some(reason));
}

/// Notes the status that ends the current request's gRPC stream.
pub fn note_grpc(status: &tonic::Status) {
    let _ = CURRENT.try_with(|entry| entry.note_grpc(status));
}

/// Keeps work that is spawned as a task of its own a part of the current request.
pub fn carry<F: Future>(work: F) -> impl Future<Output = F::Output> {
    let entry = CURRENT.try_with(Arc::clone);
    async move {
        match entry {
            Ok(entry) => CURRENT.scope(entry, work).await,
            Err(_) => work.await,
        }
    }
}

/// hyper itself refuses a request whose head it cannot parse, so that has neither an id nor a route.
pub fn log_unreadable(error: &hyper::Error) {
    if error.is_parse() {
        info!(reason = error.to_string(), "Refused a request that is no valid HTTP");
    }
}

/// It leads nowhere for a line of a batch file.
pub(super) fn current() -> Weak<Entry> {
    CURRENT.try_with(Arc::downgrade).unwrap_or_default()
}

impl Entry {
    pub fn notes(&self) -> MutexGuard<'_, Notes> {
        self.notes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A status that comes from one of our errors has its reason already. The others' messages are tonic's.
    fn note_grpc(&self, grpc: &tonic::Status) {
        let (status, error_type, text) = match grpc.code() {
            Code::Ok | Code::Cancelled => return,
            Code::OutOfRange => (413, "validation", "the message is over `--payload-limit`"),
            Code::DeadlineExceeded => (408, "timeout", "the call's deadline has passed"),
            Code::Aborted => (408, "timeout", "the stream was not read for `--client-timeout`"),
            Code::Unimplemented => (404, "route", "there is no such call, or no such compression"),
            Code::NotFound => (404, "route", "there is no such service or symbol"),
            _ => (400, "validation", "the message cannot be read"),
        };
        let status = StatusCode::from_u16(status).expect("it has three digits");
        let mut notes = self.notes();
        notes.grpc_status = Some(grpc.code());
        notes.reason.get_or_insert(Reason { status, error_type, text: text.into() });
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let Notes { reason, grpc_status, trace_id, ended_early } = std::mem::take(&mut *self.notes());
        let (request_id, route) = (self.id.as_str(), self.route.as_str());
        let seconds = self.began.elapsed().as_secs_f64();
        match (reason, ended_early) {
            (Some(Reason { error_type: PROBE, .. }), _) | (None, None) => {}
            (Some(Reason { status, error_type, text: reason }), _) => {
                let is_our_fault = status.is_server_error() || status == StatusCode::FAILED_DEPENDENCY;
                let (status, grpc_status) = (status.as_u16(), grpc_status.map(|code| format!("{code:?}")));
                macro_rules! log {
                    ($level:ident) => {
                        $level!(
                            request_id,
                            trace_id,
                            route,
                            status,
                            grpc_status,
                            error_type,
                            reason,
                            seconds,
                            "Answered with an error"
                        )
                    };
                }
                if is_our_fault { log!(warn) } else { log!(info) }
            }
            (None, Some((outcome, prompt_tokens))) => {
                request_line!(
                    request_id,
                    trace_id,
                    route,
                    outcome,
                    prompt_tokens,
                    seconds,
                    "A generation ended early"
                );
            }
        }
    }
}

/// A reply's body. It is dropped before the entry, since generations note their end as they are dropped.
struct Followed {
    body: Body,
    entry: Arc<Entry>,
}

impl HttpBody for Followed {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        CURRENT.sync_scope(self.entry.clone(), || Pin::new(&mut self.body).poll_frame(context))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
