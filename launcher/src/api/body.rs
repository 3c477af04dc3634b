//! Reads a JSON body, so that every complaint names its field.

use super::{
    AppState,
    caller::cache_salt,
    error::{ApiError, Result},
    fields::{self, Renaming, Routes},
    service::{LONG_BODY, aside},
};
use crate::scheduler::Salt;
use axum::{
    body::HttpBody,
    http::{HeaderMap, StatusCode, header::CONTENT_TYPE},
};
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;

/// serde_json's own limit.
const DEEPEST: usize = 127;
/// A parsed value takes some 70 bytes, however short its text. So a body may hold one for each 32 bytes of
/// `--payload-limit`, or a million if that is more.
const BYTES_PER_VALUE: usize = 32;
const ASSURED_VALUES: usize = 1 << 20;

pub struct Body {
    /// An object.
    pub json: Value,
    pub bytes: usize,
    pub renaming: Renaming,
    /// Its share of what all bodies may hold together.
    _room: Option<OwnedSemaphorePermit>,
}

fn refuse(status: StatusCode, message: String) -> ApiError {
    ApiError::new(status, "validation", message)
}

fn too_large(limit: usize) -> ApiError {
    refuse(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over `--payload-limit`, {limit} bytes"))
}

impl Body {
    pub async fn read(app: &AppState, headers: &HeaderMap, content: axum::body::Body) -> Result<Self> {
        // A web page cannot send this type to another site unasked, which protects a server on localhost.
        let content_type =
            headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
        if !content_type.to_lowercase().starts_with("application/json") {
            let message = "`Content-Type` must be `application/json`".into();
            return Err(refuse(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
        }
        let patience = app.options.client_timeout;
        let (bytes, room) = tokio::time::timeout(patience, receive(app, content)).await.map_err(|_| {
            let message = format!("the body took over `--client-timeout`, {} s", patience.as_secs_f64());
            refuse(StatusCode::REQUEST_TIMEOUT, message)
        })??;
        Ok(Self { _room: Some(room), ..Self::decode(bytes, app.options.payload_limit).await? })
    }

    pub async fn decode(bytes: Vec<u8>, limit: usize) -> Result<Self> {
        match bytes.len() {
            length if length > limit => Err(too_large(limit)),
            length if length > LONG_BODY => aside(move || Self::decode_here(&bytes, limit)).await?,
            _ => Self::decode_here(&bytes, limit),
        }
    }

    /// The body with the fields that the route reads, or the refusal of one that it cannot honour.
    pub async fn checked(mut self, route: Routes) -> Result<Self> {
        let is_long = self.bytes > LONG_BODY;
        let check = move || fields::check(route, &mut self.json).map(|renaming| Self { renaming, ..self });
        if is_long { aside(check).await? } else { check() }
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

    fn decode_here(bytes: &[u8], limit: usize) -> Result<Self> {
        let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
        let max_values = ASSURED_VALUES.max(limit / BYTES_PER_VALUE);
        if text.len() > max_values && count_values(&text) > max_values {
            let message =
                format!("the body holds over the {max_values} values that `--payload-limit` allows");
            return Err(refuse(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        let cause = match serde_json::from_str(&text) {
            _ if malformed => "is not UTF-8 text".into(),
            Ok(mut json @ Value::Object(_)) => {
                drop_needless_points(&mut json);
                return Ok(Self { json, bytes: bytes.len(), renaming: Renaming::default(), _room: None });
            }
            Ok(_) => "must be a JSON object".into(),
            Err(error) if error.to_string().starts_with("recursion limit") => {
                format!("is nested more than {DEEPEST} levels deep")
            }
            Err(error) => format!("is not valid JSON: {error}"),
        };
        Err(refuse(StatusCode::BAD_REQUEST, format!("the body {cause}")))
    }
}

/// Each value but the outermost follows a comma or an opening bracket that is outside any string.
fn count_values(json: &str) -> usize {
    let (mut bytes, mut in_string, mut count) = (json.bytes(), false, 0);
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => _ = bytes.next(),
            b',' | b'[' | b'{' if !in_string => count += 1,
            _ => {}
        }
    }
    count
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

async fn receive(app: &AppState, content: axum::body::Body) -> Result<(Vec<u8>, OwnedSemaphorePermit)> {
    let (limit, announced) = (app.options.payload_limit, content.size_hint().lower());
    // A body that is only a little too long is read all the same: many clients cannot hear an answer while
    // they are still sending.
    let hopeless = limit.saturating_mul(2).max(16 << 20);
    if announced > hopeless as u64 {
        return Err(too_large(limit));
    }
    let (mut chunks, mut bytes, mut seen) = (content.into_data_stream(), Vec::new(), 0);
    let take = |bytes: usize| app.body_room.clone().try_acquire_many_owned(bytes as u32);
    let mut held = take(0).expect("the semaphore is never closed");
    while let Some(chunk) = chunks.next().await
        && seen <= hopeless
    {
        let chunk =
            chunk.map_err(|error| refuse(StatusCode::BAD_REQUEST, format!("the body broke off: {error}")))?;
        seen += chunk.len();
        if seen <= limit {
            held.merge(take(chunk.len()).map_err(|_| {
                ApiError::new(
                    StatusCode::TOO_MANY_REQUESTS,
                    "overloaded",
                    "Too many large requests are open at once",
                )
            })?);
            bytes.extend_from_slice(&chunk);
        }
    }
    if seen > limit { Err(too_large(limit)) } else { Ok((bytes, held)) }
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
