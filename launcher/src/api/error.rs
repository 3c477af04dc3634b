//! Errors as clients see them. Statuses and `error_type`s are TGI's.

use super::{
    overflow::{self, Overflow},
    reason,
};
use crate::{
    driver::{Closed, Rejection},
    observe::traces::request_log::{self, Reason},
    scheduler::Refusal,
    share::Shortage,
};
use axum::{
    Extension, Json,
    http::{
        StatusCode,
        header::{RETRY_AFTER, WWW_AUTHENTICATE},
    },
    response::{IntoResponse, Response},
};
use serde::Serialize;
use serde_json::json;
use std::fmt::Display;
use utoipa::ToSchema;

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

const RETRY_AFTER_SECONDS: &str = "5";
/// How TGI begins the message of a refusal.
pub const INVALID: &str = "Input validation error: ";
/// How it begins that of a failure.
pub const FAILED: &str = "Request failed during generation: ";

#[derive(Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub kind: &'static str,
    /// It may quote the client only after a colon or between backticks, where [`reason`] cuts it for the log.
    pub message: String,
    pub field: Option<String>,
    /// Present if the request exceeds the context length. Each shape of error then has its maker's wording.
    pub overflow: Option<Box<Overflow>>,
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
    /// `context_length_exceeded`, `invalid_api_key`, `model_not_found`, `rate_limit_exceeded` or null
    code: Option<&'static str>,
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
        Self { status, kind, message: message.into(), field: None, overflow: None }
    }

    /// `complaint` goes on from the field's name: "must be ...".
    pub fn invalid(field: &str, complaint: impl Display) -> Self {
        let message = format!("{INVALID}`{field}` {complaint}");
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
        Self::new(StatusCode::FAILED_DEPENDENCY, "generation", format!("{FAILED}{cause}"))
    }

    /// Counts the error in the metrics and notes it for the log, on its way to the client.
    pub fn counted(self) -> Self {
        let label = match self.kind {
            "template_error" => "template",
            "incomplete_generation" => "incomplete",
            _ if self.status == StatusCode::UNPROCESSABLE_ENTITY => "validation",
            kind => kind,
        };
        metrics::counter!("tgi_request_failure", "err" => label).increment(1);
        self.note(self.status);
        self
    }

    fn note(&self, status: StatusCode) {
        request_log::note(Reason { status, error_type: self.kind, text: reason::of(self) });
    }

    pub fn tgi_body(&self) -> TgiError {
        TgiError { error: self.message.clone(), error_type: self.kind }
    }

    pub fn openai_body(&self) -> OpenAiError {
        let code = match self.status {
            StatusCode::UNAUTHORIZED => Some("invalid_api_key"),
            StatusCode::NOT_FOUND if self.field.is_some() => Some("model_not_found"),
            StatusCode::TOO_MANY_REQUESTS => Some("rate_limit_exceeded"),
            _ => None,
        };
        let (message, r#type, code) = match &self.overflow {
            Some(overflow) => {
                let message = overflow.openai_message(self.message.trim_start_matches(INVALID));
                (message, "invalid_request_error", Some(overflow::OPENAI_CODE))
            }
            None => (self.message.clone(), self.kind, code),
        };
        let (param, http_status_code) = (self.field.clone(), self.openai_status().as_u16());
        OpenAiError {
            error: ErrorDetails { message, r#type, param, code, http_status_code },
            error_type: self.kind,
        }
    }

    pub fn openai_status(&self) -> StatusCode {
        if self.overflow.is_some() { StatusCode::BAD_REQUEST } else { self.status }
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
        let message =
            self.overflow.as_ref().map_or_else(|| self.message.clone(), |own| own.anthropic_message());
        AnthropicError { r#type: "error", error: AnthropicDetails { r#type, message } }
    }

    pub fn into_anthropic_response(self) -> Response {
        self.respond(self.status, self.anthropic_body())
    }

    fn respond(&self, status: StatusCode, body: impl Serialize) -> Response {
        self.note(status);
        let advice = match self.status {
            StatusCode::SERVICE_UNAVAILABLE => Some([(RETRY_AFTER, RETRY_AFTER_SECONDS)]),
            StatusCode::UNAUTHORIZED => Some([(WWW_AUTHENTICATE, "Bearer")]),
            _ => None,
        };
        (status, advice, Json(body)).into_response()
    }

    pub fn into_openai_response(self) -> Response {
        let body = self.openai_body();
        let refused = self.overflow.is_some().then(|| Extension(overflow::Refused(json!(body.error))));
        (refused, self.respond(self.openai_status(), body)).into_response()
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        self.respond(self.status, self.tgi_body())
    }
}

impl From<Closed> for ApiError {
    fn from(Closed(reason): Closed) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "incomplete_generation", reason)
    }
}

impl From<Shortage> for ApiError {
    fn from(shortage: Shortage) -> Self {
        match shortage {
            Shortage::Never { .. } => {
                Self::new(StatusCode::PAYLOAD_TOO_LARGE, "validation", shortage.to_string())
            }
            Shortage::Crowded => Self::new(StatusCode::TOO_MANY_REQUESTS, "overloaded", shortage.to_string()),
        }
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
