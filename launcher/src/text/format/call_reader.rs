//! Reads one call from the end of its head, and passes its arguments on as JSON while they arrive.

use super::{
    Arguments, CDATA, CallEvent, CallFormat, ExpectedReply, Pair, Pairs, Strings, Symbol,
    literal::{LiteralReader, push_escaped},
    matcher::{Input, Match, Outcome, longest},
    pattern::{Atom, Pattern},
    units,
};
use crate::text::schema::{Notation, Types};
use serde::de::IgnoredAny;
use serde_json::Value;

/// What ends a string that has no quotes.
pub const AFTER_UNQUOTED: [char; 2] = [',', ')'];
/// A value that begins with one of these is a literal, even where strings need no quotes.
pub const LITERAL_STARTS: [char; 4] = ['"', '\'', '[', '{'];

pub enum Progress {
    Reading,
    Ended,
    BrokeOff,
}

#[derive(Clone)]
pub struct CallReader {
    shape: usize,
    /// Unknown while the name is still to come.
    function: Option<usize>,
    step: Step,
    /// The call as the model wrote it.
    written: Vec<Symbol>,
    json: String,
    /// How much of `json` has been passed on.
    sent: usize,
    /// Whether the string that is being read began as CDATA.
    is_in_cdata: bool,
    /// Whether only a closer with its padding ends that string. See [`Pair::inner_opener`].
    needs_padding: bool,
}

#[derive(Clone)]
enum Step {
    /// The next argument comes, or the tail.
    NextArgument,
    /// A key has been read. The flags say whether its tags are those of a string, and of a literal.
    Value {
        types: Types,
        string_tags: bool,
        literal_tags: bool,
    },
    /// A literal, and what must follow it.
    Literal(LiteralReader, Option<Pattern>),
    /// A string without quotes. It waits here while it could still be a literal of one of the types.
    Bare(Option<(String, Types)>),
    Closer(Pattern),
    Tail,
}

/// Whether arguments, or the end of a call without any, come next. Only then was the head a call's.
pub(super) fn arguments_begin(format: &CallFormat, shape: usize, input: Input) -> Outcome<()> {
    match &format.arguments {
        Arguments::Object(_) => input.find(&Pattern(vec![Atom::space(), Atom::text("{")])).map(drop),
        Arguments::Pairs(pairs) => {
            let tail = input.find(&format.shapes[shape].tail).map(drop);
            tail.or_else(|| next_key(pairs, &Pattern::default(), input).map(drop))
        }
    }
}

/// The start of an argument, and whether its tags are those of a string and of a literal.
fn next_key(pairs: &Pairs, separator: &Pattern, input: Input) -> Outcome<(Match, (bool, bool))> {
    let find = |pair: &Pair, tags| {
        input.find(&Pattern::concat(&[separator, &pair.before])).map(|found| (found, tags))
    };
    match &pairs.strings {
        Strings::Tagged(string) if string.before == pairs.literal.before => find(string, (true, true)),
        Strings::Tagged(string) => {
            longest([find(string, (true, false)), find(&pairs.literal, (false, true))])
        }
        _ => find(&pairs.literal, (false, true)),
    }
}

impl CallReader {
    pub(super) fn begin(
        expected: &ExpectedReply,
        shape: usize,
        function: Option<usize>,
        head: &[Symbol],
        events: &mut Vec<CallEvent>,
    ) -> Self {
        let format = &expected.format;
        let (step, json) = match &format.calls.arguments {
            Arguments::Object(Notation::Fenced(fence)) => {
                let fence = units::parse(&format.vocabulary, fence).trim_start();
                (Step::Literal(LiteralReader::fenced(fence), None), "")
            }
            Arguments::Object(_) => (Step::Literal(LiteralReader::default(), None), ""),
            Arguments::Pairs(_) => (Step::NextArgument, "{"),
        };
        events.extend(function.map(|function| CallEvent::Began { name: expected.names()[function].clone() }));
        Self {
            shape,
            function,
            step,
            written: head.to_vec(),
            json: json.into(),
            sent: 0,
            is_in_cdata: false,
            needs_padding: false,
        }
    }

    /// Gives the symbols taken, or `None` if more have to come first.
    pub(super) fn advance(
        &mut self,
        expected: &ExpectedReply,
        input: Input,
        events: &mut Vec<CallEvent>,
    ) -> Option<(usize, Progress)> {
        let was_named = self.function.is_some();
        let (length, has_ended) = match self.read(expected, input) {
            Outcome::Undecided => return None,
            Outcome::Found(taken) => taken,
            Outcome::Absent => {
                let length = if input.is_last { input.symbols.len() } else { 0 };
                return Some((length, self.break_off(expected, &input.symbols[..length], events)));
            }
        };
        self.written.extend(&input.symbols[..length]);
        let name = self.function.map(|function| &expected.names()[function]);
        let is_valid = || serde_json::from_str::<IgnoredAny>(&self.json).is_ok();
        if has_ended && (name.is_none() || !is_valid()) {
            return Some((length, self.break_off(expected, &[], events)));
        }
        let Some(name) = name else { return Some((length, Progress::Reading)) };
        events.extend((!was_named).then(|| CallEvent::Began { name: name.clone() }));
        match (events.last_mut(), &self.json[self.sent..]) {
            (_, "") => {}
            (Some(CallEvent::Arguments(earlier)), new) => *earlier += new,
            (_, new) => events.push(CallEvent::Arguments(new.into())),
        }
        self.sent = self.json.len();
        events
            .extend(has_ended.then(|| CallEvent::Ended { name: name.clone(), arguments: self.json.clone() }));
        Some((length, if has_ended { Progress::Ended } else { Progress::Reading }))
    }

    fn break_off(&self, expected: &ExpectedReply, rest: &[Symbol], events: &mut Vec<CallEvent>) -> Progress {
        let spell = |symbol: &Symbol| match *symbol {
            Symbol::Char(character) => character.to_string(),
            Symbol::Token(id) => expected.format.vocabulary.decode(&[id]),
        };
        events.push(CallEvent::BrokeOff { text: self.written.iter().chain(rest).map(spell).collect() });
        Progress::BrokeOff
    }

    /// Gives the symbols taken, and whether the call has ended with them.
    fn read(&mut self, expected: &ExpectedReply, input: Input) -> Outcome<(usize, bool)> {
        let format = &expected.format.calls;
        let tail = &format.shapes[self.shape].tail;
        let taken = match (&mut self.step, &format.arguments) {
            (Step::Literal(reader, closer), _) if reader.is_done() => {
                self.step = closer.take().map_or(Step::Tail, Step::Closer);
                Outcome::Found(0)
            }
            (Step::Literal(reader, _), _) => reader.advance(input, &mut self.json),
            (Step::Closer(closer), _) => input.find(closer).map(|found| {
                self.step = Step::NextArgument;
                found.length
            }),
            // The arguments are whole, so the call is not lost for want of its tail.
            (Step::Tail, _) | (_, Arguments::Object(_)) => {
                return input.find(tail).or_else(|| Outcome::Found(Match::default())).map(|found| {
                    self.function = self.function.or(found.function);
                    (found.length, true)
                });
            }
            (Step::NextArgument, Arguments::Pairs(pairs)) => match input.find(tail) {
                Outcome::Absent => self.key(expected, pairs, input),
                outcome => {
                    return outcome.map(|found| {
                        self.function = self.function.or(found.function);
                        self.json.push('}');
                        (found.length, true)
                    });
                }
            },
            (&mut Step::Value { types, string_tags, literal_tags }, Arguments::Pairs(pairs)) => {
                self.begin_value(pairs, types, (string_tags, literal_tags), input)
            }
            (Step::Bare(_), Arguments::Pairs(pairs)) => self.bare(format, pairs, input),
        };
        taken.map(|length| (length, false))
    }

    fn key(&mut self, expected: &ExpectedReply, pairs: &Pairs, input: Input) -> Outcome<usize> {
        let is_first = self.json.len() == 1;
        let separator = if is_first { &Pattern::default() } else { &pairs.separator };
        next_key(pairs, separator, input).map(|(found, (string_tags, literal_tags))| {
            let key = input.text(found.key.unwrap_or_default());
            let types = expected.types_of(self.function.unwrap_or(0), &key);
            self.json += &format!("{}{}: ", if is_first { "" } else { ", " }, Value::from(key));
            self.step = Step::Value { types, string_tags, literal_tags };
            found.length
        })
    }

    /// Decides how the value is to be read.
    fn begin_value(
        &mut self,
        pairs: &Pairs,
        types: Types,
        tags: (bool, bool),
        input: Input,
    ) -> Outcome<usize> {
        let Some(first) = input.symbols.first().map(Symbol::as_char) else { return input.ran_out() };
        let (string_tags, literal_tags) = tags;
        let literal = |reader, closer: &Pattern| Step::Literal(reader, Some(closer.clone()));
        let quote = first.filter(|first| ['"', '\''].contains(first));
        let mut length = 0;
        self.step = match (&pairs.strings, quote) {
            (Strings::Tagged(string), _) if string_tags && (!literal_tags || types.allows_string()) => {
                let cdata = if string.has_cdata { input.literal(CDATA.0) } else { Outcome::Absent };
                (self.is_in_cdata, self.needs_padding) = (matches!(cdata, Outcome::Found(_)), false);
                match cdata.or_else(|| input.literal(&string.padding.0)) {
                    Outcome::Undecided => return Outcome::Undecided,
                    Outcome::Found(padding) => length = padding,
                    Outcome::Absent => {}
                }
                self.begin_bare(Some(types).filter(|_| literal_tags && !self.is_in_cdata))
            }
            (Strings::LooselyQuoted, Some(_)) if types.allows_string() => {
                literal(LiteralReader::loose(), &pairs.literal.after)
            }
            (Strings::LooselyQuoted, Some(quote)) => {
                length = 1;
                literal(LiteralReader::default(), &Pattern(vec![Atom::Text(quote.into())]))
            }
            (Strings::Unquoted, _)
                if types.allows_string() && first.is_some_and(|first| !LITERAL_STARTS.contains(&first)) =>
            {
                self.begin_bare(Some(types))
            }
            _ => literal(LiteralReader::default(), &pairs.literal.after),
        };
        Outcome::Found(length)
    }

    fn begin_bare(&mut self, types: Option<Types>) -> Step {
        let waiting = types.filter(|types| !types.only_string()).map(|types| (String::new(), types));
        self.json.extend(waiting.is_none().then_some('"'));
        Step::Bare(waiting)
    }

    fn bare(&mut self, format: &CallFormat, pairs: &Pairs, input: Input) -> Outcome<usize> {
        let Step::Bare(waiting) = &mut self.step else { unreachable!("the caller has matched the step") };
        if input.symbols.is_empty() {
            return input.ran_out();
        }
        if let Strings::Tagged(string) = &pairs.strings {
            self.needs_padding |= string.inner_opener().is_some_and(|opener| self.json.ends_with(&opener));
        }
        match end_of_bare(format, pairs, self.is_in_cdata, self.needs_padding, input) {
            Outcome::Undecided => Outcome::Undecided,
            Outcome::Found(length) => {
                self.json += &waiting.as_ref().map_or("\"".into(), |(text, types)| typed(text, *types));
                self.step = Step::NextArgument;
                Outcome::Found(length)
            }
            Outcome::Absent => {
                match (waiting.as_mut(), input.char_at(0)) {
                    (Some((text, _)), Some(character)) => text.push(character),
                    (None, Some(character)) => push_escaped(&mut self.json, character),
                    (_, None) => {}
                }
                if let Some((text, _)) = waiting.take_if(|(text, _)| !LiteralReader::may_begin(text)) {
                    self.json.push('"');
                    text.chars().for_each(|character| push_escaped(&mut self.json, character));
                }
                Outcome::Found(1)
            }
        }
    }
}

/// A string may mention its closing tag, so the tag ends it only if another argument or the tail can follow.
fn end_of_bare(
    format: &CallFormat,
    pairs: &Pairs,
    is_in_cdata: bool,
    needs_padding: bool,
    input: Input,
) -> Outcome<usize> {
    let Strings::Tagged(Pair { padding: (_, padding), after, .. }) = &pairs.strings else {
        let has_ended = input.char_at(0).is_some_and(|next| AFTER_UNQUOTED.contains(&next));
        return if has_ended { Outcome::Found(0) } else { Outcome::Absent };
    };
    let next_can_follow = |rest: Input| match rest.symbols.get(rest.spaces()) {
        _ if after.0.iter().any(Atom::is_token) => Outcome::Found(()),
        None if !rest.is_last => Outcome::Undecided,
        Some(Symbol::Char(next)) if !format.after_argument(pairs).contains(next) => Outcome::Absent,
        _ => Outcome::Found(()),
    };
    let closer_after = |padding: usize| {
        input
            .skip(padding)
            .find_before(&after.trim_start(), &next_can_follow)
            .map(|found| padding + found.length)
    };
    match input.literal(if is_in_cdata { CDATA.1 } else { padding }) {
        Outcome::Found(length) if length > 0 => closer_after(length),
        Outcome::Undecided => Outcome::Undecided,
        _ if needs_padding => Outcome::Absent,
        _ => closer_after(0),
    }
}

/// A bare value as JSON. What fits no other type that its key allows is a string.
fn typed(text: &str, types: Types) -> String {
    let fits =
        |json: &String| json.parse().is_ok_and(|value: Value| !value.is_string() && types.allows(&value));
    LiteralReader::convert(text).filter(fits).unwrap_or_else(|| Value::from(text).to_string())
}
