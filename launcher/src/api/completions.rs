//! `/v1/completions`.

use super::{
    App, Service, body,
    error::{ApiError, Result},
    generation::{GenerationRequest, Piece},
    openai::{self, Choice},
    validate,
};
use crate::{
    proto::shard::sampling::Logprobs,
    scheduler::Token,
    text::{Decoder, Vocabulary},
};
use axum::{
    extract::{Request, State},
    response::Response,
};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use std::sync::Arc;

#[derive(Deserialize)]
struct Body {
    max_tokens: Option<i64>,
    echo: Option<bool>,
    logprobs: Option<Value>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Prompt {
    Text(String),
    Ids(Vec<u32>),
}

pub async fn completions(State(app): State<App>, request: Request) -> Response {
    openai::or_error(complete(app, request).await)
}

async fn complete(app: App, request: Request) -> Result<Response> {
    let (accepted, body) = app.accept(request).await?;
    let service = &accepted.service;
    let (mut common, mut template) = openai::read_common(&accepted, &body)?;
    // As in TGI, this route reports the served model, whatever was asked for.
    common.model = None;
    let Body { max_tokens, echo, logprobs } = body::parse(&body)?;
    let echo = echo == Some(true);
    // Some clients send the chat route's boolean.
    let logprobs = logprobs
        .filter(|value| *value != false)
        .map(|value| value.as_i64().unwrap_or(if value == true { 0 } else { -1 }));
    if logprobs.is_some() {
        template.sampling.set_logprobs(Logprobs::Raw);
        template.sampling.top_n = validate::top_n(service, "logprobs", logprobs)?;
        template.score_prompt = echo;
    }

    let vocabulary = &service.text.vocabulary;
    let mut requests = Vec::new();
    for prompt in prompts(service, &body["prompt"])? {
        let (ids, text) = match prompt {
            Prompt::Text(text) => (service.tokenize("prompt", text.clone()).await?, Some(text)),
            Prompt::Ids(ids) => (ids, None),
        };
        validate::prompt(service, "prompt", &ids)?;
        let max_new_tokens =
            validate::new_tokens(service, "max_tokens", max_tokens, i64::from(!echo), ids.len())?;
        let text = text.unwrap_or_else(|| vocabulary.decode(&ids));
        let choice = TextChoice {
            vocabulary: vocabulary.clone(),
            logprobs: logprobs.is_some(),
            offset: text.chars().count(),
            echo: echo.then(|| (text, ids.clone())),
        };
        requests.push((GenerationRequest { prompt: ids, max_new_tokens, ..template.clone() }, choice));
    }
    openai::respond(accepted, common, requests).await
}

fn prompts(service: &Service, given: &Value) -> Result<Vec<Prompt>> {
    let most = service.options.max_client_batch_size;
    match Prompt::deserialize(given).map(|one| vec![one]).or_else(|_| Vec::deserialize(given)) {
        Ok(prompts) if prompts.len() <= most => Ok(prompts),
        Ok(prompts) => {
            Err(ApiError::invalid("prompt", format!("may hold {most} prompts, and holds {}", prompts.len())))
        }
        Err(_) => {
            Err(ApiError::invalid("prompt", "must be a string, a list of token ids, or a list of either"))
        }
    }
}

struct TextChoice {
    vocabulary: Arc<Vocabulary>,
    logprobs: bool,
    /// The prompt, until it has been sent.
    echo: Option<(String, Vec<u32>)>,
    /// Characters in the prompt and the answer so far.
    offset: usize,
}

impl Choice for TextChoice {
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = Self::OBJECT;

    fn render(&mut self, pieces: &[Piece], _streaming: bool) -> Value {
        let (mut text, prompt) = self.echo.take().unwrap_or_default();
        text.extend(pieces.iter().map(|piece| piece.text.as_str()));
        if !self.logprobs {
            return json!({"text": text, "logprobs": null});
        }

        let first = prompt.first().map(|&id| Token { id, ..Token::default() });
        let mut tokens: Vec<(&Token, usize)> = Vec::new();
        let (mut decoder, mut offset) = (Decoder::new(self.vocabulary.clone(), &[]), 0);
        for token in first.iter().chain(pieces.iter().flat_map(|piece| &piece.scored)) {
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
        let column = |cell: &dyn Fn(&Token, usize) -> Value| {
            tokens.iter().map(|&(token, offset)| cell(token, offset)).collect::<Value>()
        };
        json!({"text": text, "logprobs": {
            "tokens": column(&|token, _| self.name(token.id).into()),
            "token_logprobs": column(&|token, _| token.logprob.into()),
            "top_logprobs": column(&|token, _| self.top(token)),
            "text_offset": column(&|_, offset| offset.into()),
        }})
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
    fn top(&self, token: &Token) -> Value {
        let Some(logprob) = token.logprob else { return Value::Null };
        let mut top = Map::new();
        for (id, logprob) in token.top.iter().copied().chain([(token.id, logprob)]) {
            top.entry(self.name(id)).or_insert(logprob.into());
        }
        top.into()
    }
}
