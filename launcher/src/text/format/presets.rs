//! Formats written by hand: for `--tool-call-parser` and `--reasoning-parser`, and for models whose template
//! does not show what they write.

use super::{
    Arguments, CallFormat, CallShape, Pair, Pairs, Span, Strings,
    flags::{CallStyle, ThinkingStyle},
    learn::Learnt,
    pattern::{Atom, Pattern},
    units,
};
use crate::text::{Vocabulary, schema::Notation};

/// Markers that give a style away, where a template lists the tools but writes no call.
pub const CALL_SIGNS: [(&str, CallStyle); 8] = [
    ("<arg_key>", CallStyle::Glm),
    ("<parameter=", CallStyle::QwenXml),
    ("<|tool_call_start|>", CallStyle::Lfm2),
    ("<|tool_list_start|>", CallStyle::Lfm2),
    ("<|/tool|>", CallStyle::Phi4Mini),
    ("<|tool_call|>", CallStyle::Granite),
    ("[TOOL_CALLS]", CallStyle::Mistral),
    ("<tool_call>", CallStyle::Hermes),
];

/// What models put in front of a JSON call whose template writes nothing there.
pub const UNWRITTEN_OPENERS: [&str; 2] = ["<|python_tag|>", "functools"];

/// These end a reply of gpt-oss, though not every checkpoint declares both.
pub const HARMONY_END_TOKENS: [&str; 2] = ["<|return|>", "<|call|>"];

pub fn thinking(vocabulary: &Vocabulary, style: ThinkingStyle) -> Option<Span> {
    let (open, close) = match style {
        ThinkingStyle::None => return None,
        ThinkingStyle::Think => ("<think>", "</think>"),
        ThinkingStyle::Gemma4 => ("<|channel>thought", "<channel|>"),
        ThinkingStyle::Harmony => ("<|channel|>analysis<|message|>", "<|end|>"),
    };
    Some(Span { open: units::parse(vocabulary, open), close: units::parse(vocabulary, close) })
}

/// gpt-oss writes messages, each with a header that names its channel. Its template shows only one of the
/// headers that the model writes for an answer and for a call.
pub fn harmony(vocabulary: &Vocabulary) -> Learnt {
    let answers = [
        "<|channel|>final",
        "<|channel|>final <|constrain|>json",
        "<|channel|>final <|constrain|>JSON",
        "<|channel|>commentary",
    ];
    let open = [&either(vocabulary, &answers), &units::parse(vocabulary, "<|message|>")];
    Learnt {
        thinking: thinking(vocabulary, ThinkingStyle::Harmony),
        content: Span { open: Pattern::concat(&open), close: units::parse(vocabulary, "<|end|>") },
        header: units::parse(vocabulary, "<|start|>assistant"),
        calls: Some(calls(vocabulary, CallStyle::Harmony)),
        ..Learnt::default()
    }
}

/// For a model whose files show no format. Shown a list, a small model makes all the calls that it needs at once,
/// where it would otherwise answer after the first. Calls one by one are read too.
pub fn default_calls(vocabulary: &Vocabulary) -> CallFormat {
    let [open, separator, close] =
        ["<tool_call>[", ", ", "]</tool_call>"].map(|text| units::parse(vocabulary, text));
    CallFormat { open, separator: Some(separator), close, ..calls(vocabulary, CallStyle::Hermes) }
}

pub fn calls(vocabulary: &Vocabulary, style: CallStyle) -> CallFormat {
    let parse = |text| units::parse(vocabulary, text);
    let json = Arguments::Object(Notation::Json);
    let object = r#"{"name": "{name}", "arguments": "#;
    // Each is the opening, a head, a tail, the separator and the closing.
    let (parts, arguments) = match style {
        CallStyle::Hermes => {
            (["<tool_call>\n", object, "}", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"], json)
        }
        CallStyle::Llama3 => (["", r#"{"name": "{name}", "parameters": "#, "}", "; ", ""], json),
        CallStyle::Mistral => (["[TOOL_CALLS][", object, "}", ", ", "]"], json),
        CallStyle::Granite => (["<|tool_call|>[", object, "}", ", ", "]"], json),
        CallStyle::Phi4Mini => (["<|tool_call|>[", object, "}", ", ", "]<|/tool_call|>"], json),
        CallStyle::MistralArgs => (["", "[TOOL_CALLS]{name}[ARGS]", "", "", ""], json),
        CallStyle::QwenXml => (
            [
                "<tool_call>\n",
                "<function={name}>",
                "\n</function>",
                "\n</tool_call>\n<tool_call>\n",
                "\n</tool_call>",
            ],
            tagged(Pair {
                before: parse("\n<parameter={key}>"),
                padding: ("\n".into(), "\n".into()),
                after: parse("</parameter>"),
                ..Pair::default()
            }),
        ),
        CallStyle::Glm => (
            ["", "<tool_call>{name}", "\n</tool_call>", "\n", ""],
            tagged(Pair {
                before: parse("\n<arg_key>{key}</arg_key>\n<arg_value>"),
                after: parse("</arg_value>"),
                ..Pair::default()
            }),
        ),
        CallStyle::Gemma4 => (
            ["<|tool_call>", "call:{name}", "", "<tool_call|><|tool_call>", "<tool_call|>"],
            Arguments::Object(Notation::Fenced("<|\"|>".into())),
        ),
        CallStyle::Pythonic => (["[", "{name}(", ")", ", ", "]"], keywords(Strings::Literal)),
        CallStyle::Lfm2 => {
            (["<|tool_call_start|>[", "{name}(", ")", ", ", "]<|tool_call_end|>"], keywords(Strings::Literal))
        }
        CallStyle::Harmony => return harmony_calls(vocabulary),
    };
    let [open, head, tail, separator, close] = parts.map(parse);
    let shapes = vec![CallShape { head, tail }];
    CallFormat { open, open_after_text: None, shapes, separator: Some(separator), close, arguments }
}

fn harmony_calls(vocabulary: &Vocabulary) -> CallFormat {
    let channel = either(vocabulary, &["<|channel|>commentary", "<|channel|>analysis"]);
    let recipient = units::parse(vocabulary, " to=functions.{name}");
    let kind = either(vocabulary, &[" <|constrain|>json", " json", ""]);
    let message = units::parse(vocabulary, "<|message|>");
    let shape = |first, second| CallShape {
        head: Pattern::concat(&[first, second, &kind, &message]),
        tail: Pattern::default(),
    };
    CallFormat {
        open: Pattern::default(),
        open_after_text: None,
        shapes: vec![shape(&channel, &recipient), shape(&recipient, &channel)],
        separator: None,
        close: Pattern::default(),
        arguments: Arguments::Object(Notation::Json),
    }
}

fn either(vocabulary: &Vocabulary, texts: &[&str]) -> Pattern {
    Pattern::either(texts.iter().map(|text| units::parse(vocabulary, text)))
}

pub fn tagged(pair: Pair) -> Arguments {
    Arguments::Pairs(Box::new(Pairs {
        literal: pair.clone(),
        strings: Strings::Tagged(pair),
        separator: Pattern::default(),
    }))
}

/// Python's keyword arguments.
pub fn keywords(strings: Strings) -> Arguments {
    let before = Pattern(vec![Atom::space(), Atom::Key, Atom::space(), Atom::text("="), Atom::space()]);
    let separator = Pattern(vec![Atom::space(), Atom::text(","), Atom::Space(" ".into())]);
    Arguments::Pairs(Box::new(Pairs { literal: Pair { before, ..Pair::default() }, strings, separator }))
}
