//! Learns what stands around a model's thinking.

use super::{Markers, Samples, one_string, sample_call};
use crate::text::{
    conversation::Part,
    format::units::{self, Unit, marks},
};

/// Markers for a template that names them without ever writing a thought: it only opens the thinking, or cuts
/// it out of earlier answers. Any other pair of tags with one of [`THINKING_WORDS`] counts too.
const KNOWN_MARKERS: [(&str, &str); 3] =
    [("<|channel>thought", "<channel|>"), ("<|inner_prefix|>", "<|inner_suffix|>"), ("<think>", "</think>")];
const THINKING_WORDS: [&str; 3] = ["think", "thought", "reasoning"];

pub fn shown(plain: &Samples, with_tools: &Samples) -> Option<Markers> {
    // Gemma 4's template writes a thought only in front of a call.
    let call = Part::Call(sample_call(0, one_string()));
    written_before(plain, Part::Text(marks::ANSWER.into()), marks::ANSWER)
        .or_else(|| written_before(with_tools, call, marks::NAME))
}

/// Compares a reply of a thought and `part`, which holds `mark`, with a reply of that part alone.
fn written_before(samples: &Samples, part: Part, mark: &str) -> Option<Markers> {
    let both = samples.reply(vec![Part::Thinking(marks::THOUGHT.into()), part.clone()], Some(true))?;
    let thought = units::position(&both, marks::THOUGHT)?;
    let between = both.get(thought + 1..units::position(&both, mark)?)?;
    let alone = samples.reply(vec![part], Some(false))?;
    let alone = &alone[..units::position(&alone, mark)?];

    let mut open = both[..thought].to_vec();
    if open.is_empty() {
        // The opener is in the generation prompt only, or else in every rendering and so in the header.
        open = samples.prompt(Some(true)).unwrap_or_default();
        open.extend(samples.header.last().filter(|_| open.is_empty()).cloned());
    }
    let is_closer = |unit: &Unit| open.first().is_some_and(|opener| units::is_pair(&opener.atom, &unit.atom));
    let length = match between.iter().position(is_closer) {
        Some(closer) => closer + 1,
        None if between.len() > alone.len() && between.ends_with(alone) => between.len() - alone.len(),
        None => between.len(),
    };
    (length > 0 && !open.is_empty()).then(|| Markers { open, close: between[..length].to_vec() })
}

pub fn named(samples: &Samples, source: &str) -> Option<Markers> {
    let vocabulary = samples.evidence.vocabulary;
    let split = |text: &str| units::split(vocabulary, text);
    let markers_of = |&(open, close): &(&str, &str)| Markers { open: split(open), close: split(close) };
    let is_named = |(open, close): &&(&str, &str)| source.contains(open) || source.contains(close);
    let own_pair = || {
        let is_about_thinking = |unit: &Unit| {
            unit.atom.is_marker()
                && THINKING_WORDS.iter().any(|word| unit.atom.spelling().to_lowercase().contains(word))
        };
        let tags: Vec<_> = split(source).into_iter().filter(is_about_thinking).collect();
        let is_closing =
            |tag: &&Unit| ["/", "end"].iter().any(|sign| tag.atom.spelling().to_lowercase().contains(sign));
        tags.iter().filter(is_closing).find_map(|closer| {
            let opener = tags.iter().find(|opener| units::is_pair(&opener.atom, &closer.atom));
            let open = opener
                .map_or_else(|| split(&closer.atom.spelling().replacen('/', "", 1)), |own| vec![own.clone()]);
            (open.first() != Some(closer)).then(|| Markers { open, close: vec![closer.clone()] })
        })
    };
    let has_tokens = |(open, close): &&(&str, &str)| vocabulary.is_added(open) && vocabulary.is_added(close);
    (KNOWN_MARKERS.iter().find(is_named).map(markers_of))
        .or_else(own_pair)
        .or_else(|| KNOWN_MARKERS.iter().find(has_tokens).map(markers_of))
}
