//! Anthropic's `/v1/messages`: its replies and events.

mod request;

use super::{
    Dialect,
    parts::{Answer, Change, Kind},
};
use crate::api::{
    Job,
    conversation::CallNames,
    error::{ApiError, Result},
    generation::Finish,
    openai::Common,
    structure, validate,
};
use axum::response::Response;
use serde::Serialize;
use serde_json::{Value, json, value::RawValue};
use utoipa::ToSchema;

#[derive(Serialize, ToSchema)]
pub struct TokenCount {
    input_tokens: usize,
}

#[derive(Serialize, ToSchema)]
pub struct MessageObject {
    id: String,
    r#type: &'static str,
    role: &'static str,
    model: String,
    content: Vec<ContentBlock>,
    /// `end_turn`, `tool_use`, `max_tokens` or `stop_sequence`
    stop_reason: Option<&'static str>,
    stop_sequence: Option<String>,
    usage: MessageUsage,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ContentBlock {
    /// The signature is never checked. Clients drop thinking that has none
    Thinking {
        thinking: String,
        signature: String,
    },
    Text {
        text: String,
    },
    ToolUse {
        id: String,
        name: String,
        #[schema(value_type = Object)]
        input: Box<RawValue>,
    },
}

#[derive(Serialize, ToSchema)]
struct MessageUsage {
    /// The prompt's tokens, without those that were found in the prefix cache
    input_tokens: usize,
    cache_read_input_tokens: usize,
    cache_creation_input_tokens: usize,
    output_tokens: usize,
    output_tokens_details: ThinkingTokens,
}

#[derive(Serialize, ToSchema)]
struct ThinkingTokens {
    thinking_tokens: usize,
}

pub fn count(job: &Job, body: &Value) -> Result<TokenCount> {
    Ok(TokenCount { input_tokens: request::conversation(job, body)?.render(job)?.tokens.len() })
}

pub struct Messages;

impl Dialect for Messages {
    const NAMES: &[(&str, &str)] =
        &[("stop", "stop_sequences"), ("thinking_token_budget", "thinking.budget_tokens")];

    fn read(job: &Job, body: &Value, common: &mut Common) -> Result<(CallNames, Self)> {
        let max_tokens =
            common.fields.max_tokens.ok_or_else(|| ApiError::invalid("max_tokens", "is required"))?;
        let stop = body.get("stop_sequences").filter(|stop| !stop.is_null());
        common.request.stops = validate::stops(job, stop)?;
        if let Some(schema) = request::schema(body)? {
            common.constraint = Some(structure::json_schema(job, "output_config.format", schema)?);
        }
        Ok((
            common.prompt_with(job, request::conversation(job, body)?, "max_tokens", Some(max_tokens))?,
            Self,
        ))
    }

    fn refusal(error: ApiError) -> Response {
        error.into_anthropic_response()
    }

    fn whole(&self, answer: &Answer) -> impl Serialize {
        let content = answer.parts.iter().map(|part| content(&part.kind, &part.text, &answer.id)).collect();
        MessageObject { content, ..without_content(answer) }
    }

    fn opening(&mut self, answer: &Answer) -> Vec<Value> {
        vec![json!({"type": "message_start", "message": without_content(answer)})]
    }

    fn change(&mut self, answer: &Answer, change: Change) -> Vec<Value> {
        let delta = |index, delta| json!({"type": "content_block_delta", "index": index, "delta": delta});
        match change {
            Change::Began(index) => {
                let empty = content(&answer.parts[index].kind, "", "");
                vec![json!({"type": "content_block_start", "index": index, "content_block": empty})]
            }
            Change::Grew(index, text) => {
                let grown = match answer.parts[index].kind {
                    Kind::Thought => json!({"type": "thinking_delta", "thinking": text}),
                    Kind::Text => json!({"type": "text_delta", "text": text}),
                    Kind::Call { .. } => json!({"type": "input_json_delta", "partial_json": text}),
                };
                vec![delta(index, grown)]
            }
            Change::Ended(index) => {
                let signed = matches!(answer.parts[index].kind, Kind::Thought)
                    .then(|| delta(index, json!({"type": "signature_delta", "signature": answer.id})));
                signed.into_iter().chain([json!({"type": "content_block_stop", "index": index})]).collect()
            }
        }
    }

    fn sign_of_life(&mut self, _: &Answer) -> Value {
        json!({"type": "ping"})
    }

    fn closing(&mut self, answer: &Answer) -> Vec<Value> {
        let MessageObject { stop_reason, stop_sequence, usage, .. } = without_content(answer);
        let delta = json!({"stop_reason": stop_reason, "stop_sequence": stop_sequence});
        vec![
            json!({"type": "message_delta", "delta": delta, "usage": usage}),
            json!({"type": "message_stop"}),
        ]
    }

    fn failure(&mut self, _: &Answer, error: &ApiError) -> Vec<Value> {
        vec![json!(error.anthropic_body())]
    }
}

fn content(kind: &Kind, text: &str, signature: &str) -> ContentBlock {
    match kind {
        Kind::Thought => ContentBlock::Thinking { thinking: text.into(), signature: signature.into() },
        Kind::Text => ContentBlock::Text { text: text.into() },
        Kind::Call { id, tool } => {
            let input = RawValue::from_string(if text.is_empty() { "{}" } else { text }.into());
            ContentBlock::ToolUse {
                id: id.clone(),
                name: tool.name.clone(),
                input: input.expect("a call holds JSON"),
            }
        }
    }
}

fn without_content(answer: &Answer) -> MessageObject {
    let stop_reason = answer.finish.map(|finish| match finish {
        Finish::Length => "max_tokens",
        _ if answer.has_called() => "tool_use",
        Finish::StopString => "stop_sequence",
        Finish::EndToken => "end_turn",
    });
    MessageObject {
        id: format!("msg_{}", answer.id),
        r#type: "message",
        role: "assistant",
        model: answer.model.clone(),
        content: Vec::new(),
        stop_reason,
        stop_sequence: answer.stop_string.clone().filter(|_| stop_reason == Some("stop_sequence")),
        usage: MessageUsage {
            input_tokens: answer.prompt_tokens.saturating_sub(answer.cached_tokens),
            cache_read_input_tokens: answer.cached_tokens,
            cache_creation_input_tokens: 0,
            output_tokens: answer.tokens,
            output_tokens_details: ThinkingTokens { thinking_tokens: answer.thought_tokens },
        },
    }
}
