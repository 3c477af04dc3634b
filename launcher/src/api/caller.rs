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
        let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
        let bearer = header(AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
        // Anthropic's clients may send both, with a placeholder in one.
        let given = [bearer, header("x-api-key")];
        let is_right = |given: &&str| bool::from(given.trim().as_bytes().ct_eq(self.0.as_bytes()));
        let message = match given {
            _ if given.iter().flatten().any(is_right) => return Ok(()),
            [None, None] => "This server needs its API key, as `Authorization: Bearer <key>` or `x-api-key`",
            _ => "The API key is wrong",
        };
        Err(ApiError::new(StatusCode::UNAUTHORIZED, "authentication", message))
    }
}
