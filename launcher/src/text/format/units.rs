//! Cuts text into units, so that renderings can be compared without regard to white space and no comparison
//! ends in the middle of a marker or a word.

use super::pattern::{Atom, Pattern};
use crate::text::Vocabulary;
use regex::Regex;
use std::sync::LazyLock;

/// The words that mark the parts of a sample. Each is a unit of its own, whatever stands beside it.
pub mod marks {
    pub const QUESTION: &str = "SampleQuestion";
    pub const ANSWER: &str = "SampleAnswer";
    pub const THOUGHT: &str = "SampleThought";
    pub const NAME: &str = "sample_function";
    pub const SECOND_NAME: &str = "sample_routine";
    pub const KEY: &str = "sample_key";
    pub const SECOND_KEY: &str = "sample_label";
    pub const VALUE: &str = "SampleValue";
    pub const NUMBER: &str = "70707";
    /// Mistral's templates take only ids of nine letters and digits.
    pub const ID: &str = "sampleid1";
    pub const SECOND_ID: &str = "sampleid2";

    pub(super) const ALL: [&str; 11] =
        [QUESTION, ANSWER, THOUGHT, NAME, SECOND_NAME, KEY, SECOND_KEY, VALUE, NUMBER, ID, SECOND_ID];
}

static MARK: LazyLock<Regex> = LazyLock::new(|| Regex::new(&marks::ALL.join("|")).expect("marks are words"));
/// A tag, a quoted key, a word, or any other one character.
static UNIT: LazyLock<Regex> = LazyLock::new(|| {
    let tags = r#"<\|[^<>\s]{1,48}\|>|<[^<>\s"=]{1,48}>|\[/?[A-Z][A-Z_ ]{2,40}\]"#;
    Regex::new(&format!(r#"{tags}|"[a-z_]+"|[0-9A-Za-z_]+|\S"#)).expect("the pattern is valid")
});

#[derive(Clone, Debug)]
pub struct Unit {
    /// The white space in front.
    pub space: String,
    pub text: String,
    pub atom: Atom,
}

impl PartialEq for Unit {
    fn eq(&self, other: &Self) -> bool {
        self.atom == other.atom
    }
}

impl Unit {
    pub fn is(&self, text: &str) -> bool {
        self.atom.is_text(text)
    }
}

/// The marks of names, keys and ids become the atoms that stand for any.
pub fn split(vocabulary: &Vocabulary, text: &str) -> Vec<Unit> {
    let tokens = vocabulary.special_spellings.find(text);
    let mut fixed: Vec<_> =
        tokens.map(|(id, span)| (span.clone(), Atom::Token(id, text[span].into()))).collect();
    fixed.extend(MARK.find_iter(text).map(|mark| (mark.range(), atom_of(mark.as_str()))));
    fixed.sort_by_key(|(span, _)| span.start);

    let (mut units, mut done) = (Vec::new(), 0);
    for next in fixed.into_iter().map(Some).chain([None]) {
        let (start, end) = (done, next.as_ref().map_or(text.len(), |(span, _)| span.start.max(done)));
        let plain = UNIT.find_iter(&text[start..end]);
        let plain = plain.map(|unit| (start + unit.start()..start + unit.end(), atom_of(unit.as_str())));
        for (span, atom) in plain.chain(next) {
            let space = text[done.min(span.start)..span.start].into();
            units.push(Unit { space, text: text[span.clone()].into(), atom });
            done = span.end;
        }
    }
    units
}

fn atom_of(unit: &str) -> Atom {
    match unit {
        marks::NAME | marks::SECOND_NAME => Atom::Name,
        marks::KEY | marks::SECOND_KEY => Atom::Key,
        marks::ID | marks::SECOND_ID => Atom::Id,
        _ => Atom::text(unit),
    }
}

/// White space is allowed where the template has some, and beside markers and JSON's punctuation.
pub fn pattern(units: &[Unit]) -> Pattern {
    let is_loose =
        |unit: &Unit| unit.atom.is_marker() || ["{", "}", "[", "]", ","].iter().any(|text| unit.is(text));
    let mut atoms = Vec::new();
    for (index, unit) in units.iter().enumerate() {
        let follows_key =
            index > 1 && units[index - 1].is(":") && units[index - 2].atom.spelling().ends_with('"');
        if index == 0
            || !unit.space.is_empty()
            || is_loose(unit)
            || is_loose(&units[index - 1])
            || follows_key
        {
            atoms.push(Atom::Space(unit.space.clone()));
        }
        // A number in the fixed text counts the calls.
        let is_number =
            matches!(&unit.atom, Atom::Text(text) if text.bytes().all(|byte| byte.is_ascii_digit()));
        atoms.push(if is_number { Atom::Id } else { unit.atom.clone() });
    }
    Pattern(atoms)
}

/// The pattern of a text, in which `{name}`, `{key}` and `{id}` stand for any.
pub fn parse(vocabulary: &Vocabulary, text: &str) -> Pattern {
    let marked = text.replace("{name}", marks::NAME).replace("{key}", marks::KEY).replace("{id}", marks::ID);
    let mut parsed = pattern(&split(vocabulary, &marked));
    let trailing = &text[text.trim_end().len()..];
    parsed.0.extend((!trailing.is_empty()).then(|| Atom::Space(trailing.into())));
    parsed
}

pub fn position(units: &[Unit], mark: &str) -> Option<usize> {
    let atom = atom_of(mark);
    units.iter().position(|unit| unit.atom == atom)
}

pub fn common_prefix(one: &[Unit], other: &[Unit]) -> usize {
    one.iter().zip(other).take_while(|(one, other)| is_alike(one, other)).count()
}

pub fn common_suffix(one: &[Unit], other: &[Unit]) -> usize {
    one.iter().rev().zip(other.iter().rev()).take_while(|(one, other)| is_alike(one, other)).count()
}

/// Two calls differ in their numbers.
fn is_alike(one: &Unit, other: &Unit) -> bool {
    one == other || [one, other].iter().all(|unit| unit.atom.spelling().parse::<u32>().is_ok())
}

/// Whether two markers open and close one thing, as `<think>` and `</think>` do, or `<|START_TEXT|>` and
/// `<|END_TEXT|>`.
pub fn is_pair(opener: &Atom, closer: &Atom) -> bool {
    let stem = |atom: &Atom| {
        let letters: String = atom.spelling().to_lowercase().chars().filter(|c| c.is_alphabetic()).collect();
        ["start", "begin", "end", "prefix", "suffix"]
            .iter()
            .fold(letters, |stem, word| stem.replace(word, ""))
    };
    opener.is_marker() && closer.is_marker() && opener != closer && stem(opener) == stem(closer)
}
