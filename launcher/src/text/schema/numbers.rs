//! Terminals for the numbers within a range.

use super::{
    decimal::Decimal,
    forms::{Bound, Number},
};
use crate::text::lark::either;
use llguidance::{GrammarBuilder, JsonCompileOptions, api::ParserLimits};
use serde_json::{Value, json};

const INTEGER: &str = "/0|[1-9][0-9]*/";
const POSITIONAL: &str = r"/(0|[1-9][0-9]*)(\.[0-9]+)?/";
/// Up to 308, where doubles end.
const EXPONENT: &str = "/[eE][+-]?0?([0-9]{1,2}|[12][0-9]{2}|30[0-8])/";
const MANTISSA: &str = r"/[1-9](\.[0-9]+)?/";
const ZERO: &str = "/[0.]+([eE].*)?/";

/// A terminal's body for the number's range. It leaves `multipleOf` out.
pub fn range(number: &Number) -> String {
    if let Some(value) = number.single_value() {
        let sign = if value.is_negative { r#""-" "# } else { "" };
        return match value.is_integer() && value.point < 22 {
            true => format!(r#""{value}""#),
            false => format!("{sign}{}", equal_to(&value.magnitude())),
        };
    }
    let negated = |bound: &Option<Bound>| {
        bound.as_ref().map(|bound| Bound { value: bound.value.negated(), ..bound.clone() })
    };
    let positive = magnitudes(number, number.min.clone(), number.max.clone());
    let reaches_below_zero = number.min.as_ref().is_none_or(|min| min.value.is_negative);
    let negative =
        magnitudes(number, negated(&number.max), negated(&number.min)).filter(|_| reaches_below_zero);
    either(&Vec::from_iter(positive.into_iter().chain(negative.map(|digits| format!(r#""-" {digits}"#)))))
}

/// The unsigned numbers between the bounds, if there are any.
fn magnitudes(number: &Number, min: Option<Bound>, max: Option<Bound>) -> Option<String> {
    if max.as_ref().is_some_and(|max| max.value.is_negative || (max.value.is_zero() && max.is_exclusive)) {
        return None;
    }
    let min = min.filter(|min| !min.value.is_negative);
    // The largest double bounds nothing that the validator can read.
    let max = max.filter(|max| max.value.point <= 308);
    let is_unbounded = max.is_none() && min.as_ref().is_none_or(|min| min.value.is_zero());
    // An integer is written as one, since `1.0` and `1e3` reach most programs as floats.
    let mut conditions = vec![match number.fractions {
        false => INTEGER.into(),
        true if is_unbounded => format!("{POSITIONAL} {EXPONENT}?"),
        true => format!("({POSITIONAL} | {MANTISSA} {EXPONENT})"),
    }];
    if !number.integers {
        conditions.push(r"/.*\.0*[1-9][0-9]*|.*[eE]-.*/".into());
    }
    let at_least = if number.fractions { at_least } else { positional_at_least };
    let equal_to = if number.fractions { equal_to } else { |value: &Decimal| format!(r#""{value}""#) };
    if let Some(min) = min {
        conditions.extend((!min.value.is_zero()).then(|| at_least(&min.value)));
        conditions.extend(min.is_exclusive.then(|| format!("~{}", equal_to(&min.value))));
    }
    conditions.extend(max.map(|max| match max.is_exclusive {
        _ if max.value.is_zero() => ZERO.into(),
        true => format!("~{}", at_least(&max.value)),
        false => format!("(~{} | {})", at_least(&max.value), equal_to(&max.value)),
    }));
    Some(format!("({})", conditions.join(" & ")))
}

fn mantissa(value: &Decimal) -> Decimal {
    Decimal { point: 1, ..value.clone() }
}

fn exponent_equal_to(exponent: i32) -> String {
    let sign = if exponent == 0 {
        "[+-]?"
    } else if exponent > 0 {
        r"\+?"
    } else {
        "-"
    };
    format!("/[eE]{sign}0{{0,2}}{}/", exponent.abs())
}

fn equal_to(value: &Decimal) -> String {
    let positional = |value: &Decimal| match value.is_integer() {
        true => format!(r#""{value}" /(\.0+)?/"#),
        false => format!(r#""{value}" /0*/"#),
    };
    if value.is_zero() {
        return ZERO.into();
    }
    format!(
        "({} | {} {})",
        positional(value),
        positional(&mantissa(value)),
        exponent_equal_to(value.point - 1)
    )
}

/// Among well-formed numbers, those that reach this positive value. A mantissa must be from 1 to 10.
fn at_least(value: &Decimal) -> String {
    let exponent = value.point - 1;
    let from = |first: i32| positional_at_least(&Decimal::of_integer(first.into()));
    let larger = match exponent {
        0.. => format!(r"/[eE]\+?0*/ {}", from(exponent + 1)),
        _ => format!(r"(/[eE]\+?[0-9]+/ | /[eE]-/ (/[0-9]+/ & ~(/0*/ {})))", from(-exponent)),
    };
    let same = format!("{} {}", positional_at_least(&mantissa(value)), exponent_equal_to(exponent));
    format!("({} | {MANTISSA} {larger} | {same})", positional_at_least(value))
}

/// A larger number has more digits before its point, or a larger digit where the two first differ.
fn positional_at_least(value: &Decimal) -> String {
    let whole_digits = value.point.max(0) as usize;
    let mut choices = vec![format!("[1-9][0-9]{{{whole_digits}}}")];
    let mut common = String::new();
    if value.point < 0 {
        choices.push(format!(r"0\.0{{0,{}}}[1-9]", -value.point - 1));
    }
    if value.point <= 0 {
        common = format!(r"0\.0{{{}}}", -value.point);
    }
    for (index, digit) in value.digits.bytes().map(|digit| digit - b'0').enumerate() {
        if index > 0 && index == whole_digits {
            common.push_str(r"\.");
        }
        let smallest = if index + 1 == value.digits.len() { digit } else { digit + 1 };
        if smallest <= 9 {
            choices
                .push(format!("{common}[{smallest}-9][0-9]{{{}}}", whole_digits.saturating_sub(index + 1)));
        }
        common.push_str(&digit.to_string());
    }
    format!("/({})[0-9.]*/", choices.join("|"))
}

/// A rule's body for the number with its `multipleOf`, if llguidance can enforce that. Its terminals can test
/// for a remainder, but only its own JSON Schema compiler can ask them to.
pub fn multiples(number: &Number) -> Option<String> {
    let as_json = |value: &Decimal| value.to_string().parse::<Value>().ok();
    // The lexer has a state for each remainder.
    let divisors =
        number.multiple_of.iter().filter(|divisor| divisor.digits.len() <= 5 && divisor.point.abs() < 9);
    let divisors: Vec<_> = divisors.map(|divisor| json!({"multipleOf": as_json(divisor)})).collect();
    if divisors.is_empty() || number.single_value().is_some() {
        return None;
    }
    let mut schema = json!({"type": if number.fractions { "number" } else { "integer" }, "allOf": divisors});
    let bounds = [(&number.min, "minimum", "exclusiveMinimum"), (&number.max, "maximum", "exclusiveMaximum")];
    for (bound, inclusive, exclusive) in bounds {
        // It holds bounds as doubles.
        if let Some(bound) = bound.as_ref().filter(|bound| bound.value.point.abs() < 16) {
            schema[if bound.is_exclusive { exclusive } else { inclusive }] = as_json(&bound.value)?;
        }
    }
    schema["x-guidance"] = json!({"whitespace_flexible": false});
    let trial = GrammarBuilder::new(None, ParserLimits::default());
    JsonCompileOptions::default().json_to_llg_with_overrides(trial, schema.clone()).ok()?;
    Some(format!("%json {schema}"))
}
