//! Learns a model's format from its chat template, by rendering marked samples and comparing them.

mod arguments;
mod calls;
mod thinking;

use super::{
    CallFormat, Evidence, Span,
    pattern::{Atom, Pattern},
    units::{self, Unit, marks},
};
use crate::text::conversation::{Call, Message, Part, Role};
use serde_json::{Map, Value, json};

/// A generation prompt that differs from a rendered turn by more units than this holds a message of its own.
const MAX_PREFILL: usize = 8;

/// Renders a chat template, with the messages in the shape that it reads.
pub trait Sampler {
    /// `None` if the template fails. `thinking` turns thinking on or off, or leaves the template's default.
    fn render(
        &self,
        messages: &[Message],
        with_tools: bool,
        prompt: bool,
        thinking: Option<bool>,
    ) -> Option<String>;

    fn lists_tools(&self) -> bool;
}

#[derive(Default)]
pub struct Learnt {
    pub thinking: Option<Span>,
    /// Whether a sample showed the thinking, rather than that its markers were only found.
    pub shows_thinking: bool,
    /// Whether the thinking's closer ends the user's message too.
    pub closer_ends_any_message: bool,
    pub content: Span,
    pub header: Pattern,
    pub calls: Option<CallFormat>,
}

pub fn learn(evidence: &Evidence, source: &str, sampler: &dyn Sampler) -> Learnt {
    let with_tools = Samples::new(evidence, sampler, true);
    let plain = Samples::new(evidence, sampler, false);
    let plain = if plain.prompt(None).is_some() { &plain } else { &with_tools };
    let shown = thinking::shown(plain, &with_tools);
    let shows_thinking = shown.is_some();
    let thinking = shown.or_else(|| thinking::named(plain, source));
    let (thinking, header) = split_off_header(thinking, &plain.header);
    Learnt {
        shows_thinking,
        closer_ends_any_message: thinking.as_ref().is_some_and(|own| plain.header.starts_with(&own.close)),
        content: plain.content(thinking.as_ref(), &header),
        calls: calls::learn(&with_tools, thinking.as_ref(), &header),
        thinking: thinking.map(|Markers { open, close }| Span {
            open: units::pattern(&open),
            close: units::pattern(&close),
        }),
        header: units::pattern(&header),
    }
}

pub fn one_string() -> Value {
    json!({marks::KEY: marks::VALUE})
}

/// The first or the second sample call.
pub fn sample_call(index: usize, arguments: Value) -> Call {
    let (id, name) = [(marks::ID, marks::NAME), (marks::SECOND_ID, marks::SECOND_NAME)][index];
    Call::new(id, name, arguments.as_object().cloned().unwrap_or_else(Map::new))
}

/// The units around the thinking.
struct Markers {
    open: Vec<Unit>,
    close: Vec<Unit>,
}

/// Where each part of a reply is a message of its own, what follows the thinking ends with the assistant's
/// header. Any other model may repeat the header's last marker.
fn split_off_header(mut thinking: Option<Markers>, header: &[Unit]) -> (Option<Markers>, Vec<Unit>) {
    if let Some(Markers { close, .. }) = &mut thinking {
        let repeated = units::common_suffix(&close[1..], header);
        if repeated > 0 {
            let header = close.split_off(close.len() - repeated);
            return (thinking, header);
        }
    }
    let is_thinking = |unit: &Unit| {
        thinking.as_ref().is_some_and(|own| own.open.contains(unit) || own.close.contains(unit))
    };
    let last_marker = header.last().filter(|last| last.atom.is_marker() && !is_thinking(last)).cloned();
    (thinking, Vec::from_iter(last_marker))
}

/// The renderings of one question and various replies to it.
struct Samples<'a> {
    evidence: &'a Evidence<'a>,
    sampler: &'a dyn Sampler,
    with_tools: bool,
    /// What stands between the question and any reply.
    header: Vec<Unit>,
}

impl<'a> Samples<'a> {
    fn new(evidence: &'a Evidence, sampler: &'a dyn Sampler, with_tools: bool) -> Self {
        let mut samples = Self { evidence, sampler, with_tools, header: Vec::new() };
        let prompts: Vec<_> =
            [None, Some(true), Some(false)].iter().filter_map(|&on| samples.prompt(on)).collect();
        let earlier_turn = samples.earlier_turn();
        let Some(prompt) = prompts.first() else { return samples };
        let shared = prompts.iter().chain(&earlier_turn).map(|other| units::common_prefix(prompt, other));
        let mut length = shared.min().unwrap_or(0);
        samples.header = prompt[..length].to_vec();
        // Command R puts an instruction between the question and the header, but only at the end of a prompt.
        if let Some(turn) = earlier_turn.filter(|_| prompt.len() > length + MAX_PREFILL) {
            let overlaps = (length..=turn.len()).rev();
            length = overlaps.into_iter().find(|&end| prompt.ends_with(&turn[length..end])).unwrap_or(length);
            samples.header = turn[..length].to_vec();
        }
        samples
    }

    /// What is rendered after the question and these further messages, without the header.
    fn render(&self, replies: &[Message], prompt: bool, thinking: Option<bool>) -> Option<Vec<Unit>> {
        let messages = [&[Message::with_text(Role::User, marks::QUESTION)], replies].concat();
        let text = self.sampler.render(&messages, self.with_tools, prompt, thinking)?;
        let (_, after_question) = text.rsplit_once(marks::QUESTION)?;
        // GLM turns thinking off by a command that it adds to the question, `/nothink`.
        let command = after_question.trim_start().strip_prefix('/');
        let after_command =
            command.map(|rest| rest.trim_start_matches(|c: char| c.is_alphabetic() || c == '_'));
        let mut units = units::split(self.evidence.vocabulary, after_command.unwrap_or(after_question));
        units.drain(..units::common_prefix(&units, &self.header));
        Some(units)
    }

    fn prompt(&self, thinking: Option<bool>) -> Option<Vec<Unit>> {
        self.render(&[], true, thinking)
    }

    fn reply(&self, parts: Vec<Part>, thinking: Option<bool>) -> Option<Vec<Unit>> {
        self.render(&[Message::new(Role::Assistant, parts)], false, thinking)
    }

    fn answer(&self, thinking: Option<bool>) -> Option<Vec<Unit>> {
        self.reply(vec![Part::Text(marks::ANSWER.into())], thinking)
    }

    /// An answer that is not the last message, which most templates write without any thinking.
    fn earlier_turn(&self) -> Option<Vec<Unit>> {
        let turns =
            [Message::with_text(Role::Assistant, marks::ANSWER), Message::with_text(Role::User, "Thanks")];
        self.render(&turns, true, None)
    }

    /// What the template writes before an answer's text and after it.
    fn around_answer(&self) -> (Vec<Unit>, Vec<Unit>) {
        let mut before = self.answer(None).unwrap_or_default();
        let Some(answer) = units::position(&before, marks::ANSWER) else { return Default::default() };
        let after = before.split_off(answer + 1);
        (before, after)
    }

    fn content(&self, thinking: Option<&Markers>, header: &[Unit]) -> Span {
        let (before, after) = self.around_answer();
        let Some((answer, before)) = before.split_last() else { return Span::default() };
        let opener = without_empty_thinking(before, thinking, header);
        let mut open = units::pattern(opener);
        // Without its line end, Functionary's `all` would be the start of many a word.
        if opener.last().is_some_and(|last| !last.atom.is_marker()) && !answer.space.is_empty() {
            open.0.push(Atom::text(&answer.space));
        }
        let last_marker = before.last().or(self.header.last());
        let close = match self.until_end_token(&after) {
            [closer, rest @ ..] if closer.atom.is_marker() => {
                let is_paired = last_marker.is_some_and(|opener| units::is_pair(&opener.atom, &closer.atom));
                let rest = units::pattern(&rest[..rest.len().min(MAX_PREFILL)]).or_any_prefix();
                let closer = Pattern(vec![closer.atom.clone()]);
                (is_paired || !opener.is_empty()).then(|| Pattern::concat(&[&closer, &rest]))
            }
            _ => None,
        };
        Span { open, close: close.unwrap_or_default() }
    }

    fn until_end_token<'u>(&self, units: &'u [Unit]) -> &'u [Unit] {
        let Evidence { vocabulary, end_ids, .. } = self.evidence;
        let is_end = |unit: &Unit| end_ids.iter().any(|&id| vocabulary.decode(&[id]) == unit.atom.spelling());
        &units[..units.iter().position(is_end).unwrap_or(units.len())]
    }
}

/// Templates write `<think></think>`, or a half of it, in front of a reply that has no thinking.
fn without_empty_thinking<'u>(units: &'u [Unit], thinking: Option<&Markers>, header: &[Unit]) -> &'u [Unit] {
    let Some(Markers { open, close }) = thinking else { return units };
    let opened = units.strip_prefix(&open[..]).unwrap_or(units);
    match opened.strip_prefix(&close[..]) {
        Some(closed) => closed.strip_prefix(header).unwrap_or(closed),
        None => opened,
    }
}
