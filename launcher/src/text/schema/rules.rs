//! Writes a schema's settled forms as Lark rules, in one notation.

use super::{
    ArgumentLayout, Notation, ValueRule,
    any_order::{Members, capacity, optional_count},
    decimal::Decimal,
    forms::{Array, Count, Forms, Number, Object, Text, Types},
    nodes::{ANY, Id},
    numbers,
    regex::{Kind, Regex},
    settle::Settled,
    spelling::{Escapes, Speller},
};
use crate::text::lark::{Lark, TEXT, either, quoted};
use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
};

/// One line end and a deep indent. Left unbounded, a model can write white space until its tokens run out.
const WHITE_SPACE: &str = r"( | ?\r?\n( {0,40}|\t{0,10}))?";
/// The parser has an item for each group of untracked keys, and its time grows with their square.
const MAX_KEY_GROUPS: usize = 2048;
/// For a whole grammar, since llguidance numbers its symbols with 16 bits and makes some of its own. One
/// schema gets half, which also bounds how deep llguidance recurses.
const MAX_NAMES: usize = 40_000;
/// Of a whole grammar's rules, which take llguidance time and memory in proportion.
const MAX_BYTES: usize = 3 << 20;
/// A larger limit on an array's length is left to the validator.
const MAX_REPEATS: u32 = 1 << 20;
/// What an argument's name cannot hold unless it is listed, because some format of calls ends it so.
const ENDS_ARGUMENT_NAME: &str = " \"'(),:<=>[]{}";

/// Keys that have the same value.
enum Keys {
    Listed(Vec<Arc<str>>),
    Unlisted(Regex),
}

/// Makes the expression for a member from its keys and their value.
type WriteMember<'w, 'a, 'v> = &'w dyn Fn(&mut Writer<'a, 'v>, Keys, Id) -> String;

pub struct Writer<'a, 'v> {
    lark: &'a mut Lark<'v>,
    settled: &'a Settled,
    notation: &'a Notation,
    speller: Speller,
    names: HashMap<Id, String>,
    /// Values that have a name and no rule yet.
    pending: VecDeque<Id>,
    /// How many names the grammar may have before the rest of this schema is left to the validator.
    max_names: usize,
}

impl<'a, 'v> Writer<'a, 'v> {
    pub fn new(lark: &'a mut Lark<'v>, settled: &'a Settled, notation: &'a Notation) -> Self {
        let max_names = MAX_NAMES.min(lark.names() + MAX_NAMES / 2);
        let (speller, names, pending) = Default::default();
        Self { lark, settled, notation, speller, names, pending, max_names }
    }

    pub fn whole_value(mut self, root: Id) -> String {
        let rule = match self.is_crowded() && self.settled[&root].types() == Types::OBJECT {
            true => self.object(&self.settled[&ANY].objects[0]),
            false => self.value(root),
        };
        self.define_pending();
        rule
    }

    pub fn arguments(mut self, root: Id, layout: &ArgumentLayout) -> String {
        let end = if layout.end.is_empty() { quoted("") } else { self.lark.rule(layout.end.into()) };
        let separator =
            if layout.separator.is_empty() { String::new() } else { self.lark.rule(layout.separator.into()) };
        let root = if self.is_crowded() { ANY } else { root };
        let each = self.settled[&root].objects.iter().map(|object| {
            let members = self.members(object, &|writer, keys, value| writer.argument(layout, keys, value));
            members.rule(self.lark, &separator, &end, &end)
        });
        let forms: Vec<_> = each.collect();
        self.define_pending();
        self.lark.rule(forms.join(" | "))
    }

    fn is_crowded(&self) -> bool {
        self.lark.names() > self.max_names || self.lark.bytes() > MAX_BYTES
    }

    fn define_pending(&mut self) {
        while let Some(id) = self.pending.pop_front() {
            let body = match id != ANY && self.is_crowded() {
                true => self.value(ANY),
                false => self.choices(&self.settled[&id]).join(" | "),
            };
            self.lark.define(&self.names[&id], &body);
        }
    }

    /// The name of the value's rule.
    fn value(&mut self, id: Id) -> String {
        if let Some(name) = self.names.get(&id) {
            return name.clone();
        }
        let forms = &self.settled[&id];
        let name = if id != ANY && self.is_crowded() {
            self.value(ANY)
        } else if forms.arrays.is_empty() && forms.objects.is_empty() {
            let choices = self.choices(forms);
            self.lark.rule(choices.join(" | "))
        } else {
            self.pending.push_back(id);
            self.lark.new_name("value")
        };
        self.names.insert(id, name.clone());
        name
    }

    fn choices(&mut self, forms: &Forms) -> Vec<String> {
        let mut choices = Vec::from_iter(self.constants(forms.constants));
        let mut ranges = Vec::new();
        for number in &forms.numbers {
            match (!self.is_crowded()).then(|| numbers::multiples(number)).flatten() {
                Some(multiples) => {
                    choices.push(self.lark.rule_with_fallback(multiples, &numbers::range(number)))
                }
                None => ranges.push(numbers::range(number)),
            }
        }
        if !ranges.is_empty() {
            let (body, any) = (ranges.join(" | "), numbers::range(&Number::default()));
            let is_bounded = forms.numbers.iter().any(|number| number.min.is_some() || number.max.is_some());
            choices.push(if is_bounded {
                self.lark.terminal_with_fallback(body, &any)
            } else {
                self.lark.terminal(body)
            });
        }
        choices.extend(strings(forms).iter().map(|regex| self.string(regex)));
        choices.extend(forms.arrays.iter().map(|array| self.array(array)));
        choices.extend(forms.objects.iter().map(|object| self.object(object)));
        choices
    }

    fn constants(&mut self, constants: Types) -> Option<String> {
        let words = [
            (Types::NULL, ["null", "None"]),
            (Types::TRUE, ["true", "True"]),
            (Types::FALSE, ["false", "False"]),
        ];
        let spellings = if *self.notation == Notation::Json { 1 } else { 2 };
        let allowed = words.iter().filter(|(constant, _)| constants.has(*constant));
        let allowed: Vec<_> =
            allowed.flat_map(|(_, words)| &words[..spellings]).map(|word| quoted(word)).collect();
        (!allowed.is_empty()).then(|| self.lark.terminal(allowed.join(" | ")))
    }

    /// A terminal for the characters between a string's quotes.
    fn characters(&mut self, regex: &Regex, escapes: Escapes) -> String {
        if regex.is_any() && escapes == Escapes::None {
            return TEXT.into();
        }
        let body = self.speller.spell(self.lark, regex, escapes);
        if is_simple(regex) {
            return self.lark.terminal(body);
        }
        let any = self.characters(&Regex::any(), escapes);
        self.lark.terminal_with_fallback(body, &any)
    }

    fn string(&mut self, regex: &Regex) -> String {
        let quotes = match self.notation {
            Notation::Json => &[("\"", Escapes::Json)][..],
            Notation::Python => &[("\"", Escapes::Python('"')), ("'", Escapes::Python('\''))],
            Notation::Fenced(quote) => {
                let characters = self.characters(regex, Escapes::None);
                let body = format!("{} {}", self.lark.marker(quote), self.lark.until(&characters, quote));
                return self.lark.rule(body);
            }
        };
        let each = quotes
            .iter()
            .map(|&(quote, escapes)| format!("{0} {1} {0}", quoted(quote), self.characters(regex, escapes)));
        let body = each.collect::<Vec<_>>().join(" | ");
        self.lark.terminal(body)
    }

    /// Terminals for a mark, with the white space that may stand around it. They take the white space in, so
    /// that the parser sees it as no step of its own.
    fn punctuation(&mut self, mark: char) -> String {
        let (before, after) = match (self.notation, mark) {
            (Notation::Fenced(_), ',' | ':') => ("", " ?"),
            (Notation::Fenced(_), _) => ("", ""),
            (_, '{' | '[') => ("", WHITE_SPACE),
            (_, '}' | ']') => (WHITE_SPACE, ""),
            _ => (WHITE_SPACE, WHITE_SPACE),
        };
        self.lark.terminal(format!(r"/{before}\x{:02X}{after}/", mark as u32))
    }

    fn array(&mut self, array: &Array) -> String {
        let [open, comma, close] = ['[', ',', ']'].map(|mark| self.punctuation(mark));
        if let Some(members) = self.unique_items(array) {
            return format!("{open} {}", members.rule(self.lark, &comma, &close, r#""]""#));
        }
        let Count { min, max } = array.length;
        let mut choices = Vec::from_iter((min == 0 && array.contains.is_empty()).then(|| quoted("]")));
        if max != Some(0) {
            let items = self.containing(array, &comma).unwrap_or_else(|| self.items(array, &comma));
            choices.push(format!("{items} {close}"));
        }
        format!("{open} {}", either(&choices))
    }

    /// One or more items.
    fn items(&mut self, array: &Array, comma: &str) -> String {
        let (min, max) =
            (array.length.min.min(MAX_REPEATS), array.length.max.filter(|&max| max <= MAX_REPEATS));
        let spelled_out = (array.prefix.len() as u32).min(max.unwrap_or(u32::MAX)).max(1);
        let mut rest = String::new();
        if array.length.max != Some(spelled_out) {
            let max = max.map(|max| (max - spelled_out).to_string()).unwrap_or_default();
            rest =
                format!("({comma} {}){{{},{max}}}", self.value(array.items), min.saturating_sub(spelled_out));
        }
        for index in (1..spelled_out).rev() {
            let body = format!("{comma} {} {rest}", self.value(array.item(index as usize)));
            rest = self.lark.rule(body) + if index < min { "" } else { "?" };
        }
        format!("{} {rest}", self.value(array.item(0)))
    }

    /// The items of an array that needs some to match `contains`, unless its length has to be counted too.
    fn containing(&mut self, array: &Array, comma: &str) -> Option<String> {
        let &(wanted, Count { min, .. }) = array.contains.first()?;
        if array.length.max.is_some() || array.length.min > min || min > 16 {
            return None;
        }
        let (wanted, item) = (self.value(wanted), self.value(array.items));
        let up_to_match = self.lark.rule(format!("({item} {comma})* {wanted}"));
        let matches = vec![up_to_match; min as usize].join(&format!(" {comma} "));
        Some(format!("{matches} ({comma} {item})*"))
    }

    /// Where items must differ and there are few to choose from, each is a member that comes at most once.
    fn unique_items(&mut self, array: &Array) -> Option<Members> {
        let is_plain = array.is_unique && array.prefix.is_empty() && array.contains.is_empty();
        let values = single_values(self.settled.get(&array.items).filter(|_| is_plain)?)?;
        let optional = optional_count(array.length, 0, Some(values.len()));
        if values.len() > capacity(0, optional) || values.len() < array.length.min as usize {
            return None;
        }
        let tracked = values.iter().map(|value| either(&self.choices(value))).collect();
        Some(Members { tracked, optional, ..Members::default() })
    }

    fn object(&mut self, object: &Object) -> String {
        let [open, comma, colon, close] = ['{', ',', ':', '}'].map(|mark| self.punctuation(mark));
        let members = self.members(object, &|writer, keys, value| {
            format!("{} {colon} {}", writer.key(keys), writer.value(value))
        });
        format!("{open} {}", members.rule(self.lark, &comma, &close, r#""}""#))
    }

    fn members(&mut self, object: &Object, write: WriteMember<'_, 'a, 'v>) -> Members {
        let available = object.unlisted.is_empty().then_some(object.properties.len());
        let optional = optional_count(object.size, object.required.len(), available);
        let max_tracked = capacity(object.required.len(), optional);
        let (mut required, mut others): (Vec<_>, Vec<_>) =
            object.properties.iter().partition(|(key, _)| object.required.contains(*key));
        let counted = required.split_off(max_tracked.min(required.len()));
        let untracked = others.split_off((max_tracked - required.len()).min(others.len()));

        let mut members = Members {
            required: required.len(),
            counted_total: counted.len(),
            optional,
            ..Members::default()
        };
        for (key, &value) in required.into_iter().chain(others) {
            members.tracked.push(write(self, Keys::Listed(vec![key.clone()]), value));
        }
        members.counted = self.grouped(counted, write);
        members.repeatable = self.grouped(untracked, write);
        for (keys, value) in &object.unlisted {
            members.repeatable.push(write(self, Keys::Unlisted(keys.clone()), *value));
        }
        members
    }

    /// One member for all the keys that have the same value.
    fn grouped(&mut self, properties: Vec<(&Arc<str>, &Id)>, write: WriteMember<'_, 'a, 'v>) -> Vec<String> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (key, &value) in properties {
            let fits = groups.len() < MAX_KEY_GROUPS || groups.contains_key(&value);
            groups.entry(if fits { value } else { ANY }).or_default().push(key.clone());
        }
        groups.into_iter().map(|(value, keys)| write(self, Keys::Listed(keys), value)).collect()
    }

    fn key(&mut self, keys: Keys) -> String {
        let regex = match &keys {
            Keys::Listed(keys) => Regex::words(keys),
            Keys::Unlisted(regex) => regex.clone(),
        };
        let quoted_key = self.string(&regex);
        let Notation::Fenced(quote) = self.notation else { return quoted_key };
        // A bare key ends at its colon, and must not be taken for a string or the object's end.
        let not_first: String = quote.chars().take(1).chain(" ,:{}[]".chars()).collect();
        let bare = match keys {
            Keys::Listed(mut keys) => {
                keys.retain(|key| {
                    key.starts_with(|first| !not_first.contains(first)) && !key.contains([':', '\n'])
                });
                if keys.is_empty() {
                    return quoted_key;
                }
                self.listed_keys(&keys)
            }
            Keys::Unlisted(regex) => {
                self.bare_key(Regex::concat([none_of(&not_first), none_of(",:{}[]").repeat(0, None)]), regex)
            }
        };
        either(&[quoted_key, bare])
    }

    fn listed_keys(&mut self, keys: &[Arc<str>]) -> String {
        self.lark.terminal(keys.iter().map(|key| quoted(key)).collect::<Vec<_>>().join(" | "))
    }

    /// The fallback keeps the `shape`, since any text in its place would run on past the key's end.
    fn bare_key(&mut self, shape: Regex, keys: Regex) -> String {
        let [fallback, body] = [shape.clone(), Regex::and([shape, keys])]
            .map(|regex| self.speller.spell(self.lark, &regex, Escapes::None));
        self.lark.terminal_with_fallback(body, &fallback)
    }

    fn argument(&mut self, layout: &ArgumentLayout, keys: Keys, value: Id) -> String {
        let key = match keys {
            Keys::Listed(keys) if keys.len() == 1 => quoted(&keys[0]),
            Keys::Listed(keys) => self.listed_keys(&keys),
            Keys::Unlisted(regex) => self.bare_key(none_of(ENDS_ARGUMENT_NAME).repeat(1, None), regex),
        };
        let forms = &self.settled[&value];
        let mut values = Vec::new();
        if layout.bare_strings && !forms.strings.is_empty() {
            let others = Forms { strings: Vec::new(), ..forms.clone() };
            values.push(ValueRule::Bare(self.bare_string(forms)));
            if !others.is_empty() {
                let choices = self.choices(&others);
                values.push(ValueRule::Written(self.lark.rule(choices.join(" | "))));
            }
        } else {
            values.push(ValueRule::Written(self.value(value)));
        }
        let each: Vec<_> =
            values.into_iter().map(|value| (layout.argument)(self.lark, &key, value)).collect();
        self.lark.rule(each.iter().map(|own| format!("({own})")).collect::<Vec<_>>().join(" | "))
    }

    /// The lexer stays with a bare string for as long as that can go on, so it has to match the key's other
    /// values too. Whoever reads the argument tells them apart by their types.
    fn bare_string(&mut self, forms: &Forms) -> String {
        let regex = Regex::or(forms.strings.iter().map(Text::regex));
        let only_words = forms.strings.iter().all(|text| text.words.is_some());
        if regex.is_any() || (!only_words && forms.types().has(Types::ARRAY | Types::OBJECT)) {
            return TEXT.into();
        }
        let mut choices = vec![self.characters(&regex, Escapes::None)];
        if !only_words {
            choices.extend(self.constants(forms.constants));
            choices.extend(forms.numbers.iter().map(numbers::range));
        }
        self.lark.terminal(choices.join(" | "))
    }
}

/// A few strings get a terminal each, since masks are quickest where one terminal takes any character.
fn strings(forms: &Forms) -> Vec<Regex> {
    let each = forms.strings.iter().map(Text::regex);
    if forms.strings.len() <= 8 { each.collect() } else { vec![Regex::or(each)] }
}

/// Whether it is a few words or a small count of characters, which never troubles the lexer.
fn is_simple(regex: &Regex) -> bool {
    match regex.kind() {
        _ if regex.size() > 1000 => false,
        Kind::Literal(_) | Kind::Class(_) => true,
        Kind::Or(parts) => parts.iter().all(|part| matches!(part.kind(), Kind::Literal(_))),
        Kind::Repeat(inner, min, max) => *inner == Regex::character() && max.unwrap_or(*min) <= 1000,
        _ => false,
    }
}

/// Any character but these and the control characters.
fn none_of(letters: &str) -> Regex {
    use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};
    let ranges = letters.chars().map(|letter| (letter, letter)).chain([('\0', '\x1F')]);
    let mut class = ClassUnicode::new(ranges.map(|(first, last)| ClassUnicodeRange::new(first, last)));
    class.negate();
    Regex::class(super::pattern::ranges(&class))
}

/// Each value that fits, if there are few and all are scalars.
fn single_values(forms: &Forms) -> Option<Vec<Forms>> {
    if !forms.arrays.is_empty() || !forms.objects.is_empty() || forms.weight() > 128 {
        return None;
    }
    let constants =
        [Types::NULL, Types::TRUE, Types::FALSE].into_iter().filter(|own| forms.constants.has(*own));
    let mut values: Vec<_> = constants.map(Forms::of_types).collect();
    for text in &forms.strings {
        let words = text.words.as_ref()?.iter().map(|word| Text::of_words([word.clone()]));
        values.extend(words.map(|word| Forms { strings: vec![word], ..Forms::default() }));
    }
    let mut numbers = std::collections::BTreeSet::new();
    for number in &forms.numbers {
        if let Some(value) = number.single_value() {
            numbers.insert(value.clone());
            continue;
        }
        let (first, last) =
            number.integer_range().filter(|(first, last)| !number.fractions && last - first < 64)?;
        let fits = |value: &Decimal| number.and(&Number::exactly(value.clone())).is_some();
        numbers.extend((first..=last).map(Decimal::of_integer).filter(fits));
    }
    values.extend(
        numbers.into_iter().map(|value| Forms { numbers: vec![Number::exactly(value)], ..Forms::default() }),
    );
    Some(values)
}
