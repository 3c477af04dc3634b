//! Multiplies a formula out into [`Forms`], one level of the value at a time. The forms' items and keys are
//! formulas again.
//!
//! Wherever the exact result is out of reach or too large, a wider one stands for it. So no fitting value is
//! ever ruled out, and the validator catches the others.

use super::{
    forms::{Array, Bound, Count, Forms, Number, Object, Text, Types},
    nodes::{ANY, Id, NEVER, Node, Nodes},
    regex::{Automaton, Regex},
};
use std::{
    collections::{BTreeSet, HashMap, HashSet},
    hash::Hash,
    rc::Rc,
    sync::Arc,
};

/// How many alternatives of one type may come of multiplying choices out.
pub const MAX_PRODUCT: usize = 64;
/// A longer `oneOf` is read as `anyOf`, since each branch has to exclude each other one.
const MAX_EXCLUSIVE: usize = 32;
pub const MAX_DEPTH: usize = 200;
/// For one question about a regular expression. A unit of work is about as slow as four of fuel.
const MAX_FUEL: u64 = 200_000;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Detail {
    /// Takes every array and object to be possible. It is enough to tell the branches of a tagged union
    /// apart, and never descends into a schema that refers to itself.
    Scalars,
    Full,
}

pub struct Expander {
    pub nodes: Nodes,
    pub strict: bool,
    work_left: usize,
    depth: usize,
    known: HashMap<(Id, Detail), Rc<Forms>>,
    automata: HashMap<Regex, Automaton>,
    has_match: HashMap<Regex, Option<bool>>,
}

impl Expander {
    pub fn new(nodes: Nodes, strict: bool, work: usize) -> Self {
        let (known, automata, has_match) = Default::default();
        Self { nodes, strict, work_left: work, depth: 0, known, automata, has_match }
    }

    /// Whether the work may still be done.
    pub fn spend(&mut self, work: usize) -> bool {
        self.work_left = self.work_left.saturating_sub(work);
        self.work_left > 0
    }

    /// From here on any value fits the node.
    pub fn relax(&mut self, id: Id) {
        self.known.extend([Detail::Scalars, Detail::Full].map(|detail| ((id, detail), Rc::new(unknown()))));
    }

    /// Whether a quick look shows that no value fits.
    pub fn is_impossible(&mut self, id: Id) -> bool {
        id == NEVER || self.expand(id, Detail::Scalars).is_empty()
    }

    /// Follows a chain of references, however long.
    pub fn resolved(&mut self, mut id: Id) -> Id {
        for _ in 0..self.nodes.definitions.len() {
            match *self.nodes.get(id) {
                Node::Reference(number) if self.spend(1) => id = self.nodes.definitions[number],
                _ => break,
            }
        }
        id
    }

    pub fn expand(&mut self, id: Id, detail: Detail) -> Rc<Forms> {
        if let Some(forms) = self.known.get(&(id, detail)) {
            return forms.clone();
        } else if id == NEVER {
            return Rc::default();
        } else if self.depth > MAX_DEPTH || !self.spend(1) {
            return Rc::new(unknown());
        }
        // This is what a node gets that refers to itself with no item or key in between.
        self.known.insert((id, detail), Rc::new(unknown()));
        self.depth += 1;
        let forms = self.expand_anew(id, detail);
        self.depth -= 1;
        self.known.insert((id, detail), forms.clone());
        forms
    }

    fn expand_anew(&mut self, id: Id, detail: Detail) -> Rc<Forms> {
        Rc::new(match &*self.nodes.get(id) {
            Node::Reference(_) => {
                let target = self.resolved(id);
                return self.expand(target, detail);
            }
            Node::Narrower(inner, ..) => return self.expand(*inner, detail),
            Node::All(parts) => {
                let mut each: Vec<_> = parts.iter().map(|&part| self.expand(part, detail)).collect();
                // What has no choices comes first, and then rules out most choices of the others.
                each.sort_by_key(|forms| (forms.objects.len(), forms.weight()));
                let (plain, choices): (Vec<_>, Vec<_>) = each.into_iter().partition(|forms| forms.is_plain());
                let plain = self.intersect_all(&plain);
                choices.iter().fold(plain, |all, forms| self.intersect(&all, forms))
            }
            Node::AnyOf(parts) => self.union(parts, detail),
            Node::OneOf(parts) => self.exactly_one(parts, detail),
            Node::Not(inner) => {
                let negation = self.negation(*inner);
                let mut forms = Forms::clone(&self.expand(negation, detail));
                self.spend(forms.weight());
                if detail == Detail::Full && !forms.objects.is_empty() {
                    forms.objects = vec![Object { excluded: vec![*inner], ..Object::default() }];
                }
                forms
            }
            Node::Types(types) => Forms::of_types(*types),
            Node::Number(number) => Forms { numbers: vec![number.clone()], ..Forms::any() },
            Node::Text(text) => Forms { strings: vec![text.clone()], ..Forms::any() },
            _ if detail == Detail::Scalars => Forms::any(),
            Node::Array(array) => Forms { arrays: vec![array.clone()], ..Forms::any() },
            Node::Object(object) => Forms { objects: vec![object.clone()], ..Forms::any() },
            Node::PropertyNames(names) => Forms { objects: vec![self.with_names(*names)], ..Forms::any() },
        })
    }

    fn with_names(&mut self, names: Id) -> Object {
        let forms = self.expand(names, Detail::Scalars);
        match &forms.strings[..] {
            [Text { words: Some(words), .. }] if self.spend(words.len()) => Object {
                properties: words.iter().map(|word| (word.clone(), ANY)).collect(),
                others: vec![(Regex::any(), NEVER)],
                ..Object::default()
            },
            strings if self.spend(forms.weight()) => {
                let others = vec![(Regex::or(strings.iter().map(Text::regex)).complement(), NEVER)];
                Object { others, ..Object::default() }
            }
            _ => Object::default(),
        }
    }

    fn union(&mut self, parts: &[Id], detail: Detail) -> Forms {
        let (mut all, mut words) = (Forms::default(), BTreeSet::new());
        for &part in parts {
            let forms = self.expand(part, detail);
            if !self.spend(forms.weight()) {
                return unknown();
            }
            all.constants = all.constants | forms.constants;
            all.numbers.extend(forms.numbers.iter().cloned());
            all.arrays.extend(forms.arrays.iter().cloned());
            all.objects.extend(forms.objects.iter().cloned());
            for text in &forms.strings {
                match &text.words {
                    Some(own) => words.extend(own.iter().cloned()),
                    None => all.strings.push(text.clone()),
                }
            }
        }
        all.strings.extend((!words.is_empty()).then(|| Text::of_words(words)));
        Forms {
            constants: all.constants,
            numbers: distinct(all.numbers),
            strings: distinct(all.strings),
            arrays: distinct(all.arrays),
            // An object that asks for nothing does not stand for the others: they may list keys to allow.
            objects: without_repeats(all.objects),
        }
    }

    fn exactly_one(&mut self, parts: &[Id], detail: Detail) -> Forms {
        if parts.len() > MAX_EXCLUSIVE || !self.spend(parts.len() * parts.len()) {
            return self.union(parts, detail);
        }
        let alone = |index: usize| {
            let others = parts.iter().enumerate().filter(|(other, _)| *other != index);
            let mut conditions: Vec<_> = others.map(|(_, &other)| self.nodes.not(other)).collect();
            conditions.push(parts[index]);
            self.nodes.all(conditions)
        };
        let branches: Vec<_> = (0..parts.len()).map(alone).collect();
        let forms = self.union(&branches, detail);
        // Tools often have `oneOf` where `anyOf` was meant.
        if forms.is_empty() && !self.strict { self.union(parts, detail) } else { forms }
    }

    /// The values that do not fit, with the negation moved one level inwards. Of objects it only says
    /// whether there can be any.
    fn negation(&mut self, id: Id) -> Id {
        let id = self.resolved(id);
        let (types, conditions): (_, Vec<_>) = match &*self.nodes.get(id) {
            Node::All(parts) => {
                let each = self.each_negated(parts);
                return self.nodes.any_of(each);
            }
            Node::AnyOf(parts) => {
                let each = self.each_negated(parts);
                return self.nodes.all(each);
            }
            Node::OneOf(parts) if parts.len() <= 8 => {
                let each = self.each_negated(parts);
                let mut choices = vec![self.nodes.all(each)];
                for (index, &first) in parts.iter().enumerate() {
                    choices.extend(parts[..index].iter().map(|&second| self.nodes.all([first, second])));
                }
                return self.nodes.any_of(choices);
            }
            Node::OneOf(_) | Node::Reference(_) => return ANY,
            Node::Not(inner) => return *inner,
            Node::Types(types) => return self.nodes.add(Node::Types(types.complement())),
            Node::Narrower(_, types, _) => return self.nodes.add(Node::Types(*types)),
            Node::Object(_) | Node::PropertyNames(_) => return self.nodes.add(Node::Types(Types::OBJECT)),
            Node::Number(number) => {
                (Types::NUMBER, numbers_outside(number).into_iter().map(Node::Number).collect())
            }
            Node::Text(text) if text.words.is_none() && text.patterns.is_empty() => {
                let lengths = text.length.complement();
                (
                    Types::STRING,
                    lengths.map(|length| Node::Text(Text { length, ..Text::default() })).collect(),
                )
            }
            Node::Text(text) => (Types::STRING, vec![Node::Text(Text::matching(text.regex().complement()))]),
            Node::Array(array) => {
                (Types::ARRAY, self.arrays_outside(array).into_iter().map(Node::Array).collect())
            }
        };
        let choices: Vec<_> =
            conditions.into_iter().map(|condition| self.nodes.typed(types, condition)).collect();
        self.nodes.any_of(choices)
    }

    fn each_negated(&mut self, parts: &[Id]) -> Vec<Id> {
        parts.iter().map(|&part| self.nodes.not(part)).collect()
    }

    fn arrays_outside(&mut self, array: &Array) -> Vec<Array> {
        let at_least = |min: usize| Count { min: min as u32, max: None };
        if array.prefix.len() > MAX_PRODUCT {
            return vec![Array::default()];
        }
        let mut outside: Vec<_> =
            array.length.complement().map(|length| Array { length, ..Array::default() }).collect();
        for (index, &item) in array.prefix.iter().enumerate() {
            let prefix = std::iter::repeat_n(ANY, index).chain([self.nodes.not(item)]).collect();
            outside.push(Array { prefix, length: at_least(index + 1), ..Array::default() });
        }
        if array.items != ANY {
            let contains = vec![(self.nodes.not(array.items), at_least(1))];
            outside.push(Array { contains, length: at_least(array.prefix.len() + 1), ..Array::default() });
        }
        for &(wanted, count) in &array.contains {
            outside.extend(count.complement().map(|count| match count.max {
                Some(0) => Array { items: self.nodes.not(wanted), ..Array::default() },
                _ => Array { contains: vec![(wanted, count)], ..Array::default() },
            }));
        }
        outside.extend(array.is_unique.then(|| Array { length: at_least(2), ..Array::default() }));
        outside
    }

    /// Half by half. One after the other, a long `allOf` would have its first keys copied once for each later part.
    fn intersect_all(&mut self, each: &[Rc<Forms>]) -> Forms {
        if each.len() <= 8 {
            return each.iter().fold(Forms::any(), |all, forms| self.intersect(&all, forms));
        }
        let (first, second) = each.split_at(each.len() / 2);
        let (first, second) = (self.intersect_all(first), self.intersect_all(second));
        self.intersect(&first, &second)
    }

    fn intersect(&mut self, a: &Forms, b: &Forms) -> Forms {
        if !self.spend(a.weight() + b.weight()) {
            return unknown();
        }
        let objects = self.product(&a.objects, &b.objects, Self::both_objects).unwrap_or_else(|| {
            // The part that is left out may list keys.
            let open = |object: &Object| Object { invited: vec![Regex::any()], ..object.clone() };
            a.objects.iter().map(open).collect()
        });
        let numbers = self.product(&a.numbers, &b.numbers, |_, a, b| a.and(b));
        Forms {
            constants: a.constants.and(b.constants),
            numbers: numbers.unwrap_or_else(|| a.numbers.clone()),
            strings: self
                .product(&a.strings, &b.strings, Self::both_texts)
                .unwrap_or_else(|| a.strings.clone()),
            arrays: self.product(&a.arrays, &b.arrays, Self::both_arrays).unwrap_or_else(|| a.arrays.clone()),
            objects,
        }
    }

    /// What each pair has in common, or `None` if that is too much.
    fn product<T: Clone + Eq + Hash>(
        &mut self,
        a: &[T],
        b: &[T],
        both: impl Fn(&mut Self, &T, &T) -> Option<T>,
    ) -> Option<Vec<T>> {
        let mut common = Vec::new();
        for (a_form, b_form) in a.iter().flat_map(|a_form| b.iter().map(move |b_form| (a_form, b_form))) {
            common.extend(both(self, a_form, b_form));
            if !self.spend(1) || common.len() > MAX_PRODUCT.max(a.len() + b.len()) {
                return None;
            }
        }
        Some(without_repeats(common))
    }

    fn both_texts(&mut self, a: &Text, b: &Text) -> Option<Text> {
        let (a, b) = if b.words.is_some() { (b, a) } else { (a, b) };
        let Some(words) = &a.words else {
            let patterns = without_repeats([&a.patterns[..], &b.patterns].concat());
            self.spend(patterns.iter().map(Regex::size).sum());
            return Some(Text { words: None, patterns, length: a.length.and(b.length)? });
        };
        if *b == Text::default() {
            return Some(a.clone());
        }
        self.spend(words.len());
        let mut fits = |word: &Arc<str>| {
            b.words.as_ref().is_none_or(|others| others.contains(word))
                && b.length.contains(word.chars().count())
                && b.patterns.iter().all(|pattern| self.matches(pattern, word) != Some(false))
        };
        let kept: Vec<_> = words.iter().filter(|word| fits(word)).cloned().collect();
        (!kept.is_empty()).then(|| Text::of_words(kept))
    }

    fn both_arrays(&mut self, a: &Array, b: &Array) -> Option<Array> {
        let places = a.prefix.len().max(b.prefix.len());
        self.spend(places + a.contains.len() + b.contains.len());
        Some(Array {
            length: a.length.and(b.length)?,
            prefix: (0..places).map(|index| self.nodes.all([a.item(index), b.item(index)])).collect(),
            items: self.nodes.all([a.items, b.items]),
            is_unique: a.is_unique || b.is_unique,
            contains: without_repeats([&a.contains[..], &b.contains].concat()),
        })
    }

    pub fn both_objects(&mut self, a: &Object, b: &Object) -> Option<Object> {
        let mut both =
            Object { size: a.size.and(b.size)?, required: &a.required | &b.required, ..Object::default() };
        self.spend(both.required.len());
        // The required keys come first, since one of them is what tells most branches apart.
        for key in &both.required {
            let value = self.value_in_both(a, b, key);
            if self.is_impossible(value) {
                return None;
            }
        }
        self.spend(a.weight() + b.weight());
        for key in a.properties.keys().chain(b.properties.keys()) {
            both.properties.insert(key.clone(), self.value_in_both(a, b, key));
        }
        both.others = without_repeats([&a.others[..], &b.others].concat());
        both.invited = without_repeats([&a.invited[..], &b.invited].concat());
        both.excluded = without_repeats([&a.excluded[..], &b.excluded].concat());
        both.listings = a.listings.saturating_add(b.listings);
        both.size.max.is_none_or(|max| both.required.len() <= max as usize).then_some(both)
    }

    fn value_in_both(&mut self, a: &Object, b: &Object, key: &str) -> Id {
        match [a, b].map(|object| self.value_of(object, key)) {
            [ANY, only] | [only, ANY] => only,
            both => self.nodes.all(both),
        }
    }

    /// What the object asks of this key's value.
    pub fn value_of(&mut self, object: &Object, key: &str) -> Id {
        if let Some(&value) = object.properties.get(key) {
            return value;
        } else if !self.spend(object.others.len()) {
            return ANY;
        }
        let matching = object.others.iter().filter(|(keys, _)| self.matches(keys, key) == Some(true));
        let values: Vec<_> = matching.map(|(_, value)| *value).collect();
        self.nodes.all(values)
    }

    /// `None` if it costs too much to find out.
    fn matches(&mut self, regex: &Regex, text: &str) -> Option<bool> {
        if regex.is_any() || regex.is_never() {
            return Some(regex.is_any());
        }
        self.ask(regex, |automaton| automaton.matches(text, MAX_FUEL))
    }

    /// `None` if it costs too much to find out.
    pub fn has_match(&mut self, regex: &Regex) -> Option<bool> {
        if !self.spend(regex.size()) {
            return None;
        } else if regex.plainly_has_match() {
            return Some(true);
        } else if let Some(&known) = self.has_match.get(regex) {
            return known;
        }
        let answer = self.ask(regex, |automaton| automaton.has_match(MAX_FUEL));
        self.automata.remove(regex);
        self.has_match.insert(regex.clone(), answer);
        answer
    }

    fn ask(&mut self, regex: &Regex, question: impl FnOnce(&mut Automaton) -> Option<bool>) -> Option<bool> {
        if !self.spend(1 + regex.size() / 16) {
            return None;
        }
        let fuel_before = self.automata.get(regex).map_or(0, Automaton::fuel_spent);
        let automaton = self.automata.entry(regex.clone()).or_insert_with(|| Automaton::new(regex));
        let answer = question(automaton);
        let fuel = automaton.fuel_spent() - fuel_before;
        self.spend(fuel as usize / 4);
        answer
    }
}

/// Any value, in place of a schema that may list any key.
fn unknown() -> Forms {
    Forms { objects: vec![Object { invited: vec![Regex::any()], ..Object::default() }], ..Forms::any() }
}

fn numbers_outside(number: &Number) -> Vec<Number> {
    let flipped = |bound: &Bound| Some(Bound { is_exclusive: !bound.is_exclusive, ..bound.clone() });
    let below = number.min.iter().map(|min| Number { max: flipped(min), ..Number::default() });
    let above = number.max.iter().map(|max| Number { min: flipped(max), ..Number::default() });
    below.chain(above).chain((!number.multiple_of.is_empty()).then(Number::default)).collect()
}

pub fn without_repeats<T: Eq + Hash>(items: Vec<T>) -> Vec<T> {
    if items.len() < 2 {
        return items;
    }
    let mut seen = HashSet::new();
    let are_new: Vec<_> = items.iter().map(|item| seen.insert(item)).collect();
    items.into_iter().zip(are_new).filter_map(|(item, is_new)| is_new.then_some(item)).collect()
}

/// A form that asks for nothing stands for all the others.
fn distinct<T: Default + Eq + Hash>(forms: Vec<T>) -> Vec<T> {
    if forms.contains(&T::default()) { vec![T::default()] } else { without_repeats(forms) }
}
