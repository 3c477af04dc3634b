//! Learns what stands around a model's calls, from a reply of two calls with one argument each.

use super::{Markers, Samples, arguments, one_string, sample_call, without_empty_thinking};
use crate::text::{
    conversation::{Call, Part},
    format::{
        Arguments, CallFormat, CallShape, ReplyFormat,
        pattern::{Atom, Pattern},
        units::{self, Unit, marks},
    },
};
use serde_json::json;
use tracing::warn;

pub fn learn(samples: &Samples, thinking: Option<&Markers>, header: &[Unit]) -> Option<CallFormat> {
    let render = |calls: &[Call]| {
        let reply = samples.reply(calls.iter().cloned().map(Part::Call).collect(), None)?;
        let shown = reply.iter().filter(|unit| unit.is(marks::VALUE)).count();
        (shown >= calls.len())
            .then(|| without_ending(samples, without_empty_thinking(&reply, thinking, header)).to_vec())
    };
    let two_calls = [sample_call(0, one_string()), sample_call(1, one_string())];
    let (calls, reply) =
        [&two_calls[..], &two_calls[..1]].into_iter().find_map(|calls| Some((calls, render(calls)?)))?;
    let Some(mut format) =
        take_apart(samples, &reply, calls.len()).filter(|format| reads(samples, format, &reply, calls))
    else {
        warn!("The chat template writes calls in a form that could not be learnt");
        return None;
    };
    format.open_after_text = open_after_text(samples, &format, &reply);

    let nested = [sample_call(0, json!({marks::KEY: [{"inner": marks::VALUE}], marks::SECOND_KEY: true}))];
    if render(&nested).is_some_and(|reply| !reads(samples, &format, &reply, &nested)) {
        warn!(
            "The chat template's way of writing nested arguments could not be learnt: the model is held to JSON for those"
        );
    }
    Some(peel_wrapping_tags(format))
}

/// Drops the end of the turn, which an answer without calls has too.
fn without_ending<'u>(samples: &Samples, reply: &'u [Unit]) -> &'u [Unit] {
    let (before, after) = samples.around_answer();
    // Where answers are wrapped, the model writes the ending itself, up to its end token.
    let is_wrapped = before.len() > 1 && samples.until_end_token(&after).len() < after.len();
    let shared = if is_wrapped { 0 } else { units::common_suffix(reply, &after) };
    let last_value = reply.iter().rposition(|unit| unit.is(marks::VALUE)).unwrap_or(0);
    let ending = &reply[last_value..(reply.len() - shared).max(last_value)];
    &reply[..last_value + samples.until_end_token(ending).len()]
}

fn take_apart(samples: &Samples, reply: &[Unit], count: usize) -> Option<CallFormat> {
    let (arguments, spans) = arguments::learn(samples, reply)?;
    let (first, last) = (spans.first()?, spans.last().filter(|_| spans.len() == count)?);
    let (before, after) = (&reply[..first.start], &reply[last.end..]);
    let (head_length, tail_length, separator) = if count == 1 {
        (before.len(), after.len(), None)
    } else {
        let between = reply.get(first.end..last.start)?;
        let head = arguments::without_leading_closers(
            &before[before.len() - units::common_suffix(before, between)..],
        );
        let (between, second_head) = between.split_at(between.len() - head.len());
        let tail_length = units::common_prefix(between, after);
        let mut separator = units::pattern(&between[tail_length..]);
        let more_space = head
            .first()
            .zip(second_head.first())
            .and_then(|(first, second)| second.space.strip_suffix(&first.space));
        separator
            .0
            .extend(more_space.filter(|space| !space.is_empty()).map(|space| Atom::Space(space.into())));
        (head.len(), tail_length, Some(separator))
    };
    let (open, head) = before.split_at(before.len() - head_length);
    let (tail, close) = after.split_at(tail_length);
    let mut shape = CallShape { head: units::pattern(head), tail: units::pattern(tail) };
    if matches!(arguments, Arguments::Object(_)) {
        shape.head.0.push(Atom::Space(reply[first.start].space.clone()));
    }
    let (open, close) = (units::pattern(open), units::pattern(close));
    let is_named = shape.head.has(&Atom::Name) || shape.tail.has(&Atom::Name);
    is_named.then(|| CallFormat {
        open,
        open_after_text: None,
        shapes: vec![shape],
        separator,
        close,
        arguments,
    })
}

/// Whether the parser of this format gives back the calls that the template wrote.
fn reads(samples: &Samples, format: &CallFormat, reply: &[Unit], calls: &[Call]) -> bool {
    let text: String = reply.iter().flat_map(|unit| [unit.space.as_str(), &unit.text]).collect();
    ReplyFormat::of_calls(samples.evidence.vocabulary, format).reads_back(&text, calls)
}

/// What the template writes between an answer's text and the head of a call that follows it.
fn open_after_text(samples: &Samples, format: &CallFormat, calls_alone: &[Unit]) -> Option<Pattern> {
    let call = Part::Call(sample_call(0, one_string()));
    let reply = samples.reply(vec![Part::Text(marks::ANSWER.into()), call], None)?;
    let before_value =
        reply.get(units::position(&reply, marks::ANSWER)? + 1..units::position(&reply, marks::VALUE)?)?;
    let open_length = format.open.0.iter().filter(|atom| !atom.is_space()).count();
    let call_length = units::position(calls_alone, marks::VALUE)? - open_length;
    Some(units::pattern(&before_value[..before_value.len().checked_sub(call_length)?]))
}

/// Moves a tag that wraps each call, such as Qwen's `<tool_call>` around `<function=...>`, out of the call
/// itself. Models are known to leave it out.
fn peel_wrapping_tags(mut format: CallFormat) -> CallFormat {
    let CallShape { head, tail } = &mut format.shapes[0];
    let solid =
        |pattern: &Pattern| Vec::from_iter((0..pattern.0.len()).filter(|&at| !pattern.0[at].is_space()));
    let ([first, second, ..], [.., last]) = (&solid(head)[..], &solid(tail)[..]) else { return format };
    let (first, last) = (*first, *last);
    let ends_itself = matches!(format.arguments, Arguments::Object(_)) || solid(tail).len() > 1;
    if format.open.is_blank()
        && units::is_pair(&head.0[first], &tail.0[last])
        && ends_itself
        && head.0[*second] != Atom::Name
    {
        let opener = Pattern(head.0.drain(..=first).collect());
        let closer = Pattern(tail.0.split_off(solid(tail).iter().rev().nth(1).map_or(0, |at| at + 1)));
        format.wrap_each_call(&opener, &closer);
    }
    format
}
