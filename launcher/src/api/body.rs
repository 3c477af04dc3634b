//! Reads a JSON body, so that every complaint names its field.

use super::{
    AppState,
    body_size::{BodySize, JsonEstimate},
    caller::cache_salt,
    conversation::Place,
    error::{ApiError, Result},
    fields::{self, Renaming, Routes},
    loaded::Named,
    workers::LONG_BODY,
};
use crate::{
    scheduler::Salt,
    share::{Account, Lease},
};
use axum::{
    body::HttpBody,
    http::{HeaderMap, StatusCode, header::CONTENT_TYPE},
};
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::{Instant, timeout};

/// serde_json's own limit.
const DEEPEST: usize = 127;
/// A parsed value takes some 70 bytes, however short its text. So a body may hold one for each 32 bytes of
/// `--payload-limit`, or a million if that is more.
const BYTES_PER_VALUE: usize = 32;
const ASSURED_VALUES: usize = 1 << 20;

pub struct Body {
    /// An object.
    pub json: Value,
    pub size: BodySize,
    pub renaming: Renaming,
    lease: Lease,
}

fn refuse(status: StatusCode, message: String) -> ApiError {
    ApiError::new(status, "validation", message)
}

pub fn too_large(limit: usize) -> ApiError {
    refuse(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over `--payload-limit`, {limit} bytes"))
}

impl Body {
    pub async fn read(
        app: &AppState,
        account: &Account,
        headers: &HeaderMap,
        content: axum::body::Body,
    ) -> Result<Self> {
        // A web page cannot send this type to another site unasked, which protects a server on localhost.
        let content_type =
            headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
        if !content_type.to_lowercase().starts_with("application/json") {
            let message = "`Content-Type` must be `application/json`".into();
            return Err(refuse(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
        }
        let (bytes, lease) = receive(app, account, content).await?;
        Self::decode(app, bytes, lease).await
    }

    /// Each stage's memory is taken before it runs. `lease` covers the bytes so far.
    pub async fn decode(app: &AppState, bytes: Vec<u8>, lease: Lease) -> Result<Self> {
        let (length, limit) = (bytes.len(), app.options.payload_limit);
        let (queue, is_long) = (app.workers.for_body(length), length > LONG_BODY);
        let (estimate, bytes, mut lease) =
            queue.run_if(is_long, move || (JsonEstimate::of(&bytes), bytes, lease)).await?;
        let max_values = ASSURED_VALUES.max(limit / BYTES_PER_VALUE);
        if estimate.values > max_values {
            let message =
                format!("the body holds over the {max_values} values that `--payload-limit` allows");
            return Err(refuse(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        // The parser copies a string with escapes once more.
        lease.resize(lease.bytes().max(2 * length + estimate.tree)).await?;
        let parse = move || parse_object(&bytes).map(|json| (BodySize::of_json(&json, length), json, lease));
        let (size, json, mut lease) = queue.run_if(is_long, parse).await??;
        lease.resize(size.parsed).await?;
        Ok(Self { json, size, renaming: Renaming::default(), lease })
    }

    /// The body with the fields that the route reads, or the refusal of one that it cannot honour.
    pub async fn checked(mut self, app: &AppState, route: Routes) -> Result<Self> {
        let length = self.size.bytes;
        let check = move || fields::check(route, &mut self.json).map(|renaming| Self { renaming, ..self });
        app.workers.for_body(length).run_if(length > LONG_BODY, check).await?
    }

    /// Call this once something large has been taken out.
    pub fn measure_again(&mut self) {
        self.size = BodySize::of_json(&self.json, self.size.bytes);
    }

    pub fn give_back_spare_memory(&mut self) {
        self.lease.shrink_to(self.size.parsed);
    }

    pub fn named(&self, route: Routes) -> Result<Named> {
        let given = Place::of(&self.json);
        let adapter_id = match route {
            fields::TGI => given.get("parameters").get("adapter_id"),
            _ => given.get("adapter_id"),
        };
        Ok(Named {
            model: given.get("model").text_or("")?.into(),
            adapter_id: adapter_id.text_or("")?.into(),
        })
    }

    /// The caller's salt, and that of any `cache_salt`.
    pub fn salts(&self, caller: Salt) -> Result<Vec<Salt>> {
        let mut salts = vec![caller];
        for given in [&self.json["cache_salt"], &self.json["parameters"]["cache_salt"]] {
            match given {
                Value::Null => {}
                Value::String(text) if !text.is_empty() => salts.push(cache_salt(text)),
                _ => return Err(ApiError::invalid("cache_salt", "must be a string that is not empty")),
            }
        }
        Ok(salts)
    }
}

fn parse_object(bytes: &[u8]) -> Result<Value> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    if malformed {
        return Err(refuse(StatusCode::BAD_REQUEST, "the body is not UTF-8 text".into()));
    }
    let cause = match serde_json::from_str(&text) {
        Ok(mut json @ Value::Object(_)) => {
            drop_needless_points(&mut json);
            return Ok(json);
        }
        Ok(_) => "must be a JSON object".into(),
        Err(error) if error.to_string().starts_with("recursion limit") => {
            format!("is nested more than {DEEPEST} levels deep")
        }
        Err(error) => format!("is not valid JSON: {error}"),
    };
    Err(refuse(StatusCode::BAD_REQUEST, format!("the body {cause}")))
}

/// JSON makes no difference between 5.0 and 5, and a table with gaps is exported with the first.
fn drop_needless_points(fields: &mut Value) {
    for (name, value) in fields.as_object_mut().into_iter().flatten() {
        if ["parameters", "body"].contains(&name.as_str()) {
            drop_needless_points(value);
        } else if let Some(number) =
            value.as_f64().filter(|number| value.is_f64() && number.fract() == 0.0 && number.abs() < 1e15)
        {
            *value = (number as i64).into();
        }
    }
}

/// The time spent waiting for memory does not count against `--client-timeout`.
async fn receive(app: &AppState, account: &Account, content: axum::body::Body) -> Result<(Vec<u8>, Lease)> {
    let (limit, announced) = (app.options.payload_limit, content.size_hint().lower() as usize);
    // A refused body is read all the same, unless it is far too long: many clients cannot hear an answer while
    // they are still sending.
    let hopeless = limit.saturating_mul(2).max(16 << 20);
    if announced > hopeless {
        return Err(too_large(limit));
    }
    let reserve = async |lease: &mut Lease, length: usize| match length {
        _ if length > limit => Err(too_large(limit)),
        _ if let Err(unready) = app.check_open() => Err(unready),
        _ => Ok(lease.resize(lease.bytes().max(BodySize::expected(length))).await?),
    };
    let (mut chunks, mut lease, mut seen) = (content.into_data_stream(), account.lease(), 0);
    let mut received = reserve(&mut lease, announced).await.map(|()| Vec::with_capacity(announced));
    let mut patience = app.options.client_timeout;
    while seen <= hopeless {
        let began = Instant::now();
        let Ok(chunk) = timeout(patience, chunks.next()).await else {
            let message = format!(
                "the body took over `--client-timeout`, {} s",
                app.options.client_timeout.as_secs_f64()
            );
            return Err(received.err().unwrap_or(refuse(StatusCode::REQUEST_TIMEOUT, message)));
        };
        patience = patience.saturating_sub(began.elapsed());
        let Some(chunk) = chunk else { break };
        let chunk =
            chunk.map_err(|error| refuse(StatusCode::BAD_REQUEST, format!("the body broke off: {error}")))?;
        seen += chunk.len();
        if let Ok(bytes) = &mut received {
            match reserve(&mut lease, seen).await {
                Ok(()) => bytes.extend_from_slice(&chunk),
                Err(refusal) => {
                    received = Err(refusal);
                    lease.shrink_to(0);
                }
            }
        }
    }
    Ok((received?, lease))
}

/// Takes the fields that `T` has, and ignores the others.
pub fn parse<T: DeserializeOwned>(body: &Value) -> Result<T> {
    serde_path_to_error::deserialize(body).map_err(|error| {
        let (path, cause) = (excerpt(&error.path().to_string()).to_owned(), error.into_inner().to_string());
        match cause.strip_prefix("missing field `").and_then(|rest| rest.strip_suffix('`')) {
            Some(field) => {
                ApiError::invalid(format!("{path}.{field}").trim_start_matches('.'), "is required")
            }
            None => ApiError::invalid(&path, format!("is wrong: {}", abridged(&cause))),
        }
    })
}

/// serde quotes the value that it refuses, which may be megabytes.
fn abridged(cause: &str) -> String {
    let expected = cause.rfind(", expected").map_or("", |at| &cause[at..]);
    if cause.len() <= 200 { cause.into() } else { format!("{}...{}", excerpt(cause), excerpt(expected)) }
}

/// As much of a client's text as an error repeats.
pub fn excerpt(text: &str) -> &str {
    &text[..text.floor_char_boundary(80)]
}
