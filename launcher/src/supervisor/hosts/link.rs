//! A connection between two launchers that hold the same token. It is signed, and not encrypted.
//!
//! Each side sends a greeting and a random number. The key is an HMAC of both numbers under the token, so
//! the token never travels and a recording is of no use later. Every frame then carries an HMAC of its
//! direction, its position and its content. The first frame each way is empty, and is the proof.

use hmac::{Hmac, KeyInit, Mac};
use prost::Message;
use sha2::Sha256;
use std::{io, net::IpAddr, time::Duration};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    net::TcpStream,
    sync::mpsc,
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;

const LEADER: &[u8; 16] = b"shardline leader";
const WORKER: &[u8; 16] = b"shardline worker";
const TAG_BYTES: usize = 32;
/// Far more than a deployment or a traceback takes.
const LONGEST_FRAME: u32 = 16 << 20;
const PULSE: Duration = Duration::from_millis(200);
const FAREWELL: Duration = Duration::from_secs(1);
pub const HANDSHAKE: Duration = Duration::from_secs(5);

/// Not `Debug`, so that it cannot be logged.
#[derive(Clone)]
pub struct Token(Hmac<Sha256>);

impl Token {
    /// Space around the secret does not count, since files tend to end with a newline.
    pub fn new(secret: &[u8]) -> Option<Self> {
        let secret = Some(secret.trim_ascii()).filter(|secret| !secret.is_empty())?;
        Hmac::new_from_slice(secret).ok().map(Self)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Leader,
    Worker,
}

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("it does not speak Shardline's protocol")]
    Stranger,
    #[error("it does not hold the same `{}`", super::TOKEN_VARIABLE)]
    WrongToken,
    #[error("a message from it was damaged or forged")]
    Forged,
    #[error("it was silent for {} s", .0.as_secs_f64())]
    Silent(Duration),
    #[error("it closed the connection")]
    Closed,
    #[error("{0}")]
    Io(io::Error),
}

impl From<io::Error> for LinkError {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        if matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe) {
            Self::Closed
        } else {
            Self::Io(error)
        }
    }
}

/// Signs or checks the frames of one direction.
struct Signer {
    keyed: Hmac<Sha256>,
    frames: u64,
}

impl Signer {
    fn new(token: &Token, sender: &[u8], nonces: [[u8; 32]; 2]) -> Self {
        let key = token.0.clone().chain_update(sender).chain_update(nonces.as_flattened()).finalize();
        Self { keyed: Hmac::new_from_slice(&key.into_bytes()).expect("HMAC takes any key"), frames: 0 }
    }

    fn next(&mut self, content: &[u8]) -> Hmac<Sha256> {
        self.frames += 1;
        self.keyed.clone().chain_update(self.frames.to_be_bytes()).chain_update(content)
    }

    async fn write(&mut self, stream: &mut (impl AsyncWrite + Unpin), content: &[u8]) -> io::Result<()> {
        let tag = self.next(content).finalize().into_bytes();
        stream.write_all(&[&(content.len() as u32).to_be_bytes()[..], content, &tag[..]].concat()).await
    }

    async fn read(
        &mut self,
        stream: &mut (impl AsyncRead + Unpin),
        longest: u32,
    ) -> Result<Vec<u8>, LinkError> {
        let length =
            Some(stream.read_u32().await?).filter(|length| *length <= longest).ok_or(LinkError::Forged)?;
        let (mut content, mut tag) = (vec![0; length as usize], [0; TAG_BYTES]);
        stream.read_exact(&mut content).await?;
        stream.read_exact(&mut tag).await?;
        self.next(&content).verify_slice(&tag).map_err(|_| LinkError::Forged)?;
        Ok(content)
    }
}

/// The signers of what we send, and of what we receive.
async fn shake_hands(stream: &mut TcpStream, side: Side, token: &Token) -> Result<[Signer; 2], LinkError> {
    let (we, they) = if side == Side::Leader { (LEADER, WORKER) } else { (WORKER, LEADER) };
    let (mut ours, mut theirs, mut greeting) = ([0; 32], [0; 32], [0; 16]);
    getrandom::fill(&mut ours).map_err(|error| io::Error::other(error.to_string()))?;
    stream.write_all(&[&we[..], &ours].concat()).await?;
    stream.read_exact(&mut greeting).await?;
    if greeting != *they {
        return Err(LinkError::Stranger);
    }
    stream.read_exact(&mut theirs).await?;
    let (mut sending, mut receiving) =
        (Signer::new(token, we, [ours, theirs]), Signer::new(token, they, [theirs, ours]));
    // The leader proves itself last, so that a caller without the token gets nothing to guess it from.
    if side == Side::Worker {
        sending.write(stream, &[]).await?;
    }
    match receiving.read(stream, 0).await {
        Ok(_) if side == Side::Leader => sending.write(stream, &[]).await?,
        Ok(_) => {}
        Err(LinkError::Forged) => {
            // A proof that cannot be right tells the other side why we hang up.
            let _ = stream.write_all(&[0; 4 + TAG_BYTES]).await;
            return Err(LinkError::WrongToken);
        }
        Err(error) => return Err(error),
    }
    Ok([sending, receiving])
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
    pub async fn open(
        mut stream: TcpStream,
        side: Side,
        token: &Token,
        patience: Duration,
    ) -> Result<Self, LinkError> {
        stream.set_nodelay(true)?;
        let (own_address, peer_address) =
            (stream.local_addr()?.ip().to_canonical(), stream.peer_addr()?.ip().to_canonical());
        let signers = timeout(HANDSHAKE, shake_hands(&mut stream, side, token)).await;
        let [mut sending, mut receiving] = signers.map_err(|_| LinkError::Silent(HANDSHAKE))??;
        let ((outgoing, mut to_send), (received, incoming)) =
            (mpsc::unbounded_channel::<Out>(), mpsc::unbounded_channel());
        let (reader, mut writer) = stream.into_split();
        let send = async move {
            loop {
                let content = match timeout(PULSE, to_send.recv()).await {
                    Ok(Some(message)) => message.encode_to_vec(),
                    Ok(None) => return,
                    Err(_) => Vec::new(),
                };
                // The receiving task notices too, and says why.
                if sending.write(&mut writer, &content).await.is_err() {
                    return;
                }
            }
        };
        let receive = async move {
            let mut reader = BufReader::new(reader);
            let error = loop {
                match timeout(patience, receiving.read(&mut reader, LONGEST_FRAME)).await {
                    Ok(Ok(content)) if content.is_empty() => {}
                    Ok(Ok(content)) => {
                        _ = received.send(In::decode(&content[..]).map_err(|_| LinkError::Stranger))
                    }
                    Ok(Err(error)) => break error,
                    Err(_) => break LinkError::Silent(patience),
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

#[cfg(test)]
mod tests {
    use super::*;
    use tokio::net::TcpListener;

    type Opened = Result<Link<String, String>, LinkError>;

    async fn meet(leader: &str, worker: &str) -> (Opened, Opened) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let calling = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let open = async |stream, side, secret: &str| {
            Link::open(stream, side, &Token::new(secret.as_bytes()).unwrap(), Duration::from_secs(600)).await
        };
        let called = listener.accept().await.unwrap().0;
        tokio::join!(open(called, Side::Leader, leader), open(calling, Side::Worker, worker))
    }

    #[tokio::test]
    async fn last_words_arrive_before_the_end() {
        let (leader, worker) = meet("sesame", "sesame\n").await;
        let mut worker = worker.unwrap();
        let listen = async move { (worker.receive().await, worker.receive().await) };
        let ((), (first, second)) = tokio::join!(leader.unwrap().close_with("bye".into()), listen);
        assert_eq!(first.unwrap(), "bye");
        assert!(matches!(second, Err(LinkError::Closed)));
    }

    #[tokio::test]
    async fn both_sides_learn_that_their_tokens_differ() {
        let outcomes = meet("sesame", "barley").await;
        assert!(matches!(outcomes, (Err(LinkError::WrongToken), Err(LinkError::WrongToken))));
    }

    #[tokio::test]
    async fn a_frame_counts_only_unchanged_once_and_in_its_own_direction_and_connection() {
        let signer = |sender, nonce| Signer::new(&Token::new(b"sesame").unwrap(), sender, [[nonce; 32]; 2]);
        let mut frame = Vec::new();
        signer(LEADER, 1).write(&mut frame, b"stop").await.unwrap();
        let accepts = async |signer: &mut Signer, mut frame: &[u8]| signer.read(&mut frame, 4).await.is_ok();
        let mut receiver = signer(LEADER, 1);
        assert!(accepts(&mut receiver, &frame).await);
        assert!(!accepts(&mut receiver, &frame).await);
        assert!(!accepts(&mut signer(WORKER, 1), &frame).await);
        assert!(!accepts(&mut signer(LEADER, 2), &frame).await);
        frame[4] ^= 1;
        assert!(!accepts(&mut signer(LEADER, 1), &frame).await);
    }
}
