//! The fixed text around a model's thinking and calls. One pattern is matched by the reader, turned into
//! rules for the grammar, and written into prompts.

use crate::text::Vocabulary;
use serde::{Deserialize, Serialize};

/// What a model writes. A special token is not the same as its spelling.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Symbol {
    Char(char),
    Token(u32),
}

impl Symbol {
    /// Takes each spelling of a special token for that token.
    pub fn of_text(vocabulary: &Vocabulary, text: &str) -> Vec<Self> {
        let (mut symbols, mut done) = (Vec::new(), 0);
        for (id, span) in vocabulary.special_spellings.find(text) {
            symbols.extend(text[done..span.start].chars().map(Self::Char).chain([Self::Token(id)]));
            done = span.end;
        }
        symbols.extend(text[done..].chars().map(Self::Char));
        symbols
    }

    pub fn as_char(&self) -> Option<char> {
        match self {
            Self::Char(character) => Some(*character),
            Self::Token(_) => None,
        }
    }

    pub fn is_space(&self) -> bool {
        self.as_char().is_some_and(char::is_whitespace)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Atom {
    Text(String),
    /// A special token, and its spelling.
    Token(u32, String),
    /// Any white space, or none. The string is what the template writes here.
    Space(String),
    /// The name of one of the request's functions.
    Name,
    /// The name of an argument.
    Key,
    /// A call's id or number, which the model makes up and nobody reads.
    Id,
    /// The first alternative is the one that is written.
    Either(Vec<Pattern>),
}

impl Atom {
    pub fn text(text: &str) -> Self {
        Self::Text(text.into())
    }

    pub fn space() -> Self {
        Self::Space(String::new())
    }

    pub fn is_space(&self) -> bool {
        matches!(self, Self::Space(_))
    }

    pub fn is_token(&self) -> bool {
        matches!(self, Self::Token(..))
    }

    pub fn is_text(&self, expected: &str) -> bool {
        matches!(self, Self::Text(text) if text == expected)
    }

    /// Whether this is a special token, or a tag such as `<think>` or `[ARGS]`.
    pub fn is_marker(&self) -> bool {
        self.is_token() || matches!(self, Self::Text(text) if text.len() > 2 && text.starts_with(['<', '[']))
    }

    pub fn spelling(&self) -> &str {
        match self {
            Self::Text(text) | Self::Token(_, text) => text,
            _ => "",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pattern(pub Vec<Atom>);

/// What stands for a pattern's variable parts when it is written.
#[derive(Clone, Copy, Default)]
pub struct Fillers<'a> {
    pub name: &'a str,
    pub key: &'a str,
    pub id: &'a str,
}

impl From<&[Atom]> for Pattern {
    fn from(atoms: &[Atom]) -> Self {
        Self(atoms.to_vec())
    }
}

impl Pattern {
    pub fn concat(parts: &[&Pattern]) -> Self {
        Self(parts.iter().flat_map(|part| part.0.clone()).collect())
    }

    pub fn either(alternatives: impl IntoIterator<Item = Pattern>) -> Self {
        let mut distinct: Vec<Pattern> = Vec::new();
        for alternative in alternatives {
            if !distinct.contains(&alternative) {
                distinct.push(alternative);
            }
        }
        if distinct.len() == 1 { distinct.remove(0) } else { Self(vec![Atom::Either(distinct)]) }
    }

    /// This pattern, which a model may leave out.
    pub fn or_nothing(&self) -> Self {
        Self::either([self.clone(), Self::default()])
    }

    /// This pattern, which a model may add although the template does not.
    pub fn unwritten(&self) -> Self {
        Self::either([Self::default(), self.clone()])
    }

    /// This pattern, of which a model may leave out any end.
    pub fn or_any_prefix(&self) -> Self {
        let Some(first) = self.0.iter().position(|atom| !atom.is_space()) else { return Self::default() };
        let (head, rest) = self.0.split_at(first + 1);
        Self::concat(&[&head.into(), &Self::from(rest).or_any_prefix()]).or_nothing()
    }

    pub fn is_blank(&self) -> bool {
        self.0.iter().all(Atom::is_space)
    }

    pub fn has(&self, wanted: &Atom) -> bool {
        self.0.contains(wanted)
    }

    pub fn trim_start(&self) -> Self {
        Self(self.0.iter().skip_while(|atom| atom.is_space()).cloned().collect())
    }

    pub fn first(&self) -> Option<&Atom> {
        self.0.iter().find(|atom| !atom.is_space())
    }

    /// What is left after the prefix, if anything is. White space does not count.
    pub fn strip_prefix(&self, prefix: &Self) -> Option<Self> {
        let mut rest = self.clone();
        for expected in prefix.0.iter().filter(|atom| !atom.is_space()) {
            rest = rest.trim_start().0.strip_prefix(std::slice::from_ref(expected))?.into();
        }
        Some(rest).filter(|rest| !rest.is_blank())
    }

    /// Every way through the alternatives, without white space in front.
    pub fn flatten(&self) -> Vec<Pattern> {
        let mut distinct = Vec::new();
        for path in self.paths().iter().map(Self::trim_start) {
            if !distinct.contains(&path) {
                distinct.push(path);
            }
        }
        distinct
    }

    fn paths(&self) -> Vec<Pattern> {
        self.0.iter().fold(vec![Self::default()], |begun, atom| {
            let endings = match atom {
                Atom::Either(alternatives) => alternatives.iter().flat_map(Self::paths).collect(),
                atom => vec![Self(vec![atom.clone()])],
            };
            begun.iter().flat_map(|start| endings.iter().map(|end| Self::concat(&[start, end]))).collect()
        })
    }

    /// The characters that can come first, after any white space.
    pub fn first_characters(&self) -> Vec<char> {
        let first = |path: Pattern| match path.first() {
            Some(Atom::Text(text)) => text.chars().next(),
            _ => None,
        };
        self.flatten().into_iter().filter_map(first).collect()
    }

    pub fn write(&self, fillers: Fillers) -> String {
        let write_atom = |atom: &Atom| match atom {
            Atom::Text(text) | Atom::Token(_, text) | Atom::Space(text) => text.clone(),
            Atom::Name => fillers.name.into(),
            Atom::Key => fillers.key.into(),
            Atom::Id => fillers.id.into(),
            Atom::Either(alternatives) => alternatives[0].write(fillers),
        };
        self.0.iter().map(write_atom).collect()
    }

    pub fn written(&self) -> String {
        self.write(Fillers::default())
    }
}
