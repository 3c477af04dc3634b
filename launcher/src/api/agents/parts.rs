//! An answer as a list of content parts: thinking, text and calls, in the order that the model wrote them.
//!
//! Anthropic's API calls a part a content block, and OpenAI's Responses an output item.

use crate::{
    api::{
        conversation::{CallNames, Offered},
        generation::{Finish, Piece},
    },
    text::format::CallEvent,
};

pub enum Kind {
    Thought,
    Text,
    Call { id: String, tool: Offered },
}

pub struct Part {
    pub kind: Kind,
    /// Of a call, its arguments, which join to a JSON object.
    pub text: String,
    /// Whether the answer broke off in this part.
    pub is_cut: bool,
}

/// What happened to the part with this index. One ends before the next begins.
pub enum Change {
    Began(usize),
    Grew(usize, String),
    Ended(usize),
}

#[derive(Default)]
pub struct Answer {
    /// Random, for the ids of the answer and its parts.
    pub id: String,
    pub model: String,
    pub parts: Vec<Part>,
    pub prompt_tokens: usize,
    /// Of the prompt's. Known only at the end.
    pub cached_tokens: usize,
    pub tokens: usize,
    pub thought_tokens: usize,
    pub finish: Option<Finish>,
    pub stop_string: Option<String>,
    call_names: CallNames,
    streaming: bool,
    last_is_open: bool,
}

impl Answer {
    pub fn new(model: String, prompt_tokens: usize, call_names: CallNames, streaming: bool) -> Self {
        let id = format!("{:032x}", fastrand::u128(..));
        Self { id, model, prompt_tokens, call_names, streaming, ..Self::default() }
    }

    pub fn has_called(&self) -> bool {
        self.parts.iter().any(|part| matches!(part.kind, Kind::Call { .. }))
    }

    pub fn push(&mut self, piece: Piece) -> Vec<Change> {
        self.tokens += piece.ids().count();
        self.thought_tokens += piece.thought_tokens;
        self.cached_tokens += piece.timing.map_or(0, |timing| timing.cached_tokens);
        (self.finish, self.stop_string) = (piece.finish, piece.stop_string);

        let mut changes = Vec::new();
        self.write(Kind::Thought, piece.thought, &mut changes);
        self.write(Kind::Text, piece.text, &mut changes);
        for event in piece.calls {
            match event {
                CallEvent::Began { name } if self.streaming => self.begin_call(&name, &mut changes),
                CallEvent::Arguments(text) if self.streaming => self.grow(text, &mut changes),
                CallEvent::Ended { .. } if self.streaming => self.close(false, &mut changes),
                CallEvent::BrokeOff { .. } if self.is_in_call() => self.close(true, &mut changes),
                // A whole reply holds only finished calls, and the text of one that broke off.
                CallEvent::Began { .. } | CallEvent::Arguments(_) => {}
                CallEvent::Ended { name, arguments } => {
                    self.begin_call(&name, &mut changes);
                    self.grow(arguments, &mut changes);
                    self.close(false, &mut changes);
                }
                CallEvent::BrokeOff { text } => self.write(Kind::Text, text, &mut changes),
            }
        }
        if let Some(finish) = self.finish {
            self.close(finish == Finish::Length, &mut changes);
        }
        changes
    }

    /// Whether the part with this index is still being written.
    pub fn is_open(&self, index: usize) -> bool {
        self.last_is_open && index + 1 == self.parts.len()
    }

    fn is_in_call(&self) -> bool {
        self.last_is_open && self.parts.last().is_some_and(|last| matches!(last.kind, Kind::Call { .. }))
    }

    fn write(&mut self, kind: Kind, text: String, changes: &mut Vec<Change>) {
        if text.is_empty() {
            return;
        }
        let is_alike = |last: &Part| std::mem::discriminant(&last.kind) == std::mem::discriminant(&kind);
        if !(self.last_is_open && self.parts.last().is_some_and(is_alike)) {
            self.begin(kind, changes);
        }
        self.grow(text, changes);
    }

    fn begin_call(&mut self, name: &str, changes: &mut Vec<Change>) {
        self.begin(Kind::Call { id: self.call_names.new_id(), tool: self.call_names.tool(name) }, changes);
    }

    fn begin(&mut self, kind: Kind, changes: &mut Vec<Change>) {
        self.close(false, changes);
        changes.push(Change::Began(self.parts.len()));
        self.parts.push(Part { kind, text: String::new(), is_cut: false });
        self.last_is_open = true;
    }

    fn grow(&mut self, text: String, changes: &mut Vec<Change>) {
        let index = self.parts.len() - 1;
        self.parts[index].text += &text;
        changes.push(Change::Grew(index, text));
    }

    fn close(&mut self, is_cut: bool, changes: &mut Vec<Change>) {
        if std::mem::take(&mut self.last_is_open) {
            let index = self.parts.len() - 1;
            self.parts[index].is_cut = is_cut;
            changes.push(Change::Ended(index));
        }
    }
}
