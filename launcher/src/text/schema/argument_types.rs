//! The types of a function's arguments. They are all that the launcher knows of its schema, and tell the reader
//! whether `1` between two tags is a number or a string.

use super::{
    ROOT,
    forms::{Object, Types},
    regex::{Automaton, Regex},
    settle::Settled,
};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The launcher matches keys on its event loop, so these bound the expressions that it gets for one function.
const MAX_SIZE: usize = 2048;
const MAX_DEPTH: usize = 24;
const MAX_FUEL: u64 = 10_000;

/// It has an entry for each form that the arguments may take.
#[derive(Default, Serialize, Deserialize)]
pub struct ArgumentTypes(Vec<KeyTypes>);

#[derive(Serialize, Deserialize)]
struct KeyTypes {
    listed: BTreeMap<String, Types>,
    /// The first expression that matches an unlisted key decides. `None` matches any.
    unlisted: Vec<(Option<Regex>, Types)>,
}

impl ArgumentTypes {
    pub(super) fn new(settled: &Settled) -> Self {
        let mut size = 0;
        let of_object = |object: &Object| {
            let types = |value| settled[value].types();
            let sets = &object.unlisted;
            let all = sets.iter().map(|(_, value)| types(value)).reduce(|all, own| all | own);
            let is_small = |keys: &Regex| {
                size = keys.size().saturating_add(size);
                size <= MAX_SIZE && keys.depth() <= MAX_DEPTH
            };
            let differ = sets.iter().any(|(_, value)| Some(types(value)) != all);
            let unlisted = match differ && sets.iter().map(|(keys, _)| keys).all(is_small) {
                true => sets.iter().map(|(keys, value)| (Some(keys.clone()), types(value))).collect(),
                false => Vec::from_iter(all.map(|all| (None, all))),
            };
            let listed =
                object.properties.iter().map(|(key, value)| (key.to_string(), types(value))).collect();
            KeyTypes { listed, unlisted }
        };
        Self(settled[&ROOT].objects.iter().map(of_object).collect())
    }

    /// The types that this argument may have, or all of them if the schema allows no such key.
    pub fn of(&self, key: &str) -> Types {
        let matches = |keys: &Regex| Automaton::new(keys).matches(key, MAX_FUEL) != Some(false);
        let each = self.0.iter().filter_map(|object| {
            let unlisted = || object.unlisted.iter().find(|(keys, _)| keys.as_ref().is_none_or(matches));
            object.listed.get(key).or_else(|| Some(&unlisted()?.1)).copied()
        });
        each.reduce(|all, own| all | own).unwrap_or(Types::ALL)
    }
}
