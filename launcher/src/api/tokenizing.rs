//! Tokenizes a client's text within the request's memory, and stops as soon as it is clearly too long.

use super::{
    error::{ApiError, Result},
    validate,
    workers::Job,
};
use crate::text::{PlacedId, windows};
use axum::http::StatusCode;
use std::ops::Range;

/// The library's memory for a text in which every byte is a word and a token of its own.
const TOKENIZER_BYTES_PER_BYTE: usize = 750;
/// The library's strings for each token that it decodes.
const DECODER_TOKEN_BYTES: usize = 160;
/// A token and its span in a list that grows by doubling, and its id in the prompt.
const TOKEN_BYTES: usize = 56;
/// A text that is too long by fewer tokens than this is refused with its exact count.
const COUNTED_EXCESS: usize = 16_384;
/// A cut may make this many tokens of one.
const TOKENS_PER_CUT: usize = 8;

/// Which of a text's tokens are wanted.
#[derive(Clone, Copy)]
pub enum Wanted {
    /// All of them, which must fit the context length.
    Prompt,
    /// At least so many of the first.
    First(usize),
    /// At least so many of the last.
    Last(usize),
    All,
}

impl Job {
    /// The ids of a prompt. With `add_special` it gets the start token, unless it begins with that already.
    pub fn encode(&self, field: &str, text: &str, add_special: bool, wanted: Wanted) -> Result<Vec<u32>> {
        if text.is_empty() {
            return Err(ApiError::invalid(field, "must not be empty"));
        }
        Ok(self.place(field, text, add_special, wanted)?.into_iter().map(|(id, _)| id).collect())
    }

    /// Like [`Self::encode`], with the bytes of the text that each token stands for.
    pub fn place(&self, field: &str, text: &str, add_special: bool, wanted: Wanted) -> Result<Vec<PlacedId>> {
        let vocabulary = &self.text.vocabulary;
        let tokens =
            self.tokenize(field, text, wanted, |span| vocabulary.encode_with_offsets(&text[span]))?;
        Ok(if add_special { vocabulary.with_special_tokens(tokens) } else { tokens })
    }

    /// `encode` tokenizes a part of the text. The ids stay in the request's memory.
    pub fn tokenize(
        &self,
        field: &str,
        text: &str,
        wanted: Wanted,
        encode: impl Fn(Range<usize>) -> Result<Vec<PlacedId>, String>,
    ) -> Result<Vec<PlacedId>> {
        let (mut tokens, mut held) = (Vec::new(), Vec::new());
        // The text is tokenized in windows, each with the tokenizer's scratch memory reserved while it runs.
        let one_window = |span: Range<usize>| {
            let _scratch = self.reserve(span.len() * TOKENIZER_BYTES_PER_BYTE)?;
            encode(span).map_err(|cause| ApiError::invalid(field, format!("cannot be tokenized: {cause}")))
        };
        let (mut count, mut reserved, mut has_enough) = (0, 0, false);
        // This gets each window's new tokens, and the bytes done so far. It stops a text that is far too long.
        let take = |more: &[PlacedId], done: usize| {
            count += more.len();
            match wanted {
                Wanted::Prompt if count > self.max_input_tokens + COUNTED_EXCESS && done < text.len() => {
                    return Err(validate::too_long(self, field, "about ", count * text.len() / done));
                }
                Wanted::First(kept) if tokens.len() > kept => {
                    has_enough = true;
                    return Err(ApiError::invalid(field, "is not read any further"));
                }
                Wanted::Last(kept) if tokens.len() > 2 * kept => _ = tokens.drain(..tokens.len() - kept),
                _ => {}
            }
            if let Some(lacking) = (tokens.len() + more.len()).checked_sub(reserved) {
                held.push(self.reserve(lacking * TOKEN_BYTES)?);
                reserved += lacking;
            }
            tokens.extend_from_slice(more);
            Ok(())
        };
        let outcome = windows::encode(text, one_window, take);
        drop(held);
        match (if has_enough { Ok(()) } else { outcome }, wanted) {
            (Err(error), Wanted::Prompt) => Err(self.overflow_or(error, field, [text].into_iter())),
            (Err(error), _) => Err(error),
            (Ok(()), _) => self.keep(tokens.len() * size_of::<u32>()).map(|()| tokens),
        }
    }

    /// The text of a prompt that came as ids.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        let vocabulary = &self.text.vocabulary;
        let _scratch =
            self.reserve(ids.iter().map(|&id| DECODER_TOKEN_BYTES + 4 * vocabulary.token_length(id)).sum())?;
        Ok(vocabulary.decode(ids))
    }

    /// A client shortens its prompt if it is told of the context length, but not if it is told of memory. So where texts
    /// are refused for their size, this looks whether they are too long anyway.
    pub fn overflow_or<'a>(
        &self,
        error: ApiError,
        field: &str,
        texts: impl Iterator<Item = &'a str> + Clone,
    ) -> ApiError {
        if error.status != StatusCode::PAYLOAD_TOO_LARGE {
            return error;
        }
        self.refuse_if_too_long(field, texts).err().filter(|own| own.overflow.is_some()).unwrap_or(error)
    }

    /// Counts roughly, and never too many. The texts must all be part of one prompt.
    fn refuse_if_too_long<'a>(
        &self,
        field: &str,
        texts: impl Iterator<Item = &'a str> + Clone,
    ) -> Result<()> {
        let total: usize = texts.clone().map(str::len).sum();
        let (mut tokens, mut done) = (0, 0);
        for mut rest in texts {
            while !rest.is_empty() {
                let (piece, after) = rest.split_at(rest.floor_char_boundary(windows::WINDOW_BYTES));
                let _scratch = self.reserve(piece.len() * TOKENIZER_BYTES_PER_BYTE)?;
                let count = self.text.vocabulary.encode_with_offsets(piece).unwrap_or_default().len();
                // Around a whole text, the template's own tokens make up for any that are counted too many.
                tokens += count.saturating_sub(if after.is_empty() { 0 } else { TOKENS_PER_CUT });
                (done, rest) = (done + piece.len(), after);
                if tokens > self.max_input_tokens {
                    return Err(validate::too_long(self, field, "about ", tokens * total / done));
                }
            }
        }
        Ok(())
    }
}
