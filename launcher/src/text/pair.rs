//! How a reranker reads a query and a document together.

use super::{
    PlacedId, Vocabulary,
    chat::template::{ChatTemplate, Variables},
    control::{ControlTokens, Prompt},
};
use serde_json::json;
use std::{collections::HashMap, sync::Arc};

pub enum PairForm {
    /// The tokenizer's own form, as `[CLS] query [SEP] document [SEP]`.
    Framed(Frame),
    /// A chat template with sentence-transformers' roles `query` and `document`.
    Templated(Box<PairTemplate>),
}

#[derive(Default)]
pub struct Frame {
    before: Vec<u32>,
    between: Vec<u32>,
    after: Vec<u32>,
    /// How many tokens of `between` still have the first token type, if there is a second type.
    of_first_type: Option<usize>,
}

pub struct PairTemplate {
    template: ChatTemplate,
    control: ControlTokens,
    vocabulary: Arc<Vocabulary>,
}

impl Frame {
    /// Learns the frame from a sample.
    pub fn of(vocabulary: &Vocabulary) -> Self {
        let Ok(sample) = vocabulary.tokenizer.encode(("a", "b"), true) else { return Self::default() };
        let (ids, is_added) = (sample.get_ids(), sample.get_special_tokens_mask());
        let added_from = |start: usize| is_added[start..].iter().take_while(|&&added| added == 1).count();
        let before = added_from(0);
        let first_end = ids.len().min(before + vocabulary.encode("a", false).map_or(1, |ids| ids.len()));
        let after = is_added[first_end..].iter().rev().take_while(|&&added| added == 1).count();
        Self {
            before: ids[..before].into(),
            between: ids[first_end..][..added_from(first_end)].into(),
            after: ids[ids.len() - after..].into(),
            of_first_type: sample.get_type_ids()[first_end..].iter().position(|&kind| kind != 0),
        }
    }

    pub fn tokens(&self) -> usize {
        self.before.len() + self.between.len() + self.after.len()
    }

    /// Gives the pair's ids, and the position from which they have the second token type, or 0.
    pub fn join(&self, query: &[u32], document: &[u32]) -> (Vec<u32>, usize) {
        let second_from = self.of_first_type.map_or(0, |more| self.before.len() + query.len() + more);
        ([&self.before, query, &self.between, document, &self.after].concat(), second_from)
    }
}

impl PairTemplate {
    /// Gives `None` for a template that does not write both texts.
    pub fn new(
        source: &str,
        special_tokens: &HashMap<String, String>,
        vocabulary: &Arc<Vocabulary>,
    ) -> Option<Self> {
        let marks = ["QueryMark", "DocumentMark"];
        let knows_roles = ['\'', '"'].iter().any(|quote| source.contains(&format!("{quote}document{quote}")));
        let pair = Self {
            template: ChatTemplate::new(source, special_tokens).ok().filter(|_| knows_roles)?,
            control: ControlTokens::new(vocabulary, source),
            vocabulary: vocabulary.clone(),
        };
        let sample = pair.render("", marks[0], marks[1]).ok()?;
        marks.iter().all(|mark| sample.text.contains(mark)).then_some(pair)
    }

    /// With an empty instruction, the template writes its own.
    pub fn render(&self, instruction: &str, query: &str, document: &str) -> Result<Prompt, String> {
        let messages = [("system", instruction), ("query", query), ("document", document)]
            .map(|(role, text)| json!({"role": role, "content": self.control.guard(text, &[])}));
        let messages = &messages[usize::from(instruction.is_empty())..];
        let rendered = self.template.render(messages, None, &Variables::new(), true);
        Ok(self.control.prompt(&rendered.map_err(|error| error.to_string())?))
    }

    pub fn encode(&self, prompt: &Prompt) -> Result<Vec<PlacedId>, String> {
        self.control.encode(&self.vocabulary, prompt)
    }
}

/// The lengths that two texts are cut to, so that they have `room` tokens together. The longer gives way first.
pub fn longest_first(query: usize, document: usize, room: usize) -> (usize, usize) {
    let shorter = query.min(document).min(room / 2);
    if query <= document {
        (shorter, document.min(room - shorter))
    } else {
        (query.min(room - shorter), shorter)
    }
}

#[test]
fn a_pair_is_cut_as_the_tokenizers_library_cuts_it() {
    use tokenizers::{Encoding, Token, TruncationParams, truncate_encodings};
    let of_length = |length| Encoding::from_tokens(vec![Token::new(0, String::new(), (0, 0)); length], 0);
    for (query, document, room) in
        (1..9).flat_map(|a| (1..9).flat_map(move |b| (2..12).map(move |c| (a, b, c))))
    {
        let limit = TruncationParams { max_length: room, ..Default::default() };
        let (first, second) =
            truncate_encodings(of_length(query), Some(of_length(document)), &limit).unwrap();
        assert_eq!(longest_first(query, document, room), (first.len(), second.unwrap().len()));
    }
}
