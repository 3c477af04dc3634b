//! Terminals for the ways in which a string's characters can be written: as they are, or with escapes.

use super::{
    pattern::ranges,
    regex::{Class, Kind, Regex, class_source},
};
use crate::text::lark::{ANY_BYTES, Lark, NOTHING, quoted};
use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};
use std::collections::HashMap;

const SHORT_ESCAPES: [(char, &str); 8] = [
    ('"', "\""),
    ('\\', r"\\"),
    ('/', r"\/"),
    ('\x08', "b"),
    ('\x0C', "f"),
    ('\n', "n"),
    ('\r', "r"),
    ('\t', "t"),
];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Escapes {
    None,
    Json,
    /// Within this quote.
    Python(char),
}

/// Where a part of an expression stands.
#[derive(Clone, Copy, Default)]
struct Place {
    /// Under a complement. There a character must match in every spelling, or the others would slip through.
    is_negated: bool,
    /// At the end of a complement's operand.
    is_last: bool,
}

#[derive(Default)]
pub struct Speller {
    classes: HashMap<(Escapes, Class), String>,
}

impl Speller {
    /// A terminal's body for the strings that match, without their quotes.
    pub fn spell(&mut self, lark: &mut Lark, regex: &Regex, escapes: Escapes) -> String {
        self.part(lark, regex, escapes, Place::default())
    }

    fn part(&mut self, lark: &mut Lark, regex: &Regex, escapes: Escapes, place: Place) -> String {
        let inside = Place { is_last: false, ..place };
        let body = match regex.kind() {
            // With this the lexer sees at once that a forbidden beginning can lead nowhere.
            _ if place.is_last && regex.is_any() => return ANY_BYTES.into(),
            _ if regex.is_never() => return NOTHING.into(),
            Kind::Literal(text) => return self.literal(lark, text, escapes, place),
            Kind::Class(class) => return self.class(lark, class, escapes, place),
            Kind::Concat(parts) => {
                let place_of = |index| if index + 1 == parts.len() { place } else { inside };
                let each = parts
                    .iter()
                    .enumerate()
                    .map(|(index, part)| self.part(lark, part, escapes, place_of(index)));
                each.collect::<Vec<_>>().join(" ")
            }
            Kind::Or(parts) => {
                parts.iter().map(|part| self.part(lark, part, escapes, place)).collect::<Vec<_>>().join(" | ")
            }
            Kind::And(parts) => self.intersection(lark, parts, escapes, inside),
            Kind::Not(_) => self.intersection(lark, std::slice::from_ref(regex), escapes, inside),
            Kind::Repeat(inner, min, max) => {
                let max = max.map(|max| max.to_string()).unwrap_or_default();
                format!("({}){{{min},{max}}}", self.part(lark, inner, escapes, inside))
            }
        };
        lark.terminal(body)
    }

    fn intersection(&mut self, lark: &mut Lark, parts: &[Regex], escapes: Escapes, place: Place) -> String {
        // A complement holds any bytes, so another part has to ask for well-formed characters.
        let only_complements = parts.iter().all(|part| matches!(part.kind(), Kind::Not(_)));
        let characters = only_complements.then(Regex::any);
        let each = characters.iter().chain(parts).map(|part| match part.kind() {
            Kind::Not(inner) => {
                format!("~({})", self.part(lark, inner, escapes, Place { is_negated: true, is_last: true }))
            }
            _ => self.part(lark, part, escapes, place),
        });
        each.collect::<Vec<_>>().join(" & ")
    }

    fn literal(&mut self, lark: &mut Lark, text: &str, escapes: Escapes, place: Place) -> String {
        let is_verbatim =
            |letter| escapes == Escapes::None || (!place.is_negated && is_never_escaped(letter));
        let mut parts = Vec::new();
        for run in text.split_inclusive(|letter| !is_verbatim(letter)) {
            let escapable = run.chars().next_back().filter(|&last| !is_verbatim(last));
            let verbatim = &run[..run.len() - escapable.map_or(0, char::len_utf8)];
            parts.extend((!verbatim.is_empty()).then(|| quoted(verbatim)));
            parts.extend(escapable.map(|letter| self.class(lark, &vec![(letter, letter)], escapes, place)));
        }
        if parts.is_empty() { quoted("") } else { parts.join(" ") }
    }

    fn class(&mut self, lark: &mut Lark, class: &Class, escapes: Escapes, place: Place) -> String {
        let is_verbatim =
            !place.is_negated && class.iter().all(|&(first, last)| (first..=last).all(is_never_escaped));
        let escapes = if is_verbatim { Escapes::None } else { escapes };
        let new = || lark.terminal(format!("/{}/", spellings(class, escapes).join("|")));
        self.classes.entry((escapes, class.clone())).or_insert_with(new).clone()
    }
}

/// No encoder and no model escapes these. Where the schema spells them out they stand as they are, which
/// keeps a long `enum` small.
fn is_never_escaped(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || " _-.".contains(letter)
}

/// Regular expressions for each way to write one character of the class.
fn spellings(class: &Class, escapes: Escapes) -> Vec<String> {
    let must_escape = match escapes {
        Escapes::None => return vec![class_source(class)],
        Escapes::Json => vec![('\0', '\x1F'), ('"', '"'), ('\\', '\\')],
        Escapes::Python(quote) => {
            vec![('\0', '\x08'), ('\x0B', '\x0C'), ('\x0E', '\x1F'), (quote, quote), ('\\', '\\')]
        }
    };
    let set = |class: &Class| {
        ClassUnicode::new(class.iter().map(|&(first, last)| ClassUnicodeRange::new(first, last)))
    };
    let mut verbatim = set(class);
    verbatim.difference(&set(&must_escape));
    let is_python = escapes != Escapes::Json;
    let contains = |letter| class.iter().any(|&(first, last)| (first..=last).contains(&letter));
    let short = SHORT_ESCAPES.into_iter().chain(is_python.then_some(('\'', "'")));
    let mut escaped: Vec<_> =
        short.filter(|(letter, _)| contains(*letter)).map(|(_, name)| name.to_owned()).collect();
    let within = |low: u32, high: u32| {
        let clamped = class.iter().map(move |&(first, last)| (low.max(first.into()), high.min(last.into())));
        clamped.filter(|(first, last)| first <= last)
    };
    let in_one_unit = within(0, 0xD7FF).chain(within(0xE000, 0xFFFF));
    escaped.extend(in_one_unit.map(|(first, last)| format!("u{}", hex_range(first, last, 4))));
    escaped.extend(within(0x10000, 0x10FFFF).flat_map(|(first, last)| surrogate_pairs(first, last)));
    escaped.extend(
        within(0, 0xFF).filter(|_| is_python).map(|(first, last)| format!("x{}", hex_range(first, last, 2))),
    );
    let verbatim = Some(ranges(&verbatim)).filter(|ranges| !ranges.is_empty());
    verbatim
        .map(|ranges| class_source(&ranges))
        .into_iter()
        .chain([format!(r"\\({})", escaped.join("|"))])
        .collect()
}

/// What follows the first backslash, for characters beyond the Basic Multilingual Plane.
fn surrogate_pairs(first: u32, last: u32) -> Vec<String> {
    let pair = |[highs, lows]: [(u32, u32); 2]| {
        let high = hex_range(0xD800 + highs.0, 0xD800 + highs.1, 4);
        format!(r"u{high}\\u{}", hex_range(0xDC00 + lows.0, 0xDC00 + lows.1, 4))
    };
    split_range(first - 0x10000, last - 0x10000, 0x400).into_iter().map(pair).collect()
}

/// The numbers from `first` to `last` in so many hexadecimal digits, of either case.
fn hex_range(first: u32, last: u32, digits: u32) -> String {
    if digits == 0 {
        return String::new();
    }
    let piece = |[leading, rest]: [(u32, u32); 2]| {
        let lower: String = (leading.0..=leading.1).filter_map(|digit| char::from_digit(digit, 16)).collect();
        let upper = lower.trim_start_matches(|digit: char| digit.is_ascii_digit()).to_uppercase();
        format!("[{lower}{upper}]{}", hex_range(rest.0, rest.1, digits - 1))
    };
    let pieces: Vec<_> = split_range(first, last, 16u32.pow(digits - 1)).into_iter().map(piece).collect();
    if let [only] = &pieces[..] { only.clone() } else { format!("({})", pieces.join("|")) }
}

/// Covers a range with pieces in which the quotient by `base` and the remainder each run over a range.
fn split_range(first: u32, last: u32, base: u32) -> Vec<[(u32, u32); 2]> {
    let (mut low, mut high) = (first / base, last / base);
    if low == high {
        return vec![[(low, low), (first % base, last % base)]];
    }
    let mut pieces = Vec::new();
    if !first.is_multiple_of(base) {
        pieces.push([(low, low), (first % base, base - 1)]);
        low += 1;
    }
    if last % base != base - 1 {
        pieces.push([(high, high), (0, last % base)]);
        high -= 1;
    }
    pieces.extend((low <= high).then_some([(low, high), (0, base - 1)]));
    pieces
}
