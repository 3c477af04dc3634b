//! The one connection between the leader and a worker, after its handshake: messages, each after its length.

use super::handshake::SecureStream;
use crate::supervisor::deadline::within;
use prost::Message;
use std::{io, net::IpAddr, time::Duration};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    sync::mpsc,
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;

/// Far more than a deployment or a traceback takes.
const MAX_FRAME_BYTES: u32 = 16 << 20;
/// How many waiting messages are sent in one write.
const MAX_FRAMES_A_WRITE: usize = 32;
const PULSE: Duration = Duration::from_millis(200);
const FAREWELL: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("it does not speak Shardline's protocol")]
    Stranger,
    #[error("it runs another version of Shardline, which cannot talk to this one")]
    OtherVersion,
    #[error("it does not hold the same `{}`", super::TOKEN_VARIABLE)]
    WrongToken,
    #[error("a message from it was damaged or forged ({0})")]
    Damaged(io::Error),
    #[error("it was silent for {} s", .0.as_secs_f64())]
    Silent(Duration),
    #[error("too many callers were waiting to show the token")]
    CrowdedOut,
    #[error("it closed the connection")]
    Closed,
    #[error("{0}")]
    Io(io::Error),
}

impl From<io::Error> for LinkError {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, InvalidData, UnexpectedEof};
        match error.kind() {
            UnexpectedEof | ConnectionReset | BrokenPipe => Self::Closed,
            // rustls gives this kind to all that it refuses.
            InvalidData => Self::Damaged(error),
            _ => Self::Io(error),
        }
    }
}

/// Tasks of its own send and receive, so each side hears of the other however busy its owner is.
pub struct Link<Out, In> {
    pub own_address: IpAddr,
    pub peer_address: IpAddr,
    outgoing: mpsc::UnboundedSender<Out>,
    incoming: mpsc::UnboundedReceiver<Result<In, LinkError>>,
    tasks: [AbortOnDropHandle<()>; 2],
}

impl<Out: Message + 'static, In: Message + Default + 'static> Link<Out, In> {
    /// The other side counts as lost once it has been silent for `patience`.
    pub fn new(stream: SecureStream, patience: Duration) -> Result<Self, LinkError> {
        let socket = stream.get_ref().0;
        let own_address = socket.local_addr()?.ip().to_canonical();
        let peer_address = socket.peer_addr()?.ip().to_canonical();
        let (outgoing, to_send) = mpsc::unbounded_channel();
        let (received, incoming) = mpsc::unbounded_channel();
        let (mut reader, writer) = tokio::io::split(stream);
        // If sending fails, the receiving task notices too, and says why.
        let send = async move { _ = write_frames(writer, to_send).await };
        let receive = async move {
            let error = loop {
                match within(patience, read_frame(&mut reader)).await {
                    Some(Ok(content)) if content.is_empty() => {}
                    Some(Ok(content)) => {
                        _ = received.send(In::decode(&content[..]).map_err(|_| LinkError::Stranger))
                    }
                    Some(Err(error)) => break error,
                    None => break LinkError::Silent(patience),
                }
            };
            let _ = received.send(Err(error));
        };
        let tasks = [tokio::spawn(send), tokio::spawn(receive)].map(AbortOnDropHandle::new);
        Ok(Self { own_address, peer_address, outgoing, incoming, tasks })
    }

    pub fn send(&self, message: Out) {
        let _ = self.outgoing.send(message);
    }

    /// Safe to cancel.
    pub async fn receive(&mut self) -> Result<In, LinkError> {
        self.incoming.recv().await.unwrap_or(Err(LinkError::Closed))
    }

    /// Sends these last words, and gives the other side a moment to read them and hang up.
    pub async fn close_with(self, message: Out) {
        self.send(message);
        drop(self.outgoing);
        let _ = timeout(FAREWELL, futures_util::future::join_all(self.tasks)).await;
    }
}

/// With nothing to send for a while it sends an empty frame, which shows that this side is alive.
async fn write_frames(
    mut writer: impl AsyncWrite + Unpin,
    mut to_send: mpsc::UnboundedReceiver<impl Message>,
) -> io::Result<()> {
    let (mut messages, mut frames) = (Vec::new(), Vec::new());
    loop {
        match timeout(PULSE, to_send.recv_many(&mut messages, MAX_FRAMES_A_WRITE)).await {
            Ok(0) => return writer.shutdown().await,
            Ok(_) => {}
            Err(_) => frames.extend(0u32.to_be_bytes()),
        }
        for message in messages.drain(..) {
            frames.extend((message.encoded_len() as u32).to_be_bytes());
            message.encode(&mut frames)?;
        }
        writer.write_all(&frames).await?;
        writer.flush().await?;
        frames.clear();
    }
}

async fn read_frame(reader: &mut (impl AsyncRead + Unpin)) -> Result<Vec<u8>, LinkError> {
    let length = reader.read_u32().await?;
    if length > MAX_FRAME_BYTES {
        return Err(LinkError::Stranger);
    }
    let mut content = vec![0; length as usize];
    reader.read_exact(&mut content).await?;
    Ok(content)
}

#[cfg(test)]
mod tests {
    use super::{super::handshake::tests::meet, *};

    fn link(stream: Result<SecureStream, LinkError>) -> Link<String, String> {
        Link::new(stream.unwrap(), Duration::from_secs(600)).unwrap()
    }

    #[tokio::test]
    async fn last_words_arrive_before_the_end() {
        let (leader, worker) = meet("sesame", "sesame").await;
        let mut worker = link(worker);
        let listen = async move { (worker.receive().await, worker.receive().await) };
        let ((), (first, second)) = tokio::join!(link(leader).close_with("bye".into()), listen);
        assert_eq!(first.unwrap(), "bye");
        assert!(matches!(second, Err(LinkError::Closed)));
    }

    #[tokio::test]
    async fn a_record_slipped_into_the_connection_ends_the_link() {
        let (leader, worker) = meet("sesame", "sesame").await;
        let record = [&[23, 3, 3, 0, 32][..], &[7; 32]].concat();
        let mut leader = leader.unwrap();
        leader.get_mut().0.write_all(&record).await.unwrap();
        assert!(matches!(link(worker).receive().await, Err(LinkError::Damaged(_))));
    }
}
