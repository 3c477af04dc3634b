//! What all routes that take a conversation share. Each builds a [`ConversationRequest`] from its own fields,
//! and the prompt, the grammar and the parser are then made in one way.

mod custom_input;
mod place;
mod toolbox;

use super::{
    Job, Service, body,
    error::{ApiError, Result},
    generation::GenerationRequest,
    structure::{self, Constraint},
    tokenizing::Wanted,
    validate,
};
use crate::driver::PlacedImage;
use crate::text::{
    PlacedId,
    chat::{Chat, Effort, Ending, PromptOptions},
    conversation::{Conversation, Message, Part, Role},
    format::ExpectedReply,
    specification::Specification,
};
use axum::http::StatusCode;
pub use custom_input::{CustomInput, custom_call};
pub use place::Place;
use serde::Deserialize;
use serde_json::{Map, Value};
use std::sync::Arc;
pub use toolbox::{CallNames, Offered, ToolChoice, ToolKind, Toolbox, qualified_name};
use utoipa::ToSchema;

/// The spelling of an image's tokens is copied with its message, and noted token by token in the prompt.
const IMAGE_TEXT_COPIES: usize = 12;

/// The fields that go with a conversation. They are the chat route's, and the other routes take them too.
#[derive(Default, Deserialize, ToSchema)]
pub struct ConversationOptions {
    /// By default true, unless a call is forced from a model whose files show no format for calls
    pub parallel_tool_calls: Option<bool>,
    /// Introduces the tools, where the chat template has no way of its own
    tool_prompt: Option<String>,
    /// Further variables for the chat template, such as `enable_thinking`
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
    /// Documents to answer from, for a chat template that reads them
    #[schema(value_type = Option<Vec<Object>>)]
    documents: Option<Vec<Value>>,
    /// Whether the prompt ends with the assistant's header. By default it does, unless the last message is continued
    add_generation_prompt: Option<bool>,
    /// Whether the reply goes on from the last message. By default it does if that is the assistant's
    continue_final_message: Option<bool>,
    /// Reaches the chat template, and turns thinking off there for `none`, and else on
    pub reasoning_effort: Option<Effort>,
    /// The thinking is closed when it has taken so many tokens
    #[schema(minimum = 1)]
    pub thinking_token_budget: Option<i64>,
    /// Turns thinking on or off, whatever the effort.
    #[serde(skip)]
    pub thinks: Option<bool>,
}

#[derive(Default)]
pub struct ConversationRequest {
    pub messages: Vec<Message>,
    pub toolbox: Toolbox,
    pub options: ConversationOptions,
}

/// A conversation's prompt, and what is expected of the reply.
pub struct Rendered {
    pub text: String,
    pub tokens: Vec<PlacedId>,
    pub call_names: CallNames,
    images: Arc<[PlacedImage]>,
    expected: ExpectedReply,
    /// The text of the message that the reply goes on from.
    continued: Option<String>,
}

fn template_error(message: String) -> ApiError {
    ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, "template_error", message)
}

impl ConversationOptions {
    pub fn read(body: &Value) -> Result<Self> {
        body::parse(body)
    }

    fn ending(&self, last: &Message) -> Result<Ending> {
        let is_unfinished = last.role == Role::Assistant && !last.has_calls();
        match (self.continue_final_message, self.add_generation_prompt) {
            (Some(true), Some(true)) => {
                Err(ApiError::invalid("continue_final_message", "cannot go with `add_generation_prompt`"))
            }
            (Some(true), _) => Ok(Ending::Continued),
            (None, None | Some(false)) if is_unfinished => Ok(Ending::Continued),
            (_, Some(false)) => Ok(Ending::Closed),
            _ => Ok(Ending::NewTurn),
        }
    }

    fn for_prompt(self, chat: &Chat, ending: Ending) -> Result<PromptOptions> {
        let mut variables = self.chat_template_kwargs.unwrap_or_default();
        if let Some(documents) = self.documents.filter(|documents| !documents.is_empty()) {
            if !chat.reads_documents {
                return Err(ApiError::invalid(
                    "documents",
                    "is not read by this model's chat template: put them in a message",
                ));
            }
            variables.insert("documents".into(), documents.into());
        }
        let tool_prompt = self.tool_prompt.filter(|prompt| !prompt.is_empty());
        Ok(PromptOptions {
            ending,
            tool_prompt,
            variables,
            effort: self.reasoning_effort,
            thinks: self.thinks,
        })
    }
}

impl ConversationRequest {
    /// The prompt, whatever its length.
    pub fn render(self, job: &Job) -> Result<Rendered> {
        self.render_for(job, Wanted::All)
    }

    /// The prompt of a request that is to be answered, and so must fit the context length.
    pub fn render_to_answer(self, job: &Job) -> Result<Rendered> {
        let rendered = self.render_for(job, Wanted::Prompt)?;
        validate::prompt(job, "messages", &rendered.ids())?;
        Ok(rendered)
    }

    fn render_for(self, job: &Job, wanted: Wanted) -> Result<Rendered> {
        let Self { messages, toolbox, options } = self;
        let last = messages.last().ok_or_else(|| ApiError::invalid("messages", "must not be empty"))?;
        let Some(chat) = &job.text.chat else {
            let advice = "use /v1/completions, or start the server with `--chat-template`";
            return Err(template_error(format!(
                "This model has no chat template to render `messages` with: {advice}"
            )));
        };
        let copies = job.reserve(job.size.rendering + IMAGE_TEXT_COPIES * job.image_text_bytes()).map_err(
            |error| match wanted {
                Wanted::Prompt => job.overflow_or(error, "messages", sure_texts(&messages)),
                _ => error,
            },
        )?;
        let ending = options.ending(last)?;
        let continued = (ending == Ending::Continued).then(|| last.text());
        let budget =
            validate::within("thinking_token_budget", options.thinking_token_budget, 1..=i32::MAX.into())?;
        // Forced to call, a model that was never taught to tends to go on calling until its tokens run out.
        let parallel =
            options.parallel_tool_calls.unwrap_or(chat.knows_tools() || !toolbox.choice.forces_call());
        let (tools, callable, call_names) = toolbox.finish(job, parallel, chat.call_ids())?;
        let format = chat.format(!tools.is_empty()).clone();

        let prompt = chat
            .render(Conversation { messages, tools }, options.for_prompt(chat, ending)?)
            .map_err(|cause| {
                template_error(format!(
                    "The chat template refused `messages`: {}",
                    &cause[..cause.floor_char_boundary(500)]
                ))
            })?;
        drop(copies);
        // The text, and the places of its control tokens.
        let _prompt = job.reserve(2 * prompt.text.len())?;
        let tokens =
            job.tokenize("messages", &prompt.text, wanted, |span| chat.encode(&prompt.part(span)))?;
        let mut expected =
            ExpectedReply::new(format, callable).after_prompt(&prompt.text, continued.as_deref());
        expected.thinking_budget = budget.filter(|_| expected.may_think()).map(|budget| budget as usize);
        let images =
            job.place_images("messages", prompt.images.into_iter(), tokens.iter().map(|&(id, _)| id))?;
        Ok(Rendered { text: prompt.text, tokens, call_names, images, expected, continued })
    }
}

/// The texts that every template writes. Many cut the thinking out of the assistant's.
fn sure_texts(messages: &[Message]) -> impl Iterator<Item = &str> + Clone {
    let parts =
        messages.iter().filter(|message| message.role != Role::Assistant).flat_map(|message| &message.parts);
    parts.filter_map(|part| if let Part::Text(text) = part { Some(text.trim()) } else { None })
}

impl Rendered {
    pub fn ids(&self) -> Vec<u32> {
        self.tokens.iter().map(|&(id, _)| id).collect()
    }

    /// Gives the request its prompt and its parser. Makes one constraint of the answer's format, the tools and
    /// the thinking.
    pub fn apply_to(
        &self,
        service: &Service,
        request: &mut GenerationRequest,
        format: Option<Constraint>,
    ) -> Result<Option<Constraint>> {
        let expected = &self.expected;
        // A pattern may ask for the very space that a new message would lose.
        let is_regex = format.as_ref().is_some_and(|format| format.specification.is_free_form());
        let begins_json =
            self.continued.as_ref().is_some_and(|text| text.trim_start().starts_with(['{', '[']));
        if let Some(format) = format.as_ref().filter(|_| begins_json && !is_regex) {
            let advice =
                "holds the reply to a whole JSON value, so it cannot go on from a message that begins one";
            return Err(ApiError::invalid(format.field, advice));
        }
        request.starts_afresh = self.continued.is_none() && !is_regex;
        request.prompt = self.ids();
        request.images = self.images.clone();
        request.expected = Some(expected.clone());
        let field = match (&format, expected.has_tools()) {
            (Some(_), true) if is_regex => {
                return Err(ApiError::invalid("response_format", "must be JSON to go with `tools`")
                    .of_kind("tool_error"));
            }
            (Some(_), true) => "tools` or `response_format",
            (Some(format), false) => format.field,
            (None, true) => "tools",
            (None, false) if expected.thinking_budget.is_some() => {
                structure::check_allowed(service, "thinking_token_budget", 0)?;
                "thinking_token_budget"
            }
            (None, false) => return Ok(None),
        };
        let format_field = format.as_ref().map_or(field, |format| format.field);
        let answer = format.and_then(|format| format.specification.answer);
        Ok(Some(Constraint {
            field,
            format_field,
            specification: Specification { answer, reply: Some(expected.rules()) },
        }))
    }
}
