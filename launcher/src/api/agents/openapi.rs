//! The requests of the agents' APIs, for the OpenAPI schema. The makers' own references have the details.
#![expect(dead_code, reason = "these types are only described")]

use crate::{api::sampling::SamplingParams, text::chat::Effort};
use serde_json::Value;
use utoipa::ToSchema;

#[derive(ToSchema)]
#[schema(examples(json!({"input": "Hello", "max_output_tokens": 20})))]
pub struct ResponsesRequest {
    /// Any name is accepted
    model: Option<String>,
    /// A user's text, or items of the types `message`, `reasoning`, `function_call`, `custom_tool_call`,
    /// `function_call_output` and `custom_tool_call_output`
    input: TextOrList,
    instructions: Option<String>,
    /// Of the types `function`, `custom` and `namespace`
    tools: Option<Vec<Typed>>,
    /// `auto`, `none`, `required`, or an object of the type `function`, `custom` or `allowed_tools`
    tool_choice: Option<Value>,
    parallel_tool_calls: Option<bool>,
    #[schema(minimum = 1)]
    max_output_tokens: Option<i64>,
    reasoning: Option<ReasoningSettings>,
    text: Option<TextSettings>,
    stream: Option<bool>,
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Value>,
    #[serde(flatten)]
    sampling: SamplingParams,
}

#[derive(ToSchema)]
pub struct ReasoningSettings {
    effort: Option<Effort>,
}

#[derive(ToSchema)]
pub struct TextSettings {
    /// Of the type `text`, `json_object`, or `json_schema` with a `schema`
    format: Option<Typed>,
}

#[derive(ToSchema)]
#[schema(examples(json!({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20})))]
pub struct MessagesRequest {
    #[serde(flatten)]
    prompt: Prompt,
    #[schema(minimum = 1)]
    max_tokens: i64,
    stop_sequences: Option<Vec<String>>,
    stream: Option<bool>,
    #[serde(flatten)]
    sampling: SamplingParams,
}

#[derive(ToSchema)]
#[schema(as = MessagesPrompt, examples(json!({"messages": [{"role": "user", "content": "Hello"}]})))]
pub struct Prompt {
    /// Any name is accepted
    model: Option<String>,
    /// A last message from the assistant is continued
    #[schema(min_items = 1)]
    messages: Vec<BlockMessage>,
    system: Option<TextOrList>,
    tools: Option<Vec<SchemaTool>>,
    /// Of the type `auto`, `any`, `none`, or `tool` with a `name`
    tool_choice: Option<Typed>,
    /// Of the type `adaptive`, `disabled`, or `enabled` with `budget_tokens`
    thinking: Option<Typed>,
    output_config: Option<OutputSettings>,
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Value>,
}

#[derive(ToSchema)]
pub struct BlockMessage {
    #[schema(pattern = "^(user|assistant|system)$")]
    role: String,
    /// Text, or blocks of the types `text`, `image`, `thinking`, `tool_use` and `tool_result`
    content: TextOrList,
}

#[derive(ToSchema)]
pub struct SchemaTool {
    #[schema(min_length = 1)]
    name: String,
    description: Option<String>,
    #[schema(value_type = Object)]
    input_schema: Value,
    /// Refuses a schema that is not valid, or that nothing fits
    strict: Option<bool>,
}

#[derive(ToSchema)]
pub struct OutputSettings {
    effort: Option<Effort>,
    /// Of the type `json_schema`, with a `schema`
    format: Option<Typed>,
}

#[derive(ToSchema)]
#[serde(untagged)]
pub enum TextOrList {
    Text(String),
    List(Vec<Typed>),
}

/// An object whose further keys depend on its type
#[derive(ToSchema)]
pub struct Typed {
    r#type: Option<String>,
}

/// A server-sent event, as the API's maker defines it
#[derive(ToSchema)]
pub struct TypedEvent {
    /// The `type` of the data
    event: String,
    /// A JSON object
    data: String,
}
