//! `/v1/completions`.

use super::{
    common::{Common, Translated},
    reply::Choice,
};
use crate::{
    api::{
        Job, Service,
        answer_size::settings_bytes,
        body,
        error::{ApiError, Result},
        generation::{GenerationRequest, Piece},
        tokenizing::Wanted,
        validate,
    },
    proto::shard::sampling::Logprobs,
    scheduler::Token,
    text::{Decoder, Vocabulary},
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use std::sync::Arc;
use utoipa::ToSchema;

#[derive(Deserialize, ToSchema)]
pub struct CompletionFields {
    /// Puts the prompt in front, with its log-probabilities. `max_tokens` may then be 0
    echo: Option<bool>,
    /// Gives log-probabilities, with so many alternatives
    #[schema(value_type = Option<u32>)]
    logprobs: Option<Value>,
    /// With false, a text gets no start token
    add_special_tokens: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Prompt {
    Text(String),
    Ids(Vec<u32>),
}

pub fn translate(job: &Job, body: &Value) -> Result<Translated<TextChoice>> {
    let mut common = Common::read(job, body, &Default::default())?;
    let CompletionFields { echo, logprobs, add_special_tokens } = body::parse(body)?;
    let echo = echo == Some(true);
    // Some clients send the chat route's boolean.
    let logprobs = logprobs
        .filter(|value| *value != false)
        .map(|value| value.as_i64().unwrap_or(if value == true { 0 } else { -1 }));
    if logprobs.is_some() {
        common.request.sampling.set_logprobs(Logprobs::Raw);
        common.request.sampling.top_n = validate::top_n(job, "logprobs", logprobs)?;
        common.request.score_prompt = echo;
    }

    let vocabulary = &job.text.vocabulary;
    let mut requests = Vec::new();
    let prompts = prompts(job, &body["prompt"])?;
    common.check_answers(job, prompts.len())?;
    job.keep(prompts.len() * settings_bytes(job, &common.request))?;
    for prompt in prompts {
        let (ids, text) = match prompt {
            Prompt::Text(text) => {
                (job.encode("prompt", &text, add_special_tokens != Some(false), Wanted::Prompt)?, Some(text))
            }
            Prompt::Ids(ids) => (job.keep(size_of_val(&ids[..])).map(|()| ids)?, None),
        };
        validate::prompt(job, "prompt", &ids)?;
        let max_new_tokens =
            validate::new_tokens(job, "max_tokens", common.fields.max_tokens, i64::from(!echo), ids.len())?;
        let text = text.map_or_else(|| job.decode(&ids), Ok)?;
        let echoed_bytes = if echo { text.len() } else { 0 };
        job.keep(echoed_bytes)?;
        common.input.add(&text, &ids);
        let choice = TextChoice {
            vocabulary: vocabulary.clone(),
            logprobs: logprobs.is_some(),
            top_n: common.request.sampling.top_n as usize,
            offset: text.chars().count(),
            echo: echo.then(|| (text.into(), ids[0])),
        };
        requests.push((
            GenerationRequest { prompt: ids, max_new_tokens, echoed_bytes, ..common.request.clone() },
            choice,
        ));
    }
    Ok(common.finish(job, requests))
}

fn prompts(service: &Service, given: &Value) -> Result<Vec<Prompt>> {
    let max_prompts = service.options.max_client_batch_size;
    match Prompt::deserialize(given).map(|one| vec![one]).or_else(|_| Vec::deserialize(given)) {
        Ok(prompts) if prompts.len() <= max_prompts => Ok(prompts),
        Ok(prompts) => {
            let complaint =
                format!("holds {} prompts, and `--max-client-batch-size` is {max_prompts}", prompts.len());
            Err(ApiError::invalid("prompt", complaint).of_kind("batch size exceeded"))
        }
        Err(_) => {
            Err(ApiError::invalid("prompt", "must be a string, a list of token ids, or a list of either"))
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct TextPart {
    text: String,
    logprobs: Option<TextLogprobs>,
}

#[derive(Serialize, ToSchema)]
struct TextLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f64>>,
    #[schema(value_type = Vec<Option<HashMap<String, f32>>>)]
    top_logprobs: Vec<Option<Map<String, Value>>>,
    text_offset: Vec<usize>,
}

#[derive(Clone)]
pub struct TextChoice {
    vocabulary: Arc<Vocabulary>,
    logprobs: bool,
    /// The shards may give more, for `prompt_logprobs`.
    top_n: usize,
    /// The prompt and its first token, until they have been sent.
    echo: Option<(Arc<str>, u32)>,
    /// Characters in the prompt and the answer so far.
    offset: usize,
}

impl Choice for TextChoice {
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = Self::OBJECT;
    const VOLUNTEERS_USAGE: bool = true;
    const IS_CHAT: bool = false;
    type Part = TextPart;

    fn render(&mut self, pieces: &[Piece], _streaming: bool) -> TextPart {
        let (prompt, first_id) = self.echo.take().unzip();
        let text =
            pieces.iter().fold(prompt.unwrap_or_default().to_string(), |text, piece| text + &piece.text);
        if !self.logprobs {
            return TextPart { text, logprobs: None };
        }

        let first = first_id.map(|id| Token { id, ..Token::default() });
        let mut tokens: Vec<(&Token, usize)> = Vec::new();
        let (mut decoder, mut offset) = (Decoder::new(self.vocabulary.clone(), &[]), 0);
        let scored = pieces.iter().flat_map(|piece| &piece.scored).filter(|_| first_id.is_some());
        for token in first.iter().chain(scored) {
            tokens.push((token, offset.min(self.offset)));
            // A start token that the tokenizer added is not in the text.
            if tokens.len() > 1
                || !self.vocabulary.is_special(token.id)
                || text.starts_with(&self.vocabulary.decode(&[token.id]))
            {
                offset += decoder.push(token.id).chars().count();
            }
        }
        for piece in pieces {
            tokens.extend(piece.token.as_ref().map(|token| (token, self.offset)));
            self.offset += piece.text.chars().count();
        }
        let logprobs = TextLogprobs {
            tokens: tokens.iter().map(|(token, _)| self.name(token.id)).collect(),
            token_logprobs: tokens.iter().map(|(token, _)| token.logprob.map(f64::from)).collect(),
            top_logprobs: tokens.iter().map(|(token, _)| self.top(token)).collect(),
            text_offset: tokens.iter().map(|&(_, offset)| offset).collect(),
        };
        TextPart { text, logprobs: Some(logprobs) }
    }
}

impl TextChoice {
    /// Parts of characters are written as OpenAI writes them, so that two never share a name.
    fn name(&self, id: u32) -> String {
        String::from_utf8(self.vocabulary.token_bytes(id)).unwrap_or_else(|partial| {
            partial.as_bytes().iter().fold("bytes:".into(), |name, byte| format!("{name}\\x{byte:02x}"))
        })
    }

    /// The likeliest tokens and, as OpenAI has it, the actual one.
    fn top(&self, token: &Token) -> Option<Map<String, Value>> {
        let mut top = Map::new();
        for (id, logprob) in token.top.iter().copied().take(self.top_n).chain([(token.id, token.logprob?)]) {
            top.entry(self.name(id)).or_insert(logprob.into());
        }
        Some(top)
    }
}
