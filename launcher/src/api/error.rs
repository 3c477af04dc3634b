//! Errors as clients see them. Statuses and `error_type`s are TGI's.

use crate::{
    driver::{Closed, Rejection},
    scheduler::Refusal,
};
use axum::{
    Json,
    http::{
        StatusCode,
        header::{RETRY_AFTER, WWW_AUTHENTICATE},
    },
    response::{IntoResponse, Response},
};
use serde::Serialize;
use std::fmt::Display;
use utoipa::ToSchema;

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

const RETRY_AFTER_SECONDS: &str = "5";

#[derive(Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub kind: &'static str,
    pub message: String,
    pub field: Option<String>,
    /// The tokens of a prompt that has too many, and the limit.
    pub too_long: Option<(u32, u32)>,
}

#[derive(Serialize, ToSchema)]
pub struct TgiError {
    error: String,
    error_type: &'static str,
}

/// OpenAI's shape, with the `error_type` that TGI's clients choose their exception by.
#[derive(Serialize, ToSchema)]
pub struct OpenAiError {
    error: ErrorDetails,
    error_type: &'static str,
}

#[derive(Serialize, ToSchema)]
struct ErrorDetails {
    message: String,
    r#type: &'static str,
    param: Option<String>,
    code: u16,
    http_status_code: u16,
}

#[derive(Serialize, ToSchema)]
pub struct AnthropicError {
    r#type: &'static str,
    error: AnthropicDetails,
}

#[derive(Serialize, ToSchema)]
struct AnthropicDetails {
    r#type: &'static str,
    message: String,
}

impl ApiError {
    pub fn new(status: StatusCode, kind: &'static str, message: impl Into<String>) -> Self {
        Self { status, kind, message: message.into(), field: None, too_long: None }
    }

    /// `complaint` goes on from the field's name: "must be ...".
    pub fn invalid(field: &str, complaint: impl Display) -> Self {
        let message = format!("Input validation error: `{field}` {complaint}");
        Self {
            field: Some(field.into()),
            ..Self::new(StatusCode::UNPROCESSABLE_ENTITY, "validation", message)
        }
    }

    pub fn of_kind(self, kind: &'static str) -> Self {
        Self { kind, ..self }
    }

    /// For a request that was translated: each pair is a name in the translation, and the client's own.
    pub fn renamed(mut self, names: &[(&str, &str)]) -> Self {
        for (ours, theirs) in names {
            self.message = self.message.replace(&format!("`{ours}`"), &format!("`{theirs}`"));
            self.field = self.field.map(|field| if field == *ours { (*theirs).into() } else { field });
        }
        self
    }

    /// The makers' own APIs refuse with 400, and agents try again after any other status.
    pub fn with_makers_status(self) -> Self {
        match self.status {
            StatusCode::UNPROCESSABLE_ENTITY => Self { status: StatusCode::BAD_REQUEST, ..self },
            _ => self,
        }
    }

    pub fn unavailable(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", reason)
    }

    pub fn generation(cause: &str) -> Self {
        Self::new(
            StatusCode::FAILED_DEPENDENCY,
            "generation",
            format!("Request failed during generation: {cause}"),
        )
    }

    /// Counts the error in the metrics, on its way to the client.
    pub fn counted(self) -> Self {
        let label = match self.kind {
            "template_error" => "template",
            "incomplete_generation" => "incomplete",
            _ if self.status == StatusCode::UNPROCESSABLE_ENTITY => "validation",
            kind => kind,
        };
        metrics::counter!("tgi_request_failure", "err" => label).increment(1);
        self
    }

    pub fn tgi_body(&self) -> TgiError {
        TgiError { error: self.message.clone(), error_type: self.kind }
    }

    pub fn openai_body(&self) -> OpenAiError {
        let (message, param, code) = (self.message.clone(), self.field.clone(), self.status.as_u16());
        let error = ErrorDetails { message, r#type: self.kind, param, code, http_status_code: code };
        OpenAiError { error, error_type: self.kind }
    }

    pub fn anthropic_body(&self) -> AnthropicError {
        let r#type = match self.status.as_u16() {
            401 => "authentication_error",
            404 => "not_found_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            503 => "overloaded_error",
            424 | 500.. => "api_error",
            _ => "invalid_request_error",
        };
        AnthropicError { r#type: "error", error: AnthropicDetails { r#type, message: self.message.clone() } }
    }

    pub fn into_anthropic_response(self) -> Response {
        self.respond(self.anthropic_body())
    }

    fn respond(&self, body: impl Serialize) -> Response {
        let advice = match self.status {
            StatusCode::SERVICE_UNAVAILABLE => Some([(RETRY_AFTER, RETRY_AFTER_SECONDS)]),
            StatusCode::UNAUTHORIZED => Some([(WWW_AUTHENTICATE, "Bearer")]),
            _ => None,
        };
        (self.status, advice, Json(body)).into_response()
    }

    pub fn into_openai_response(self) -> Response {
        self.respond(self.openai_body())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        self.respond(self.tgi_body())
    }
}

impl From<Closed> for ApiError {
    fn from(Closed(reason): Closed) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "incomplete_generation", reason)
    }
}

impl From<Rejection> for ApiError {
    fn from(rejection: Rejection) -> Self {
        match rejection {
            Rejection::Closed(Closed(reason)) => Self::unavailable(reason),
            Rejection::Refused(Refusal::Impossible) => Self::invalid("prompt", "does not fit the KV cache"),
            Rejection::Refused(Refusal::Overloaded) => {
                let message = "Model is overloaded: `--max-concurrent-requests` generations are open";
                Self::new(StatusCode::TOO_MANY_REQUESTS, "overloaded", message)
            }
        }
    }
}
