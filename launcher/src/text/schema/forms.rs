//! The forms that a value may take: for each JSON type, a list of alternatives with plain limits.

use super::{
    decimal::Decimal,
    nodes::{ANY, Id},
    regex::Regex,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::{
    collections::{BTreeMap, BTreeSet},
    ops::BitOr,
    sync::Arc,
};

/// A set of JSON types.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Debug, Serialize, Deserialize)]
pub struct Types(u8);

impl Types {
    pub(super) const NULL: Self = Self(1);
    pub(super) const TRUE: Self = Self(2);
    pub(super) const FALSE: Self = Self(4);
    pub(super) const INTEGER: Self = Self(8);
    /// Numbers that are not integers.
    pub(super) const FRACTION: Self = Self(16);
    pub(super) const NUMBER: Self = Self(8 | 16);
    pub(super) const STRING: Self = Self(32);
    pub(super) const ARRAY: Self = Self(64);
    pub(super) const OBJECT: Self = Self(128);
    pub const ALL: Self = Self(u8::MAX);

    pub(super) fn named(name: &str) -> Self {
        match name {
            "null" => Self::NULL,
            "boolean" => Self::TRUE | Self::FALSE,
            "integer" => Self::INTEGER,
            "number" => Self::NUMBER,
            "string" => Self::STRING,
            "array" => Self::ARRAY,
            _ => Self::OBJECT,
        }
    }

    pub(super) fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::NULL,
            Value::Bool(true) => Self::TRUE,
            Value::Bool(false) => Self::FALSE,
            Value::Number(number) if Decimal::new(number).is_integer() => Self::INTEGER,
            Value::Number(_) => Self::FRACTION,
            Value::String(_) => Self::STRING,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    pub fn allows(self, value: &Value) -> bool {
        self.has(Self::of(value))
    }

    pub fn allows_string(self) -> bool {
        self.has(Self::STRING)
    }

    pub fn only_string(self) -> bool {
        self == Self::STRING
    }

    /// Whether it has any of these.
    pub(super) fn has(self, types: Self) -> bool {
        self.0 & types.0 != 0
    }

    pub(super) fn and(self, types: Self) -> Self {
        Self(self.0 & types.0)
    }

    pub(super) fn complement(self) -> Self {
        Self(!self.0)
    }
}

impl BitOr for Types {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// How many characters, items or keys there may be.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Count {
    pub min: u32,
    pub max: Option<u32>,
}

impl Count {
    pub fn and(self, other: Self) -> Option<Self> {
        let both = Self { min: self.min.max(other.min), max: self.max.into_iter().chain(other.max).min() };
        both.contains(both.min as usize).then_some(both)
    }

    pub fn contains(self, count: usize) -> bool {
        self.min as usize <= count && self.max.is_none_or(|max| count <= max as usize)
    }

    /// The counts below it and those above it.
    pub fn complement(self) -> impl Iterator<Item = Self> {
        let below = self.min.checked_sub(1).map(|max| Self { min: 0, max: Some(max) });
        below.into_iter().chain(self.max.map(|max| Self { min: max.saturating_add(1), max: None }))
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Bound {
    pub value: Decimal,
    pub is_exclusive: bool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Number {
    pub integers: bool,
    pub fractions: bool,
    pub min: Option<Bound>,
    pub max: Option<Bound>,
    pub multiple_of: BTreeSet<Decimal>,
}

impl Default for Number {
    fn default() -> Self {
        Self { integers: true, fractions: true, min: None, max: None, multiple_of: BTreeSet::new() }
    }
}

impl Number {
    pub fn exactly(value: Decimal) -> Self {
        let (integers, bound) = (value.is_integer(), Some(Bound { value, is_exclusive: false }));
        Self { integers, fractions: !integers, min: bound.clone(), max: bound, ..Self::default() }
    }

    pub fn single_value(&self) -> Option<&Decimal> {
        self.min.as_ref().filter(|_| self.min == self.max).map(|bound| &bound.value)
    }

    pub fn and(&self, other: &Self) -> Option<Self> {
        let mins = self.min.iter().chain(&other.min);
        let maxes = self.max.iter().chain(&other.max);
        let both = Self {
            integers: self.integers && other.integers,
            fractions: self.fractions && other.fractions,
            min: mins.max_by_key(|bound| (&bound.value, bound.is_exclusive)).cloned(),
            max: maxes.min_by_key(|bound| (&bound.value, !bound.is_exclusive)).cloned(),
            multiple_of: &self.multiple_of | &other.multiple_of,
        };
        both.is_possible().then_some(both)
    }

    /// The first and the last integer in the range, unless it is too wide.
    pub fn integer_range(&self) -> Option<(i128, i128)> {
        let (min, max) = (self.min.as_ref()?, self.max.as_ref()?);
        let first = min.value.floor()? + i128::from(min.is_exclusive || !min.value.is_integer());
        Some((first, max.value.floor()? - i128::from(max.is_exclusive && max.value.is_integer())))
    }

    fn is_possible(&self) -> bool {
        let (Some(min), Some(max)) = (&self.min, &self.max) else { return self.integers || self.fractions };
        if min.value >= max.value {
            let value = &min.value;
            let has_type = if value.is_integer() { self.integers } else { self.fractions };
            let divides = self.multiple_of.iter().all(|divisor| value.is_multiple_of(divisor) != Some(false));
            return min == max && !min.is_exclusive && has_type && divides;
        }
        let has_multiple = |(first, last): (i128, i128)| {
            let divisors =
                self.multiple_of.iter().filter(|divisor| divisor.is_integer()).filter_map(Decimal::floor);
            divisors.chain([1]).all(|divisor| last - last.rem_euclid(divisor) >= first)
        };
        self.fractions || (self.integers && self.integer_range().is_none_or(has_multiple))
    }
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Text {
    /// If given, the string is one of these, and the other fields ask for nothing.
    pub words: Option<Arc<BTreeSet<Arc<str>>>>,
    pub patterns: Vec<Regex>,
    pub length: Count,
}

impl Text {
    pub fn of_words(words: impl IntoIterator<Item = Arc<str>>) -> Self {
        Self { words: Some(Arc::new(words.into_iter().collect())), ..Self::default() }
    }

    pub fn matching(regex: Regex) -> Self {
        Self { patterns: Vec::from_iter(Some(regex).filter(|regex| !regex.is_any())), ..Self::default() }
    }

    pub fn regex(&self) -> Regex {
        if let Some(words) = &self.words {
            return Regex::words(words.iter());
        }
        let patterns = Regex::and(self.patterns.iter().cloned());
        let (shortest, longest) = patterns.lengths();
        // An intersection makes masks slower, so a limit that the patterns keep anyway is left out.
        let min = if self.length.min > shortest { self.length.min.min(1 << 30) } else { 0 };
        let max = self.length.max.filter(|&max| max < longest && max < 1 << 30);
        Regex::and([patterns, Regex::character().repeat(min, max)])
    }
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Array {
    pub prefix: Vec<Id>,
    /// For the items after the prefix.
    pub items: Id,
    pub length: Count,
    pub is_unique: bool,
    /// How many items fit each of these.
    pub contains: Vec<(Id, Count)>,
}

impl Array {
    pub fn item(&self, index: usize) -> Id {
        self.prefix.get(index).copied().unwrap_or(self.items)
    }
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Object {
    pub properties: BTreeMap<Arc<str>, Id>,
    pub required: BTreeSet<Arc<str>>,
    /// A key that `properties` lacks must have a value that fits each entry whose expression it matches.
    pub others: Vec<(Regex, Id)>,
    pub size: Count,
    /// How many of the schemas that went into it list `properties`.
    pub listings: u32,
    /// The unlisted keys that a schema asks for. Where there is a listing, no others are allowed.
    pub invited: Vec<Regex>,
    /// Schemas that the object must not fit. These wait until its keys are known.
    pub excluded: Vec<Id>,
    /// Once the object is settled, these replace `others`: unlisted keys in disjoint sets, with their values.
    pub unlisted: Vec<(Regex, Id)>,
}

#[derive(Clone, Default)]
pub struct Forms {
    /// Which of null, true and false are allowed.
    pub constants: Types,
    pub numbers: Vec<Number>,
    pub strings: Vec<Text>,
    pub arrays: Vec<Array>,
    pub objects: Vec<Object>,
}

impl Forms {
    pub fn of_types(types: Types) -> Self {
        fn any<T: Default>(is_allowed: bool) -> Vec<T> {
            Vec::from_iter(is_allowed.then(T::default))
        }
        let (integers, fractions) = (types.has(Types::INTEGER), types.has(Types::FRACTION));
        Self {
            constants: types.and(Types::NULL | Types::TRUE | Types::FALSE),
            numbers: Vec::from_iter((integers || fractions).then(|| Number {
                integers,
                fractions,
                ..Number::default()
            })),
            strings: any(types.has(Types::STRING)),
            arrays: any(types.has(Types::ARRAY)),
            objects: any(types.has(Types::OBJECT)),
        }
    }

    pub fn any() -> Self {
        Self::of_types(Types::ALL)
    }

    /// Like [`Self::any`], with its object settled.
    pub fn any_settled() -> Self {
        Self {
            objects: vec![Object { unlisted: vec![(Regex::any(), ANY)], ..Object::default() }],
            ..Self::any()
        }
    }

    pub fn types(&self) -> Types {
        let present = [
            (Types::INTEGER, self.numbers.iter().any(|number| number.integers)),
            (Types::FRACTION, self.numbers.iter().any(|number| number.fractions)),
            (Types::STRING, !self.strings.is_empty()),
            (Types::ARRAY, !self.arrays.is_empty()),
            (Types::OBJECT, !self.objects.is_empty()),
        ];
        present
            .into_iter()
            .filter(|(_, is_present)| *is_present)
            .fold(self.constants, |all, (own, _)| all | own)
    }

    pub fn is_empty(&self) -> bool {
        self.types() == Types::default()
    }

    /// Whether it has no choice between forms of one type.
    pub fn is_plain(&self) -> bool {
        [self.numbers.len(), self.strings.len(), self.arrays.len(), self.objects.len()]
            .iter()
            .all(|&count| count <= 1)
    }

    /// Roughly the work of copying it.
    pub fn weight(&self) -> usize {
        let words = |text: &Text| 1 + text.words.as_ref().map_or(text.patterns.len(), |words| words.len());
        1 + self.numbers.len()
            + self.strings.iter().map(words).sum::<usize>()
            + self.arrays.iter().map(|array| 1 + array.prefix.len()).sum::<usize>()
            + self.objects.iter().map(Object::weight).sum::<usize>()
    }

    /// The size of the words and keys that its rules spell out.
    pub fn text_bytes(&self) -> usize {
        let words = self.strings.iter().flat_map(|text| text.words.as_deref()).flatten();
        let keys = self.objects.iter().flat_map(|object| object.properties.keys());
        words.chain(keys).map(|text| text.len()).sum()
    }

    /// The values of its items and keys.
    pub fn children(&self) -> impl Iterator<Item = Id> {
        let items = self.arrays.iter().flat_map(|array| {
            array.prefix.iter().copied().chain([array.items]).chain(array.contains.iter().map(|(id, _)| *id))
        });
        let values = self.objects.iter().flat_map(|object| {
            object.properties.values().copied().chain(object.unlisted.iter().map(|(_, id)| *id))
        });
        items.chain(values)
    }
}

impl Object {
    pub fn weight(&self) -> usize {
        1 + self.properties.len()
            + self.required.len()
            + self.others.len()
            + self.invited.len()
            + self.excluded.len()
    }
}
