//! Tokenizes a long text a few kilobytes at a time. The library takes hundreds of bytes of memory for each byte
//! that it is given, and cannot be stopped.
//!
//! Neighbouring windows overlap. They are joined only where both have the same tokens, over a stretch that lies well
//! inside both and that crosses several word boundaries. Otherwise the first window is doubled. The tokens are thus
//! those of the whole text.

use super::PlacedId;
use std::ops::Range;

pub const WINDOW_BYTES: usize = 4096;
/// The overlap is a margin, the stretch that is compared (two margins), and another margin.
const MARGIN_BYTES: usize = 128;
/// Within one run of letters, digits or spaces, a token can depend on where the run ends.
const MIN_BOUNDARIES: usize = 3;

/// `encode` tokenizes a part of the text alone, and gives spans within that part. `take` gets the text's tokens in
/// order, and the number of bytes that are done. Either can end the work with an error.
pub fn encode<E>(
    text: &str,
    mut encode: impl FnMut(Range<usize>) -> Result<Vec<PlacedId>, E>,
    mut take: impl FnMut(&[PlacedId], usize) -> Result<(), E>,
) -> Result<(), E> {
    let mut window = |start: usize, length: usize| {
        let span = text.floor_char_boundary(start)..text.floor_char_boundary(start + length);
        let place = |(id, own): PlacedId| (id, span.start + own.start..span.start + own.end);
        Ok(Window { tokens: encode(span.clone())?.into_iter().map(place).collect(), span })
    };
    let (mut current, mut done) = (window(0, WINDOW_BYTES)?, 0);
    while current.span.end < text.len() {
        let Range { start, end } = current.span;
        let stretch = end - 3 * MARGIN_BYTES..end - MARGIN_BYTES;
        let next = match boundaries(&text.as_bytes()[stretch.clone()]) {
            MIN_BOUNDARIES.. => Some(window(end - 4 * MARGIN_BYTES, WINDOW_BYTES)?),
            _ => None,
        };
        let compared = current.starting_in(stretch.clone());
        match next.filter(|next| !compared.is_empty() && next.starting_in(stretch.clone()) == compared) {
            Some(next) => {
                take(current.starting_in(done..stretch.start), stretch.start)?;
                (current, done) = (next, stretch.start);
            }
            None => current = window(start, 2 * (end - start))?,
        }
    }
    take(current.starting_in(done..usize::MAX), text.len())
}

struct Window {
    span: Range<usize>,
    tokens: Vec<PlacedId>,
}

impl Window {
    fn starting_in(&self, bytes: Range<usize>) -> &[PlacedId] {
        let first_from = |at: usize| self.tokens.iter().take_while(|(_, span)| span.start < at).count();
        &self.tokens[first_from(bytes.start)..first_from(bytes.end)]
    }
}

/// How often the text passes between letters, digits, white space and other characters.
fn boundaries(bytes: &[u8]) -> usize {
    let kind =
        |character: char| (character.is_alphabetic(), character.is_numeric(), character.is_whitespace());
    let kinds: Vec<_> = bytes.utf8_chunks().flat_map(|chunk| chunk.valid().chars()).map(kind).collect();
    kinds.windows(2).filter(|pair| pair[0] != pair[1]).count()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::{
        Vocabulary,
        tests::{build, byte_level, sentencepiece},
    };
    use serde_json::json;
    use std::sync::Arc;

    /// Its digits are grouped from the right, and its merges make a token depend on where its run began.
    fn with_long_reach() -> Arc<Vocabulary> {
        let pieces = ["?", "a", "b", "1", " ", "aa", "aaaa", "11", "111", "  "];
        let vocab: serde_json::Value = pieces.into_iter().zip(0..).collect();
        let pattern = json!({"Regex": r"\d{1,3}(?=(?:\d{3})*\b)|\s+(?!\S)| ?[ab]+"});
        build(json!({
            "pre_tokenizer": {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": false},
            "model": {"type": "BPE", "unk_token": "?", "vocab": vocab, "merges": [["a", "a"], ["aa", "aa"], ["1", "1"], ["11", "1"], [" ", " "]]},
        }))
    }

    /// The tokens, and the longest window.
    fn in_windows(vocabulary: &Vocabulary, text: &str) -> (Vec<PlacedId>, usize) {
        let (mut tokens, mut longest) = (Vec::new(), 0);
        let one = |span: Range<usize>| {
            longest = longest.max(span.len());
            vocabulary.encode_with_offsets(&text[span])
        };
        let take = |more: &[PlacedId], _| {
            tokens.extend_from_slice(more);
            Ok(())
        };
        encode(text, one, take).unwrap();
        (tokens, longest)
    }

    #[test]
    fn the_windows_give_the_tokens_of_the_whole_text() {
        let mut random = fastrand::Rng::with_seed(1);
        for vocabulary in [sentencepiece(), byte_level(), with_long_reach()] {
            for longest_run in [3, 40, 400, 3000] {
                let mut text = String::new();
                while text.len() < 5 * WINDOW_BYTES {
                    let piece =
                        random.choice(["a", "b", "1", " ", " ", "\n", "é", "日", "🙂", "<s>", ","]).unwrap();
                    text += &piece.repeat(random.usize(1..=longest_run));
                }
                assert_eq!(in_windows(&vocabulary, &text).0, vocabulary.encode_with_offsets(&text).unwrap());
            }
        }
    }

    #[test]
    fn no_window_grows_in_ordinary_text() {
        for sentence in ["a bab, 11 é\n", "日本語の文章です。"] {
            assert!(in_windows(&sentencepiece(), &sentence.repeat(2000)).1 <= WINDOW_BYTES + 4);
        }
    }
}
