//! How much memory an answer takes, from its place in the scheduler to its part of the reply.

use super::{
    Service,
    generation::{Delivery, GenerationRequest, Piece},
    relay::ASSURED_TOKENS,
};
use crate::{scheduler::Token, text::Vocabulary};

/// The channel of its events, its readers, its trace and its part of a reply's envelope.
pub const ANSWER_BYTES: usize = 12 << 10;
/// A token in the scheduler and its prefix keys, in each shard and on its way there, and in the n-grams of `--speculate`.
const SCHEDULED_TOKEN_BYTES: usize = 24;
const SHARD_TOKEN_BYTES: usize = 8;
const NGRAM_BYTES: usize = 64;
/// An event that waits for a client who reads slowly, and each alternative in it.
const EVENT_BYTES: usize = 64;
const ALTERNATIVE_BYTES: usize = 16;
/// An entry of `logit_bias`, in the launcher and in each shard.
const BIAS_BYTES: usize = 32;
const SHARD_BIAS_BYTES: usize = 16;

/// A byte of text is copied as it is parsed for calls, joined, validated, escaped and written.
const TEXT_COPIES: usize = 12;
/// The text that a token is expected to have. An answer with more takes the rest as it comes.
const USUAL_TOKEN_LENGTH: usize = 4;
/// An id in `token_ids`.
const ID_BYTES: usize = 16;
/// A token that a reply lists by itself, and each of its log-probabilities, apart from their text.
const LISTED_TOKEN_BYTES: usize = 256;
const LOGPROB_BYTES: usize = 280;

/// What an answer takes before it starts.
#[derive(Clone, Copy)]
pub struct AnswerSize {
    /// Its prompt and its first tokens, even if those stay unread.
    pub sequence: usize,
    /// Its part of the reply.
    pub reply: usize,
}

impl AnswerSize {
    /// Even for those tokens, a list of log-probabilities can be large. At most `listing_limit`
    /// bytes are taken for it now, and the rest as it grows.
    pub fn of(
        service: &Service,
        request: &GenerationRequest,
        delivery: Delivery,
        listing_limit: usize,
    ) -> Self {
        let (prompt, top) = (request.prompt.len(), request.sampling.top_n as usize);
        let new = request.max_new_tokens.min(ASSURED_TOKENS);
        let sequence = ANSWER_BYTES
            + prompt * sequence_token_bytes(service)
            + new * token_bytes(service, request)
            + settings_bytes(service, request)
            // Each shard keeps a sequence's image files until it has computed them.
            + service.shards as usize * request.images.iter().map(|placed| placed.image.data.len()).sum::<usize>();
        let text = USUAL_TOKEN_LENGTH * TEXT_COPIES;
        let listed = LISTED_TOKEN_BYTES + (1 + top) * (LOGPROB_BYTES + text);
        let scored = if request.score_prompt { prompt * listed } else { 0 };
        let listing = if delivery == Delivery::Listed { listing_limit.min(new * listed) } else { 0 };
        Self {
            sequence,
            reply: request.echoed_bytes * TEXT_COPIES + scored + new * (ID_BYTES + text) + listing,
        }
    }
}

pub fn sequence_token_bytes(service: &Service) -> usize {
    let ngrams = if service.speculates { NGRAM_BYTES } else { 0 };
    SCHEDULED_TOKEN_BYTES + service.shards as usize * SHARD_TOKEN_BYTES + ngrams
}

/// An answer under a grammar has a mask in the launcher, and one in each shard and on its way there.
pub fn mask_bytes(service: &Service) -> usize {
    (1 + 2 * service.shards as usize) * service.model_vocabulary.div_ceil(8) as usize
}

/// What a new token takes until it is read.
pub fn token_bytes(service: &Service, request: &GenerationRequest) -> usize {
    sequence_token_bytes(service) + EVENT_BYTES + request.sampling.top_n as usize * ALTERNATIVE_BYTES
}

/// What each copy of a request takes, apart from its prompt.
pub fn settings_bytes(service: &Service, request: &GenerationRequest) -> usize {
    let bias = BIAS_BYTES + service.shards as usize * SHARD_BIAS_BYTES;
    super::sampling::item_count(&request.sampling) * bias + request.stops.len() * size_of::<usize>()
}

/// What a piece really adds to the reply.
pub fn piece_bytes(piece: &Piece, delivery: Delivery, vocabulary: &Vocabulary) -> usize {
    let text = |id: u32| vocabulary.token_length(id) * TEXT_COPIES;
    let listed = |token: &Token| {
        let ids = token.top.iter().map(|&(id, _)| id).chain([token.id]);
        LISTED_TOKEN_BYTES + ids.map(|id| LOGPROB_BYTES + text(id)).sum::<usize>()
    };
    let new = piece.token.iter().map(|token| {
        ID_BYTES + text(token.id) + if delivery == Delivery::Listed { listed(token) } else { 0 }
    });
    piece.scored.iter().map(listed).chain(new).sum()
}
