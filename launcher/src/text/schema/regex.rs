//! Regular expressions with intersection and complement. They describe a string's characters, before any
//! quoting or escaping, and always match the whole string.

use llguidance::derivre::{
    ExprRef, RegexAst, RegexBuilder,
    raw::{DerivCache, ExprSet, RelevanceCache},
};
use serde::{Deserialize, Serialize};
use std::sync::{Arc, LazyLock};

/// Ranges of characters, in order and with both ends included.
pub type Class = Vec<(char, char)>;

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "Kind", into = "Kind")]
pub struct Regex {
    size: usize,
    kind: Arc<Kind>,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Kind {
    Literal(String),
    Class(Class),
    Concat(Vec<Regex>),
    Or(Vec<Regex>),
    And(Vec<Regex>),
    Not(Regex),
    Repeat(Regex, u32, Option<u32>),
}

impl From<Kind> for Regex {
    fn from(kind: Kind) -> Self {
        Self::new(kind)
    }
}

impl From<Regex> for Kind {
    fn from(regex: Regex) -> Self {
        Arc::unwrap_or_clone(regex.kind)
    }
}

static ANY: LazyLock<Regex> = LazyLock::new(|| Regex::character().repeat(0, None));

impl Regex {
    fn new(kind: Kind) -> Self {
        let inner = match &kind {
            Kind::Literal(text) => text.len() / 8,
            Kind::Class(ranges) => ranges.len() / 8,
            Kind::Concat(parts) | Kind::Or(parts) | Kind::And(parts) => {
                parts.iter().fold(0, |sum: usize, part| sum.saturating_add(part.size))
            }
            Kind::Not(inner) | Kind::Repeat(inner, ..) => inner.size,
        };
        Self { size: inner.saturating_add(1), kind: Arc::new(kind) }
    }

    pub fn literal(text: &str) -> Self {
        Self::new(Kind::Literal(text.into()))
    }

    pub fn words<'a>(words: impl IntoIterator<Item = &'a Arc<str>>) -> Self {
        Self::or(words.into_iter().map(|word| Self::literal(word)))
    }

    pub fn class(ranges: Class) -> Self {
        if ranges.is_empty() { Self::never() } else { Self::new(Kind::Class(ranges)) }
    }

    pub fn character() -> Self {
        Self::class(vec![('\0', char::MAX)])
    }

    pub fn any() -> Self {
        ANY.clone()
    }

    pub fn never() -> Self {
        Self::new(Kind::Or(Vec::new()))
    }

    pub fn concat(parts: impl IntoIterator<Item = Self>) -> Self {
        let mut flat: Vec<Self> = Vec::new();
        for part in parts {
            match part.kind() {
                _ if part.is_never() => return part,
                _ if part.is_any() && flat.last().is_some_and(Self::is_any) => {}
                Kind::Literal(text) if text.is_empty() => {}
                Kind::Concat(inner) => flat.extend(inner.iter().cloned()),
                _ => flat.push(part),
            }
        }
        if flat.is_empty() { Self::literal("") } else { Self::joined(flat, Kind::Concat) }
    }

    pub fn or(parts: impl IntoIterator<Item = Self>) -> Self {
        let parts: Vec<_> = parts.into_iter().filter(|part| !part.is_never()).collect();
        if parts.iter().any(Self::is_any) { Self::any() } else { Self::joined(parts, Kind::Or) }
    }

    pub fn and(parts: impl IntoIterator<Item = Self>) -> Self {
        let mut flat = Vec::new();
        for part in parts {
            match part.kind() {
                _ if part.is_never() => return part,
                _ if part.is_any() || flat.last() == Some(&part) => {}
                Kind::And(inner) => flat.extend(inner.iter().cloned()),
                _ => flat.push(part),
            }
        }
        if flat.is_empty() { Self::any() } else { Self::joined(flat, Kind::And) }
    }

    fn joined(mut parts: Vec<Self>, kind: fn(Vec<Self>) -> Kind) -> Self {
        if parts.len() == 1 { parts.remove(0) } else { Self::new(kind(parts)) }
    }

    pub fn complement(&self) -> Self {
        match self.kind() {
            _ if self.is_any() => Self::never(),
            _ if self.is_never() => Self::any(),
            Kind::Not(inner) => inner.clone(),
            _ => Self::new(Kind::Not(self.clone())),
        }
    }

    pub fn repeat(self, min: u32, max: Option<u32>) -> Self {
        match max {
            Some(max) if max < min => Self::never(),
            Some(0) => Self::literal(""),
            _ => Self::new(Kind::Repeat(self, min, max)),
        }
    }

    pub fn kind(&self) -> &Kind {
        &self.kind
    }

    /// The cost of walking the expression, in which a shared part counts for each use.
    pub fn size(&self) -> usize {
        self.size
    }

    pub fn depth(&self) -> usize {
        1 + match self.kind() {
            Kind::Literal(_) | Kind::Class(_) => 0,
            Kind::Concat(parts) | Kind::Or(parts) | Kind::And(parts) => {
                parts.iter().map(Self::depth).max().unwrap_or(0)
            }
            Kind::Not(inner) | Kind::Repeat(inner, ..) => inner.depth(),
        }
    }

    pub fn is_any(&self) -> bool {
        *self == *ANY
    }

    pub fn is_never(&self) -> bool {
        matches!(self.kind(), Kind::Or(parts) if parts.is_empty())
    }

    pub fn matches_empty(&self) -> bool {
        match self.kind() {
            Kind::Literal(text) => text.is_empty(),
            Kind::Class(_) => false,
            Kind::Concat(parts) | Kind::And(parts) => parts.iter().all(Self::matches_empty),
            Kind::Or(parts) => parts.iter().any(Self::matches_empty),
            Kind::Not(inner) => !inner.matches_empty(),
            Kind::Repeat(inner, min, _) => *min == 0 || inner.matches_empty(),
        }
    }

    /// No match has fewer characters than the first number, or more than the second.
    pub fn lengths(&self) -> (u32, u32) {
        type Lengths = (u32, u32);
        let fold = |parts: &[Self], start, join: fn(Lengths, Lengths) -> Lengths| {
            parts.iter().map(Self::lengths).fold(start, join)
        };
        match self.kind() {
            Kind::Literal(text) => (text.chars().count() as u32, text.chars().count() as u32),
            Kind::Class(_) => (1, 1),
            Kind::Concat(parts) => {
                fold(parts, (0, 0), |a, b| (a.0.saturating_add(b.0), a.1.saturating_add(b.1)))
            }
            Kind::Or(parts) => fold(parts, (u32::MAX, 0), |a, b| (a.0.min(b.0), a.1.max(b.1))),
            Kind::And(parts) => fold(parts, (0, u32::MAX), |a, b| (a.0.max(b.0), a.1.min(b.1))),
            Kind::Not(_) => (0, u32::MAX),
            Kind::Repeat(inner, min, max) => {
                let (shortest, longest) = inner.lengths();
                (shortest.saturating_mul(*min), longest.saturating_mul(max.unwrap_or(u32::MAX)))
            }
        }
    }

    /// Whether it has a match, as far as that shows without a search.
    pub fn plainly_has_match(&self) -> bool {
        match self.kind() {
            Kind::Literal(_) | Kind::Class(_) => true,
            Kind::Concat(parts) => parts.iter().all(Self::plainly_has_match),
            Kind::Or(parts) => parts.iter().any(Self::plainly_has_match),
            Kind::And(_) | Kind::Not(_) => self.matches_empty(),
            Kind::Repeat(inner, min, _) => *min == 0 || inner.plainly_has_match(),
        }
    }

    fn ast(&self) -> RegexAst {
        let each = |parts: &[Self]| parts.iter().map(Self::ast).collect();
        match self.kind() {
            Kind::Literal(text) => RegexAst::Literal(text.clone()),
            Kind::Class(ranges) => RegexAst::Regex(class_source(ranges)),
            Kind::Concat(parts) => RegexAst::Concat(each(parts)),
            Kind::Or(parts) => RegexAst::Or(each(parts)),
            Kind::And(parts) => RegexAst::And(each(parts)),
            // The library's complement also holds bytes that are not UTF-8.
            Kind::Not(inner) => RegexAst::And(vec![ANY.ast(), RegexAst::Not(Box::new(inner.ast()))]),
            Kind::Repeat(inner, min, max) => {
                RegexAst::Repeat(Box::new(inner.ast()), *min, max.unwrap_or(u32::MAX))
            }
        }
    }
}

/// The class in the syntax of the `regex` crate.
pub fn class_source(ranges: &[(char, char)]) -> String {
    let range = |&(first, last): &(char, char)| format!(r"\x{{{:X}}}-\x{{{:X}}}", first as u32, last as u32);
    format!("[{}]", ranges.iter().map(range).collect::<String>())
}

/// Answers questions about one expression, with the engine that llguidance's lexer runs on.
pub struct Automaton {
    expressions: ExprSet,
    derivatives: DerivCache,
    start: ExprRef,
}

impl Automaton {
    pub fn new(regex: &Regex) -> Self {
        let mut builder = RegexBuilder::new();
        let start = builder.mk(&regex.ast()).expect("classes are written in valid syntax");
        Self { expressions: builder.into_exprset(), derivatives: DerivCache::new(), start }
    }

    /// `None` if the answer costs more than the fuel.
    pub fn matches(&mut self, text: &str, fuel: u64) -> Option<bool> {
        let (limit, mut state) = (self.fuel_spent() + fuel, self.start);
        for byte in text.bytes() {
            state = self.derivatives.derivative(&mut self.expressions, state, byte);
            if self.fuel_spent() > limit {
                return None;
            }
        }
        Some(self.expressions.is_nullable(state))
    }

    /// `None` if the answer costs more than the fuel.
    pub fn has_match(&mut self, fuel: u64) -> Option<bool> {
        RelevanceCache::new().is_non_empty_limited(&mut self.expressions, self.start, fuel).ok()
    }

    pub fn fuel_spent(&self) -> u64 {
        self.expressions.cost()
    }
}
