//! How a model writes its thinking, its answer and its tool calls.
//!
//! [`ReplyFormat`] is the one description of that. `learn` derives it from the chat template, `declared` from
//! the tokenizer's config, and `presets` holds those that no template shows. The grammar (`rules`), the
//! parser (`reader`) and the examples in prompts (`writer`) are all made from it.

mod argument_rules;
mod budget;
mod call_reader;
mod choose;
mod declared;
mod expected;
mod flags;
mod learn;
mod literal;
mod matcher;
mod pattern;
mod presets;
mod reader;
mod rules;
mod slips;
#[cfg(test)]
pub mod tests;
mod units;
mod writer;

use super::{Vocabulary, schema::Notation};
pub use budget::Budget;
pub use choose::Evidence;
pub use expected::{Callable, ExpectedReply, Function};
pub use flags::FormatFlags;
pub use learn::Sampler;
pub use pattern::Symbol;
use pattern::{Atom, Pattern};
pub use reader::{CallEvent, Reader, Reading};
pub use rules::ReplyRules;
use serde::{Deserialize, Serialize};
use std::{ops::Deref, sync::Arc};
pub use units::marks;
pub use writer::FormatSummary;

pub struct ReplyFormat {
    vocabulary: Arc<Vocabulary>,
    syntax: Syntax,
    /// If so, a prompt that ends with the thinking's closer has not turned the thinking off.
    closer_ends_any_message: bool,
    thinking_origin: Origin,
    pub calls_origin: Origin,
}

/// The patterns of a format. A grammar is made from them alone, in a process that has no tokenizer.
#[derive(Clone, Serialize, Deserialize)]
pub struct Syntax {
    thinking: Option<Span>,
    /// What the answer's text stands between. For most models both patterns are blank.
    content: Span,
    /// The end of the assistant's header, which some models write again between the parts of a reply.
    header: Pattern,
    calls: CallFormat,
    /// Every way in which a first call can begin.
    openings: Vec<Opening>,
}

impl Deref for ReplyFormat {
    type Target = Syntax;

    fn deref(&self) -> &Syntax {
        &self.syntax
    }
}

/// Where a part of a format is known from.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    /// The template writes it.
    ChatTemplate,
    /// `response_template` declares it.
    TokenizerConfig,
    /// The template or the tokenizer has the markers of a known format.
    Markers,
    Flag,
    /// Nothing is known, so the model is taught a format, or assumed to use the commonest.
    Default,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Span {
    open: Pattern,
    close: Pattern,
}

/// A reply's calls are `open`, a call, then `separator` and a call for each further one, and `close`.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct CallFormat {
    open: Pattern,
    /// What the template writes in place of `open` when text comes first, if it shows that.
    open_after_text: Option<Pattern>,
    /// The first is the one that the template writes.
    shapes: Vec<CallShape>,
    /// Absent if a reply holds one call at most.
    separator: Option<Pattern>,
    close: Pattern,
    arguments: Arguments,
}

/// A call is `head`, the arguments and `tail`. Nearly always it is the head that holds the name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct CallShape {
    head: Pattern,
    tail: Pattern,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Arguments {
    /// One object: `{"city": "Bern"}`, or Gemma's `{city:<|"|>Bern<|"|>}`.
    Object(Notation),
    /// One after the other: `<parameter=city>Bern</parameter>`, or `city="Bern"`.
    Pairs(Box<Pairs>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Pairs {
    /// An argument whose value is a literal of JSON or Python.
    literal: Pair,
    strings: Strings,
    separator: Pattern,
}

/// An argument is `before`, which holds the key, then the value and `after`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Pair {
    before: Pattern,
    /// The white space on either side of the value that belongs to the format.
    padding: (String, String),
    /// Whether a string may stand in XML's `<![CDATA[...]]>`, in place of the padding.
    has_cdata: bool,
    after: Pattern,
}

const CDATA: (&str, &str) = ("<![CDATA[", "]]>");

/// How an argument that is a string is written.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Strings {
    /// As a literal, like any other value.
    Literal,
    /// As it is, between tags. Where those are the tags of a literal too, only the schema tells `1` from `"1"`.
    Tagged(Pair),
    /// In quotes, but a quote inside need not be escaped. Other values may be in quotes too.
    LooselyQuoted,
    /// Perhaps without quotes, and then up to the next comma or parenthesis.
    Unquoted,
}

/// One way for a first call to begin: all that comes before the function's name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Opening {
    /// It has no alternatives.
    prefix: Pattern,
    /// The prefix, and the rest of the head.
    head: Pattern,
    shape: usize,
    reach: Reach,
}

/// Where an opening counts as one. The more it looks like ordinary text, the fewer the places.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
enum Reach {
    /// Only where the answer begins.
    Start,
    /// After some of the answer too.
    Answer,
    /// Even inside the thinking, which the call then ends.
    Thinking,
}

impl ReplyFormat {
    pub fn has_thinking(&self) -> bool {
        self.thinking.is_some()
    }
}

impl CallShape {
    /// The head before the name, and from the name on. The second is empty if the tail holds the name.
    fn split_head(&self) -> (Pattern, Pattern) {
        let name = self.head.0.iter().position(|atom| *atom == Atom::Name);
        let (before, rest) = self.head.0.split_at(name.unwrap_or(self.head.0.len()));
        (before.into(), rest.into())
    }
}

impl CallFormat {
    fn openings(&self) -> Vec<Opening> {
        let mut openings: Vec<Opening> = Vec::new();
        let opens = [(self.open_after_text.as_ref(), Reach::Answer), (Some(&self.open), Reach::Start)];
        for (open, reach) in opens.into_iter().filter_map(|(open, reach)| Some((open?, reach))) {
            for (shape, (before_name, from_name)) in self.shapes.iter().map(CallShape::split_head).enumerate()
            {
                for prefix in Pattern::concat(&[open, &before_name]).flatten() {
                    let reach = match (prefix.starts_with_tag(), from_name.0.is_empty()) {
                        (true, false) => Reach::Thinking,
                        (true, true) => Reach::Answer,
                        (false, false) => reach,
                        // With neither a tag nor a name to go by, it would take any such JSON for a call.
                        (false, true) if shape > 0 => continue,
                        (false, true) => Reach::Start,
                    };
                    let head = Pattern::concat(&[&prefix, &from_name]);
                    if !openings.iter().any(|earlier| earlier.head == head && earlier.shape == shape) {
                        openings.push(Opening { prefix, head, shape, reach });
                    }
                }
            }
        }
        openings
    }

    /// The characters that can follow a string between tags, and so show that its closing tag was one.
    fn after_argument(&self, pairs: &Pairs) -> Vec<char> {
        let next_argument = Pattern::concat(&[&pairs.separator, &pairs.literal.before]);
        let tails = self.shapes.iter().map(|shape| &shape.tail);
        tails.chain([&next_argument]).flat_map(Pattern::first_characters).collect()
    }
}

impl Pair {
    /// How an XML element of the closer's name begins: `<parameter`. A string that has held this may well hold the
    /// closer too, so only a closer with its padding ends it. `None` where there is no padding to go by.
    fn inner_opener(&self) -> Option<String> {
        let name = self.after.first()?.spelling().strip_prefix("</")?.strip_suffix('>')?;
        (!self.padding.1.is_empty()).then(|| format!("<{name}"))
    }
}

impl Pattern {
    /// Whether it begins with a marker or with a tag that has attributes, such as `<function=`.
    fn starts_with_tag(&self) -> bool {
        self.first().is_some_and(|first| first.is_marker() || first.is_text("<"))
    }
}
