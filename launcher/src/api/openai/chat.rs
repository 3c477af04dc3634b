//! `/v1/chat/completions`.

use super::{
    common::{Common, Translated},
    conversation::Prompted,
    reply::Choice,
};
use crate::{
    api::{
        Service, body,
        cost::Input,
        error::{ApiError, Result},
        generation::{GenerationRequest, Piece},
        structure::Constraint,
        validate,
    },
    proto::shard::sampling::Logprobs,
    scheduler::Token,
    text::{
        Vocabulary,
        tools::{CallParser, Part},
    },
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

/// A chat request, ready to be started once.
pub struct Turn {
    pub request: GenerationRequest,
    pub constraint: Option<Constraint>,
    /// Present if tools may be called.
    pub parser: Option<CallParser>,
    pub input: Input,
    pub model: String,
    pub streaming: bool,
}

impl Turn {
    pub(in crate::api) fn read(service: &Service, body: &Value) -> Result<Self> {
        let (Common { fields, mut request, constraint, input, .. }, parser) = read(service, body)?;
        request.sampling.count_from = request.prompt.len() as u32;
        let (model, streaming) = (service.model_id.clone(), fields.stream == Some(true));
        Ok(Self { request, constraint, parser, input, model, streaming })
    }
}

pub fn translate(service: &Service, body: &Value) -> Result<Translated<ChatChoice>> {
    let (common, parser) = read(service, body)?;
    let (request, vocabulary) = (common.request.clone(), service.text.vocabulary.clone());
    let logprobs = request.sampling.logprobs() == Logprobs::Raw;
    common
        .finish(service, vec![(request, ChatChoice { vocabulary, logprobs, begun: false, parser, calls: 0 })])
}

fn read(service: &Service, body: &Value) -> Result<(Common, Option<CallParser>)> {
    let mut common = Common::read(service, body, &service.text.sampling_defaults)?;
    let request = &mut common.request;
    body::refuse_unsupported(body, &[("echo", &["false"])])?;
    let ChatFields { max_completion_tokens, logprobs, top_logprobs } = body::parse(body)?;
    request.sampling.top_n = validate::top_n(service, "top_logprobs", top_logprobs)?;
    if logprobs == Some(true) {
        request.sampling.set_logprobs(Logprobs::Raw);
    } else if request.sampling.top_n > 0 {
        return Err(ApiError::invalid("top_logprobs", "needs `logprobs` to be true"));
    }

    let prompted = Prompted::read(service, body)?;
    // A template writes its own start token, if the model wants one.
    request.prompt = service.encode("messages", &prompted.text, false)?;
    validate::prompt(service, "messages", &request.prompt)?;
    common.input.add(&prompted.text, &request.prompt);
    let field = if max_completion_tokens.is_some() { "max_completion_tokens" } else { "max_tokens" };
    let asked = max_completion_tokens.or(common.fields.max_tokens);
    request.max_new_tokens = validate::new_tokens(service, field, asked, 1, request.prompt.len())?;
    if let (None, Some(&default)) = (asked, service.text.sampling_defaults.get("max_new_tokens")) {
        request.max_new_tokens = request.max_new_tokens.min(default as usize);
    }
    let (constraint, parser) = prompted.direct(service, request, common.constraint.take())?;
    common.constraint = constraint;
    Ok((common, parser))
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

#[derive(Serialize, ToSchema)]
struct ToolCall {
    /// In a stream only
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    id: String,
    r#type: &'static str,
    function: FunctionCall,
}

#[derive(Serialize, ToSchema)]
struct FunctionCall {
    name: String,
    /// A JSON object, as text
    arguments: String,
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

#[derive(Clone)]
pub struct ChatChoice {
    vocabulary: Arc<Vocabulary>,
    logprobs: bool,
    begun: bool,
    /// Present if tools may be called.
    parser: Option<CallParser>,
    calls: usize,
}

impl Choice for ChatChoice {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    const VOLUNTEERS_USAGE: bool = false;
    const READS_THINKING: bool = true;
    type Part = ChatPart;

    fn render(&mut self, pieces: &[Piece], streaming: bool) -> ChatPart {
        let text: String = pieces.iter().map(|piece| piece.text.as_str()).collect();
        let is_last = pieces.last().is_some_and(|last| last.finish.is_some());
        let (text, tool_calls) = self.split(text, is_last, streaming);
        // Clients join the deltas' strings, the role's too.
        let role = (!std::mem::replace(&mut self.begun, true)).then_some("assistant");
        let thought: String = pieces.iter().map(|piece| piece.thought.as_str()).collect();
        // Some clients take any content, even an empty one, for the end of the thinking.
        let is_thinking = streaming && pieces.iter().any(|piece| piece.thought_tokens > 0);
        let content = Some(text).filter(|text| !text.is_empty() || (tool_calls.is_empty() && !is_thinking));
        let reasoning = Some(thought).filter(|thought| !thought.is_empty());
        let message =
            Some(ReplyMessage { role, content, reasoning_content: reasoning.clone(), reasoning, tool_calls });
        let (message, delta) = if streaming { (None, message) } else { (message, None) };
        let tokens = pieces.iter().filter_map(|piece| piece.token.as_ref());
        let logprobs =
            self.logprobs.then(|| ChatLogprobs { content: tokens.map(|token| self.chosen(token)).collect() });
        ChatPart { message, delta, logprobs }
    }

    fn has_called(&self) -> bool {
        self.calls > 0
    }
}

impl ChatChoice {
    fn split(&mut self, written: String, is_last: bool, streaming: bool) -> (String, Vec<ToolCall>) {
        let Some(parser) = &mut self.parser else { return (written, Vec::new()) };
        let (mut text, mut calls) = (String::new(), Vec::new());
        for part in parser.push(&written, is_last) {
            match part {
                Part::Text(said) => text += &said,
                Part::Call { name, arguments } => {
                    let (index, id) = (streaming.then_some(self.calls), parser.style().new_call_id());
                    calls.push(ToolCall {
                        index,
                        id,
                        r#type: "function",
                        function: FunctionCall { name, arguments },
                    });
                    self.calls += 1;
                }
            }
        }
        (text, calls)
    }

    fn chosen(&self, token: &Token) -> ChosenToken {
        let describe = |id: u32, logprob: Option<f32>| TokenLogprob {
            token: self.vocabulary.token_text(id),
            logprob: logprob.map(f64::from),
            bytes: self.vocabulary.token_bytes(id),
        };
        let top_logprobs = token.top.iter().map(|&(id, logprob)| describe(id, Some(logprob))).collect();
        ChosenToken { own: describe(token.id, token.logprob), top_logprobs }
    }
}
