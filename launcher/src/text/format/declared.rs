//! Reads the format that a tokenizer's config declares as `response_template`, which is transformers' own
//! description of a reply. Its regular expressions are taken apart into patterns.

use super::{
    Arguments, CallFormat, CallShape, Pair, Span, Strings,
    learn::Learnt,
    pattern::{Atom, Pattern},
    presets, units,
};
use crate::text::{Vocabulary, schema::Notation};
use regex_syntax::hir::{Class, Hir, HirKind};
use serde_json::Value;
use tracing::warn;

const THINKING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
/// Stands for the group `value` until the tags of an argument are cut apart there.
const VALUE: &str = "{value}";

pub fn read(vocabulary: &Vocabulary, template: &Value) -> Learnt {
    let fields = &template["fields"];
    let span = |field: &Value| {
        Some(Span { open: anchor(vocabulary, field, "open")?, close: anchor(vocabulary, field, "close")? })
    };
    let thinking_field = THINKING_FIELDS.into_iter().find(|name| fields.get(name).is_some());
    let learnt = Learnt {
        thinking: thinking_field
            .and_then(|name| span(&fields[name]))
            .filter(|span| !span.open.is_blank() && !span.close.is_blank()),
        content: span(&fields["content"]).unwrap_or_default(),
        calls: span(&fields["tool_calls"]).and_then(|span| calls(vocabulary, &fields["tool_calls"], span)),
        ..Learnt::default()
    };
    let unread_thinking = thinking_field.filter(|_| learnt.thinking.is_none());
    let unread_calls = fields.get("tool_calls").filter(|_| learnt.calls.is_none()).map(|_| "tool_calls");
    for name in unread_thinking.into_iter().chain(unread_calls) {
        warn!(
            "`{name}` in the tokenizer's `response_template` has a form that is not supported, so the chat template decides"
        );
    }
    learnt
}

/// A field's `open` or `close`: a text, a list of texts, or a regular expression. It is blank if absent.
fn anchor(vocabulary: &Vocabulary, field: &Value, name: &str) -> Option<Pattern> {
    // The white space at a marker's end is optional, and belongs to what follows.
    let literal = |text: &Value| Some(units::parse(vocabulary, text.as_str()?.trim_end()));
    match (&field[name], field[format!("{name}_pattern")].as_str()) {
        (Value::Array(texts), _) if !texts.is_empty() => {
            Some(Pattern::either(texts.iter().map(literal).collect::<Option<Vec<_>>>()?))
        }
        (Value::Null, Some(regex)) => {
            let mut pattern = parse_regex(vocabulary, regex)?;
            while pattern.0.pop_if(|last| last.is_space()).is_some() {}
            Some(pattern)
        }
        (Value::Null, None) => Some(Pattern::default()),
        (text, _) => literal(text),
    }
}

fn parse_regex(vocabulary: &Vocabulary, regex: &str) -> Option<Pattern> {
    // Rust reads Python's escaped angle brackets as word boundaries.
    convert(vocabulary, &regex_syntax::parse(&regex.replace(r"\<", "<").replace(r"\>", ">")).ok()?)
}

fn convert(vocabulary: &Vocabulary, regex: &Hir) -> Option<Pattern> {
    let each = |parts: &[Hir]| parts.iter().map(|part| convert(vocabulary, part)).collect::<Option<Vec<_>>>();
    let one = |atom| Some(Pattern(vec![atom]));
    match regex.kind() {
        HirKind::Empty | HirKind::Look(_) => Some(Pattern::default()),
        HirKind::Literal(bytes) => {
            let mut pattern = units::parse(vocabulary, std::str::from_utf8(&bytes.0).ok()?);
            // Only a marker may be set off from what comes before it by white space that is not declared.
            if pattern.0.first() == Some(&Atom::space()) && !pattern.starts_with_tag() {
                pattern.0.remove(0);
            }
            Some(pattern)
        }
        HirKind::Class(class) => one(if is_white_space(class) { Atom::space() } else { Atom::Id }),
        HirKind::Capture(group) => match group.name.as_deref() {
            Some("name") => one(Atom::Name),
            Some("key") => one(Atom::Key),
            Some("value") => one(Atom::text(VALUE)),
            _ => convert(vocabulary, &group.sub),
        },
        HirKind::Repetition(repetition) => {
            let once = convert(vocabulary, &repetition.sub)?;
            Some(if repetition.min == 0 && !once.is_blank() { once.unwritten() } else { once })
        }
        HirKind::Concat(parts) => Some(Pattern(each(parts)?.into_iter().flat_map(|part| part.0).collect())),
        HirKind::Alternation(parts) => Some(Pattern::either(each(parts)?)),
    }
}

fn is_white_space(class: &Class) -> bool {
    matches!(class, Class::Unicode(class) if class.ranges().iter().all(|range| range.start().is_whitespace()))
}

fn calls(vocabulary: &Vocabulary, field: &Value, Span { open, close }: Span) -> Option<CallFormat> {
    let parse = |text: &str| units::parse(vocabulary, text);
    let options = &field["content_args"];
    let format = |open, shape, separator, close, arguments| {
        Some(CallFormat {
            open,
            open_after_text: None,
            shapes: vec![shape],
            separator: Some(separator),
            close,
            arguments,
        })
    };
    let in_list = |shape, arguments| {
        let (open, close) = (Pattern::concat(&[&open, &parse("[")]), Pattern::concat(&[&parse("]"), &close]));
        format(open, shape, parse(", "), close, arguments)
    };
    let notation = match options["string_delims"][0].as_array().map(Vec::as_slice) {
        Some([Value::String(fence), other]) if other == fence => Notation::Fenced(fence.clone()),
        Some(_) => return None,
        None => Notation::Json,
    };
    let named = |arguments| {
        let shape = CallShape { head: open.clone(), tail: close.clone() };
        format(Pattern::default(), shape, Pattern::default(), Pattern::default(), arguments)
    };
    match (field["content"].as_str()?, open.has(&Atom::Name)) {
        ("json", true) => {
            let mut calls = named(Arguments::Object(notation))?;
            calls.shapes[0].head.0.push(Atom::space());
            Some(calls)
        }
        ("xml-inline", true) => named(presets::tagged(tags(vocabulary, options["tag_pattern"].as_str()?)?)),
        ("python-call-list", false) => in_list(
            CallShape { head: parse("{name}("), tail: parse(")") },
            presets::keywords(Strings::Literal),
        ),
        ("json", false) => {
            // The transform says under which keys a call has its name and its arguments.
            let function = &field["transform"]["function"];
            let key = |name| {
                function[name]
                    .as_str()
                    .map_or(name, |path| path.trim_matches(['{', '}']).trim_start_matches("content."))
            };
            let head = parse(&format!(r#"{{"{}": "{{name}}", "{}": "#, key("name"), key("arguments")));
            let (shape, arguments) = (CallShape { head, tail: parse("}") }, Arguments::Object(notation));
            match field["repeats"] == true && field["transform_each"] != true {
                true => {
                    format(open.clone(), shape, Pattern::concat(&[&close, &open]), close.clone(), arguments)
                }
                false => in_list(shape, arguments),
            }
        }
        _ => None,
    }
}

/// White space that the expression skips beside a value is taken for a line end, as in every such format.
fn tags(vocabulary: &Vocabulary, regex: &str) -> Option<Pair> {
    let atoms = parse_regex(vocabulary, regex)?.0;
    let value = atoms.iter().position(|atom| atom.is_text(VALUE))?;
    let (mut before, after) = (Pattern::from(&atoms[..value]), Pattern::from(&atoms[value + 1..]));
    let is_padded = before.0.pop_if(|last| last.is_space()).is_some();
    let padding = String::from(if is_padded { "\n" } else { "" });
    let pair = Pair { before, padding: (padding.clone(), padding), after, has_cdata: false };
    (pair.before.has(&Atom::Key) && !pair.after.is_blank()).then_some(pair)
}
