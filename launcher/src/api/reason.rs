//! An error's message as the log may have it: up to where it first quotes the client.
//!
//! A message may quote the client only after a colon, or between backticks or quotes. What follows there can
//! be a part of the body, a template's exception or a piece of a schema, and so stays out of the log.

use super::{
    error::{ApiError, FAILED, INVALID},
    fields,
};
use crate::observe::logs::printable;
use axum::http::StatusCode;

const MAX_BYTES: usize = 300;
/// Names inside messages and tools, which the table of fields does not list.
const INNER_NAMES: [&str; 21] = [
    "role",
    "content",
    "type",
    "text",
    "name",
    "id",
    "function",
    "arguments",
    "description",
    "strict",
    "schema",
    "input_schema",
    "tool_calls",
    "tool_call_id",
    "call_id",
    "output",
    "images",
    "image_url",
    "url",
    "source",
    "data",
];

pub fn of(error: &ApiError) -> String {
    let message = error.message.trim_start_matches(INVALID).trim_start_matches(FAILED);
    let reason = match (&error.field, error.status) {
        (Some(field), _) => {
            let complaint = message.strip_prefix(&format!("`{field}`")).map(before_quotation);
            format!("`{}`{}", known_part(field), complaint.unwrap_or(" is refused"))
        }
        (_, StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED) => "there is no such route here".into(),
        // These speak of the server, and not of what the request holds.
        (
            _,
            StatusCode::UNAUTHORIZED
            | StatusCode::FORBIDDEN
            | StatusCode::UNSUPPORTED_MEDIA_TYPE
            | StatusCode::TOO_MANY_REQUESTS
            | StatusCode::SERVICE_UNAVAILABLE,
        ) => message.into(),
        _ => before_quotation(message).into(),
    };
    printable(&reason[..reason.floor_char_boundary(MAX_BYTES)])
}

/// Flags and the names of fields are no quotations.
fn before_quotation(message: &str) -> &str {
    let is_flag = |name: &str| {
        name.starts_with("--") && name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-')
    };
    let mut end = 0;
    while let Some(found) = message[end..].find([':', '"', '`', '{', '\n']) {
        end += found;
        match message[end..].strip_prefix('`').and_then(|rest| rest.split_once('`')) {
            Some((name, _)) if is_flag(name) || is_known(name) => end += name.len() + 2,
            _ => return message[..end].trim_end(),
        }
    }
    message
}

/// A path such as `messages[0].content`, without the keys that the client chose.
fn known_part(path: &str) -> String {
    let is_known =
        |step: &&str| is_known(step.trim_end_matches(|c: char| c.is_ascii_digit() || "[]".contains(c)));
    path.split('.').take_while(is_known).collect::<Vec<_>>().join(".")
}

fn is_known(name: &str) -> bool {
    INNER_NAMES.contains(&name) || name == "prompt_ids" || fields::is_name(name)
}

#[test]
fn a_reason_keeps_our_words_and_none_of_the_clients() {
    let other = |status, message| ApiError::new(StatusCode::from_u16(status).unwrap(), "any", message);
    let cases = [
        (ApiError::invalid("top_p", "must be above 0"), "`top_p` must be above 0"),
        (ApiError::invalid("n", "is over `--max-choices`, 4"), "`n` is over `--max-choices`, 4"),
        (ApiError::invalid("seed", r#"is wrong: invalid type: string "mine""#), "`seed` is wrong"),
        (
            ApiError::invalid("messages[1].content[0]", "has the type `a` mine `b`"),
            "`messages[1].content[0]` has the type",
        ),
        (ApiError::invalid("tools", "cannot be enforced: in `mine`, no"), "`tools` cannot be enforced"),
        (ApiError::invalid("logit_bias.mine` mine", "is wrong"), "`logit_bias` is wrong"),
        (ApiError::generation("the grammar cannot go on: mine"), "the grammar cannot go on"),
        (other(422, "The chat template refused `messages`: mine"), "The chat template refused `messages`"),
        (other(500, r#"task 7 panicked with message "mine""#), "task 7 panicked with message"),
        (other(404, "there is no `GET /mine`"), "there is no such route here"),
        (ApiError::unavailable("restarting: rank 0\nended"), r"restarting: rank 0\nended"),
    ];
    for (error, reason) in cases {
        assert_eq!(of(&error), reason);
    }
}
