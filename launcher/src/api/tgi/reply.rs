//! TGI's replies.

use crate::{
    api::generation::{Finish, GenerationRequest, Piece},
    text::Vocabulary,
};
use serde::Serialize;
use std::sync::Arc;
use utoipa::ToSchema;

#[derive(Serialize, ToSchema)]
pub struct Generated {
    generated_text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<Details>,
}

#[derive(Serialize, ToSchema)]
struct Details {
    #[serde(flatten)]
    best: Candidate,
    /// The other candidates of `best_of`
    #[serde(skip_serializing_if = "Vec::is_empty")]
    best_of_sequences: Vec<OtherCandidate>,
}

#[derive(Serialize, ToSchema)]
struct OtherCandidate {
    generated_text: String,
    #[serde(flatten)]
    details: Candidate,
}

#[derive(Serialize, ToSchema)]
struct Candidate {
    finish_reason: FinishReason,
    generated_tokens: usize,
    seed: Option<u64>,
    prefill: Vec<PromptToken>,
    tokens: Vec<Token>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    top_tokens: Vec<Vec<Token>>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum FinishReason {
    Length,
    EosToken,
    StopSequence,
}

#[derive(Serialize, ToSchema)]
struct PromptToken {
    id: u32,
    text: String,
    logprob: Option<f32>,
}

#[derive(Serialize, ToSchema)]
struct Token {
    id: u32,
    text: String,
    logprob: Option<f32>,
    special: bool,
}

#[derive(Serialize, ToSchema)]
pub struct StreamEvent {
    /// From 1
    index: usize,
    token: Token,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    top_tokens: Vec<Token>,
    /// In the last event: the whole text
    generated_text: Option<String>,
    details: Option<StreamDetails>,
}

#[derive(Serialize, ToSchema)]
struct StreamDetails {
    finish_reason: FinishReason,
    generated_tokens: usize,
    seed: Option<u64>,
    input_length: usize,
}

/// What a reply needs of its request.
pub struct Reply {
    vocabulary: Arc<Vocabulary>,
    input_length: usize,
    /// Present if the prompt is scored.
    first_id: Option<u32>,
    /// One for each candidate, and absent where it is greedy.
    seeds: Vec<Option<u64>>,
    /// What goes before the answer. In a stream it grows to the whole `generated_text`.
    text: String,
    details: bool,
    streamed: usize,
}

impl Reply {
    pub fn new(
        vocabulary: Arc<Vocabulary>,
        request: &GenerationRequest,
        candidates: usize,
        text: String,
        details: bool,
    ) -> Self {
        let seed = |index| (request.sampling.temperature > 0.0).then(|| request.seed_of_copy(index));
        Self {
            vocabulary,
            input_length: request.prompt.len(),
            first_id: request.score_prompt.then_some(request.prompt[0]),
            seeds: (0..candidates).map(seed).collect(),
            text,
            details,
            streamed: 0,
        }
    }

    pub fn whole(&self, answers: &[Vec<Piece>]) -> Generated {
        let mut ranked: Vec<_> = answers.iter().zip(&self.seeds).collect();
        ranked.sort_by(|(one, _), (other, _)| mean_logprob(other).total_cmp(&mean_logprob(one)));
        let text = |pieces: &[Piece]| pieces.iter().fold(self.text.clone(), |text, piece| text + &piece.text);
        let (best, &seed) = ranked.remove(0);
        let other = |(pieces, &seed): (&Vec<Piece>, &Option<u64>)| OtherCandidate {
            generated_text: text(pieces),
            details: self.candidate(pieces, seed),
        };
        let details = self.details.then(|| Details {
            best: self.candidate(best, seed),
            best_of_sequences: ranked.into_iter().map(other).collect(),
        });
        Generated { generated_text: text(best), details }
    }

    pub fn event(&mut self, piece: &Piece) -> StreamEvent {
        self.text += &piece.text;
        self.streamed += 1;
        let details = piece.finish.filter(|_| self.details).map(|finish| StreamDetails {
            finish_reason: finish.into(),
            generated_tokens: self.streamed,
            seed: self.seeds[0],
            input_length: self.input_length,
        });
        StreamEvent {
            index: self.streamed,
            token: self.token(piece),
            top_tokens: self.top(piece),
            generated_text: piece.finish.map(|_| self.text.clone()),
            details,
        }
    }

    fn candidate(&self, pieces: &[Piece], seed: Option<u64>) -> Candidate {
        let scored = pieces.iter().flat_map(|piece| &piece.scored).map(|token| (token.id, token.logprob));
        let prompt = self.first_id.map(|id| (id, None)).into_iter().chain(scored);
        Candidate {
            finish_reason: pieces.last().and_then(|last| last.finish).expect("an answer ends").into(),
            generated_tokens: pieces.len(),
            seed,
            prefill: prompt
                .map(|(id, logprob)| PromptToken { id, text: self.vocabulary.token_text(id), logprob })
                .collect(),
            tokens: pieces.iter().map(|piece| self.token(piece)).collect(),
            top_tokens: pieces.iter().map(|piece| self.top(piece)).filter(|top| !top.is_empty()).collect(),
        }
    }

    /// The texts of the tokens that are not special join to the answer.
    fn token(&self, piece: &Piece) -> Token {
        let token = piece.token.as_ref().expect("at least one token is asked for");
        let special = self.vocabulary.is_special(token.id) && piece.text.is_empty();
        let text = if special { self.vocabulary.token_text(token.id) } else { piece.text.clone() };
        Token { id: token.id, text, logprob: token.logprob, special }
    }

    fn top(&self, piece: &Piece) -> Vec<Token> {
        let describe = |&(id, logprob): &(u32, f32)| Token {
            id,
            text: self.vocabulary.token_text(id),
            logprob: Some(logprob),
            special: self.vocabulary.is_special(id),
        };
        piece.token.iter().flat_map(|token| &token.top).map(describe).collect()
    }
}

fn mean_logprob(pieces: &[Piece]) -> f32 {
    pieces.iter().filter_map(|piece| piece.token.as_ref()?.logprob).sum::<f32>() / pieces.len() as f32
}

impl From<Finish> for FinishReason {
    fn from(finish: Finish) -> Self {
        match finish {
            Finish::Length => Self::Length,
            Finish::EndToken => Self::EosToken,
            Finish::StopString => Self::StopSequence,
        }
    }
}
