//! The grammar of one call's arguments, in the model's format and held to the function's schema.

use super::{
    Arguments, CallFormat, CallShape, Pair, Pairs, Strings,
    call_reader::{AFTER_UNQUOTED, LITERAL_STARTS},
    literal::AFTER_LOOSE_QUOTE,
    pattern::{Atom, Pattern},
    rules::{one_of_characters, regex, sequence},
};
use crate::text::{
    lark::{Lark, TEXT, either, quoted},
    schema::{ArgumentLayout, Notation, Schema, ValueRule},
};
use std::cell::RefCell;

/// An expression for the arguments and then `tail`.
pub(super) fn rule(
    lark: &mut Lark,
    format: &CallFormat,
    schema: &Schema,
    tail: &str,
) -> Result<String, String> {
    let pairs = match &format.arguments {
        Arguments::Object(notation) => return Ok(format!("{} {tail}", schema.rule(lark, notation))),
        Arguments::Pairs(pairs) => pairs,
    };
    let followers = format.after_argument(pairs);
    // The schema gives a key's strings first. Quotes around its other values would then make strings of them.
    let key_of_strings = RefCell::new(String::new());
    let argument = |lark: &mut Lark, key: &str, value: ValueRule| {
        if matches!(value, ValueRule::Bare(_)) {
            key_of_strings.replace(key.into());
        }
        let may_quote = pairs.strings == Strings::LooselyQuoted && *key_of_strings.borrow() != key;
        match value {
            ValueRule::Written(value) if may_quote => {
                let value = format!(r#"({value} | "\"" {value} "\"" | "'" {value} "'")"#);
                argument(lark, pairs, &followers, key, ValueRule::Written(value))
            }
            value => argument(lark, pairs, &followers, key, value),
        }
    };
    let layout = ArgumentLayout {
        // Templates print values as Python does, and so their models learnt them. JSON is allowed too.
        notation: &Notation::Python,
        separator: &sequence(lark, &pairs.separator.0, ""),
        end: tail,
        argument: &argument,
        bare_strings: pairs.strings != Strings::Literal,
    };
    schema.arguments_rule(lark, &layout)
}

/// The characters that can come right after a function's name. `after_name` is the rest of the head.
pub(super) fn followers(format: &CallFormat, shape: &CallShape, after_name: &[Atom]) -> Vec<char> {
    let arguments = match &format.arguments {
        Arguments::Object(_) => Pattern(vec![Atom::text("{")]),
        Arguments::Pairs(pairs) => Pattern::either([pairs.literal.before.clone(), shape.tail.clone()]),
    };
    let rest = Pattern::concat(&[&after_name.into(), &arguments]);
    let line_end = rest.written().starts_with('\n').then_some('\n');
    rest.first_characters().into_iter().chain(line_end).collect()
}

fn argument(lark: &mut Lark, pairs: &Pairs, followers: &[char], key: &str, value: ValueRule) -> String {
    let Pair { before, padding, after, .. } = &pairs.literal;
    let value = match (value, &pairs.strings) {
        (ValueRule::Bare(text), Strings::Tagged(pair)) => {
            return tagged_string(lark, pair, followers, key, &text);
        }
        (ValueRule::Bare(text), Strings::Unquoted) => {
            let (ends, starts) = (class(&AFTER_UNQUOTED), class(&LITERAL_STARTS));
            let unquoted = lark.terminal(format!(r"{text} & /[^{ends}{starts}\s][^{ends}]*/"));
            either(&[unquoted, quoted_string(lark, &text, false)])
        }
        (ValueRule::Bare(text), _) => quoted_string(lark, &text, true),
        (ValueRule::Written(value), _) if padding.0.is_empty() => value,
        (ValueRule::Written(value), _) => format!("{}? {value}", quoted(&padding.0)),
    };
    format!("{} {value} {}", sequence(lark, &before.0, key), sequence(lark, &after.0, key))
}

/// A string that fits the terminal `text`, as it is between two tags.
fn tagged_string(lark: &mut Lark, pair: &Pair, followers: &[char], key: &str, text: &str) -> String {
    // Any text may hold the padding too. Only for other strings must it be known where they begin and end.
    let padding =
        |space: &String| if text == TEXT || space.is_empty() { String::new() } else { quoted(space) };
    let closer = pair.after.trim_start().0;
    let (plain, rest) = closer.split_at(closer.iter().position(Atom::is_token).unwrap_or(closer.len()));
    let body = format!("{text} {} {}", padding(&pair.padding.1), regex(plain));
    let string = if !rest.is_empty() {
        lark.terminal(body)
    } else if text == TEXT {
        // This lexeme dies at the first closing tag that something of the format follows, and so ends there.
        let lead = match pair.inner_opener() {
            Some(opener) => {
                format!("(~({TEXT} {} {TEXT}) | {TEXT} {})", quoted(&opener), quoted(&pair.padding.1))
            }
            None => TEXT.into(),
        };
        let ended = format!(r"{lead} {} /\s*/ {} {TEXT}", regex(plain), one_of_characters(followers));
        lark.terminal(format!("({body} {}) & ~({ended})", regex(&[Atom::space()])))
    } else {
        // Beside a length of some hundreds, that negation is too much for the lexer. So a string with any
        // constraint ends at the first closing tag in front of which it fits.
        lark.lazy(body)
    };
    let before = sequence(lark, &pair.before.0, key);
    format!("{before} {} {string} {}", padding(&pair.padding.0), sequence(lark, rest, key))
}

/// A string in either of Python's quotes. If it is `loose`, a quote ends it only where an argument can end.
fn quoted_string(lark: &mut Lark, text: &str, loose: bool) -> String {
    let ends = class(&AFTER_LOOSE_QUOTE);
    let in_quotes = |quote: char| match (text == TEXT, loose) {
        (true, true) => {
            let quotes = format!(r"{quote}[{quote} \t]*");
            format!(r"/{quote}([^{quote}\\]|\\.|{quotes}([^{ends}{quote} \t\\]|\\.))*{quotes}/")
        }
        (true, false) => format!(r"/{quote}([^{quote}\\]|\\.)*{quote}/"),
        (false, _) => format!(r"/{quote}/ ({text} & /[^{quote}\\]*/) /{quote}/"),
    };
    lark.terminal(['"', '\''].map(in_quotes).join(" | "))
}

/// The characters, for use between the brackets of a regex.
fn class(characters: &[char]) -> String {
    characters.iter().map(|&character| format!(r"\x{:02x}", character as u32)).collect()
}
