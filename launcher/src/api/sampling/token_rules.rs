//! vLLM's fields that rule tokens in or out, and that end an answer at them.

use crate::{
    api::{
        Job, body,
        error::{ApiError, Result},
        generation::GenerationRequest,
        tokenizing::Wanted,
        validate::within,
    },
    proto::shard::Ban,
};
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

pub const NAMES: &str = "min_tokens stop_token_ids allowed_token_ids bad_words";
const MAX_STOP_IDS: usize = 1024;
const MAX_BAD_WORDS: usize = 4096;
const LONGEST_WORD_BYTES: usize = 256;

#[derive(Deserialize, ToSchema)]
pub struct TokenRules {
    /// No end token, stop token or stop string ends the answer before it has so many tokens
    #[schema(minimum = 0)]
    min_tokens: Option<i64>,
    /// These end the answer, and are left out of its text as a stop string is
    stop_token_ids: Option<Vec<u32>>,
    /// No other token is sampled, not even an end token
    allowed_token_ids: Option<Vec<u32>>,
    /// The token that would complete one of these, with or without a space in front, is never sampled
    bad_words: Option<Vec<String>>,
}

impl TokenRules {
    pub fn apply(job: &Job, body: &Value, request: &mut GenerationRequest) -> Result<()> {
        let rules: Self = body::parse(body)?;
        request.min_tokens =
            within("min_tokens", rules.min_tokens, 0..=i32::MAX.into())?.unwrap_or(0) as usize;
        let stop_ids = known_ids(job, "stop_token_ids", rules.stop_token_ids)?;
        if stop_ids.len() > MAX_STOP_IDS {
            return Err(ApiError::invalid("stop_token_ids", format!("may have at most {MAX_STOP_IDS} ids")));
        }
        request.stop_ids = stop_ids.into();
        for id in known_ids(job, "allowed_token_ids", rules.allowed_token_ids)? {
            let mask = &mut request.sampling.allowed;
            mask.resize(job.model_vocabulary.div_ceil(8) as usize, 0);
            mask[id as usize / 8] |= 1 << (id % 8);
        }
        let words = rules.bad_words.unwrap_or_default();
        let is_fit = |word: &String| !word.trim().is_empty() && word.len() <= LONGEST_WORD_BYTES;
        if words.len() > MAX_BAD_WORDS || !words.iter().all(is_fit) {
            let complaint = format!(
                "must be at most {MAX_BAD_WORDS} strings of up to {LONGEST_WORD_BYTES} bytes, none blank"
            );
            return Err(ApiError::invalid("bad_words", complaint));
        }
        for word in words.iter().map(|word| word.trim_start()) {
            for spelling in [word.to_owned(), format!(" {word}")] {
                let mut after = job.encode("bad_words", &spelling, false, Wanted::All)?;
                request.sampling.bans.extend(after.pop().map(|last| Ban {
                    ids: vec![last],
                    after,
                    until: 0,
                }));
            }
        }
        Ok(())
    }
}

fn known_ids(job: &Job, field: &str, ids: Option<Vec<u32>>) -> Result<Vec<u32>> {
    let (ids, vocabulary) = (ids.unwrap_or_default(), job.model_vocabulary);
    match ids.iter().find(|&&id| id >= vocabulary) {
        Some(id) => Err(ApiError::invalid(
            field,
            format!("holds the token {id}, and the model's ids are below {vocabulary}"),
        )),
        None => Ok(ids),
    }
}
