//! From a conversation in OpenAI's shape to the prompt that this model expects.

use super::{
    StyleFlags,
    effort::{Effort, Efforts},
    template::{ChatTemplate, is_unfinished},
    thinking,
    tools::{self, Format, Style},
};
use serde_json::{Map, Value};
use std::collections::HashMap;

/// Templates differ in where they look for an earlier turn's thinking, and clients in where they put it.
pub const THOUGHT_KEYS: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];

pub struct Conversation {
    /// A call's `arguments` are JSON text, and a `content` is a string.
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    /// Replaces our own introduction of the tools, where the template has none.
    pub tool_prompt: Option<String>,
    /// Further variables for the template.
    pub variables: Map<String, Value>,
    pub effort: Option<Effort>,
}

impl Conversation {
    /// The last message's text, if the reply goes on from it rather than answering it.
    pub fn unfinished(&self) -> Option<&str> {
        self.messages.last().filter(|last| is_unfinished(last))?["content"].as_str()
    }
}

pub struct Chat {
    usual: (ChatTemplate, Format),
    for_tools: Option<(ChatTemplate, Format)>,
    knows_developer: bool,
    efforts: Efforts,
    pub thinking: Option<thinking::Style>,
}

impl Chat {
    pub fn new(
        source: &str,
        tool_source: Option<&str>,
        special_tokens: &HashMap<String, String>,
    ) -> Result<Self, String> {
        let compile = |source, tools: &[Value]| {
            let template = ChatTemplate::new(source, special_tokens, tools)?;
            let format = Format::of(&template);
            Ok::<_, String>((template, format))
        };
        let usual = compile(source, &[])?;
        Ok(Self {
            efforts: Efforts::of(&usual.0),
            usual,
            for_tools: tool_source.map(|source| compile(source, &[tools::sample_tool()])).transpose()?,
            knows_developer: source.contains("developer"),
            thinking: [Some(source), tool_source]
                .into_iter()
                .flatten()
                .find_map(thinking::Style::of_template),
        })
    }

    pub fn overruled(mut self, flags: &StyleFlags) -> Result<Self, String> {
        self.thinking = flags.thinking(self.thinking)?;
        let is_harmony = self.thinking == Some(thinking::Style::Harmony);
        if is_harmony {
            self.efforts = Efforts::of_harmony();
        }
        let (_, format) = self.for_tools.as_mut().unwrap_or(&mut self.usual);
        format.style = match flags.tool_call_parser {
            Some(style) if format.lists_tools => Some(style),
            Some(Style::Hermes) => None,
            Some(_) => return Err("`--tool-call-parser` needs a chat template that lists the tools".into()),
            // Harmony's calls are found by reading its channels.
            None => format.style.filter(|&style| style != Style::Harmony || is_harmony),
        };
        Ok(self)
    }

    /// The style of calls that the model was trained on, if it is one that we read.
    pub fn own_style(&self) -> Option<Style> {
        self.for_tools.as_ref().unwrap_or(&self.usual).1.style
    }

    pub fn render(&self, conversation: Conversation) -> Result<String, String> {
        let Conversation { mut messages, mut tools, tool_prompt, mut variables, effort } = conversation;
        let is_harmony = self.thinking == Some(thinking::Style::Harmony);
        if let Some(effort) = effort {
            self.efforts.ask(effort, &mut variables);
        }
        for message in messages.iter_mut().filter(|message| message["role"] == "assistant") {
            spread_thought(message, is_harmony);
        }
        for message in
            messages.iter_mut().filter(|message| message["role"] == "developer" && !self.knows_developer)
        {
            message["role"] = "system".into();
        }
        let (template, format) = self.for_tools.as_ref().filter(|_| !tools.is_empty()).unwrap_or(&self.usual);
        for tool in tools
            .iter_mut()
            .filter(|tool| format.needs_descriptions && tool["function"]["description"].is_null())
        {
            tool["function"]["description"] = "".into();
        }
        match format.adapt(&messages).filter(|_| tools.is_empty() || format.style.is_some()) {
            Some(adapted) => template.render(adapted, &tools, &variables),
            None => self.usual.0.render(
                tools::spell_out(messages, &tools, tool_prompt.as_deref()),
                &[],
                &variables,
            ),
        }
    }
}

fn spread_thought(message: &mut Value, is_harmony: bool) {
    let given =
        THOUGHT_KEYS.iter().find_map(|key| message[key].as_str().filter(|thought| !thought.is_empty()));
    let Some(mut thought) = given.map(String::from) else { return };
    // gpt-oss's template shows either as analysis before a call, and refuses to be given both.
    if let Some(said) = message["content"].as_str().filter(|said| !said.is_empty())
        && is_harmony
        && message.get("tool_calls").is_some()
    {
        thought = format!("{thought}\n{said}");
        message["content"] = "".into();
    }
    for key in THOUGHT_KEYS {
        message[key] = thought.as_str().into();
    }
}
