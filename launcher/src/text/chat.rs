//! From a conversation in OpenAI's shape to the prompt that this model expects.

use super::{
    template::{ChatTemplate, is_unfinished},
    tools::{self, Format, Style},
};
use serde_json::{Map, Value};
use std::collections::HashMap;

pub struct Conversation {
    /// A call's `arguments` are JSON text, and a `content` is a string.
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    /// Replaces our own introduction of the tools, where the template has none.
    pub tool_prompt: Option<String>,
    /// Further variables for the template.
    pub variables: Map<String, Value>,
}

impl Conversation {
    /// Whether the reply goes on from the last message, rather than answering it.
    pub fn is_unfinished(&self) -> bool {
        self.messages.last().is_some_and(is_unfinished)
    }
}

pub struct Chat {
    usual: (ChatTemplate, Format),
    for_tools: Option<(ChatTemplate, Format)>,
    knows_developer: bool,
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
        Ok(Self {
            usual: compile(source, &[])?,
            for_tools: tool_source.map(|source| compile(source, &[tools::sample_tool()])).transpose()?,
            knows_developer: source.contains("developer"),
        })
    }

    /// The style of calls that the model was trained on, if it is one that we read.
    pub fn own_style(&self) -> Option<Style> {
        self.for_tools.as_ref().unwrap_or(&self.usual).1.style
    }

    pub fn render(&self, conversation: Conversation) -> Result<String, String> {
        let Conversation { mut messages, tools, tool_prompt, variables } = conversation;
        for message in
            messages.iter_mut().filter(|message| message["role"] == "developer" && !self.knows_developer)
        {
            message["role"] = "system".into();
        }
        let (template, format) = self.for_tools.as_ref().filter(|_| !tools.is_empty()).unwrap_or(&self.usual);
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
