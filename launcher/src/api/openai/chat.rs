//! `/v1/chat/completions`. [`translate`] makes a generation request of a body, and [`ChatChoice`] makes the reply
//! of the pieces that come back.

use super::{
    common::{Common, Translated},
    conversation,
    reply::Choice,
};
use crate::{
    api::{
        Job, body,
        conversation::{CallNames, ConversationRequest, CustomInput, ToolKind},
        error::{ApiError, Result},
        generation::Piece,
        validate,
    },
    proto::shard::sampling::Logprobs,
    scheduler::Token,
    text::{Vocabulary, format::CallEvent},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::sync::Arc;
use utoipa::ToSchema;

#[derive(Deserialize, ToSchema)]
pub struct ChatFields {
    /// The newer name of `max_tokens`
    #[schema(minimum = 1)]
    max_completion_tokens: Option<i64>,
    logprobs: Option<bool>,
    #[schema(minimum = 0)]
    top_logprobs: Option<i64>,
}

/// Validates the body, applies the chat template and tokenizes the prompt.
pub fn translate(job: &Job, body: &Value) -> Result<Translated<ChatChoice>> {
    let mut common = Common::read(job, body, &job.text.sampling_defaults)?;
    common.check_answers(job, 1)?;
    let ChatFields { max_completion_tokens, logprobs, top_logprobs } = body::parse(body)?;

    let logprobs = logprobs == Some(true);
    let sampling = &mut common.request.sampling;
    sampling.top_n = validate::top_n(job, "top_logprobs", top_logprobs)?;
    if logprobs {
        sampling.set_logprobs(Logprobs::Raw);
    } else if sampling.top_n > 0 {
        return Err(ApiError::invalid("top_logprobs", "needs `logprobs` to be true"));
    }

    let field = if max_completion_tokens.is_some() { "max_completion_tokens" } else { "max_tokens" };
    let asked = max_completion_tokens.or(common.fields.max_tokens);
    let call_names = common.prompt_with(job, conversation::read(job, body)?, field, asked)?;

    let vocabulary = job.text.vocabulary.clone();
    let top_n = common.request.sampling.top_n as usize;
    let choice =
        ChatChoice { vocabulary, logprobs, top_n, begun: false, call_names, calls: 0, open_call: None };
    let request = common.request.clone();
    Ok(common.finish(job, vec![(request, choice)]))
}

impl Common {
    /// Completes the request with a conversation's prompt, and with the `max_tokens` that came as `field`.
    pub(in crate::api) fn prompt_with(
        &mut self,
        job: &Job,
        conversation: ConversationRequest,
        field: &str,
        max_tokens: Option<i64>,
    ) -> Result<CallNames> {
        let rendered = conversation.render_to_answer(job)?;
        let request = &mut self.request;
        request.max_new_tokens = validate::new_tokens(job, field, max_tokens, 1, rendered.tokens.len())?;
        if max_tokens.is_none()
            && let Some(&default) = job.text.sampling_defaults.get("max_new_tokens")
        {
            request.max_new_tokens = request.max_new_tokens.min(default as usize);
        }
        self.constraint = rendered.apply_to(job, request, self.constraint.take())?;
        self.input.add(&rendered.text, &request.prompt);
        Ok(rendered.call_names)
    }
}

#[derive(Serialize, ToSchema)]
pub struct ChatPart {
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<ReplyMessage>,
    /// In a stream, in place of `message`
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<ReplyMessage>,
    logprobs: Option<ChatLogprobs>,
}

#[derive(Serialize, ToSchema)]
struct ReplyMessage {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: Option<String>,
    /// The model's thinking
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<String>,
    /// The same, under the name that other clients read
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<ToolCall>,
}

/// In a stream, only a call's first chunk has its `id`, `type` and `name`
#[derive(Default, Serialize, ToSchema)]
struct ToolCall {
    /// In a stream only
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    /// `function` or `custom`
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    function: Option<FunctionCall>,
    #[serde(skip_serializing_if = "Option::is_none")]
    custom: Option<CustomCall>,
}

#[derive(Serialize, ToSchema)]
struct FunctionCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    /// A JSON object, as text
    arguments: String,
}

#[derive(Serialize, ToSchema)]
struct CustomCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    input: String,
}

#[derive(Serialize, ToSchema)]
struct ChatLogprobs {
    content: Vec<ChosenToken>,
}

#[derive(Serialize, ToSchema)]
struct ChosenToken {
    #[serde(flatten)]
    own: TokenLogprob,
    top_logprobs: Vec<TokenLogprob>,
}

#[derive(Serialize, ToSchema)]
struct TokenLogprob {
    token: String,
    logprob: Option<f64>,
    #[schema(value_type = Vec<u32>)]
    bytes: Vec<u8>,
}

/// Writes one answer, whole or chunk by chunk.
#[derive(Clone)]
pub struct ChatChoice {
    vocabulary: Arc<Vocabulary>,
    logprobs: bool,
    /// The shards may give more, for `prompt_logprobs`.
    top_n: usize,
    begun: bool,
    call_names: CallNames,
    calls: usize,
    /// The call whose arguments are arriving.
    open_call: Option<OpenCall>,
}

#[derive(Clone)]
enum OpenCall {
    Function,
    Custom(CustomInput),
}

impl Choice for ChatChoice {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    const VOLUNTEERS_USAGE: bool = false;
    const IS_CHAT: bool = true;
    type Part = ChatPart;

    fn render(&mut self, pieces: &[Piece], streaming: bool) -> ChatPart {
        let (text, tool_calls) = self.split(pieces, streaming);
        // Clients join the deltas' strings, the role's too.
        let role = if self.begun { None } else { Some("assistant") };
        self.begun = true;
        let thought: String = pieces.iter().map(|piece| piece.thought.as_str()).collect();
        // Some clients take any content, even an empty one, for the end of the thinking.
        let is_thinking = streaming && pieces.iter().any(|piece| piece.thought_tokens > 0);
        let omits_content = text.is_empty() && (is_thinking || self.has_called());
        let content = if omits_content { None } else { Some(text) };
        let reasoning = Some(thought).filter(|thought| !thought.is_empty());
        let message =
            ReplyMessage { role, content, reasoning_content: reasoning.clone(), reasoning, tool_calls };

        let tokens = pieces.iter().filter_map(|piece| piece.token.as_ref());
        let logprobs =
            self.logprobs.then(|| ChatLogprobs { content: tokens.map(|token| self.chosen(token)).collect() });
        if streaming {
            ChatPart { message: None, delta: Some(message), logprobs }
        } else {
            ChatPart { message: Some(message), delta: None, logprobs }
        }
    }

    fn has_called(&self) -> bool {
        self.calls > 0
    }
}

impl ChatChoice {
    /// Separates the text from the tool calls. A whole reply holds only finished calls, and the text of one that
    /// broke off.
    fn split(&mut self, pieces: &[Piece], streaming: bool) -> (String, Vec<ToolCall>) {
        let mut text = String::new();
        let mut calls = Vec::new();
        for piece in pieces {
            text += &piece.text;
            let mut events = piece.calls.iter().peekable();
            while let Some(event) = events.next() {
                match event {
                    CallEvent::Began { name } if streaming => {
                        // A chunk names each call once.
                        let arguments = match events.next_if(|next| matches!(next, CallEvent::Arguments(_))) {
                            Some(CallEvent::Arguments(arguments)) => arguments,
                            _ => "",
                        };
                        let call = self.begin_call(name, arguments);
                        calls.push(ToolCall { index: Some(self.calls - 1), ..call });
                    }
                    CallEvent::Arguments(arguments) if streaming => {
                        calls.push(ToolCall {
                            index: Some(self.calls - 1),
                            ..self.grow_call(None, arguments)
                        });
                    }
                    CallEvent::Ended { name, arguments } => {
                        if !streaming {
                            calls.push(self.begin_call(name, arguments));
                        }
                        self.open_call = None;
                    }
                    CallEvent::BrokeOff { text: written } => {
                        // A call that has begun in the stream cannot become text again.
                        let was_streamed = self.open_call.take().is_some();
                        if !was_streamed {
                            text += written;
                        }
                    }
                    _ => {}
                }
            }
        }
        (text, calls)
    }

    fn begin_call(&mut self, name: &str, arguments: &str) -> ToolCall {
        let (kind, open_call) = match self.call_names.tool(name).kind {
            ToolKind::Custom => ("custom", OpenCall::Custom(CustomInput::default())),
            _ => ("function", OpenCall::Function),
        };
        self.calls += 1;
        self.open_call = Some(open_call);
        let id = Some(self.call_names.new_id());
        ToolCall { id, r#type: Some(kind), ..self.grow_call(Some(name.into()), arguments) }
    }

    fn grow_call(&mut self, name: Option<String>, arguments: &str) -> ToolCall {
        match &mut self.open_call {
            Some(OpenCall::Custom(input)) => ToolCall {
                custom: Some(CustomCall { name, input: input.push(arguments) }),
                ..ToolCall::default()
            },
            _ => ToolCall {
                function: Some(FunctionCall { name, arguments: arguments.into() }),
                ..ToolCall::default()
            },
        }
    }

    fn chosen(&self, token: &Token) -> ChosenToken {
        let describe = |id: u32, logprob: Option<f32>| TokenLogprob {
            token: self.vocabulary.token_text(id),
            logprob: logprob.map(f64::from),
            bytes: self.vocabulary.token_bytes(id),
        };
        let top_logprobs =
            token.top.iter().take(self.top_n).map(|&(id, logprob)| describe(id, Some(logprob))).collect();
        ChosenToken { own: describe(token.id, token.logprob), top_logprobs }
    }
}
