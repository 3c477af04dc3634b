//! Runs each request's grammar in a process of its own, since llguidance and the validator can be neither bounded nor
//! cancelled from inside.
//!
//! In the launcher, a [`session`] for each request talks to its [`process`], and [`forker`] keeps the grammar parent
//! alive. On the other side of the [`wire`], the [`parent`] forks each [`child`], whose [`meter`] asks the launcher
//! before it uses memory or processor time.

mod child;
mod forker;
pub mod meter;
pub mod parent;
mod process;
mod session;
mod turns;
mod wire;

use crate::{
    scheduler::Mask,
    share::Account,
    text::{Text, format::Budget, schema::ArgumentTypes, specification::Specification},
};
use forker::Forker;
pub use process::Stop;
use session::Session;
use std::{io, sync::Arc, time::Duration};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, timeout_at},
};
use tokio_util::sync::{CancellationToken, DropGuard};
use turns::Queues;

/// The argument that makes our binary the grammar parent.
pub const PARENT_ARGUMENT: &str = "grammar-parent";
/// A process that is at work reports with every tick, so one that says nothing for this long is frozen.
const SILENCE: Duration = Duration::from_secs(15);

pub struct Grammars {
    forker: Arc<Forker>,
    queues: Queues,
}

type Reply<T> = oneshot::Sender<Result<T, Stop>>;

/// The session runs these in their order. Few can wait, since an answer gets no token before its mask.
enum Errand {
    Budget { answer: usize, budget: Box<Budget> },
    Mask { answer: usize, tokens: Vec<u32>, reply: Reply<Mask> },
    Drafts { answer: usize, tokens: Vec<u32>, due: Instant, reply: Reply<Vec<Mask>> },
    Validate { function: Option<String>, json: String, reply: Reply<Option<String>> },
}

/// A request's grammar. Its process is killed when this is dropped, whatever it is doing.
pub struct Compiled {
    errands: mpsc::UnboundedSender<Errand>,
    first_mask: Mask,
    pub argument_types: Arc<[ArgumentTypes]>,
    _alive: DropGuard,
}

/// One answer's place in its grammar.
pub struct Guide {
    errands: mpsc::UnboundedSender<Errand>,
    answer: usize,
    first_mask: Mask,
}

impl Grammars {
    /// `width` is the number of quick compiles that run at once, of slow ones, and of slow masks.
    pub fn new(text: &Text, model_vocabulary: u32, width: usize) -> Arc<Self> {
        let forker = Arc::new(Forker::new(text.vocabulary.clone(), model_vocabulary, &text.end_ids));
        Arc::new(Self { forker, queues: Queues::new(width) })
    }

    /// Dropping the future kills the process.
    pub async fn compile(
        self: &Arc<Self>,
        account: &Account,
        specification: Specification,
        answers: usize,
    ) -> Result<Compiled, Stop> {
        let mut session = Session::new(self.clone(), account.clone(), specification, answers).await?;
        let ((errands, inbox), (reply, compiled)) = (mpsc::unbounded_channel(), oneshot::channel());
        let dropped = CancellationToken::new();
        let _alive = dropped.clone().drop_guard();
        tokio::spawn(async move {
            dropped.run_until_cancelled(serve(&mut session, reply, inbox)).await;
            session.end_process().await;
        });
        let (first_mask, argument_types) = compiled.await.unwrap_or(Err(Stop::Died))?;
        Ok(Compiled { errands, first_mask, argument_types: argument_types.into(), _alive })
    }

    /// Kills all their processes, and waits until they are gone.
    pub async fn stop(&self) {
        self.forker.stop().await;
    }
}

async fn serve(
    session: &mut Session,
    compiled: Reply<(Mask, Vec<ArgumentTypes>)>,
    mut inbox: mpsc::UnboundedReceiver<Errand>,
) {
    let _ = compiled.send(session.compile().await);
    while let Some(errand) = inbox.recv().await {
        match errand {
            Errand::Budget { answer, budget } => session.set_budget(answer, *budget),
            Errand::Mask { answer, tokens, reply } => {
                _ = reply.send(session.mask_after(answer, &tokens).await)
            }
            Errand::Drafts { answer, tokens, due, reply } => {
                _ = reply.send(Ok(session.masks_after_drafts(answer, &tokens, due).await))
            }
            Errand::Validate { function, json, reply } => {
                _ = reply.send(session.violation(function, json).await)
            }
        }
    }
}

/// The errand is queued at once, whenever its outcome is awaited.
fn send<T, E: FnOnce(Reply<T>) -> Errand>(
    errands: &mpsc::UnboundedSender<Errand>,
    errand: E,
) -> impl Future<Output = Result<T, Stop>> + use<T, E> {
    let (reply, outcome) = oneshot::channel();
    let _ = errands.send(errand(reply));
    async { outcome.await.unwrap_or_else(|_| Err(Stop::Unavailable("the request has ended".into()))) }
}

impl Compiled {
    pub fn guide(&self, answer: usize, budget: Option<Budget>) -> Guide {
        if let Some(budget) = budget {
            let _ = self.errands.send(Errand::Budget { answer, budget: Box::new(budget) });
        }
        Guide { errands: self.errands.clone(), answer, first_mask: self.first_mask.clone() }
    }

    /// Why a call's arguments, or else the answer, do not fit their schema.
    pub async fn violation(&self, function: Option<String>, json: String) -> Result<Option<String>, Stop> {
        send(&self.errands, |reply| Errand::Validate { function, json, reply }).await
    }
}

impl Guide {
    pub fn first_mask(&self) -> Mask {
        self.first_mask.clone()
    }

    /// Takes the tokens of one step, and gives the mask for the token after them.
    pub fn mask_after(&self, tokens: Vec<u32>) -> impl Future<Output = Result<Mask, String>> + use<> {
        let answer = self.answer;
        let mask = send(&self.errands, move |reply| Errand::Mask { answer, tokens, reply });
        async { mask.await.map_err(|stop| stop.to_string()) }
    }

    /// Gives the masks after the first so many draft tokens: as many as the grammar allows, and has by `due`.
    pub fn masks_after_drafts(
        &self,
        tokens: Vec<u32>,
        due: Instant,
    ) -> impl Future<Output = Vec<Mask>> + use<> {
        let answer = self.answer;
        let masks = send(&self.errands, move |reply| Errand::Drafts { answer, tokens, due, reply });
        async move { timeout_at(due, masks).await.ok().and_then(Result::ok).unwrap_or_default() }
    }
}

/// The length of a value's JSON, which is not written.
pub fn json_bytes(value: &impl serde::Serialize) -> usize {
    struct Counter(usize);

    impl io::Write for Counter {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0 += bytes.len();
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    let mut counter = Counter(0);
    serde_json::to_writer(&mut counter, value).expect("its keys are strings");
    counter.0
}
