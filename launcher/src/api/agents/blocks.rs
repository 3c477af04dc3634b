//! An answer as a list of blocks: thinking, text and calls, in the order that the model wrote them.

use crate::{
    api::generation::{Finish, Piece},
    text::tools::{CallParser, Part},
};

#[derive(PartialEq)]
pub enum Kind {
    Thought,
    Text,
    Call { id: String, name: String },
}

pub struct Block {
    pub kind: Kind,
    /// Of a call, its arguments: a JSON object.
    pub text: String,
}

/// What happened to the block with this index. One ends before the next begins, and a call grows once.
pub enum Change {
    Began(usize),
    Grew(usize, String),
    Ended(usize),
}

#[derive(Default)]
pub struct Answer {
    /// Random, for the ids of the answer and its blocks.
    pub id: String,
    pub model: String,
    pub blocks: Vec<Block>,
    pub prompt_tokens: usize,
    /// Of the prompt's. Known only at the end.
    pub cached_tokens: usize,
    pub tokens: usize,
    pub thought_tokens: usize,
    pub finish: Option<Finish>,
    pub stop_string: Option<String>,
    parser: Option<CallParser>,
    last_is_open: bool,
}

impl Answer {
    pub fn new(model: String, prompt_tokens: usize, parser: Option<CallParser>) -> Self {
        Self { id: format!("{:032x}", fastrand::u128(..)), model, prompt_tokens, parser, ..Self::default() }
    }

    pub fn has_called(&self) -> bool {
        self.blocks.iter().any(|block| matches!(block.kind, Kind::Call { .. }))
    }

    pub fn push(&mut self, piece: Piece) -> Vec<Change> {
        self.tokens += usize::from(piece.token.is_some());
        self.thought_tokens += piece.thought_tokens;
        self.cached_tokens += piece.timing.map_or(0, |timing| timing.cached_tokens);
        (self.finish, self.stop_string) = (piece.finish, piece.stop_string);

        let mut written = vec![(Kind::Thought, piece.thought)];
        match &mut self.parser {
            None => written.push((Kind::Text, piece.text)),
            Some(parser) => {
                let style = parser.style();
                written.extend(parser.push(&piece.text, piece.finish.is_some()).into_iter().map(|part| {
                    match part {
                        Part::Text(text) => (Kind::Text, text),
                        Part::Call { name, arguments } => {
                            (Kind::Call { id: style.new_call_id(), name }, arguments)
                        }
                    }
                }));
            }
        }
        let mut changes = Vec::new();
        for (kind, text) in written.into_iter().filter(|(_, text)| !text.is_empty()) {
            self.write(kind, text, &mut changes);
        }
        changes.extend(self.finish.and_then(|_| self.close()));
        changes
    }

    fn write(&mut self, kind: Kind, text: String, changes: &mut Vec<Change>) {
        let is_call = matches!(kind, Kind::Call { .. });
        if !(self.last_is_open && self.blocks.last().is_some_and(|last| last.kind == kind)) {
            changes.extend(self.close());
            changes.push(Change::Began(self.blocks.len()));
            self.blocks.push(Block { kind, text: String::new() });
            self.last_is_open = true;
        }
        let index = self.blocks.len() - 1;
        self.blocks[index].text += &text;
        changes.push(Change::Grew(index, text));
        if is_call {
            changes.extend(self.close());
        }
    }

    fn close(&mut self) -> Option<Change> {
        std::mem::take(&mut self.last_is_open).then(|| Change::Ended(self.blocks.len() - 1))
    }
}
