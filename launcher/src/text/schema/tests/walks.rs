//! Random answers under the masks, and random schemas, with the validator as the judge.

use super::*;
use crate::text::grammar::allows;
use fastrand::Rng;
use std::{fs, path::Path};

/// Writes random tokens that the masks allow, and tends to close what it opens. `None` if it does not end.
pub fn walk(mut guide: Matcher, random: &mut Rng, max_tokens: usize, label: &str) -> Option<String> {
    static WEIGHTS: LazyLock<Vec<u32>> = LazyLock::new(|| {
        let weight = |id| match &BYTES.token_bytes(id)[..] {
            b"\"" | b"'" | b"," | b"</s>" => 600,
            b"}" | b"]" | b"@" | b";" => 300,
            [letter] if letter.is_ascii_graphic() && *letter != b'\\' => 20,
            _ => 1,
        };
        (0..=BYTES.special_id("</s>").unwrap()).map(weight).collect()
    });
    let (mut mask, mut ids) = (guide.mask(), Vec::new());
    while ids.len() < max_tokens {
        let allowed = || (0..).zip(WEIGHTS.iter()).filter(|(id, _)| allows(&mask, *id));
        let mut left = random.u32(..allowed().map(|(_, weight)| weight).sum::<u32>());
        let (id, _) =
            allowed().find(|(_, weight)| left.checked_sub(**weight).map(|rest| left = rest).is_none())?;
        if BYTES.is_special(id) {
            return Some(BYTES.decode(&ids));
        }
        ids.push(id);
        mask = guide
            .mask_after(id)
            .unwrap_or_else(|cause| panic!("{label}: {cause} after {}", BYTES.decode(&ids)));
    }
    None
}

fn random_value(random: &mut Rng, depth: u32) -> Value {
    let scalars = json!([null, true, 0, 1, 2, 6, -3, 1.5, "", "a", "b", "ab", "é/"]);
    match random.u32(..if depth == 0 { 1 } else { 4 }) {
        0 => scalars[random.usize(..13)].clone(),
        1 => (0..random.usize(..4)).map(|_| random_value(random, depth - 1)).collect(),
        _ => (0..random.usize(..4)).map(|_| (random_key(random), random_value(random, depth - 1))).collect(),
    }
}

fn random_key(random: &mut Rng) -> &'static str {
    random.choice(["a", "b", "ab", "é"]).unwrap()
}

/// Each object says which other keys it allows, so that the grammar closes none.
fn random_schema(random: &mut Rng, depth: u32) -> Value {
    let mut schema = json!({});
    for _ in 0..random.usize(1..4) {
        let mut inner = || random_schema(&mut random.fork(), depth.saturating_sub(1));
        let [first, second, third] = [(); 3].map(|()| if depth == 0 { json!(true) } else { inner() });
        let (key, count) = (random_key(random), random.u32(..3));
        let types = ["null", "boolean", "integer", "number", "string", "array", "object", "object"];
        let more = match random.u32(..if depth == 0 { 10 } else { 22 }) {
            0..=2 => json!({"type": random.choice(types)}),
            3 => json!({"enum": [random_value(random, 0), random_value(random, 0), random_value(random, 1)]}),
            4 => {
                let bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"];
                json!({random.choice(bounds).unwrap(): count})
            }
            5 | 6 => {
                let what = random.choice(["Length", "Items", "Properties"]).unwrap();
                json!({format!("{}{what}", random.choice(["min", "max"]).unwrap()): count})
            }
            7 => json!({"pattern": random.choice(["^a", "b$", "^(?!a)", "(.)\\1"])}),
            8 => json!({"required": [key]}),
            9 => random.choice([json!({"uniqueItems": true}), json!({"multipleOf": 2})]).unwrap(),
            10 | 11 => {
                json!({"properties": {key: first, "b": second}, "additionalProperties": random.bool()})
            }
            12 => json!({"patternProperties": {"^a": first}, "additionalProperties": second}),
            13 => json!({random.choice(["items", "contains", "propertyNames"]).unwrap(): first}),
            14 => json!({"prefixItems": [first], "items": second}),
            15 => json!({"not": first}),
            16 => json!({"if": first, "then": second, "else": third}),
            17 => json!({"dependentSchemas": {key: first}}),
            18 => json!({"items": {"$ref": "#"}}),
            _ => json!({random.choice(["allOf", "anyOf", "oneOf"]).unwrap(): [first, second]}),
        };
        schema.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    }
    schema
}

#[test]
fn no_fitting_value_is_ruled_out_and_no_answer_gets_stuck() {
    let (mut finished, mut valid) = (0, 0);
    for seed in 0..150 {
        let mut random = Rng::with_seed(seed);
        let source = random_schema(&mut random, 2);
        let judge = jsonschema::validator_for(&source).unwrap();
        let values = (0..60).map(|_| random_value(&mut random, 2)).filter(|value| judge.is_valid(value));
        let fitting: Vec<_> = values.take(8).map(|value| value.to_string()).collect();
        let Ok(schema) = Schema::new(&source, true) else {
            assert_eq!(fitting, [""; 0], "{source} is refused");
            continue;
        };
        let guide = guide_for(&schema, &Notation::Json, &BYTES);
        check_guide(&guide, &BYTES, &source, &Vec::from_iter(fitting.iter().map(String::as_str)), &[]);
        for answer in (0..4).filter_map(|_| walk(guide.clone(), &mut random, 60, &source.to_string())) {
            let fits = schema.violation(&answer).is_none();
            assert!(!fits || judge.is_valid(&answer.parse().unwrap()), "{source} with {answer}");
            finished += 1;
            valid += usize::from(fits);
        }
    }
    println!("{valid} of {finished} answers are valid");
    assert!(valid * 100 > finished * 90, "{valid} of {finished}");
}

/// Skipped unless a collection of published schemas lies beside the checkout.
#[test]
fn slow_published_schemas_are_accepted_and_their_answers_are_valid() {
    let collection = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/public/schemas");
    let Ok(folders) = fs::read_dir(collection) else { return };
    let mut files: Vec<_> = folders
        .flatten()
        .flat_map(|folder| fs::read_dir(folder.path()))
        .flatten()
        .flatten()
        .map(|file| file.path())
        .collect();
    files.retain(|file| file.extension().is_some_and(|extension| extension == "json"));
    files.sort();
    let (mut refused, mut finished, mut valid, mut random) = (Vec::new(), 0, 0, Rng::with_seed(4));
    for file in &files {
        let document: Value = fs::read_to_string(file).unwrap().parse().unwrap();
        let (source, label) = (document.get("inputSchema").unwrap_or(&document), file.display().to_string());
        let mut lark = Lark::new(&BYTES.special_ids);
        let arguments = notations::tagged_arguments(&Schema::of_arguments(source, false).unwrap(), &mut lark);
        walk(guide(&BYTES, lark.finish(&arguments)), &mut random, 30, &label);
        let Ok(schema) = Schema::new(source, true).map_err(|cause| refused.push(format!("{label}: {cause}")))
        else {
            continue;
        };
        let (guide, judge) =
            (guide_for(&schema, &Notation::Json, &BYTES), jsonschema::validator_for(source).ok());
        for answer in (0..2).filter_map(|_| walk(guide.clone(), &mut random, 300, &label)) {
            finished += 1;
            match schema.violation(&answer) {
                Some(violation) => println!("{label}: {violation}: {answer}"),
                None => {
                    valid += 1;
                    let value = answer.parse().unwrap();
                    let error = judge.as_ref().and_then(|judge| judge.validate(&value).err());
                    assert!(error.is_none(), "{label} with {answer}: {error:?}");
                }
            }
        }
    }
    println!(
        "{} of {} are refused, and {valid} of {finished} answers are valid: {refused:#?}",
        refused.len(),
        files.len()
    );
    assert!(refused.len() * 100 <= files.len() && valid * 100 >= finished * 95);
}
