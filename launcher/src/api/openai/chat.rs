//! `/v1/chat/completions`.

use super::{
    common::{Common, Translated},
    conversation::Prompted,
    reply::Choice,
};
use crate::{
    api::{
        Service, body,
        error::{ApiError, Result},
        generation::Piece,
        validate,
    },
    proto::shard::sampling::Logprobs,
    scheduler::Token,
    text::{
        Grammar, Vocabulary,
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

pub fn translate(service: &Service, body: &Value) -> Result<Translated<ChatChoice>> {
    let mut common = Common::read(service, body)?;
    let mut request = common.request.clone();
    body::refuse_unsupported(body, &[("echo", &["false"])])?;
    let ChatFields { max_completion_tokens, logprobs, top_logprobs } = body::parse(body)?;
    request.sampling.top_n = validate::top_n(service, "top_logprobs", top_logprobs)?;
    let logprobs = logprobs == Some(true);
    if logprobs {
        request.sampling.set_logprobs(Logprobs::Raw);
    } else if request.sampling.top_n > 0 {
        return Err(ApiError::invalid("top_logprobs", "needs `logprobs` to be true"));
    }

    let Prompted { text, continues, tools } = Prompted::read(service, body)?;
    // A template writes its own start token, if the model wants one.
    request.prompt = service.encode("messages", &text, false)?;
    validate::prompt(service, "messages", &request.prompt)?;
    common.input.add(&text, &request.prompt);
    let field = if max_completion_tokens.is_some() { "max_completion_tokens" } else { "max_tokens" };
    let asked = max_completion_tokens.or(common.fields.max_tokens);
    request.max_new_tokens = validate::new_tokens(service, field, asked, 1, request.prompt.len())?;
    // A pattern may ask for the very space that a new message would lose.
    let is_exact = common.constraint.as_ref().is_some_and(|given| matches!(given.grammar, Grammar::Regex(_)));
    request.starts_afresh = !continues && !is_exact;

    let vocabulary = service.text.vocabulary.clone();
    let mut choice = ChatChoice { vocabulary, logprobs, begun: false, parser: None, calls: 0 };
    if let Some(tools) = tools {
        request.markers = tools.markers(&choice.vocabulary);
        choice.parser = Some(tools.parser());
        common.constraint = Some(tools.constraint(&choice.vocabulary, common.constraint.take())?);
    }
    common.finish(service, vec![(request, choice)])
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
    type Part = ChatPart;

    fn render(&mut self, pieces: &[Piece], streaming: bool) -> ChatPart {
        let text: String = pieces.iter().map(|piece| piece.text.as_str()).collect();
        let is_last = pieces.last().is_some_and(|last| last.finish.is_some());
        let (text, tool_calls) = self.split(text, is_last, streaming);
        // Clients join the deltas' strings, the role's too.
        let role = (!std::mem::replace(&mut self.begun, true)).then_some("assistant");
        let content = Some(text).filter(|text| !text.is_empty() || tool_calls.is_empty());
        let message = Some(ReplyMessage { role, content, tool_calls });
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
