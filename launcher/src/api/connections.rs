//! Accepts connections, gives each request an id and an account, and closes the connections that stall or rest too long.

use super::{App, Peer, activity::Registry, outgoing::Outgoing};
use crate::observe::traces::{REQUEST_ID, request_log};
use axum::{
    Router,
    extract::Request,
    http::HeaderValue,
    middleware::{Next, from_fn},
    response::Response,
    serve::Listener,
};
use futures_util::{FutureExt, TryFutureExt};
use hyper::{
    body::Incoming,
    server::conn::{http1, http2},
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::graceful::GracefulShutdown,
    service::TowerToHyperService,
};
use rustix::process::{Resource, getrlimit};
use std::sync::{Arc, atomic::Ordering::Relaxed};
use tokio::net::TcpListener;
use tokio_io_timeout::TimeoutStream;
use tokio_util::{io::InspectReader, sync::CancellationToken, task::TaskTracker};

/// Also bounds what is kept for a client that does not read.
const BUFFER_BYTES: usize = 32 << 10;
/// Its buffers and its task. `probe/request_share.py` counts on this, and on the spare connections.
pub const CONNECTION_BYTES: usize = 64 << 10;
/// For probes, and for requests that are being refused.
const SPARE_CONNECTIONS: usize = 64;
/// Connections leave this much of the share for the requests themselves.
const MIN_WORK_BYTES: usize = 16 << 20;
/// The descriptors that a restart needs, whatever the clients hold.
const RESERVED_DESCRIPTORS: usize = 64;
const DESCRIPTORS_PER_SHARD: usize = 16;
const MAX_CALLS_PER_CONNECTION: u32 = 1024;
const LONGEST_ID: usize = 128;

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Http,
    Grpc,
}

#[derive(Default)]
pub struct Connections {
    closing: CancellationToken,
    listeners: TaskTracker,
    registry: Arc<Registry>,
}

/// How many connections may be open, if requests have a share of so many bytes, and the supervisor holds so
/// many descriptors besides the shards'.
pub fn limit(requests: usize, share: usize, shards: usize, held: usize) -> usize {
    let wanted = (share / 4 / CONNECTION_BYTES).max(requests + SPARE_CONNECTIONS);
    let by_memory = wanted.min((share - MIN_WORK_BYTES.min(share / 4 * 3)) / CONNECTION_BYTES);
    let descriptors = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
    let free = descriptors.saturating_sub(RESERVED_DESCRIPTORS + shards * DESCRIPTORS_PER_SHARD + held);
    // A request with a grammar needs one more descriptor.
    by_memory.min(free - requests.min(free / 2)).max(1)
}

impl Connections {
    pub fn serve(&self, mut listener: TcpListener, protocol: Protocol, routes: Router, app: App) {
        let (closing, registry, open) =
            (self.closing.clone(), self.registry.clone(), GracefulShutdown::new());
        let (routes, patience) = (routes.layer(from_fn(identify)), app.options.client_timeout);
        self.listeners.spawn(async move {
            let mut accept = async || {
                let (socket, peer) = Listener::accept(&mut listener).await;
                (socket, peer, registry.admit(|| app.max_connections.load(Relaxed)).await)
            };
            while let Some((socket, peer, connection)) = closing.run_until_cancelled(accept()).await {
                let mut socket = TimeoutStream::new(socket);
                socket.set_write_timeout(Some(patience));
                // A gRPC client that is alive answers our pings. An HTTP client is silent while it waits.
                socket.set_read_timeout((protocol == Protocol::Grpc).then_some(3 * patience));
                let activity = connection.activity.clone();
                let note_input = move |read: &[u8]| {
                    if protocol == Protocol::Http && !read.is_empty() {
                        activity.note_input();
                    }
                };
                let socket = TokioIo::new(Box::pin(InspectReader::new(socket, note_input)));
                let (routes, share) = (TowerToHyperService::new(routes.clone()), app.share.clone());
                let activity = connection.activity.clone();
                let routes = service_fn(move |mut request: Request<Incoming>| {
                    let (account, busy) = (share.open(), activity.begin_request());
                    request.extensions_mut().insert(Peer(peer.ip()));
                    request.extensions_mut().insert(account.clone());
                    routes
                        .call(request)
                        .map_ok(|response| response.map(|body| Outgoing::new(body, account, busy)))
                });
                let (serving, timeouts) = match protocol {
                    Protocol::Http => {
                        let mut http = http1::Builder::new();
                        // Without `writev`, a reply could be copied whole into the connection's buffer.
                        http.header_read_timeout(None).max_buf_size(BUFFER_BYTES).writev(true);
                        let timeouts = (patience, app.options.keep_alive_timeout);
                        (open.watch(http.serve_connection(socket, routes)).boxed(), Some(timeouts))
                    }
                    Protocol::Grpc => {
                        let mut http = http2::Builder::new(TokioExecutor::new());
                        http.timer(TokioTimer::new())
                            .keep_alive_interval(patience)
                            .keep_alive_timeout(2 * patience);
                        http.max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
                            .max_send_buf_size(BUFFER_BYTES);
                        (open.watch(http.serve_connection(socket, routes)).boxed(), None)
                    }
                };
                tokio::spawn(async move {
                    tokio::select! {
                        biased;
                        served = serving => served.unwrap_or_else(|error| request_log::log_unreadable(&error)),
                        () = connection.expired(timeouts) => {}
                    }
                });
            }
            drop(listener);
            open.shutdown().await;
        });
    }

    /// Stops accepting, and waits until the replies under way have been sent.
    pub async fn close(&self) {
        self.closing.cancel();
        self.listeners.close();
        self.listeners.wait().await;
    }
}

/// The caller's `x-request-id` is kept, if it is fit for a log.
async fn identify(mut request: Request, next: Next) -> Response {
    let is_fit = |id: &&HeaderValue| {
        (1..=LONGEST_ID).contains(&id.len()) && id.as_bytes().iter().all(u8::is_ascii_graphic)
    };
    let id = request.headers().get(REQUEST_ID).filter(is_fit).cloned();
    let id = id.unwrap_or_else(|| format!("{:032x}", fastrand::u128(..)).parse().expect("it is plain text"));
    request.headers_mut().insert(REQUEST_ID, id.clone());
    let mut response = request_log::follow(id.to_str().unwrap_or_default(), request, next).await;
    response.headers_mut().insert(REQUEST_ID, id);
    response
}
