//! Carries connections to Unix sockets over the link between two launchers, as `ssh -L` does.
//!
//! The leader reaches a worker's shards this way, and those shards reach rank 0's store. So no shard opens a
//! port of the launcher, and a restart needs no new TCP connection.
//!
//! There is no flow control here. What is carried bounds itself: gRPC has its own, and the store answers one
//! request at a time.

use crate::{
    proto::hosts::{Segment, segment::Event},
    supervisor::sockets::Socket,
};
use axum::serve::Listener;
use std::{collections::HashMap, io, path::PathBuf};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
    sync::mpsc,
    task::JoinSet,
};

/// Small, so that a long step does not make a slow link seem silent.
const MAX_SEGMENT_BYTES: usize = 32 << 10;

/// A socket, and the number of a connection to it. Only one side accepts for each socket, and numbers them.
type Connection = (Socket, u32);

enum LocalEvent {
    Accepted(Connection, UnixStream),
    Read(Connection, Vec<u8>),
    Closed(Connection),
}

/// One side's end, for one generation of shards. Dropping it closes all its sockets.
pub struct Tunnel {
    /// The sockets of this host that the other side may connect to.
    targets: HashMap<Socket, PathBuf>,
    /// Takes what is to be written to each open connection.
    writers: HashMap<Connection, mpsc::UnboundedSender<Vec<u8>>>,
    report: mpsc::UnboundedSender<LocalEvent>,
    events: mpsc::UnboundedReceiver<LocalEvent>,
    tasks: JoinSet<()>,
}

impl Tunnel {
    /// Each of the `listeners` stands in for a socket of the other host.
    pub fn new(listeners: Vec<(Socket, UnixListener)>, targets: HashMap<Socket, PathBuf>) -> Self {
        let (report, events) = mpsc::unbounded_channel();
        let mut tasks = JoinSet::new();
        for (socket, mut listener) in listeners {
            let report = report.clone();
            tasks.spawn(async move {
                for number in 0.. {
                    let (stream, _) = Listener::accept(&mut listener).await;
                    let _ = report.send(LocalEvent::Accepted((socket, number), stream));
                }
            });
        }
        Self { targets, writers: HashMap::new(), report, events, tasks }
    }

    /// The next segment to send to the other side. Safe to cancel.
    pub async fn outgoing(&mut self) -> Segment {
        let ((socket, connection), event) = match self.events.recv().await.expect("we hold a sender") {
            LocalEvent::Accepted(connection, stream) => {
                self.carry(connection, async { Ok(stream) });
                (connection, Event::Open(true))
            }
            LocalEvent::Read(connection, data) => (connection, Event::Data(data)),
            LocalEvent::Closed(connection) => {
                self.writers.remove(&connection);
                while self.tasks.try_join_next().is_some() {}
                (connection, Event::Close(true))
            }
        };
        let rank = match socket {
            Socket::Shard(rank) => Some(rank),
            Socket::Store => None,
        };
        Segment { rank, connection, event: Some(event) }
    }

    /// Takes a segment that the other side sent.
    pub fn deliver(&mut self, segment: Segment) {
        let socket = segment.rank.map_or(Socket::Store, Socket::Shard);
        let connection = (socket, segment.connection);
        match segment.event {
            Some(Event::Open(_)) => {
                let path = self.targets.get(&socket).cloned().ok_or(io::ErrorKind::NotFound);
                self.carry(connection, async move { UnixStream::connect(path?).await });
            }
            Some(Event::Data(data)) => _ = self.writers.get(&connection).map(|writer| writer.send(data)),
            // What is still waiting is written first.
            Some(Event::Close(_)) | None => _ = self.writers.remove(&connection),
        }
    }

    fn carry(
        &mut self,
        connection: Connection,
        opening: impl Future<Output = io::Result<UnixStream>> + Send + 'static,
    ) {
        let (writer, to_write) = mpsc::unbounded_channel();
        self.writers.insert(connection, writer);
        let report = self.report.clone();
        self.tasks.spawn(async move {
            if let Ok(stream) = opening.await {
                copy_both_ways(stream, to_write, |data| _ = report.send(LocalEvent::Read(connection, data)))
                    .await;
            }
            let _ = report.send(LocalEvent::Closed(connection));
        });
    }
}

/// Returns when either end has closed.
async fn copy_both_ways(
    mut stream: UnixStream,
    mut to_write: mpsc::UnboundedReceiver<Vec<u8>>,
    on_read: impl Fn(Vec<u8>),
) {
    let (mut reader, mut writer) = stream.split();
    let read = async {
        let mut buffer = vec![0; MAX_SEGMENT_BYTES];
        while let Ok(length @ 1..) = reader.read(&mut buffer).await {
            on_read(buffer[..length].to_vec());
        }
    };
    let write = async {
        while let Some(data) = to_write.recv().await {
            // If the program has gone, reading ends too, once its last words have been passed on.
            let _ = writer.write_all(&data).await;
        }
    };
    tokio::select! {
        () = read => {}
        () = write => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::future::join_all;
    use std::path::Path;

    /// `near-0` in the folder leads to `far-0`. `near-1` leads to a socket that the far side does not offer.
    fn join_two_ends(folder: &Path) {
        let listen = |rank| UnixListener::bind(folder.join(format!("near-{rank}"))).unwrap();
        let listeners = [0, 1].map(|rank| (Socket::Shard(rank), listen(rank)));
        let mut near = Tunnel::new(listeners.into(), HashMap::new());
        let mut far = Tunnel::new(Vec::new(), [(Socket::Shard(0), folder.join("far-0"))].into());
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    segment = near.outgoing() => far.deliver(segment),
                    segment = far.outgoing() => near.deliver(segment),
                }
            }
        });
    }

    #[tokio::test]
    async fn connections_stay_apart_and_all_that_was_written_arrives_before_the_close() {
        const LENGTH: usize = 1 << 20;
        let folder = tempfile::tempdir().unwrap();
        let server = UnixListener::bind(folder.path().join("far-0")).unwrap();
        tokio::spawn(async move {
            while let Ok((mut stream, _)) = server.accept().await {
                tokio::spawn(async move {
                    let mut request = vec![0; LENGTH];
                    stream.read_exact(&mut request).await.unwrap();
                    stream.write_all(&request).await.unwrap();
                });
            }
        });
        join_two_ends(folder.path());
        let call = async |seed| {
            let (mut request, mut echo) = (vec![0; LENGTH], Vec::new());
            fastrand::Rng::with_seed(seed).fill(&mut request);
            let mut stream = UnixStream::connect(folder.path().join("near-0")).await.unwrap();
            stream.write_all(&request).await.unwrap();
            stream.read_to_end(&mut echo).await.unwrap();
            assert!(echo == request);
        };
        join_all((0..3).map(call)).await;
    }

    #[tokio::test]
    async fn a_connection_to_a_socket_that_is_dead_or_not_offered_is_closed() {
        let folder = tempfile::tempdir().unwrap();
        join_two_ends(folder.path());
        for name in ["near-0", "near-1"] {
            let mut stream = UnixStream::connect(folder.path().join(name)).await.unwrap();
            assert_eq!(stream.read(&mut [0]).await.unwrap(), 0);
        }
    }
}
