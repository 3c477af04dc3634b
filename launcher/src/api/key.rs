//! `--api-key`. It has no `Debug` or `Display`, so it cannot reach a log.

use super::error::{ApiError, Result};
use axum::http::{HeaderMap, StatusCode, header::AUTHORIZATION};
use std::sync::Arc;
use subtle::ConstantTimeEq;

#[derive(Clone)]
pub struct Key(Arc<str>);

impl Key {
    /// `None` if no client could send it. A secret from a file often ends with a line break.
    pub fn new(text: &str) -> Option<Self> {
        let text = text.trim();
        (!text.is_empty() && text.bytes().all(|byte| matches!(byte, b' '..=b'~'))).then(|| Self(text.into()))
    }

    pub(super) fn check(&self, headers: &HeaderMap) -> Result<()> {
        let header = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let message = match header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) {
            Some((_, given)) if given.trim().as_bytes().ct_eq(self.0.as_bytes()).into() => return Ok(()),
            Some(_) => "The API key is wrong",
            None => "This server needs its API key, as `Authorization: Bearer <key>`",
        };
        Err(ApiError::new(StatusCode::UNAUTHORIZED, "authentication", message))
    }
}
