//! Accepts connections, and closes those that stall for `--client-timeout`.

use axum::{Router, serve::Listener};
use hyper::server::conn::{http1, http2};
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
        self.listeners.spawn(async move {
            while let Some((socket, _)) = closing.run_until_cancelled(Listener::accept(&mut listener)).await {
                let mut socket = TimeoutStream::new(socket);
                socket.set_write_timeout(Some(patience));
                // A gRPC client that is alive answers our pings. An HTTP client is silent while it waits.
                socket.set_read_timeout((protocol == Protocol::Grpc).then_some(3 * patience));
                let (socket, routes) =
                    (TokioIo::new(Box::pin(socket)), TowerToHyperService::new(routes.clone()));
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
