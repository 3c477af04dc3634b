//! Matches patterns against an answer that is still arriving.

use super::pattern::{Atom, Pattern, Symbol};
use std::ops::Range;

/// These bound how much text waits for a match, and so how often it is looked at.
pub const MAX_SPACE: usize = 256;
pub const MAX_KEY: usize = 256;
pub const MAX_ID: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome<T> {
    Found(T),
    /// More text has to come before it is known.
    Undecided,
    Absent,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Match {
    /// In symbols.
    pub length: usize,
    /// The index of the function that the pattern named.
    pub function: Option<usize>,
    pub key: Option<Range<usize>>,
}

/// The text that has not been read yet.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub symbols: &'a [Symbol],
    /// Whether the answer ends with these symbols.
    pub is_last: bool,
    /// The names of the functions that may be called.
    pub names: &'a [String],
}

impl<T> Outcome<T> {
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Outcome<U> {
        match self {
            Self::Found(found) => Outcome::Found(change(found)),
            Self::Undecided => Outcome::Undecided,
            Self::Absent => Outcome::Absent,
        }
    }

    pub fn or_else(self, other: impl FnOnce() -> Self) -> Self {
        if matches!(self, Self::Absent) { other() } else { self }
    }
}

/// The longest of several matches, or the first of equal ones. It is undecided while any of them is.
pub fn longest<T>(outcomes: impl IntoIterator<Item = Outcome<(Match, T)>>) -> Outcome<(Match, T)> {
    let mut best: Option<(Match, T)> = None;
    for outcome in outcomes {
        match outcome {
            Outcome::Undecided => return Outcome::Undecided,
            Outcome::Found(found) if best.as_ref().is_none_or(|best| best.0.length < found.0.length) => {
                best = Some(found);
            }
            _ => {}
        }
    }
    best.map_or(Outcome::Absent, Outcome::Found)
}

impl<'a> Input<'a> {
    pub fn skip(self, count: usize) -> Self {
        Self { symbols: &self.symbols[count..], ..self }
    }

    pub fn char_at(&self, index: usize) -> Option<char> {
        self.symbols.get(index).and_then(Symbol::as_char)
    }

    /// The characters in this range. Special tokens are no text, and are left out.
    pub fn text(&self, range: Range<usize>) -> String {
        self.symbols[range].iter().filter_map(Symbol::as_char).collect()
    }

    /// How much white space the input begins with.
    pub fn spaces(&self) -> usize {
        self.symbols.iter().take(MAX_SPACE).take_while(|symbol| symbol.is_space()).count()
    }

    /// The outcome of needing a symbol beyond the end.
    pub fn ran_out<T>(&self) -> Outcome<T> {
        if self.is_last { Outcome::Absent } else { Outcome::Undecided }
    }

    /// The length of `text`, if the input begins with it.
    pub fn literal(&self, text: &str) -> Outcome<usize> {
        let mut length = 0;
        for expected in text.chars() {
            match self.symbols.get(length) {
                None => return self.ran_out(),
                Some(&symbol) if symbol == Symbol::Char(expected) => length += 1,
                Some(_) => return Outcome::Absent,
            }
        }
        Outcome::Found(length)
    }

    /// The longest match of the pattern at the start of the input.
    pub fn find(self, pattern: &Pattern) -> Outcome<Match> {
        self.find_before(pattern, &|_| Outcome::Found(()))
    }

    /// Like [`Self::find`], where `lookahead` must also accept what follows the match.
    pub fn find_before(self, pattern: &Pattern, lookahead: &dyn Fn(Input) -> Outcome<()>) -> Outcome<Match> {
        let rest = Rest { atoms: &pattern.0, outer: None };
        Search { input: self, lookahead }.walk(rest, Match::default())
    }
}

/// The atoms that are left: those of the alternative being tried, and then those around it.
#[derive(Clone, Copy)]
struct Rest<'a> {
    atoms: &'a [Atom],
    outer: Option<&'a Rest<'a>>,
}

struct Search<'a> {
    input: Input<'a>,
    lookahead: &'a dyn Fn(Input) -> Outcome<()>,
}

impl Search<'_> {
    fn walk(&self, rest: Rest, so_far: Match) -> Outcome<Match> {
        let ahead = self.input.skip(so_far.length);
        let Some((atom, atoms)) = rest.atoms.split_first() else {
            return match rest.outer {
                Some(outer) => self.walk(*outer, so_far),
                None => (self.lookahead)(ahead).map(|()| so_far),
            };
        };
        let rest = Rest { atoms, ..rest };
        let longer = |count: usize| Match { length: so_far.length + count, ..so_far.clone() };
        let after_text = |text: &str, function: Option<usize>| match ahead.literal(text) {
            Outcome::Found(count) => self.walk(rest, Match { function, ..longer(count) }),
            other => other.map(|_| Match::default()),
        };
        match atom {
            Atom::Text(text) => after_text(text, so_far.function),
            Atom::Token(id, _) => match ahead.symbols.first() {
                None => ahead.ran_out(),
                Some(&symbol) if symbol == Symbol::Token(*id) => self.walk(rest, longer(1)),
                Some(_) => Outcome::Absent,
            },
            Atom::Space(_) => match ahead.spaces() {
                count if count == ahead.symbols.len() && !ahead.is_last => Outcome::Undecided,
                count => self.walk(rest, longer(count)),
            },
            Atom::Name => {
                // A pattern that repeats the name must repeat the same one.
                let candidates = (self.input.names.iter().enumerate())
                    .filter(|&(index, _)| so_far.function.is_none_or(|named| named == index));
                best(candidates.map(|(index, name)| after_text(name, Some(index))))
            }
            Atom::Id => {
                let is_part = |symbol: &&Symbol| symbol.as_char().is_some_and(is_id_character);
                match ahead.symbols.iter().take(MAX_ID).take_while(is_part).count() {
                    count if count == ahead.symbols.len() => ahead.ran_out(),
                    0 => Outcome::Absent,
                    count => self.walk(rest, longer(count)),
                }
            }
            Atom::Key => self.shortest_key(rest, &so_far),
            Atom::Either(alternatives) => best(alternatives.iter().map(|alternative| {
                self.walk(Rest { atoms: &alternative.0, outer: Some(&rest) }, so_far.clone())
            })),
        }
    }

    /// A key ends as soon as the rest of the pattern fits, and never runs past its closing quote.
    fn shortest_key(&self, rest: Rest, so_far: &Match) -> Outcome<Match> {
        let start = so_far.length;
        let is_quoted = start > 0 && self.input.char_at(start - 1) == Some('"');
        for end in start + 1..=start + MAX_KEY {
            match self.input.symbols.get(end - 1) {
                None => return self.input.ran_out(),
                Some(Symbol::Token(_) | Symbol::Char('\n')) => break,
                Some(Symbol::Char('"')) if is_quoted => break,
                Some(_) => {}
            }
            match self.walk(rest, Match { length: end, key: Some(start..end), ..so_far.clone() }) {
                Outcome::Absent => {}
                outcome => return outcome,
            }
        }
        Outcome::Absent
    }
}

fn best(outcomes: impl Iterator<Item = Outcome<Match>>) -> Outcome<Match> {
    longest(outcomes.map(|outcome| outcome.map(|found| (found, ())))).map(|(found, ())| found)
}

fn is_id_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || ['_', '-'].contains(&character)
}
