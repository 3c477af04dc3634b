//! Learns how a model writes a call's arguments: as an object, as Python's keywords, or between tags.

use super::{Samples, sample_call};
use crate::text::{
    conversation::Part,
    format::{
        Arguments, CDATA, Pair, Pairs, Strings,
        pattern::{Atom, Pattern},
        presets,
        units::{self, Unit, marks},
    },
    schema::Notation,
};
use serde_json::{Value, json};
use std::ops::Range;

/// `reply` holds calls with one string each. Also gives the units that each call's arguments take.
pub fn learn(samples: &Samples, reply: &[Unit]) -> Option<(Arguments, Vec<Range<usize>>)> {
    let (key, value) = (units::position(reply, marks::KEY)?, units::position(reply, marks::VALUE)?);
    let (before, between, after) = (&reply[..key], reply.get(key + 1..value)?, &reply[value + 1..]);
    let spell = |units: &[Unit]| units.iter().map(|unit| unit.atom.spelling()).collect::<String>();
    let is_quote = |unit: &Unit| unit.is("\"") || unit.is("'");
    let numbers = two_arguments(samples, json!(marks::NUMBER.parse::<u32>().ok()?))?;
    let number_prefix =
        numbers.get(units::position(&numbers, marks::KEY)? + 1..units::position(&numbers, marks::NUMBER)?)?;

    // Each kind says how many units its arguments take before the key and after the value.
    let (arguments, leading, trailing) = match (before, between) {
        ([.., brace, quote], [_, colon, _]) if brace.is("{") && is_quote(quote) && colon.is(":") => {
            (Arguments::Object(if quote.is("'") { Notation::Python } else { Notation::Json }), 2, 2)
        }
        ([.., brace], [colon, fence]) if brace.is("{") && colon.is(":") && spell(number_prefix) == ":" => {
            let notation = Notation::Fenced(fence.atom.spelling().into());
            (Arguments::Object(notation), 1, 2)
        }
        ([.., parenthesis], [equals, quote @ ..])
            if parenthesis.is("(") && equals.is("=") && quote.len() < 2 =>
        {
            (keywords(samples, &numbers, !quote.is_empty())?, 0, quote.len())
        }
        _ => {
            let strings = two_arguments(samples, json!(marks::VALUE))?;
            let (mut string, separator, leading, trailing) = tags(&strings, marks::VALUE, before, after)?;
            let awkward = two_arguments(samples, json!("<&\n")).unwrap_or_default();
            string.has_cdata = spell(&awkward).contains(CDATA.0);
            let are_quoted =
                between.split_last().is_some_and(|(last, rest)| is_quote(last) && rest == number_prefix);
            let number = units::position(&numbers, marks::NUMBER)
                .zip(numbers.iter().rposition(|unit| unit.is(marks::NUMBER)))?;
            let (mut literal, ..) = tags(
                &numbers,
                marks::NUMBER,
                &numbers[..number.0 - number_prefix.len() - 1],
                &numbers[number.1 + 1..],
            )?;
            literal.before = with_other_types(samples, &literal.before, leading, number_prefix.len());
            let strings = if are_quoted { Strings::Literal } else { Strings::Tagged(string) };
            (Arguments::Pairs(Box::new(Pairs { literal, strings, separator })), leading, trailing)
        }
    };
    let values = (0..reply.len()).filter(|&at| reply[at].is(marks::VALUE));
    let span = |at: usize| {
        Some(at.checked_sub(value - key + leading)?..at + 1 + trailing).filter(|span| span.end <= reply.len())
    };
    Some((arguments, values.map(span).collect::<Option<_>>()?))
}

/// A call whose two arguments have this value.
fn two_arguments(samples: &Samples, value: Value) -> Option<Vec<Unit>> {
    let call = sample_call(0, json!({marks::KEY: value, marks::SECOND_KEY: value}));
    samples.reply(vec![Part::Call(call)], None)
}

/// Templates write Python's calls carelessly, and their models may have learnt that.
fn keywords(samples: &Samples, numbers: &[Unit], are_quoted: bool) -> Option<Arguments> {
    let with_quotes = two_arguments(samples, json!(format!("{}\"'", marks::VALUE)))?;
    let is_escaped = with_quotes.iter().any(|unit| unit.is("\\"));
    let mut arguments = presets::keywords(match (are_quoted, is_escaped) {
        (true, true) => Strings::Literal,
        (true, false) => Strings::LooselyQuoted,
        (false, _) => Strings::Unquoted,
    });
    let after_first = &numbers[units::position(numbers, marks::NUMBER)?..];
    let has_comma = after_first[..units::position(after_first, marks::KEY)?].iter().any(|unit| unit.is(","));
    if let Arguments::Pairs(pairs) = &mut arguments
        && !has_comma
    {
        pairs.separator = pairs.separator.or_nothing();
    }
    Some(arguments)
}

/// Takes apart a call of two arguments with the value `mark`. `before` precedes a call's first key, and `after`
/// follows its last value. Gives an argument, the separator, and the units before the key and after the value.
fn tags(call: &[Unit], mark: &str, before: &[Unit], after: &[Unit]) -> Option<(Pair, Pattern, usize, usize)> {
    let (key, value) = (units::position(call, marks::KEY)?, units::position(call, mark)?);
    let second_value = call.iter().rposition(|unit| unit.is(mark))?;
    let between = call.get(value + 1..second_value.checked_sub(value - key)?)?;
    let opener = without_leading_closers(&between[between.len() - units::common_suffix(between, before)..]);
    let between = &between[..between.len() - opener.len()];
    let (closer, separator) = between.split_at(units::common_prefix(between, after));
    let mut after = units::pattern(closer);
    // The white space in front of the closer is the value's padding.
    *after.0.first_mut()? = Atom::space();
    let pair = Pair {
        before: units::pattern(&[opener, &call[key..value]].concat()),
        padding: (call[value].space.clone(), closer.first()?.space.clone()),
        after,
        has_cdata: false,
    };
    Some((pair, units::pattern(separator), opener.len(), closer.len()))
}

/// Some formats name the value's type in its opening tag.
fn with_other_types(samples: &Samples, of_number: &Pattern, before_key: usize, after_key: usize) -> Pattern {
    let others =
        [json!(0.5), json!(true), json!(null), json!([1]), json!({"a": 1})].into_iter().filter_map(|value| {
            let call = two_arguments(samples, value)?;
            let key = units::position(&call, marks::KEY)?;
            Some(call.get(key.checked_sub(before_key)?..=key + after_key)?.to_vec())
        });
    let spell = |pattern: &Pattern| pattern.written().split_whitespace().collect::<String>();
    let differing =
        others.map(|units| units::pattern(&units)).filter(|other| spell(other) != spell(of_number));
    Pattern::either([of_number.clone()].into_iter().chain(differing))
}

/// What two stretches of text end with in common may begin with the end of an earlier tag.
pub fn without_leading_closers(units: &[Unit]) -> &[Unit] {
    let closers =
        units.windows(2).take_while(|pair| pair[0].is(">") || (pair[0].is("\"") && pair[1].is(">")));
    &units[closers.count()..]
}
