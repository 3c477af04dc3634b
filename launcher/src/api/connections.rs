//! Accepts connections, gives each request an id, and closes those that stall for `--client-timeout`.

use super::Peer;
use crate::traces::{REQUEST_ID, request_log};
use axum::{
    Router,
    extract::Request,
    http::HeaderValue,
    middleware::{Next, from_fn},
    response::Response,
    serve::Listener,
};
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
use std::time::Duration;
use tokio::net::TcpListener;
use tokio_io_timeout::TimeoutStream;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

/// Also bounds what is kept for a client that does not read.
const BUFFER_BYTES: usize = 64 << 10;
const MOST_CALLS_PER_CONNECTION: u32 = 1024;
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
}

impl Connections {
    pub fn serve(&self, mut listener: TcpListener, protocol: Protocol, routes: Router, patience: Duration) {
        let (closing, open) = (self.closing.clone(), GracefulShutdown::new());
        let routes = routes.layer(from_fn(identify));
        self.listeners.spawn(async move {
            while let Some((socket, peer)) =
                closing.run_until_cancelled(Listener::accept(&mut listener)).await
            {
                let mut socket = TimeoutStream::new(socket);
                socket.set_write_timeout(Some(patience));
                // A gRPC client that is alive answers our pings. An HTTP client is silent while it waits.
                socket.set_read_timeout((protocol == Protocol::Grpc).then_some(3 * patience));
                let (socket, routes) =
                    (TokioIo::new(Box::pin(socket)), TowerToHyperService::new(routes.clone()));
                let routes = service_fn(move |mut request: Request<Incoming>| {
                    request.extensions_mut().insert(Peer(peer.ip()));
                    routes.call(request)
                });
                match protocol {
                    Protocol::Http => {
                        let mut http = http1::Builder::new();
                        http.timer(TokioTimer::new())
                            .header_read_timeout(patience)
                            .max_buf_size(BUFFER_BYTES);
                        tokio::spawn(open.watch(http.serve_connection(socket, routes)))
                    }
                    Protocol::Grpc => {
                        let mut http = http2::Builder::new(TokioExecutor::new());
                        http.timer(TokioTimer::new())
                            .keep_alive_interval(patience)
                            .keep_alive_timeout(2 * patience);
                        http.max_concurrent_streams(MOST_CALLS_PER_CONNECTION)
                            .max_send_buf_size(BUFFER_BYTES);
                        tokio::spawn(open.watch(http.serve_connection(socket, routes)))
                    }
                };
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
