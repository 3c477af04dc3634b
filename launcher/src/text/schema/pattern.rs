//! Translates a schema's `pattern`, an ECMA-262 expression that may match anywhere in a string, into a
//! [`Regex`] for the whole string.
//!
//! An assertion consumes nothing, so it becomes a condition on its neighbours: a look-ahead is intersected
//! with all that follows it, and a look-behind with what precedes it.

use super::regex::{Class, Kind, Regex};
use fancy_regex::{Assertion, Expr, LookAround};
use regex_syntax::hir::{self, HirKind};
use std::array;

/// Each assertion can double the expression, and makes it one level deeper.
const MAX_ASSERTIONS: usize = 64;
const WORK_PER_BYTE: usize = 400;

#[derive(Clone)]
pub struct Pattern {
    pub regex: Regex,
    /// If not, the expression also matches some strings that the pattern does not.
    pub is_exact: bool,
    /// About how many states the validator's engine needs for it, which writes every repetition out.
    pub states: usize,
}

/// What the rest of the string must match: at its start, after a word character, and after any other.
type Rest = [Regex; 3];

/// A stretch of a concatenation.
enum Stretch<'a> {
    Plain(Regex),
    Asserting(&'a Expr),
}

impl Pattern {
    /// `None` if the source is not a valid pattern.
    pub fn new(source: &str) -> Option<Self> {
        let tree = Expr::parse_tree(&jsonschema_regex::to_rust_regex(source).ok()?).ok()?;
        let mut translator =
            Translator { is_exact: true, assertions: 0, work_left: WORK_PER_BYTE * (source.len() + 16) };
        let regex = translator.anywhere(&tree.expr);
        Some(Self { regex, is_exact: translator.is_exact, states: states(&tree.expr) })
    }
}

struct Translator {
    is_exact: bool,
    assertions: usize,
    work_left: usize,
}

impl Translator {
    /// Notes that the result is wider than the pattern.
    fn relaxed<T>(&mut self, wider: T) -> T {
        self.is_exact = false;
        wider
    }

    /// The result of `translate`, if that is exact. Only then does its complement rule out no match.
    fn exactly<T>(&mut self, translate: impl FnOnce(&mut Self) -> T) -> Option<T> {
        let was_exact = std::mem::replace(&mut self.is_exact, true);
        let result = Some(translate(self)).filter(|_| self.is_exact);
        self.is_exact &= was_exact;
        result
    }

    /// The strings that have a match somewhere.
    fn anywhere(&mut self, expr: &Expr) -> Regex {
        let items = match expr {
            Expr::Alt(branches) if asserts(expr) => {
                return Regex::or(branches.iter().map(|branch| self.anywhere(branch)));
            }
            Expr::Concat(items) => &items[..],
            single => std::slice::from_ref(single),
        };
        let [from_start, ..] = self.sequence(Some(Regex::any()), items, anything());
        from_start
    }

    /// The expression, and then the rest.
    fn then(&mut self, expr: &Expr, rest: Rest) -> Rest {
        // Each step copies the rest, or walks it.
        self.work_left = self.work_left.saturating_sub(rest.iter().map(Regex::size).max().unwrap_or(0));
        match expr {
            _ if self.work_left == 0 => self.relaxed(anything()),
            _ if !asserts(expr) => followed_by(&self.plain(expr), &rest),
            Expr::Concat(items) => self.sequence(None, items, rest),
            Expr::Alt(branches) => {
                let each: Vec<_> = branches.iter().map(|branch| self.then(branch, rest.clone())).collect();
                array::from_fn(|after| Regex::or(each.iter().map(|branch| branch[after].clone())))
            }
            Expr::Group(inner) => self.then(inner, rest),
            Expr::Repeat { child, lo: 0, hi: 1, .. } => {
                let present = self.then(child, rest.clone());
                array::from_fn(|after| Regex::or([present[after].clone(), rest[after].clone()]))
            }
            Expr::Assertion(Assertion::StartText) => [rest[0].clone(), Regex::never(), Regex::never()],
            Expr::Assertion(Assertion::EndText) => {
                rest.map(|rest| if rest.matches_empty() { Regex::literal("") } else { Regex::never() })
            }
            Expr::Assertion(_) | Expr::LookAround(..) => match self.condition(expr) {
                Some(condition) => {
                    array::from_fn(|after| Regex::and([rest[after].clone(), condition[after].clone()]))
                }
                None => self.relaxed(rest),
            },
            _ => followed_by(&self.plain(expr), &rest),
        }
    }

    /// What an assertion asks of the rest of the string.
    fn condition(&mut self, assertion: &Expr) -> Option<Rest> {
        self.assertions += 1;
        let word = Regex::concat([word_character(), Regex::any()]);
        match assertion {
            _ if self.assertions > MAX_ASSERTIONS => None,
            Expr::LookAround(inner, LookAround::LookAhead) => Some(self.then(inner, anything())),
            Expr::LookAround(inner, LookAround::LookAheadNeg) => self
                .exactly(|this| this.then(inner, anything()))
                .map(|ahead| ahead.map(|own| own.complement())),
            Expr::Assertion(Assertion::WordBoundary) => Some([word.clone(), word.complement(), word]),
            Expr::Assertion(Assertion::NotWordBoundary) => {
                Some([word.complement(), word.clone(), word.complement()])
            }
            _ => None,
        }
    }

    /// `lead` is all of the string that precedes the items, where that is known.
    fn sequence(&mut self, lead: Option<Regex>, items: &[Expr], rest: Rest) -> Rest {
        let (mut stretches, mut run) = (Vec::new(), Vec::from_iter(lead.clone()));
        for item in items {
            match item {
                Expr::LookAround(inner, kind @ (LookAround::LookBehind | LookAround::LookBehindNeg)) => {
                    let is_whole = lead.is_some() && stretches.is_empty();
                    let is_negative = *kind == LookAround::LookBehindNeg;
                    run = vec![self.look_behind(Regex::concat(run), is_whole, inner, is_negative)];
                }
                _ if asserts(item) => {
                    stretches
                        .extend([Stretch::Plain(Regex::concat(run.drain(..))), Stretch::Asserting(item)]);
                }
                _ => run.push(self.plain(item)),
            }
        }
        stretches.push(Stretch::Plain(Regex::concat(run)));
        stretches.iter().rfold(rest, |rest, stretch| match stretch {
            Stretch::Plain(regex) => followed_by(regex, &rest),
            Stretch::Asserting(expr) => self.then(expr, rest),
        })
    }

    fn look_behind(&mut self, before: Regex, is_whole: bool, inner: &Expr, is_negative: bool) -> Regex {
        self.assertions += 1;
        let Some(inner) =
            self.exactly(|this| this.plain(inner)).filter(|_| self.assertions <= MAX_ASSERTIONS)
        else {
            return self.relaxed(before);
        };
        let sees_enough = is_whole || before.lengths().0 >= inner.lengths().1;
        let ending = Regex::concat([Regex::any(), inner]);
        self.is_exact &= sees_enough;
        match is_negative {
            true => Regex::and([before, ending.complement()]),
            false if sees_enough => Regex::and([before, ending]),
            false => before,
        }
    }

    /// The expression without regard to its surroundings.
    fn plain(&mut self, expr: &Expr) -> Regex {
        match expr {
            Expr::Empty => Regex::literal(""),
            Expr::Any { newline: true, .. } => Regex::character(),
            Expr::Any { .. } => self.class(".", false),
            Expr::Literal { val, casei: false } => Regex::literal(val),
            Expr::Literal { val, .. } => Regex::concat(
                val.chars().map(|letter| self.class(&letter.escape_unicode().to_string(), true)),
            ),
            Expr::Delegate { inner, casei } => self.class(inner, *casei),
            Expr::Concat(items) if asserts(expr) => self.plain_with_assertions(items),
            Expr::Concat(items) => concat_literals(items.iter().map(|item| self.plain(item))),
            Expr::Alt(branches) => Regex::or(branches.iter().map(|branch| self.plain(branch))),
            Expr::Group(inner) => self.plain(inner),
            Expr::Repeat { child, lo, hi, .. } => {
                let count = |count: usize| u32::try_from(count).ok().filter(|&count| count < 1 << 30);
                let repeated = self.plain(child).repeat(count(*lo).unwrap_or(1 << 30), count(*hi));
                Regex::and([repeated, self.avoided(child).complement()])
            }
            Expr::Assertion(_) | Expr::LookAround(..) => self.relaxed(Regex::literal("")),
            _ => self.relaxed(Regex::any()),
        }
    }

    /// Keeps the negative look-arounds, as far as they look at these items alone.
    fn plain_with_assertions(&mut self, items: &[Expr]) -> Regex {
        let mut forbidden = Vec::new();
        let mut whole = Vec::new();
        for item in items {
            match item {
                Expr::LookAround(inner, LookAround::LookBehindNeg) => {
                    whole = vec![self.look_behind(Regex::concat(whole), false, inner, true)];
                }
                Expr::LookAround(inner, LookAround::LookAheadNeg) if whole.is_empty() => {
                    forbidden.extend(self.exactly(|this| this.plain(inner)));
                }
                _ => whole.push(self.plain(item)),
            }
        }
        let beginning = Regex::concat([Regex::or(forbidden), Regex::any()]);
        self.relaxed(Regex::and([Regex::concat(whole), beginning.complement()]))
    }

    /// Repeating `(?!word).` is the usual way to ask for text without the word. This gives text with it.
    fn avoided(&mut self, repeated: &Expr) -> Regex {
        match repeated {
            Expr::Group(inner) => self.avoided(inner),
            Expr::Concat(items) => match &items[..] {
                [
                    Expr::LookAround(word, LookAround::LookAheadNeg),
                    Expr::Any { .. } | Expr::Delegate { .. },
                ] => {
                    let word = if asserts(word) { None } else { self.exactly(|this| this.plain(word)) };
                    let word = word.filter(|word| !word.matches_empty());
                    Regex::concat([Regex::any(), word.unwrap_or_else(Regex::never), Regex::any()])
                }
                _ => Regex::never(),
            },
            _ => Regex::never(),
        }
    }

    fn class(&mut self, source: &str, ignores_case: bool) -> Regex {
        let parsed = regex_syntax::ParserBuilder::new().case_insensitive(ignores_case).build().parse(source);
        match parsed.as_ref().map(hir::Hir::kind) {
            Ok(HirKind::Class(hir::Class::Unicode(class))) => {
                Regex::class(ranges(&without_python_spaces(class)))
            }
            Ok(HirKind::Class(class)) if class.is_empty() => Regex::never(),
            Ok(HirKind::Literal(hir::Literal(bytes))) => Regex::literal(&String::from_utf8_lossy(bytes)),
            _ => self.relaxed(Regex::any()),
        }
    }
}

/// Python's `\s` has five control characters that ECMA-262's lacks. A class that rules out white space loses
/// these too, so that a client which validates in Python accepts the answer.
fn without_python_spaces(class: &hir::ClassUnicode) -> hir::ClassUnicode {
    let contains = |letter| class.iter().any(|range| (range.start()..=range.end()).contains(&letter));
    let mut class_without = class.clone();
    if contains('\u{200B}') && ![' ', '\u{2003}'].into_iter().any(contains) {
        let spaces = [('\x1C', '\x1F'), ('\u{85}', '\u{85}')];
        let spaces = spaces.map(|(first, last)| hir::ClassUnicodeRange::new(first, last));
        class_without.difference(&hir::ClassUnicode::new(spaces));
    }
    class_without
}

pub fn ranges(class: &hir::ClassUnicode) -> Class {
    class.iter().map(|range| (range.start(), range.end())).collect()
}

fn anything() -> Rest {
    array::from_fn(|_| Regex::any())
}

fn word_character() -> Regex {
    Regex::class(vec![('0', '9'), ('A', 'Z'), ('_', '_'), ('a', 'z')])
}

fn asserts(expr: &Expr) -> bool {
    matches!(expr, Expr::Assertion(_) | Expr::LookAround(..)) || expr.children_iter().any(asserts)
}

fn states(expr: &Expr) -> usize {
    match expr {
        Expr::Delegate { inner, .. } => 16 + inner.len() + 700 * inner.to_lowercase().matches(r"\p").count(),
        Expr::Any { .. } => 16,
        Expr::Repeat { child, lo, hi, .. } => {
            states(child).saturating_mul(if *hi == usize::MAX { lo.saturating_add(1) } else { *hi })
        }
        _ => expr.children_iter().map(states).fold(1, usize::saturating_add),
    }
}

/// The parser gives each letter of a word as a literal of its own.
fn concat_literals(parts: impl Iterator<Item = Regex>) -> Regex {
    let (mut joined, mut word) = (Vec::new(), String::new());
    for part in parts {
        match part.kind() {
            Kind::Literal(text) => word.push_str(text),
            _ => joined.extend([Regex::literal(&std::mem::take(&mut word)), part]),
        }
    }
    Regex::concat(joined.into_iter().chain([Regex::literal(&word)]))
}

fn followed_by(regex: &Regex, rest: &Rest) -> Rest {
    let [_, after_word, after_other] = rest;
    if *regex == Regex::literal("") {
        return rest.clone();
    }
    let ending_in = |last: Regex| Regex::and([regex.clone(), Regex::concat([Regex::any(), last])]);
    let consuming = if after_word != after_other {
        let other = Regex::and([Regex::character(), word_character().complement()]);
        Regex::or([
            Regex::concat([ending_in(word_character()), after_word.clone()]),
            Regex::concat([ending_in(other), after_other.clone()]),
        ])
    } else if regex.matches_empty() && rest[0] != *after_word {
        let anywhere = Regex::concat([regex.clone(), after_word.clone()]);
        let at_start =
            Regex::or([Regex::concat([ending_in(Regex::character()), after_word.clone()]), rest[0].clone()]);
        return [at_start, anywhere.clone(), anywhere];
    } else {
        return array::from_fn(|_| Regex::concat([regex.clone(), after_word.clone()]));
    };
    let matches_empty = regex.matches_empty();
    array::from_fn(|after| {
        Regex::or([consuming.clone()].into_iter().chain(matches_empty.then(|| rest[after].clone())))
    })
}
