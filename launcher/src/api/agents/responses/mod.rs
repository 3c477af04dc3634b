//! OpenAI's `/v1/responses`: its replies and events.

mod request;

use super::{
    Dialect,
    parts::{Answer, Change, Kind},
};
use crate::api::{
    Job,
    body_size::tree_bytes,
    conversation::{CallNames, CustomInput, Place, ToolKind},
    error::{ApiError, Result},
    generation::Finish,
    openai::Common,
    structure,
};
use axum::response::Response;
use serde::Serialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

/// A stream opens with two events that each repeat the settings, and each is copied as it is made.
const SETTINGS_COPIES: usize = 4;

/// It also repeats the request's settings
#[derive(Serialize, ToSchema)]
pub struct ResponseObject {
    id: String,
    object: &'static str,
    created_at: i64,
    model: String,
    /// `in_progress`, `completed`, `incomplete` or `failed`
    status: &'static str,
    /// Items of the types `reasoning`, `message`, `function_call`, `custom_tool_call` and `tool_search_call`
    #[schema(value_type = Vec<Object>)]
    output: Vec<Value>,
    #[schema(value_type = Option<Object>)]
    error: Option<Value>,
    #[schema(value_type = Option<Object>)]
    incomplete_details: Option<Value>,
    usage: Option<ResponseUsage>,
    /// Always false
    store: bool,
    #[serde(flatten)]
    #[schema(value_type = HashMap<String, Value>)]
    settings: Map<String, Value>,
}

#[derive(Serialize, ToSchema)]
struct ResponseUsage {
    input_tokens: usize,
    input_tokens_details: InputDetails,
    output_tokens: usize,
    output_tokens_details: OutputDetails,
    total_tokens: usize,
}

#[derive(Serialize, ToSchema)]
struct InputDetails {
    cached_tokens: usize,
    cache_write_tokens: usize,
}

#[derive(Serialize, ToSchema)]
struct OutputDetails {
    reasoning_tokens: usize,
}

pub struct Responses {
    created_at: i64,
    settings: Map<String, Value>,
    /// Decodes the input of the custom call that is being streamed.
    custom_input: CustomInput,
    events: usize,
}

/// What a response repeats of its request.
fn settings(body: &Value) -> Map<String, Value> {
    let usual = json!({
        "instructions": null, "max_output_tokens": null, "temperature": null, "top_p": null,
        "reasoning": null, "tools": [], "tool_choice": "auto", "parallel_tool_calls": true, "metadata": {},
        "text": {"format": {"type": "text"}}, "truncation": "disabled", "previous_response_id": null,
    });
    let given = |(name, usual): (&String, &Value)| {
        (name.clone(), if body[name].is_null() { usual } else { &body[name] }.clone())
    };
    usual.as_object().into_iter().flatten().map(given).collect()
}

impl Dialect for Responses {
    const NAMES: &[(&str, &str)] = &[("messages", "input"), ("response_format", "text.format")];

    fn read(job: &Job, body: &Value, common: &mut Common) -> Result<(CallNames, Self)> {
        if let Some(schema) = request::schema(body)? {
            common.constraint = Some(structure::json_schema(job, "text.format", schema)?);
        }
        let max_tokens = Place::of(body).get("max_output_tokens").parse()?;
        let call_names =
            common.prompt_with(job, request::conversation(job, body)?, "max_output_tokens", max_tokens)?;
        let settings = settings(body);
        job.keep(SETTINGS_COPIES * settings.values().map(tree_bytes).sum::<usize>())?;
        let created_at = jiff::Timestamp::now().as_second();
        Ok((call_names, Self { created_at, settings, custom_input: CustomInput::default(), events: 0 }))
    }

    fn refusal(error: ApiError) -> Response {
        error.into_openai_response()
    }

    fn whole(&self, answer: &Answer) -> impl Serialize {
        self.response(answer)
    }

    fn opening(&mut self, answer: &Answer) -> Vec<Value> {
        vec![self.event("created", json!({"response": self.response(answer)})), self.sign_of_life(answer)]
    }

    fn change(&mut self, answer: &Answer, change: Change) -> Vec<Value> {
        let (Change::Began(index) | Change::Grew(index, _) | Change::Ended(index)) = change;
        let (kind, item) =
            (&answer.parts[index].kind, self.item(answer, index, matches!(change, Change::Ended(_))));
        let (stem, key) = match kind {
            Kind::Thought => ("reasoning_text", "text"),
            Kind::Text => ("output_text", "text"),
            Kind::Call { tool, .. } => match tool.kind {
                ToolKind::Function => ("function_call_arguments", "arguments"),
                ToolKind::Custom => ("custom_tool_call_input", "input"),
                ToolKind::Search => return self.search_events(index, &change, item),
            },
        };
        let has_part = !matches!(kind, Kind::Call { .. });
        let inside = |key: &str, value: Value| {
            let mut fields = json!({"item_id": item["id"], "output_index": index, key: value});
            if has_part {
                fields["content_index"] = 0.into();
            }
            if matches!(kind, Kind::Text) && key != "part" {
                fields["logprobs"] = json!([]);
            }
            fields
        };
        let (whole, mut events) = (|| json!({"output_index": index, "item": item}), Vec::new());
        match change {
            Change::Began(_) => {
                self.custom_input = CustomInput::default();
                events.push(self.event("output_item.added", whole()));
                events.extend(
                    has_part
                        .then(|| self.event("content_part.added", inside("part", text_content(kind, "")))),
                );
            }
            Change::Grew(_, text) => {
                let delta = if key == "input" { self.custom_input.push(&text) } else { text };
                let name = format!("{stem}.delta");
                events.extend((!delta.is_empty()).then(|| self.event(&name, inside("delta", delta.into()))));
            }
            Change::Ended(_) => {
                let holder = if has_part { &item["content"][0] } else { &item };
                let mut done = inside(key, holder[key].clone());
                if key == "arguments" {
                    done["name"] = item["name"].clone();
                }
                events.push(self.event(&format!("{stem}.done"), done));
                events.extend(
                    has_part.then(|| self.event("content_part.done", inside("part", holder.clone()))),
                );
                events.push(self.event("output_item.done", whole()));
            }
        }
        events
    }

    fn sign_of_life(&mut self, answer: &Answer) -> Value {
        self.event("in_progress", json!({"response": self.response(answer)}))
    }

    fn closing(&mut self, answer: &Answer) -> Vec<Value> {
        let response = self.response(answer);
        vec![self.event(response.status, json!({"response": response}))]
    }

    fn failure(&mut self, answer: &Answer, error: &ApiError) -> Vec<Value> {
        let error = Some(json!({"code": "server_error", "message": error.message}));
        let response = ResponseObject { status: "failed", error, ..self.response(answer) };
        vec![self.event("failed", json!({"response": response}))]
    }
}

impl Responses {
    fn event(&mut self, name: &str, mut fields: Value) -> Value {
        fields["type"] = format!("response.{name}").into();
        fields["sequence_number"] = self.events.into();
        self.events += 1;
        fields
    }

    /// The API has no events for a search's arguments. They come with the finished item.
    fn search_events(&mut self, index: usize, change: &Change, item: Value) -> Vec<Value> {
        let name = match change {
            Change::Began(_) => "output_item.added",
            Change::Grew(..) => return Vec::new(),
            Change::Ended(_) => "output_item.done",
        };
        vec![self.event(name, json!({"output_index": index, "item": item}))]
    }

    fn response(&self, answer: &Answer) -> ResponseObject {
        let (status, incomplete_details) = match answer.finish {
            None => ("in_progress", None),
            Some(Finish::Length) => ("incomplete", Some(json!({"reason": "max_output_tokens"}))),
            Some(_) => ("completed", None),
        };
        let usage = answer.finish.map(|_| ResponseUsage {
            input_tokens: answer.prompt_tokens,
            input_tokens_details: InputDetails { cached_tokens: answer.cached_tokens, cache_write_tokens: 0 },
            output_tokens: answer.tokens,
            output_tokens_details: OutputDetails { reasoning_tokens: answer.thought_tokens },
            total_tokens: answer.prompt_tokens + answer.tokens,
        });
        ResponseObject {
            id: format!("resp_{}", answer.id),
            object: "response",
            created_at: self.created_at,
            model: answer.model.clone(),
            status,
            output: (0..answer.parts.len()).map(|index| self.item(answer, index, true)).collect(),
            error: None,
            incomplete_details,
            usage,
            store: false,
            settings: self.settings.clone(),
        }
    }

    /// Without `filled`, as it is when it begins.
    fn item(&self, answer: &Answer, index: usize, filled: bool) -> Value {
        let part = &answer.parts[index];
        let (text, id) =
            (if filled { &part.text } else { "" }, |prefix| format!("{prefix}_{}{index:02}", answer.id));
        let status = match part.is_cut {
            _ if !filled || answer.is_open(index) => "in_progress",
            true => "incomplete",
            false => "completed",
        };
        let content = Vec::from_iter(filled.then(|| text_content(&part.kind, text)));
        let mut item = match &part.kind {
            Kind::Thought => json!({"type": "reasoning", "id": id("rs"), "summary": [], "content": content}),
            Kind::Text => {
                json!({"type": "message", "id": id("msg"), "role": "assistant", "content": content})
            }
            Kind::Call { id: call_id, tool } => {
                let mut item = match tool.kind {
                    ToolKind::Function => {
                        json!({"type": "function_call", "id": id("fc"), "name": tool.name, "arguments": text})
                    }
                    ToolKind::Custom => {
                        json!({"type": "custom_tool_call", "id": id("ctc"), "name": tool.name, "input": CustomInput::of(text)})
                    }
                    ToolKind::Search => {
                        let arguments = text.parse().unwrap_or_else(|_| json!({}));
                        json!({"type": "tool_search_call", "id": id("tsc"), "execution": "client", "arguments": arguments})
                    }
                };
                item["call_id"] = json!(call_id);
                if let Some(namespace) = &tool.namespace {
                    item["namespace"] = json!(namespace);
                }
                item
            }
        };
        item["status"] = status.into();
        item
    }
}

fn text_content(kind: &Kind, text: &str) -> Value {
    match kind {
        Kind::Thought => json!({"type": "reasoning_text", "text": text}),
        _ => json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}),
    }
}
