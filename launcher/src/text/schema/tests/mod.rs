//! The compiler's rules, tried through llguidance with a byte for each token.

mod growth;
mod json;
mod limits;
mod notations;
mod walks;

use super::*;
use crate::text::{
    Vocabulary,
    grammar::{
        Matcher,
        tests::{follows, guide},
    },
    tests::with_special,
};
use std::{
    ops::Deref,
    sync::{Arc, LazyLock},
};

static BYTES: LazyLock<Arc<Vocabulary>> = LazyLock::new(|| with_special(&[]));

/// A compiled schema, with its validator.
struct Schema(super::Schema, Validator);

impl Schema {
    fn new(schema: &Value, strict: bool) -> Result<Self, String> {
        Self::of(Source::of_value(schema, strict))
    }

    fn of_arguments(parameters: &Value, strict: bool) -> Result<Self, String> {
        Self::of(Source::of_arguments(parameters, strict))
    }

    fn of(source: Source) -> Result<Self, String> {
        Ok(Self(source.compile()?, source.validator()))
    }

    fn violation(&self, json: &str) -> Option<String> {
        self.1.violation(json)
    }
}

impl Deref for Schema {
    type Target = super::Schema;

    fn deref(&self) -> &super::Schema {
        &self.0
    }
}

fn guide_for(schema: &Schema, notation: &Notation, vocabulary: &Arc<Vocabulary>) -> Matcher {
    let mut lark = Lark::new(&vocabulary.special_ids);
    let value = schema.rule(&mut lark, notation);
    guide(vocabulary, lark.finish(&value))
}

#[track_caller]
fn check_guide(guide: &Matcher, vocabulary: &Vocabulary, label: &Value, admitted: &[&str], refused: &[&str]) {
    for text in admitted {
        assert!(follows(vocabulary, guide.clone(), text), "{label} should admit {text}");
    }
    for text in refused {
        assert!(!follows(vocabulary, guide.clone(), text), "{label} should refuse {text}");
    }
}

/// The validator must agree with what the grammar admits.
#[track_caller]
fn check(source: Value, admitted: &[&str], refused: &[&str]) {
    let schema = Schema::new(&source, true).unwrap();
    check_guide(&guide_for(&schema, &Notation::Json, &BYTES), &BYTES, &source, admitted, refused);
    for text in admitted {
        assert_eq!(schema.violation(text), None, "{source} with {text}");
    }
}
