//! Reads a JSON body, so that every complaint names its field.

use super::error::{ApiError, Result};
use axum::{
    body::Bytes,
    extract::{FromRequest, Request},
    http::{StatusCode, header::CONTENT_TYPE},
};
use serde::de::DeserializeOwned;
use serde_json::Value;

pub async fn read(request: Request, limit: usize) -> Result<Value> {
    let refuse = |status, message: String| ApiError::new(status, "validation", message);
    // A web page cannot send this type to another site unasked, which protects a server on localhost.
    let content_type =
        request.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
    if !content_type.to_lowercase().starts_with("application/json") {
        return Err(refuse(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            "`Content-Type` must be `application/json`".into(),
        ));
    }
    let bytes = Bytes::from_request(request, &()).await.map_err(|rejection| match rejection.status() {
        status @ StatusCode::PAYLOAD_TOO_LARGE => {
            refuse(status, format!("the body is over `--payload-limit`, {limit} bytes"))
        }
        status => refuse(status, rejection.body_text()),
    })?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    let cause = match serde_json::from_str(&text) {
        _ if malformed => "is not UTF-8 text".into(),
        Ok(object @ Value::Object(_)) => return Ok(object),
        Ok(_) => "must be a JSON object".into(),
        Err(error) => format!("is not valid JSON: {error}"),
    };
    Err(refuse(StatusCode::BAD_REQUEST, format!("the body {cause}")))
}

/// Takes the fields that `T` has, and ignores the others.
pub fn parse<T: DeserializeOwned>(body: &Value) -> Result<T> {
    serde_path_to_error::deserialize(body).map_err(|error| {
        let (path, cause) = (error.path().to_string(), error.into_inner().to_string());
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
    if cause.len() <= 200 {
        cause.into()
    } else {
        format!("{}...{expected}", &cause[..cause.floor_char_boundary(80)])
    }
}

/// Refuses each of these fields, unless it is absent, null, empty or one of its neutral values (as JSON).
pub fn refuse_unsupported(body: &Value, fields: &[(&str, &[&str])]) -> Result<()> {
    for (field, neutral) in fields {
        let value = &body[field];
        let is_neutral = |json: &&str| {
            let neutral: Value = serde_json::from_str(json).expect("neutral values are JSON");
            *value == neutral || value.as_f64().is_some_and(|number| Some(number) == neutral.as_f64())
        };
        if !["null", "[]", "{}", "\"\""].iter().chain(*neutral).any(is_neutral) {
            let unless = if neutral.is_empty() {
                String::new()
            } else {
                format!(", except as {}", neutral.join(" or "))
            };
            return Err(ApiError::invalid(field, format!("is not supported{unless}")));
        }
    }
    Ok(())
}
