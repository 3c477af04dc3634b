//! Settles the forms of a whole value and of all its parts, so that rules can be written from them: decides
//! which keys each object may have, and removes every choice that could not be completed.

use super::{
    expand::{Detail, Expander, MAX_DEPTH, MAX_PRODUCT, without_repeats},
    forms::{Array, Count, Forms, Object, Text, Types},
    nodes::{ANY, Id, NEVER, Node},
    regex::Regex,
};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque, hash_map::Entry},
    sync::Arc,
};

/// How many sets of unlisted keys may have values of their own.
const MAX_KEY_SETS: usize = 32;
/// The parser follows all forms of an object at once, with an item for each key that may come next.
const MAX_KEYS_IN_UNION: usize = 4096;
/// Each of a tuple's items is one more level of rules.
const MAX_PREFIX: usize = 256;
/// In one choice of numbers. Each takes up to a kilobyte of rules.
const MAX_RANGES: usize = 256;

/// The forms of each value that can be reached from the root. A value that nothing fits is left out.
pub type Settled = HashMap<Id, Forms>;

impl Expander {
    pub fn settle(&mut self, root: Id) -> Settled {
        if !self.strict {
            for id in self.nodes.subschemas.clone() {
                if id != NEVER && self.is_unsatisfiable(id) {
                    self.relax(id);
                }
            }
        }
        let mut all = Settled::from([(ANY, Forms::any_settled())]);
        let mut order = vec![ANY];
        // Outer values come first, so that only inner ones are relaxed if the work runs out.
        let mut pending = VecDeque::from([root]);
        while let Some(id) = pending.pop_front() {
            if let Entry::Vacant(entry) = all.entry(id) {
                pending.extend(entry.insert(self.settle_forms(id)).children());
                order.push(id);
            }
        }
        let mut possible = self.possible(&mut all, &order);
        if !self.strict {
            // What is left are mostly values that must hold themselves without end, by a reference. Those
            // are relaxed first, to spare the schemas around them.
            let references = all.keys().filter(|&&id| matches!(*self.nodes.get(id), Node::Reference(_)));
            let recursive = references.chain(&self.nodes.definitions).copied().collect();
            for suspects in [recursive, self.nodes.subschemas.clone()] {
                for id in suspects.into_iter().filter(|id| *id != NEVER && !possible.contains(id)) {
                    all.entry(id).and_modify(|forms| *forms = Forms::any_settled());
                }
                possible = self.possible(&mut all, &order);
            }
        }
        all.retain(|id, _| possible.contains(id));
        all.values_mut().for_each(|forms| prune(forms, &possible));
        all
    }

    /// As far as that shows without settling its parts.
    fn is_unsatisfiable(&mut self, id: Id) -> bool {
        let forms = self.expand(id, Detail::Full);
        let only_strings = forms.types() == Types::STRING;
        forms.is_empty()
            || (only_strings && forms.strings.iter().all(|text| self.settle_text(text).is_none()))
    }

    /// The values that have a finite instance. `order` has most values before their parts.
    fn possible(&mut self, all: &mut Settled, order: &[Id]) -> HashSet<Id> {
        let mut possible = HashSet::from([ANY]);
        let mut open: Vec<_> = order.iter().rev().copied().collect();
        for pass in 0.. {
            let before = open.len();
            open.retain(|&id| {
                let forms = &all[&id];
                let is_possible = forms.types().has((Types::ARRAY | Types::OBJECT).complement())
                    || forms.arrays.iter().any(|array| completed_array(array, &possible).is_some())
                    || forms.objects.iter().any(|object| can_complete(object, &possible));
                possible.extend(is_possible.then_some(id));
                !is_possible
            });
            if open.len() == before {
                break;
            } else if pass > 2 && !self.spend(open.iter().map(|id| all[id].weight()).sum()) {
                for id in open.drain(..).filter(|&id| id != NEVER) {
                    all.insert(id, Forms::any_settled());
                    possible.insert(id);
                }
            }
        }
        possible
    }

    fn settle_forms(&mut self, id: Id) -> Forms {
        let forms = self.expand(id, Detail::Full);
        if id != NEVER && !self.spend(forms.weight() + forms.text_bytes() / 8) {
            return Forms::any_settled();
        }
        let mut objects = self.settle_objects(&forms.objects);
        if objects.len() > 1
            && objects.iter().map(|object| object.weight().min(64)).sum::<usize>() > MAX_KEYS_IN_UNION
        {
            objects = Forms::any_settled().objects;
        }
        Forms {
            constants: forms.constants,
            numbers: match forms.numbers.iter().filter(|number| number.single_value().is_none()).count() {
                ..=MAX_RANGES => forms.numbers.clone(),
                _ => Forms::of_types(forms.types()).numbers,
            },
            strings: forms.strings.iter().filter_map(|text| self.settle_text(text)).collect(),
            arrays: match forms.arrays.len() {
                ..=MAX_KEYS_IN_UNION => forms.arrays.iter().map(|array| self.settle_array(array)).collect(),
                _ => vec![Array::default()],
            },
            objects,
        }
    }

    /// Drops patterns until the lexer can tell in time whether a string can be completed.
    fn settle_text(&mut self, text: &Text) -> Option<Text> {
        let mut text = text.clone();
        text.length.and(Count::default())?;
        while !text.patterns.is_empty() {
            match self.has_match(&text.regex()) {
                Some(has_match) => return has_match.then_some(text),
                None => text.patterns.truncate(text.patterns.len() / 2),
            }
        }
        Some(text)
    }

    /// Keeps one `contains` where the rules can count its matches, and makes it a condition on an item.
    fn settle_array(&mut self, array: &Array) -> Array {
        let wanted =
            array.contains.iter().find(|(_, count)| count.min > 0).filter(|_| array.prefix.is_empty());
        let contains = wanted.map(|&(wanted, count)| (self.nodes.all([wanted, array.items]), count));
        let mut settled = Array { contains: Vec::from_iter(contains), ..array.clone() };
        if settled.prefix.len() > MAX_PREFIX {
            settled.prefix.truncate(MAX_PREFIX);
            settled.items = ANY;
        }
        settled
    }

    fn settle_objects(&mut self, objects: &[Object]) -> Vec<Object> {
        let listed_anywhere = self.listed_in_any(objects);
        let closed: Vec<_> = objects.iter().map(|object| self.close(object, &listed_anywhere)).collect();
        let mut kept: Vec<_> =
            closed.iter().flat_map(|object| self.apply_exclusions(object.clone(), 0)).collect();
        if kept.is_empty() && self.strict {
            // Only an unlisted key can keep such an object from fitting what it must not fit.
            kept = objects.iter().flat_map(|object| self.apply_exclusions(object.clone(), 0)).collect();
        } else if kept.is_empty() {
            kept = closed;
        }
        without_repeats(kept).into_iter().map(|object| self.with_unlisted_keys(object)).collect()
    }

    /// The keys that any of a few alternatives list, each with the values that it has in them.
    fn listed_in_any(&mut self, objects: &[Object]) -> BTreeMap<Arc<str>, Id> {
        let mut values = BTreeMap::<_, Vec<_>>::new();
        if (2..=MAX_PRODUCT).contains(&objects.len()) && objects.iter().any(may_borrow_keys) {
            for (key, &value) in objects.iter().flat_map(|object| &object.properties) {
                values.entry(key.clone()).or_default().push(value);
            }
        }
        values.into_iter().map(|(key, values)| (key, self.nodes.any_of(values))).collect()
    }

    /// JSON Schema allows keys that it does not list, and a model would make some up. As in TGI, it may not.
    fn close(&mut self, object: &Object, listed_anywhere: &BTreeMap<Arc<str>, Id>) -> Object {
        let mut closed = self.with_required_listed(object.clone());
        if object.listings == 0 || object.invited.iter().any(Regex::is_any) {
            return closed;
        }
        if may_borrow_keys(object) && self.spend(listed_anywhere.len()) {
            for (key, &value) in
                listed_anywhere.iter().filter(|(key, _)| !object.properties.contains_key(*key))
            {
                let own = self.value_of(object, key);
                closed.properties.entry(key.clone()).or_insert_with(|| self.nodes.all([own, value]));
            }
        }
        let listed = closed.properties.values().filter(|&&value| value != NEVER).count();
        if listed >= object.size.min as usize || !object.invited.is_empty() {
            closed.others.push((Regex::or(object.invited.iter().cloned()).complement(), NEVER));
        }
        closed
    }

    fn with_required_listed(&mut self, mut object: Object) -> Object {
        for key in object.required.clone() {
            let value = self.value_of(&object, &key);
            object.properties.insert(key, value);
        }
        object
    }

    /// The forms of the object that fit none of its excluded schemas.
    fn apply_exclusions(&mut self, mut object: Object, depth: usize) -> Vec<Object> {
        let excluded = std::mem::take(&mut object.excluded);
        self.subtract_each(object, &excluded, depth)
    }

    fn subtract_each(&mut self, object: Object, excluded: &[Id], depth: usize) -> Vec<Object> {
        excluded.iter().fold(vec![object], |objects, &id| {
            let rest: Vec<_> =
                objects.iter().flat_map(|object| self.subtract(object, id, depth + 1)).collect();
            let rest = without_repeats(rest);
            if rest.len() > MAX_PRODUCT / 4 { objects } else { rest }
        })
    }

    /// The forms of the object that do not fit the node.
    fn subtract(&mut self, object: &Object, id: Id, depth: usize) -> Vec<Object> {
        let whole = || vec![object.clone()];
        if depth > MAX_DEPTH / 4 || !self.spend(object.weight()) {
            return whole();
        }
        let id = self.resolved(id);
        match &*self.nodes.get(id) {
            Node::All(parts) => {
                let mut rest = Vec::new();
                for &part in parts {
                    rest.extend(self.subtract(object, part, depth + 1));
                    if rest.contains(object) {
                        return whole();
                    }
                }
                rest
            }
            Node::AnyOf(parts) => self.subtract_each(object.clone(), parts, depth),
            Node::Not(inner) => {
                let forms = self.expand(*inner, Detail::Full);
                let common: Vec<_> =
                    forms.objects.iter().filter_map(|other| self.both_objects(object, other)).collect();
                common.into_iter().flat_map(|common| self.apply_exclusions(common, depth + 1)).collect()
            }
            Node::Object(other) => self.breaking(object, other),
            Node::Types(types) if !types.has(Types::OBJECT) => whole(),
            Node::Narrower(_, types, _) if types.has(Types::OBJECT) => whole(),
            Node::OneOf(_) | Node::PropertyNames(_) | Node::Reference(_) => whole(),
            Node::Types(_) | Node::Narrower(..) | Node::Number(_) | Node::Text(_) | Node::Array(_) => {
                Vec::new()
            }
        }
    }

    /// The forms of the object that break one of the other's conditions.
    fn breaking(&mut self, object: &Object, other: &Object) -> Vec<Object> {
        let is_closed = object.others.iter().any(|(keys, value)| keys.is_any() && *value == NEVER);
        let limits_unlisted = other.others.iter().any(|(_, value)| *value != ANY);
        let lacks_key = other.required.iter().any(|key| self.value_of(object, key) == NEVER);
        if lacks_key || (limits_unlisted && !is_closed) || self.both_objects(object, other).is_none() {
            return vec![object.clone()];
        }
        let with = |key: &Arc<str>, value, is_required: bool| Object {
            properties: [(key.clone(), value)].into(),
            required: BTreeSet::from_iter(is_required.then(|| key.clone())),
            ..Object::default()
        };
        let mut breaches: Vec<_> =
            other.size.complement().map(|size| Object { size, ..Object::default() }).collect();
        breaches.extend(other.required.difference(&object.required).map(|key| with(key, NEVER, false)));
        for key in BTreeSet::from_iter(object.properties.keys().chain(other.properties.keys())) {
            let (own, allowed) = (self.value_of(object, key), self.value_of(other, key));
            let forbidden = self.nodes.not(allowed);
            let breach = self.nodes.all([own, forbidden]);
            breaches.extend((!self.is_impossible(breach)).then(|| with(key, forbidden, true)));
        }
        if breaches.len() > MAX_PRODUCT {
            return vec![object.clone()];
        }
        breaches.iter().filter_map(|breach| self.both_objects(object, breach)).collect()
    }

    /// Splits the keys that the object does not list into sets that have one schema for their values.
    fn with_unlisted_keys(&mut self, object: Object) -> Object {
        let mut object = self.with_required_listed(object);
        let mut conditions = std::mem::take(&mut object.others);
        conditions.sort_by_key(|(keys, value)| (*value != NEVER, !keys.is_any()));
        let mut sets = vec![(Regex::any(), ANY)];
        for (keys, value) in conditions.into_iter().filter(|(_, value)| *value != ANY) {
            let mut split = Vec::new();
            for (set, own) in &sets {
                let inside = (Regex::and([set.clone(), keys.clone()]), self.nodes.all([*own, value]));
                let outside = (Regex::and([set.clone(), keys.complement()]), *own);
                split.extend(
                    [inside, outside].into_iter().filter(|(keys, value)| *value != NEVER && !keys.is_never()),
                );
            }
            let verdicts: Option<Vec<_>> = split.iter().map(|(keys, _)| self.has_match(keys)).collect();
            if let Some(verdicts) = verdicts.filter(|verdicts| verdicts.len() <= 2 * MAX_KEY_SETS) {
                let split: Vec<_> =
                    split.into_iter().zip(verdicts).filter_map(|(set, kept)| kept.then_some(set)).collect();
                if split.len() <= MAX_KEY_SETS {
                    sets = split;
                }
            }
        }
        let unlisted = Regex::words(object.properties.keys()).complement();
        for (keys, value) in sets {
            let only_unlisted = Regex::and([keys.clone(), unlisted.clone()]);
            if keys.is_any() || self.has_match(&only_unlisted) == Some(true) {
                object.unlisted.push((only_unlisted, value));
            }
        }
        object
    }
}

/// Where `properties` stand beside an `anyOf`, one value may have the keys of several branches.
fn may_borrow_keys(object: &Object) -> bool {
    object.listings > 1 && object.excluded.is_empty()
}

/// The array, ending before the first item that nothing fits.
fn completed_array(array: &Array, possible: &HashSet<Id>) -> Option<Array> {
    let first_impossible =
        array.prefix.iter().chain([&array.items]).position(|item| !possible.contains(item));
    let length = array.length.and(Count { min: 0, max: first_impossible.map(|index| index as u32) })?;
    let has_matches = |(wanted, count): &(Id, Count)| {
        possible.contains(wanted) && length.max.is_none_or(|max| count.min <= max)
    };
    array.contains.iter().all(has_matches).then(|| Array { length, ..array.clone() })
}

fn can_complete(object: &Object, possible: &HashSet<Id>) -> bool {
    let listed = object.properties.values().filter(|value| possible.contains(value)).count();
    let has_unlisted = object.unlisted.iter().any(|(_, value)| possible.contains(value));
    let available =
        Count { min: object.required.len() as u32, max: (!has_unlisted).then_some(listed as u32) };
    object.required.iter().all(|key| possible.contains(&object.properties[key]))
        && object.size.and(available).is_some()
}

fn prune(forms: &mut Forms, possible: &HashSet<Id>) {
    forms.arrays = forms.arrays.iter().filter_map(|array| completed_array(array, possible)).collect();
    forms.objects.retain(|object| can_complete(object, possible));
    for object in &mut forms.objects {
        object.properties.retain(|_, value| possible.contains(value));
        object.unlisted.retain(|(_, value)| possible.contains(value));
    }
}
