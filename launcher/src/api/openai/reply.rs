//! The envelope around a reply's choices, whole or in chunks.

use super::prompt_logprobs::{PromptLogprobs, PromptScorer};
use crate::api::{
    generation::{Finish, Piece, Pieces},
    sse,
    workers::Queue,
};
use axum::response::sse::Event;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde::Serialize;
use utoipa::ToSchema;

#[derive(Serialize, ToSchema)]
pub struct Envelope<P> {
    id: String,
    object: &'static str,
    created: i64,
    model: String,
    system_fingerprint: &'static str,
    #[schema(inline)]
    choices: Vec<Numbered<P>>,
    usage: Option<Usage>,
    /// In a chat, if it was asked for
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<PromptLogprobs>,
}

#[derive(Serialize, ToSchema)]
pub struct Numbered<P> {
    index: usize,
    #[serde(flatten)]
    part: P,
    /// `stop`, `length` or `tool_calls`
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
    /// In a completion, if it was asked for
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<PromptLogprobs>,
}

#[derive(Serialize, ToSchema)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
    /// In a chat
    #[serde(skip_serializing_if = "Option::is_none")]
    completion_tokens_details: Option<CompletionDetails>,
}

#[derive(Serialize, ToSchema)]
struct CompletionDetails {
    /// Of `completion_tokens`, those of the thinking and its markers
    reasoning_tokens: usize,
}

#[derive(Serialize, ToSchema)]
struct PromptDetails {
    /// Of `prompt_tokens`, those that were found in the prefix cache
    cached_tokens: usize,
}

/// One choice of a reply, in its route's format.
pub trait Choice: Clone + Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    /// Whether a choice's last chunk has the usage so far even unasked, as in TGI.
    const VOLUNTEERS_USAGE: bool;
    const IS_CHAT: bool;
    type Part: Serialize + Send;

    /// The route's own keys for the next pieces: one while streaming, else all.
    fn render(&mut self, pieces: &[Piece], streaming: bool) -> Self::Part;

    fn has_called(&self) -> bool {
        false
    }
}

pub struct Reply<C> {
    pub return_token_ids: bool,
    pub include_usage: bool,
    pub continuous_usage: bool,
    pub prompt_logprobs: Option<PromptScorer>,
    /// How many choices in a row have the same prompt, which counts once.
    pub copies: usize,
    choices: Vec<C>,
    id: String,
    created: i64,
    model: String,
    prompt_tokens: usize,
    cached_tokens: usize,
    completion_tokens: usize,
    reasoning_tokens: usize,
}

impl<C: Choice> Reply<C> {
    pub fn new(model: String, choices: Vec<C>, prompt_tokens: usize) -> Self {
        Self {
            return_token_ids: false,
            include_usage: false,
            continuous_usage: false,
            prompt_logprobs: None,
            copies: 1,
            choices,
            id: format!("{}-{:032x}", C::ID_PREFIX, fastrand::u128(..)),
            created: jiff::Timestamp::now().as_second(),
            model,
            prompt_tokens,
            cached_tokens: 0,
            completion_tokens: 0,
            reasoning_tokens: 0,
        }
    }

    pub fn whole(mut self, answers: &[Vec<Piece>]) -> Envelope<C::Part> {
        let choices =
            answers.iter().enumerate().map(|(index, pieces)| self.choice(index, pieces, false)).collect();
        let scorer = self.prompt_logprobs.as_ref().filter(|_| C::IS_CHAT);
        Envelope {
            prompt_logprobs: scorer.map(|scorer| scorer.render(&answers[0])),
            ..self.envelope(C::OBJECT, choices, true)
        }
    }

    pub fn chunks(self, generations: Vec<Pieces>, queue: Queue) -> impl Stream<Item = Event> {
        let numbered = generations
            .into_iter()
            .enumerate()
            .map(|(index, pieces)| pieces.map_ok(move |piece| (index, piece)));
        // The state is the reply, all choices' pieces and the workers' queue. It is `None` after the last event.
        let chunks =
            stream::unfold(Some((self, stream::select_all(numbered), queue)), move |open| async move {
                let (mut reply, mut pieces, queue) = open?;
                let Some(next) = pieces.next().await else {
                    let usage =
                        reply.include_usage.then(|| reply.envelope(C::CHUNK_OBJECT, Vec::new(), true));
                    return usage.map(|usage| (sse::event(&usage), None));
                };
                let rendered = async {
                    let (index, piece) = next?;
                    let holds_prompt = !piece.scored.is_empty();
                    let render = move || (reply.chunk(index, piece), reply);
                    queue.run_if(holds_prompt, render).await
                };
                Some(match rendered.await {
                    Ok((event, reply)) => (event, Some((reply, pieces, queue))),
                    Err(error) => (sse::event(&error.counted().openai_body()), None),
                })
            });
        chunks.chain(stream::iter([Event::default().data("[DONE]")]))
    }

    fn chunk(&mut self, index: usize, piece: Piece) -> Event {
        let volunteers_usage = C::VOLUNTEERS_USAGE && !self.include_usage && piece.finish.is_some();
        let with_usage = self.continuous_usage || volunteers_usage;
        let choice = self.choice(index, &[piece], true);
        sse::event(&self.envelope(C::CHUNK_OBJECT, vec![choice], with_usage))
    }

    fn choice(&mut self, index: usize, pieces: &[Piece], streaming: bool) -> Numbered<C::Part> {
        let ids: Vec<_> = pieces.iter().flat_map(Piece::ids).collect();
        self.completion_tokens += ids.len();
        self.reasoning_tokens += pieces.iter().map(|piece| piece.thought_tokens).sum::<usize>();
        if let Some(timing) = pieces.last().and_then(|last| last.timing)
            && index.is_multiple_of(self.copies)
        {
            self.cached_tokens += timing.cached_tokens;
        }
        let choice = &mut self.choices[index];
        let part = choice.render(pieces, streaming);
        let finish_reason = pieces.last().and_then(|last| last.finish).map(|finish| match finish {
            Finish::Length => "length",
            _ if choice.has_called() => "tool_calls",
            _ => "stop",
        });
        let prompt_logprobs =
            self.prompt_logprobs.as_ref().filter(|_| !C::IS_CHAT).map(|scorer| scorer.render(pieces));
        Numbered {
            index,
            part,
            finish_reason,
            token_ids: self.return_token_ids.then_some(ids),
            prompt_logprobs,
        }
    }

    fn envelope(
        &self,
        object: &'static str,
        choices: Vec<Numbered<C::Part>>,
        with_usage: bool,
    ) -> Envelope<C::Part> {
        let Self { prompt_tokens, cached_tokens, completion_tokens, reasoning_tokens, .. } = *self;
        let usage = Usage {
            prompt_tokens,
            completion_tokens,
            total_tokens: prompt_tokens + completion_tokens,
            prompt_tokens_details: PromptDetails { cached_tokens },
            completion_tokens_details: C::IS_CHAT.then_some(CompletionDetails { reasoning_tokens }),
        };
        Envelope {
            id: self.id.clone(),
            object,
            created: self.created,
            model: self.model.clone(),
            system_fingerprint: concat!(env!("CARGO_PKG_VERSION"), "-native"),
            choices,
            usage: with_usage.then_some(usage),
            prompt_logprobs: None,
        }
    }
}
