//! How two launchers turn a TCP connection into one that is encrypted, and authenticated both ways.
//!
//! 1. The worker and then the leader send a greeting in the clear, which names the protocol's version.
//! 2. They run TLS 1.3. The leader's certificate is a throwaway, so this alone proves nothing.
//! 3. Inside TLS, the worker and then the leader send a proof: an HMAC, under the token, of the sender's role
//!    and the session's channel binding (RFC 9266). Someone in the middle has a session with each side, and
//!    their bindings differ, so a proof cannot be passed on or replayed.
//!
//! A certificate derived from the token would be shorter to write, but the leader would show it to every
//! caller, who could then test guesses at the token offline. Here a caller without it learns nothing.

use super::link::LinkError;
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use std::{io, sync::Arc, time::Duration};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::{
    TlsAcceptor, TlsConnector, TlsStream,
    rustls::{
        self, ClientConfig, ConnectionCommon, DigitallySignedStruct, ServerConfig, SignatureScheme,
        client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        crypto::{CryptoProvider, WebPkiSupportedAlgorithms, ring, verify_tls13_signature},
        pki_types::{CertificateDer, ServerName, UnixTime},
        version::TLS13,
    },
};

/// The deadline of each stage.
pub const HANDSHAKE: Duration = Duration::from_secs(5);
/// Raise its number whenever two versions could no longer tell each other their terms.
const GREETING: &[u8; 16] = b"shardline link 2";
/// How the greeting of every version begins.
const GREETING_PREFIX: &[u8] = b"shardline ";
const LEADER: &[u8] = b"leader";
const WORKER: &[u8] = b"worker";
const PROOF_BYTES: usize = 32;

pub type SecureStream = TlsStream<TcpStream>;

/// Not `Debug`, so that it cannot be logged.
#[derive(Clone)]
pub struct Token(Hmac<Sha256>);

impl Token {
    /// Space around the secret does not count, since files tend to end with a newline.
    pub fn new(secret: &[u8]) -> Option<Self> {
        let secret = Some(secret.trim_ascii()).filter(|secret| !secret.is_empty())?;
        Hmac::new_from_slice(secret).ok().map(Self)
    }

    fn proof<Side>(&self, role: &[u8], session: &ConnectionCommon<Side>) -> io::Result<Hmac<Sha256>> {
        let binding = session.export_keying_material([0; 32], b"EXPORTER-Channel-Binding", None);
        Ok(self.0.clone().chain_update(role).chain_update(binding.map_err(io::Error::other)?))
    }
}

/// The worker's side, from start to end.
pub async fn connect(mut stream: TcpStream, token: &Token) -> Result<SecureStream, LinkError> {
    in_time(async {
        stream.set_nodelay(true)?;
        stream.write_all(GREETING).await?;
        read_greeting(&mut stream).await?;
        let mut stream = start_tls(stream).await?;
        let session = stream.get_ref().1;
        let (local_proof, expected) = (token.proof(WORKER, session)?, token.proof(LEADER, session)?);
        let mut theirs = [0; PROOF_BYTES];
        stream.write_all(&local_proof.finalize().into_bytes()).await?;
        stream.flush().await?;
        stream.read_exact(&mut theirs).await?;
        expected.verify_slice(&theirs).map_err(|_| LinkError::WrongToken)?;
        Ok(stream.into())
    })
    .await
}

/// The leader's first stage, which costs it next to nothing. A stranger is sent no byte.
pub async fn answer_greeting(mut stream: TcpStream) -> Result<TcpStream, LinkError> {
    in_time(async {
        stream.set_nodelay(true)?;
        match read_greeting(&mut stream).await {
            Ok(()) => stream.write_all(GREETING).await?,
            Err(LinkError::OtherVersion) => {
                stream.write_all(GREETING).await?;
                stream.shutdown().await?;
                // Closing with bytes unread resets the connection, which could cost the caller our greeting.
                let _ = tokio::io::copy(&mut stream.take(1024), &mut tokio::io::sink()).await;
                return Err(LinkError::OtherVersion);
            }
            Err(error) => return Err(error),
        }
        Ok(stream)
    })
    .await
}

/// The leader's second stage: TLS, and the proofs.
#[derive(Clone)]
pub struct Acceptor {
    tls: TlsAcceptor,
    token: Token,
}

impl Acceptor {
    pub fn new(token: Token) -> Result<Self, Box<dyn std::error::Error>> {
        let throwaway = rcgen::generate_simple_self_signed([])?;
        let mut config = ServerConfig::builder_with_provider(provider().into())
            .with_protocol_versions(&[&TLS13])?
            .with_no_client_auth()
            .with_single_cert(vec![throwaway.cert.into()], throwaway.signing_key.into())?;
        // No session is ever resumed.
        config.send_tls13_tickets = 0;
        Ok(Self { tls: Arc::new(config).into(), token })
    }

    pub async fn accept(&self, greeted: TcpStream) -> Result<SecureStream, LinkError> {
        in_time(async {
            let mut stream = self.tls.accept(greeted).await?;
            let mut theirs = [0; PROOF_BYTES];
            stream.read_exact(&mut theirs).await?;
            let session = stream.get_ref().1;
            let is_right = self.token.proof(WORKER, session)?.verify_slice(&theirs).is_ok();
            // A proof that cannot be right tells the caller why we hang up, and nothing about the token.
            let local_proof = match is_right {
                true => self.token.proof(LEADER, session)?.finalize().into_bytes().into(),
                false => [0; PROOF_BYTES],
            };
            stream.write_all(&local_proof).await?;
            stream.flush().await?;
            if is_right { Ok(stream.into()) } else { Err(LinkError::WrongToken) }
        })
        .await
    }
}

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but the other provider is a large C build"
)]
fn provider() -> CryptoProvider {
    ring::default_provider()
}

async fn in_time<T>(stage: impl Future<Output = Result<T, LinkError>>) -> Result<T, LinkError> {
    timeout(HANDSHAKE, stage).await.map_err(|_| LinkError::Silent(HANDSHAKE))?
}

async fn read_greeting(stream: &mut TcpStream) -> Result<(), LinkError> {
    let mut greeting = [0; GREETING.len()];
    stream.read_exact(&mut greeting).await?;
    if greeting == *GREETING {
        Ok(())
    } else if greeting.starts_with(GREETING_PREFIX) {
        Err(LinkError::OtherVersion)
    } else {
        Err(LinkError::Stranger)
    }
}

async fn start_tls(stream: TcpStream) -> io::Result<tokio_rustls::client::TlsStream<TcpStream>> {
    let provider = provider();
    let verifier = AnyCertificate(provider.signature_verification_algorithms);
    let config = ClientConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&[&TLS13])
        .map_err(io::Error::other)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth();
    let leader = ServerName::from(stream.peer_addr()?.ip());
    TlsConnector::from(Arc::new(config)).connect(leader, stream).await
}

/// The leader is known by its proof, not by its certificate. It must still hold that certificate's key.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use tokio::net::TcpListener;

    type Outcome = Result<SecureStream, LinkError>;

    /// The end that was called, and the end that called.
    async fn connection() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let calling = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        (listener.accept().await.unwrap().0, calling)
    }

    fn acceptor(secret: &str) -> Acceptor {
        Acceptor::new(Token::new(secret.as_bytes()).unwrap()).unwrap()
    }

    async fn leader(stream: TcpStream, secret: &str) -> Outcome {
        acceptor(secret).accept(answer_greeting(stream).await?).await
    }

    async fn worker(stream: TcpStream, secret: &str) -> Outcome {
        connect(stream, &Token::new(secret.as_bytes()).unwrap()).await
    }

    pub async fn meet(leaders_secret: &str, workers_secret: &str) -> (Outcome, Outcome) {
        let (called, calling) = connection().await;
        tokio::join!(leader(called, leaders_secret), worker(calling, workers_secret))
    }

    /// Answers a worker as far as one can without the token.
    async fn false_leader(stream: TcpStream) -> tokio_rustls::server::TlsStream<TcpStream> {
        acceptor("barley").tls.accept(answer_greeting(stream).await.unwrap()).await.unwrap()
    }

    #[tokio::test]
    async fn both_sides_learn_that_their_tokens_differ() {
        assert!(matches!(meet("sesame", "sesame\n").await, (Ok(_), Ok(_))));
        let outcomes = meet("sesame", "barley").await;
        assert!(matches!(outcomes, (Err(LinkError::WrongToken), Err(LinkError::WrongToken))));
    }

    #[tokio::test]
    async fn proofs_that_are_passed_on_by_someone_in_the_middle_are_refused() {
        let ((from_worker, calling), (called, mut to_leader)) = (connection().await, connection().await);
        let pass_on = async {
            let mut from_worker = false_leader(from_worker).await;
            to_leader.write_all(GREETING).await.unwrap();
            read_greeting(&mut to_leader).await.unwrap();
            let mut to_leader = start_tls(to_leader).await.unwrap();
            let _ = tokio::io::copy_bidirectional(&mut from_worker, &mut to_leader).await;
        };
        let outcomes = tokio::join!(leader(called, "sesame"), worker(calling, "sesame"), pass_on);
        assert!(matches!(outcomes, (Err(LinkError::WrongToken), Err(LinkError::WrongToken), ())));
    }

    #[tokio::test]
    async fn a_worker_does_not_take_its_own_proof_for_the_leaders() {
        let (called, calling) = connection().await;
        let echo = async {
            let (mut reader, mut writer) = tokio::io::split(false_leader(called).await);
            let _ = tokio::io::copy(&mut reader, &mut writer).await;
        };
        assert!(matches!(tokio::join!(worker(calling, "sesame"), echo).0, Err(LinkError::WrongToken)));
    }

    #[tokio::test]
    async fn another_version_is_told_from_a_stranger_and_hears_our_greeting() {
        for (sent, is_shardline) in [(b"shardline link 3", true), (b"GET / HTTP/1.1\r\n", false)] {
            let (called, mut calling) = connection().await;
            let call = async move {
                let mut heard = Vec::new();
                calling.write_all(sent).await.unwrap();
                calling.read_to_end(&mut heard).await.unwrap();
                heard
            };
            let (as_leader, heard) = tokio::join!(leader(called, "sesame"), call);
            assert_eq!(heard, if is_shardline { &GREETING[..] } else { &[] });

            let (mut called, calling) = connection().await;
            called.write_all(sent).await.unwrap();
            for outcome in [as_leader, worker(calling, "sesame").await] {
                match is_shardline {
                    true => assert!(matches!(outcome, Err(LinkError::OtherVersion))),
                    false => assert!(matches!(outcome, Err(LinkError::Stranger))),
                }
            }
        }
    }
}
