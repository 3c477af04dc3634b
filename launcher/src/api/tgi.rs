//! TGI's own routes: `/generate` and `/generate_stream`.

use super::{
    Accepted, App, body,
    error::{ApiError, Result},
    generation::{self, Finish, GenerationRequest, Piece},
    service::aside,
    sse,
    validate::{self, SamplingFields},
};
use crate::{proto::shard::sampling::Logprobs, scheduler::Token, text::Vocabulary};
use axum::{
    Json,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use futures_util::{Stream, StreamExt, TryStreamExt};
use serde::Deserialize;
use serde_json::{Value, json};
use std::sync::Arc;

const UNSUPPORTED: &[(&str, &[&str])] =
    &[("best_of", &["1"]), ("grammar", &[]), ("watermark", &["false"]), ("adapter_id", &[])];

#[derive(Deserialize)]
struct Body {
    inputs: String,
    parameters: Option<serde_json::Map<String, Value>>,
}

#[derive(Deserialize)]
struct Parameters {
    do_sample: Option<bool>,
    max_new_tokens: Option<i64>,
    truncate: Option<i64>,
    return_full_text: Option<bool>,
    details: Option<bool>,
    decoder_input_details: Option<bool>,
    top_n_tokens: Option<i64>,
}

/// What the reply needs of the request.
struct Reply {
    vocabulary: Arc<Vocabulary>,
    prompt: Vec<u32>,
    /// Grows to the whole `generated_text`.
    text: String,
    details: bool,
    top_tokens: bool,
    score_prompt: bool,
    seed: Option<u64>,
}

pub async fn generate(State(app): State<App>, request: Request) -> Result<Response> {
    let whole = async {
        let (reply, pieces) = start(&app, request, false).await?;
        let pieces: Vec<_> = pieces.try_collect().await?;
        aside(move || Json(reply.whole(&pieces)).into_response()).await
    };
    whole.await.map_err(ApiError::counted)
}

pub async fn generate_stream(State(app): State<App>, request: Request) -> Result<Response> {
    let (mut reply, pieces) = start(&app, request, true).await.map_err(ApiError::counted)?;
    Ok(sse::respond(pieces.enumerate().map(move |(index, piece)| {
        sse::event(
            &piece.map_or_else(|error| error.counted().tgi_body(), |piece| reply.event(index + 1, &piece)),
        )
    })))
}

async fn start(
    app: &App,
    request: Request,
    streaming: bool,
) -> Result<(Reply, impl Stream<Item = Result<Piece>> + use<>)> {
    let (accepted, body) = app.accept(request).await?;
    let (request, reply) = translate(&accepted, &body, streaming).await?;
    Ok((reply, generation::start(&accepted, request).await?))
}

async fn translate(accepted: &Accepted, body: &Value, streaming: bool) -> Result<(GenerationRequest, Reply)> {
    let service = &accepted.service;
    let Body { inputs, parameters } = body::parse(body)?;
    // TGI samples when there are no parameters at all, and is greedy when they are merely empty.
    let given = parameters.map_or(json!({"do_sample": true}), Value::Object);
    body::refuse_unsupported(&given, UNSUPPORTED)?;
    let (parameters, fields): (Parameters, SamplingFields) = (body::parse(&given)?, body::parse(&given)?);

    let mut sampling = fields.sampling(service)?;
    let temperature = validate::factor("temperature", fields.temperature)?.unwrap_or(1.0);
    let filters =
        fields.top_k.is_some() || [fields.top_p, fields.typical_p].iter().flatten().any(|&share| share < 1.0);
    let samples = parameters.do_sample == Some(true) || temperature != 1.0 || filters;
    sampling.temperature = if samples { temperature } else { 0.0 };
    sampling.top_n = validate::top_n(service, "top_n_tokens", parameters.top_n_tokens)?;
    let prompt_details = parameters.decoder_input_details == Some(true);
    if prompt_details && streaming {
        return Err(ApiError::invalid("decoder_input_details", "cannot be streamed"));
    }
    let details = prompt_details || parameters.details == Some(true);
    if details || streaming {
        sampling.set_logprobs(Logprobs::Processed);
    }
    let stops = fields.stops(service)?;
    let truncate = validate::within("truncate", parameters.truncate, 1..=service.max_input_tokens as i64)?;

    let text = if parameters.return_full_text == Some(true) { inputs.clone() } else { String::new() };
    let mut prompt = service.tokenize("inputs", inputs).await?;
    prompt.drain(..truncate.map_or(0, |kept| prompt.len().saturating_sub(kept as usize)));
    validate::prompt(service, "inputs", &prompt)?;
    let max_new_tokens =
        validate::new_tokens(service, "max_new_tokens", parameters.max_new_tokens, 1, prompt.len())?;
    let score_prompt = prompt_details && service.options.prefill_logprobs;
    let reply = Reply {
        vocabulary: service.text.vocabulary.clone(),
        prompt: prompt.clone(),
        text,
        details,
        top_tokens: sampling.top_n > 0,
        score_prompt,
        seed: samples.then_some(sampling.seed),
    };
    let request = GenerationRequest {
        prompt,
        max_new_tokens,
        sampling,
        stops,
        keep_stop: true,
        score_prompt,
        ..Default::default()
    };
    Ok((request, reply))
}

impl Reply {
    fn whole(mut self, pieces: &[Piece]) -> Value {
        self.text.extend(pieces.iter().map(|piece| piece.text.as_str()));
        let mut reply = json!({"generated_text": self.text});
        if self.details {
            reply["details"] = json!({
                "finish_reason": pieces.last().and_then(|last| last.finish).map(reason),
                "generated_tokens": pieces.len(),
                "seed": self.seed,
                "prefill": self.prefill(pieces.iter().flat_map(|piece| &piece.scored)),
                "tokens": pieces.iter().map(|piece| self.token(piece)).collect::<Value>(),
            });
            if self.top_tokens {
                reply["details"]["top_tokens"] = pieces.iter().map(|piece| self.top(piece)).collect();
            }
        }
        reply
    }

    fn event(&mut self, index: usize, piece: &Piece) -> Value {
        self.text += &piece.text;
        let details = piece.finish.filter(|_| self.details).map(|finish| {
            json!({"finish_reason": reason(finish), "generated_tokens": index, "seed": self.seed, "input_length": self.prompt.len()})
        });
        let whole_text = piece.finish.map(|_| &self.text);
        let mut event = json!({"index": index, "token": self.token(piece), "generated_text": whole_text, "details": details});
        if self.top_tokens {
            event["top_tokens"] = self.top(piece);
        }
        event
    }

    fn prefill<'a>(&self, scored: impl Iterator<Item = &'a Token>) -> Value {
        let first = self.score_prompt.then_some((self.prompt[0], None));
        let tokens = first.into_iter().chain(scored.map(|token| (token.id, token.logprob)));
        tokens
            .map(
                |(id, logprob)| json!({"id": id, "text": self.vocabulary.token_text(id), "logprob": logprob}),
            )
            .collect()
    }

    /// The texts of the tokens that are not special join to the answer.
    fn token(&self, piece: &Piece) -> Value {
        let Some(token) = &piece.token else { return Value::Null };
        let special = self.vocabulary.is_special(token.id) && piece.text.is_empty();
        let text = if special { &self.vocabulary.token_text(token.id) } else { &piece.text };
        json!({"id": token.id, "text": text, "logprob": token.logprob, "special": special})
    }

    fn top(&self, piece: &Piece) -> Value {
        let describe = |&(id, logprob): &(u32, f32)| json!({"id": id, "text": self.vocabulary.token_text(id), "logprob": logprob, "special": self.vocabulary.is_special(id)});
        piece.token.iter().flat_map(|token| &token.top).map(describe).collect()
    }
}

fn reason(finish: Finish) -> &'static str {
    match finish {
        Finish::Length => "length",
        Finish::EndToken => "eos_token",
        Finish::StopString => "stop_sequence",
    }
}
