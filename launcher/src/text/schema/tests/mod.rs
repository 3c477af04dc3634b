//! The compiler's rules, tried through llguidance with a byte for each token.

mod json;
mod limits;
mod notations;
mod walks;

use super::*;
use crate::text::{
    Grammar, Guide, Vocabulary,
    grammar::tests::{follows, guide},
    tests::with_special,
};
use std::sync::{Arc, LazyLock};

static BYTES: LazyLock<Arc<Vocabulary>> = LazyLock::new(|| with_special(&[]));

fn guide_for(schema: &Schema, notation: &Notation, vocabulary: &Arc<Vocabulary>) -> Guide {
    let mut lark = Lark::new(vocabulary);
    let value = schema.rule(&mut lark, notation).unwrap();
    guide(vocabulary, lark.finish(&value))
}

#[track_caller]
fn check_guide(guide: &Guide, vocabulary: &Vocabulary, label: &Value, admitted: &[&str], refused: &[&str]) {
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
    let schema = Arc::new(Schema::new(&source, true).unwrap());
    check_guide(&guide(&BYTES, Grammar::Json(schema.clone())), &BYTES, &source, admitted, refused);
    for text in admitted {
        assert_eq!(schema.violation(text), None, "{source} with {text}");
    }
}
