//! From a typed conversation to the prompt that this model expects.
//!
//! At the start, `probe` finds out what the chat template can take, and `format` how the model replies. For a
//! request, `history` mends the conversation, `control` guards its text, `fit` rearranges what the template would
//! drop, and `shape` hands it over as JSON.

mod effort;
mod fit;
mod history;
mod images;
mod probe;
mod shape;
pub(super) mod template;
#[cfg(test)]
pub mod tests;
mod tool_prompt;

use super::{
    Vocabulary,
    control::{ControlTokens, PlacedId, Prompt},
    conversation::{Conversation, Image, Message, Part, Role, Tool},
    format::{Evidence, FormatSummary, Origin, ReplyFormat, Sampler, marks},
};
use crate::proto::control;
pub use effort::Effort;
use effort::{Efforts, THINKING_SWITCHES};
use fit::Abilities;
use regex::Regex;
use serde_json::Value;
pub use shape::{Ids, THINKING_KEYS};
use shape::{ImageForm, Inputs, Shape};
use std::{collections::HashMap, sync::Arc};
pub use template::python_json;
use template::{ChatTemplate, Variables};
use tracing::info;

/// Marks where a message that is to be continued ends.
const CONTINUE_HERE: &str = "SHARDLINE_CONTINUES_HERE ";

/// What a request says about its prompt, besides the conversation.
#[derive(Clone, Default)]
pub struct PromptOptions {
    pub ending: Ending,
    /// Replaces our own introduction of the tools, where the template has none.
    pub tool_prompt: Option<String>,
    /// Further variables for the template.
    pub variables: Variables,
    pub effort: Option<Effort>,
    /// Turns thinking on or off, whatever the effort.
    pub thinks: Option<bool>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Ending {
    /// The prompt ends with the assistant's header.
    #[default]
    NewTurn,
    /// It ends inside the last message, and the reply goes on from there.
    Continued,
    /// It ends after the last message.
    Closed,
}

pub enum ChatError {
    Template(String),
    Flags(String),
}

pub struct Chat {
    usual: Renderer,
    /// The template named `tool_use`, which some models keep for requests with tools.
    for_tools: Option<Renderer>,
    control: ControlTokens,
    /// The markers of the model's format that are not special tokens. They stay markers in the assistant's own
    /// text, where clients send them back and templates look for them.
    own_markers: Vec<String>,
    vocabulary: Arc<Vocabulary>,
    pub reads_documents: bool,
    /// Present if the model takes images.
    images: Option<control::Images>,
}

/// A template, and all that has been learnt from it.
struct Renderer {
    template: ChatTemplate,
    shape: Shape,
    abilities: Abilities,
    efforts: Efforts,
    format: Arc<ReplyFormat>,
}

/// Finds a template's faults where there is no tokenizer to go on with.
pub fn check(source: &str, special_tokens: &HashMap<String, String>) -> Result<(), ChatError> {
    let template = ChatTemplate::new(source, special_tokens).map_err(ChatError::Template)?;
    probe::probe(&template, source).map(drop).map_err(ChatError::Template)
}

impl Chat {
    pub fn new(
        source: &str,
        tool_source: Option<&str>,
        special_tokens: &HashMap<String, String>,
        evidence: &Evidence,
        images: Option<&control::Images>,
    ) -> Result<Self, ChatError> {
        let usual = Renderer::new(source, special_tokens, evidence)?;
        let for_tools =
            tool_source.map(|source| Renderer::new(source, special_tokens, evidence)).transpose()?;
        let renderers = || [Some(&usual), for_tools.as_ref()].into_iter().flatten();
        let markers: String = renderers().map(|renderer| renderer.format.summary().markers()).collect();
        // A template may put a marker together from pieces, and then only a rendering shows it.
        let rendered: String = renderers().filter_map(Renderer::every_role).collect();
        let image_tokens: String =
            images.iter().flat_map(|images| images.spellings.values().cloned()).collect();
        let written = [source, tool_source.unwrap_or_default(), &markers, &rendered, &image_tokens].concat();
        let vocabulary = evidence.vocabulary.clone();
        let tag = Regex::new(r"<[^<>\s]+>|\[[^\[\]\s]+\]").expect("the pattern is valid");
        let tags = tag.find_iter(&markers).map(|found| found.as_str().to_owned());
        Ok(Self {
            control: ControlTokens::new(&vocabulary, &written),
            own_markers: tags.filter(|tag| vocabulary.special_spellings.find(tag).next().is_none()).collect(),
            reads_documents: written.contains("documents"),
            images: images.cloned(),
            usual,
            for_tools,
            vocabulary,
        })
    }

    fn renderer(&self, with_tools: bool) -> &Renderer {
        self.for_tools.as_ref().filter(|_| with_tools).unwrap_or(&self.usual)
    }

    /// How the model replies to a request with tools, or to one without.
    pub fn format(&self, with_tools: bool) -> &Arc<ReplyFormat> {
        &self.renderer(with_tools).format
    }

    /// Whether the model was trained to call tools, as far as its files show.
    pub fn knows_tools(&self) -> bool {
        self.format(true).calls_origin != Origin::Default
    }

    /// Says what has been learnt.
    pub fn log(&self) {
        let FormatSummary { thinking, tool_calls, .. } = self.format(true).summary();
        thinking.inspect(|thinking| info!("Thinking reads {thinking}"));
        let lister = if self.renderer(true).abilities.lists_tools {
            ""
        } else {
            ". The server lists the tools, as the template does not"
        };
        info!("A tool call reads {tool_calls}{lister}");
    }

    /// The kind of id that the template takes for a call.
    pub fn call_ids(&self) -> Ids {
        self.renderer(true).shape.ids
    }

    pub fn render(&self, conversation: Conversation, mut options: PromptOptions) -> Result<Prompt, String> {
        let images = self.images.as_ref();
        let Conversation { messages, mut tools } = conversation;
        let mut messages = history::pair_results_with_calls(messages);
        self.guard(&mut messages, &mut tools, &mut options);
        let renderer = self.renderer(!tools.is_empty());
        renderer.efforts.ask(options.effort, options.thinks, &mut options.variables);
        if tools.is_empty()
            && options.ending == Ending::NewTurn
            && !renderer.abilities.for_request(false).results
        {
            tool_prompt::ask_for_answer(&mut messages);
        }
        let with_own_list = |mut messages| {
            tool_prompt::introduce(&mut messages, &tools, options.tool_prompt.as_deref(), &renderer.format);
            renderer.render(messages, &[], &options, images)
        };
        let rendered = match tools.is_empty() {
            true => renderer.render(messages, &[], &options, images),
            // Templates that spell a schema out in their own words fail on many a valid one.
            false if renderer.abilities.lists_tools => renderer
                .render(messages.clone(), &tools, &options, images)
                .or_else(|error| with_own_list(messages).map_err(|_| error)),
            false => with_own_list(messages),
        };
        let (text, images) = rendered?;
        let mut prompt = self.control.prompt(&text);
        prompt.images = images.iter().map(|image| image.index).collect();
        Ok(prompt)
    }

    pub fn encode(&self, prompt: &Prompt) -> Result<Vec<PlacedId>, String> {
        self.control.encode(&self.vocabulary, prompt)
    }

    /// Guards every text that comes from the request.
    fn guard(&self, messages: &mut [Message], tools: &mut [Tool], options: &mut PromptOptions) {
        let guard = |text: &mut String| *text = self.control.guard(text, &[]);
        for Message { role, parts, extra } in messages {
            let kept = if *role == Role::Assistant { &self.own_markers[..] } else { &[] };
            if let Role::Tool { call_id: text } | Role::Other(text) = role {
                guard(text);
            }
            self.control.guard_members(extra);
            for part in parts {
                match part {
                    Part::Text(text) => *text = self.control.guard(text, kept),
                    Part::Thinking(text) => guard(text),
                    Part::Image(_) => {}
                    Part::Call(call) => {
                        [&mut call.id, &mut call.name]
                            .into_iter()
                            .chain(&mut call.arguments_text)
                            .for_each(guard);
                        self.control.guard_members(&mut call.arguments);
                    }
                }
            }
        }
        tools.iter_mut().for_each(|tool| self.control.guard_members(&mut tool.definition));
        options.tool_prompt.iter_mut().for_each(guard);
        self.control.guard_members(&mut options.variables);
    }
}

impl Renderer {
    fn new(
        source: &str,
        special_tokens: &HashMap<String, String>,
        evidence: &Evidence,
    ) -> Result<Self, ChatError> {
        let template = ChatTemplate::new(source, special_tokens).map_err(ChatError::Template)?;
        let (mut shape, abilities) = probe::probe(&template, source).map_err(ChatError::Template)?;
        let sampler =
            TemplateSampler { template: &template, shape: &shape, lists_tools: abilities.lists_tools };
        let format = ReplyFormat::choose(evidence, source, &sampler).map_err(ChatError::Flags)?;
        let mut efforts = Efforts::of(|name, value| {
            let question = [Message::with_text(Role::User, marks::QUESTION)];
            sampler.render_with(&question, &[], true, &Variables::from_iter([(name.into(), value)]))
        });
        if format.is_harmony() {
            efforts.keep_to_harmony();
        }
        // A template that prints the arguments as they come makes Python of an object, where the model wrote JSON.
        shape.text_arguments |=
            format.calls_origin == Origin::ChatTemplate && probe::prints_arguments(&template, &shape);
        Ok(Self { template, shape, abilities, efforts, format: Arc::new(format) })
    }

    fn render(
        &self,
        messages: Vec<Message>,
        tools: &[Tool],
        options: &PromptOptions,
        image_spelling: Option<&control::Images>,
    ) -> Result<(String, Vec<Image>), String> {
        let mut messages = self.abilities.for_request(!tools.is_empty()).fit(messages, &self.format)?;
        if let Some(last) = messages.last_mut().filter(|_| options.ending == Ending::Continued) {
            if last.has_images() {
                return Err("a message with an image cannot be continued".into());
            }
            let text = last.text() + CONTINUE_HERE;
            last.parts.retain(|part| !matches!(part, Part::Text(_)));
            last.parts.push(Part::Text(text));
        }
        let add_generation_prompt = options.ending == Ending::NewTurn;
        let (text, images) = images::render_with_images(image_spelling, &messages, |images| {
            let variables = &options.variables;
            let inputs = Inputs { messages: &messages, tools, variables, add_generation_prompt, images };
            self.shape.render(&self.template, inputs).map_err(|error| match error.kind() {
                minijinja::ErrorKind::OutOfFuel => {
                    "it takes too long over them, so shorten the conversation".into()
                }
                _ => error.to_string(),
            })
        })?;
        if options.ending != Ending::Continued {
            return Ok((text, images));
        }
        let end =
            text.rfind(CONTINUE_HERE.trim_end()).ok_or("it drops the message that is to be continued")?;
        // A template that trims the marker's space would have trimmed the message's too.
        let kept = if text[end..].starts_with(CONTINUE_HERE) { &text[..end] } else { text[..end].trim_end() };
        Ok((kept.into(), images))
    }

    fn every_role(&self) -> Option<String> {
        let tools = if self.abilities.lists_tools { probe::sample_tools() } else { Vec::new() };
        let (text, _) = self.render(probe::every_role(), &tools, &PromptOptions::default(), None).ok()?;
        Some(text)
    }
}

struct TemplateSampler<'a> {
    template: &'a ChatTemplate,
    shape: &'a Shape,
    lists_tools: bool,
}

impl TemplateSampler<'_> {
    fn render_with(
        &self,
        messages: &[Message],
        tools: &[Tool],
        prompt: bool,
        variables: &Variables,
    ) -> Option<String> {
        self.shape
            .render(
                self.template,
                Inputs {
                    messages,
                    tools,
                    variables,
                    add_generation_prompt: prompt,
                    images: ImageForm::Parts,
                },
            )
            .ok()
    }
}

impl Sampler for TemplateSampler<'_> {
    fn render(
        &self,
        messages: &[Message],
        with_tools: bool,
        prompt: bool,
        thinking: Option<bool>,
    ) -> Option<String> {
        let switches =
            THINKING_SWITCHES.iter().filter_map(|&switch| Some((switch.into(), Value::Bool(thinking?))));
        let mut variables = Variables::from_iter(switches);
        let tools = if with_tools && self.lists_tools { probe::sample_tools() } else { Vec::new() };
        let rendered = self.render_with(messages, &tools, prompt, &variables);
        if thinking != Some(true) || rendered != self.render(messages, with_tools, prompt, Some(false)) {
            return rendered;
        }
        // No switch had an effect, but some templates think only when they are given an effort.
        variables.insert("reasoning_effort".into(), "high".into());
        self.render_with(messages, &tools, prompt, &variables).or(rendered)
    }

    fn lists_tools(&self) -> bool {
        self.lists_tools
    }
}
