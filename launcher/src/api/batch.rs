//! Answers the lines of `shardline generate`, each as its route would, but never as a stream.

use super::{
    App, agents,
    body::{Body, excerpt, too_large},
    body_size::BodySize,
    error::{ApiError, OpenAiError, Result},
    fields::{self, Routes},
    openai, pooling, tgi,
};
use crate::{scheduler::Salt, share::Account, text::one_json_line};
use axum::{http::HeaderMap, response::Response};
use serde_json::Value;

const PATHS: [(&str, Routes); 8] = [
    ("/v1/chat/completions", fields::CHAT),
    ("/v1/completions", fields::COMPLETIONS),
    ("/v1/responses", fields::RESPONSES),
    ("/v1/messages", fields::MESSAGES),
    ("/v1/embeddings", fields::EMBEDDINGS),
    ("/v1/rerank", fields::RERANK),
    ("/v2/rerank", fields::RERANK),
    ("/generate", fields::TGI),
];

/// What a line came to.
pub struct LineReply {
    pub custom_id: Option<Value>,
    /// Whether the line held its request as `body`, as those of OpenAI's batch files do.
    pub has_openai_form: bool,
    /// A JSON object on one line.
    pub json: Result<String, LineError>,
    pub memory: Account,
}

pub struct LineError {
    pub status: u16,
    pub kind: &'static str,
    pub message: String,
    pub body: OpenAiError,
}

impl LineError {
    /// Whether the same request could be answered later.
    pub fn may_pass(&self) -> bool {
        matches!(self.status, 429 | 503)
    }
}

/// The line is a request's body, or holds one. A line that is longer than [`max_line_bytes`] may have been cut, and
/// its `length` is refused.
pub async fn answer_line(app: &App, line: Vec<u8>, length: usize) -> LineReply {
    let account = app.share.open();
    let (mut custom_id, mut has_openai_form) = (None, false);
    let answer = async {
        if length > app.options.payload_limit {
            return Err(too_large(app.options.payload_limit));
        }
        let lease = account.take(BodySize::expected(length)).await?;
        let mut body = Body::decode(app, line, lease).await?;
        custom_id = body.json.get("custom_id").cloned();
        has_openai_form = body.json["body"].is_object();
        let mut url = None;
        if has_openai_form {
            body = body.checked(app, fields::BATCH_LINE).await?;
            url = body.json["url"].as_str().map(String::from);
            body.json = body.json["body"].take();
        }
        let route = url.map_or_else(|| Ok(route_of_body(&body.json)), |url| route_of_url(&url))?;
        let mut body = body.checked(app, route).await?;
        body.json["stream"] = false.into();
        let (named, salts) = (body.named(route)?, body.salts(Salt::new(0, "batch", ()))?);
        let mut accepted = app.admit(&named, "generate", &HeaderMap::new(), account.clone(), salts).await?;
        let body = accepted.take_images(body, route, true).await?;
        match route {
            fields::CHAT | fields::COMPLETIONS => openai::answer(accepted, body, route).await,
            fields::RESPONSES | fields::MESSAGES => {
                json_of(agents::answer(accepted, body, route).await?).await
            }
            fields::TGI => json_of(tgi::answer(accepted, body).await?).await,
            _ => pooling::answer(accepted, body, route).await,
        }
    };
    let json = answer.await.map_err(|error| LineError {
        status: error.openai_status().as_u16(),
        kind: error.kind,
        body: error.openai_body(),
        message: error.message,
    });
    LineReply { custom_id, has_openai_form, json, memory: account }
}

pub fn max_line_bytes(app: &App) -> usize {
    app.options.payload_limit.min(BodySize::longest_within(app.share.open().limit()))
}

fn route_of_body(body: &Value) -> Routes {
    let fields = [
        ("messages", fields::CHAT),
        ("prompt", fields::COMPLETIONS),
        ("query", fields::RERANK),
        ("input", fields::EMBEDDINGS),
    ];
    fields.into_iter().find(|(name, _)| !body[name].is_null()).map_or(fields::COMPLETIONS, |(_, route)| route)
}

/// Some providers' files leave the version out, and others have the whole address.
fn route_of_url(url: &str) -> Result<Routes> {
    let is_named = |path: &str| url.ends_with(path) || path.strip_prefix("/v1") == Some(url);
    PATHS.into_iter().find(|(path, _)| is_named(path)).map(|(_, route)| route).ok_or_else(|| {
        let known = PATHS.map(|(path, _)| path).join(", ");
        ApiError::invalid("url", format!("must be one of {known}, and is `{}`", excerpt(url)))
    })
}

async fn json_of(response: Response) -> Result<String> {
    let bytes = axum::body::to_bytes(response.into_body(), usize::MAX).await;
    let bytes = bytes.map_err(|error| ApiError::generation(&error.to_string()))?;
    Ok(one_json_line(&String::from_utf8_lossy(&bytes)))
}
