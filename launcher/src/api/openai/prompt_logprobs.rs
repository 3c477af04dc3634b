//! vLLM's `prompt_logprobs`: for each token of the prompt but the first, that token and the likeliest ones by id.

use crate::{api::generation::Piece, scheduler::Token, text::Vocabulary};
use serde::Serialize;
use std::sync::Arc;
use utoipa::ToSchema;

#[derive(Serialize, ToSchema)]
#[schema(value_type = Vec<Option<HashMap<String, RankedToken>>>)]
pub struct PromptLogprobs(Vec<Option<Position>>);

/// Its members keep their order, since some clients take the first for the prompt's own token.
struct Position(Vec<(u32, RankedToken)>);

impl Serialize for Position {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(id, token)| (id, token)))
    }
}

#[derive(Serialize, ToSchema)]
struct RankedToken {
    logprob: Option<f64>,
    /// From 1. Null for a prompt's token that is not among the alternatives
    rank: Option<usize>,
    decoded_token: String,
}

pub struct PromptScorer {
    vocabulary: Arc<Vocabulary>,
    top_n: usize,
}

impl PromptScorer {
    pub fn new(vocabulary: Arc<Vocabulary>, top_n: u32) -> Self {
        Self { vocabulary, top_n: top_n as usize }
    }

    pub fn render(&self, pieces: &[Piece]) -> PromptLogprobs {
        let scored = pieces.iter().flat_map(|piece| &piece.scored).map(|token| Some(self.position(token)));
        PromptLogprobs([None].into_iter().chain(scored).collect())
    }

    fn position(&self, token: &Token) -> Position {
        let ranked = |id: u32, logprob: Option<f32>| {
            let rank = token.top.iter().position(|&(other, _)| other == id).map(|place| place + 1);
            (
                id,
                RankedToken {
                    logprob: logprob.map(f64::from),
                    rank,
                    decoded_token: self.vocabulary.token_text(id),
                },
            )
        };
        let others = token.top.iter().take(self.top_n).filter(|(id, _)| *id != token.id);
        let others = others.map(|&(id, logprob)| ranked(id, Some(logprob)));
        Position([ranked(token.id, token.logprob)].into_iter().chain(others).collect())
    }
}
