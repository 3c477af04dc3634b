//! gpt-oss's format. An answer is messages: `<|start|>assistant<|channel|>final<|message|>text<|end|>`.

use super::Phase;

pub const START: &str = "<|start|>";
pub const CHANNEL: &str = "<|channel|>";
pub const CONSTRAIN: &str = "<|constrain|>";
pub const MESSAGE: &str = "<|message|>";
pub const END: &str = "<|end|>";
pub const MARKERS: [&str; 5] = [START, CHANNEL, CONSTRAIN, MESSAGE, END];
/// These end an answer, though not every checkpoint declares both.
pub const LAST_TOKENS: [&str; 2] = ["<|return|>", "<|call|>"];
pub const RECIPIENT: &str = "to=functions.";
/// A call's header has several forms. The reader passes each on as this, the name, and [`MESSAGE`].
pub const CALL: &str = "<|channel|>commentary to=functions.";
/// A header begins with one of these.
pub const HEADER_STARTS: [&str; 2] = ["<|", "to="];
/// What goes on for more bytes is no header, and must not be lost.
pub const LONGEST_HEADER: usize = 1024;

/// The function that a header calls.
pub fn called(header: &str) -> Option<&str> {
    let (_, name) = header.split_once(RECIPIENT)?;
    let name = name.split("<|").next()?.trim_end();
    Some(name.strip_suffix(" json").unwrap_or(name))
}

/// The phase of the text that follows a header.
pub(super) fn phase_under(header: &str) -> Phase {
    let is_analysis = header.split_once(CHANNEL).is_some_and(|(_, channel)| channel.starts_with("analysis"));
    if is_analysis && called(header).is_none() { Phase::Thinking } else { Phase::Answering }
}

pub(super) fn phase_after(prompt: &str) -> Phase {
    let last = prompt.rsplit_once(START).and_then(|(_, last)| last.split_once(MESSAGE));
    last.map_or(Phase::Undecided, |(header, _)| phase_under(header))
}
