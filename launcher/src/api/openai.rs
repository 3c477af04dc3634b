//! What `/v1/completions` and `/v1/chat/completions` share: common fields, the envelope, and streaming.

use super::{
    Accepted, body,
    error::{ApiError, Result},
    generation::{self, Finish, GenerationRequest, Piece},
    service::aside,
    sse,
    validate::{self, SamplingFields},
};
use axum::{
    Json,
    response::{IntoResponse, Response, sse::Event},
};
use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};
use serde::Deserialize;
use serde_json::{Value, json};

/// Each of these would change the output, so none may be ignored.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("n", &["1"]),
    ("best_of", &["1"]),
    ("suffix", &[]),
    ("tools", &[]),
    ("tool_choice", &["\"none\"", "\"auto\""]),
    ("functions", &[]),
    ("function_call", &["\"none\"", "\"auto\""]),
    ("response_format", &[r#"{"type":"text"}"#]),
    ("modalities", &[r#"["text"]"#]),
    ("audio", &[]),
    ("reasoning_effort", &[]),
    ("web_search_options", &[]),
    ("chat_template_kwargs", &[]),
    ("min_p", &["0"]),
    ("min_tokens", &["0"]),
    ("stop_token_ids", &[]),
];

#[derive(Deserialize)]
pub struct Common {
    pub model: Option<String>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    ignore_eos: Option<bool>,
    return_token_ids: Option<bool>,
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

/// Returns the common fields, and a request that still lacks its prompt and length.
pub fn read_common(accepted: &Accepted, body: &Value) -> Result<(Common, GenerationRequest)> {
    body::refuse_unsupported(body, UNSUPPORTED)?;
    let (common, mut fields): (Common, SamplingFields) = (body::parse(body)?, body::parse(body)?);
    // Clients of other servers write "no limit" in these two ways.
    fields.top_k = fields.top_k.filter(|top_k| ![0, -1].contains(top_k));
    let mut sampling = fields.sampling(&accepted.service)?;
    sampling.temperature = match fields.temperature {
        Some(0.0) => 0.0,
        given => validate::factor("temperature", given)?.unwrap_or(1.0),
    };
    let (stops, ignore_eos) = (fields.stops(&accepted.service)?, common.ignore_eos == Some(true));
    Ok((common, GenerationRequest { sampling, stops, ignore_eos, ..Default::default() }))
}

/// One choice of a reply, in its route's format.
pub trait Choice: Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;

    /// The route's own keys for the next pieces: one while streaming, else all.
    fn render(&mut self, pieces: &[Piece], streaming: bool) -> Value;
}

struct Reply<C> {
    choices: Vec<C>,
    id: String,
    created: i64,
    model: String,
    return_token_ids: bool,
    prompt_tokens: usize,
    completion_tokens: usize,
}

pub async fn respond<C: Choice>(
    accepted: Accepted,
    common: Common,
    requests: Vec<(GenerationRequest, C)>,
) -> Result<Response> {
    let mut reply = Reply {
        choices: Vec::new(),
        id: format!("{}-{:032x}", C::ID_PREFIX, fastrand::u128(..)),
        created: jiff::Timestamp::now().as_second(),
        model: common
            .model
            .filter(|model| model != "tgi")
            .unwrap_or_else(|| accepted.service.model_id.clone()),
        return_token_ids: common.return_token_ids == Some(true),
        prompt_tokens: 0,
        completion_tokens: 0,
    };
    let mut generations = Vec::new();
    for (mut request, choice) in requests {
        // OpenAI's frequency and presence penalties leave the prompt out.
        request.sampling.count_from = request.prompt.len() as u32;
        reply.prompt_tokens += request.prompt.len();
        reply.choices.push(choice);
        generations.push(generation::start(&accepted, request).await?);
    }

    if common.stream != Some(true) {
        let answers: Vec<Vec<Piece>> =
            try_join_all(generations.into_iter().map(TryStreamExt::try_collect)).await?;
        return aside(move || {
            let choices = answers
                .iter()
                .enumerate()
                .map(|(index, pieces)| reply.choice(index, pieces, false))
                .collect();
            Json(reply.envelope(C::OBJECT, choices, true)).into_response()
        })
        .await;
    }

    let include_usage = common.stream_options.and_then(|options| options.include_usage) == Some(true);
    let numbered = generations
        .into_iter()
        .enumerate()
        .map(|(index, pieces)| pieces.map_ok(move |piece| (index, piece)).boxed());
    let chunks = stream::unfold(Some((reply, stream::select_all(numbered))), move |open| async move {
        let (mut reply, mut pieces) = open?;
        let Some(next) = pieces.next().await else {
            return include_usage
                .then(|| (sse::event(&reply.envelope(C::CHUNK_OBJECT, Vec::new(), true)), None));
        };
        let rendered = async {
            let (index, piece) = next?;
            let holds_prompt = !piece.scored.is_empty();
            let render = move || {
                let choice = reply.choice(index, &[piece], true);
                (sse::event(&reply.envelope(C::CHUNK_OBJECT, vec![choice], false)), reply)
            };
            if holds_prompt { aside(render).await } else { Ok(render()) }
        };
        Some(match rendered.await {
            Ok((event, reply)) => (event, Some((reply, pieces))),
            Err(error) => (sse::event(&error.counted().openai_body()), None),
        })
    });
    Ok(sse::respond(chunks.chain(stream::iter([Event::default().data("[DONE]")]))))
}

pub fn or_error(outcome: Result<Response>) -> Response {
    outcome.map_err(ApiError::counted).unwrap_or_else(ApiError::into_openai_response)
}

impl<C: Choice> Reply<C> {
    fn choice(&mut self, index: usize, pieces: &[Piece], streaming: bool) -> Value {
        let ids: Vec<_> = pieces.iter().filter_map(|piece| Some(piece.token.as_ref()?.id)).collect();
        self.completion_tokens += ids.len();
        let mut choice = self.choices[index].render(pieces, streaming);
        choice["index"] = index.into();
        let finish = pieces.last().and_then(|last| last.finish);
        choice["finish_reason"] =
            finish.map(|finish| if finish == Finish::Length { "length" } else { "stop" }).into();
        if self.return_token_ids {
            choice["token_ids"] = ids.into();
        }
        choice
    }

    fn envelope(&self, object: &str, choices: Vec<Value>, with_usage: bool) -> Value {
        let (prompt, completion) = (self.prompt_tokens, self.completion_tokens);
        let usage = with_usage.then(|| json!({"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}));
        json!({
            "id": self.id,
            "object": object,
            "created": self.created,
            "model": self.model,
            "system_fingerprint": concat!(env!("CARGO_PKG_VERSION"), "-native"),
            "choices": choices,
            "usage": usage,
        })
    }
}
