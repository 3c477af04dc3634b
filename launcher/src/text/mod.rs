//! Between text and token ids: the tokenizer, chat templates, streamed decoding and stop strings.

pub mod chat;
pub mod cl100k;
mod control;
pub mod conversation;
mod decoder;
pub mod format;
mod gbnf;
pub mod grammar;
mod lark;
pub mod pair;
pub mod schema;
pub mod specification;
mod stop;
pub mod windows;

use crate::proto::control::{Findings, Images, Pooling, Problem, TextFiles};
use chat::{Chat, ChatError};
pub use control::PlacedId;
use control::Spellings;
pub use decoder::Decoder;
use format::{Evidence, FormatFlags};
use grammar::Grammar;
use pair::{Frame, PairForm, PairTemplate};
use std::{
    collections::{HashMap, HashSet},
    path::Path,
    sync::Arc,
};
pub use stop::StopStrings;
use tokenizers::Tokenizer;
use tracing::warn;

/// No model has so many tokens.
const MAX_IDS: u32 = 1 << 24;

pub struct Text {
    pub vocabulary: Arc<Vocabulary>,
    pub chat: Option<Chat>,
    /// Present for a reranker.
    pub pair_form: Option<PairForm>,
    pub end_ids: Vec<u32>,
    /// From `generation_config.json`, by the names of the request's fields.
    pub sampling_defaults: HashMap<String, f64>,
    /// Of the tokenizer and the templates, whatever files they came from.
    pub checksum: u32,
}

/// What the probe has found out about the model that reads the text.
#[derive(Clone)]
pub struct TextModel {
    /// The number of ids that it has, or 0 if that is unknown.
    pub vocabulary: u32,
    images: Option<Images>,
    pooling: Option<Pooling>,
}

impl From<&Findings> for TextModel {
    fn from(findings: &Findings) -> Self {
        let images = findings.deployment.as_ref().and_then(|deployment| deployment.images.clone());
        Self { vocabulary: findings.vocabulary, images, pooling: findings.pooling.clone() }
    }
}

impl Text {
    pub fn load(files: &TextFiles, model: &TextModel, flags: &FormatFlags) -> Result<Self, Vec<Problem>> {
        let model_vocabulary = model.vocabulary;
        // Some files make the library panic rather than fail.
        let parsed = std::panic::catch_unwind(|| Vocabulary::parse(&files.tokenizer_json));
        let vocabulary =
            parsed.unwrap_or_else(|_| Err("its parts contradict each other".into())).map_err(|cause| {
                let hint = "Download it again, or point `--tokenizer` at the base model";
                problem("tokenizer", &files.tokenizer_path, format!("is not a tokenizer: {cause}"), hint)
            });
        let vocabulary = Arc::new(match vocabulary {
            Ok(vocabulary) => vocabulary,
            Err(unparsed) => {
                // A tokenizer that could not even be read has been reported by the probe.
                let unparsed = Some(unparsed).filter(|_| !files.tokenizer_json.is_empty());
                let broken = files
                    .chat_template
                    .as_ref()
                    .and_then(|source| chat::check(source, &files.special_tokens).err());
                return Err(unparsed
                    .into_iter()
                    .chain(broken.map(|error| chat_problem(files, error)))
                    .collect());
            }
        });
        let own_end =
            files.special_tokens.get("eos_token").and_then(|token| vocabulary.tokenizer.token_to_id(token));
        let mut end_ids: Vec<_> = files.end_ids.iter().copied().chain(own_end).collect();

        let declared = files.response_template.as_ref().and_then(|json| json.parse().ok());
        let evidence =
            Evidence { vocabulary: &vocabulary, end_ids: &end_ids, flags, declared: declared.as_ref() };
        // An embedding model holds no conversations, whatever template it has inherited.
        let template = files.chat_template.as_ref().filter(|_| model.pooling.is_none());
        let chat = match (template, flags.first_given()) {
            (Some(source), _) => {
                let for_tools = files.tool_template.as_deref();
                Chat::new(source, for_tools, &files.special_tokens, &evidence, model.images.as_ref())
                    .map(Some)
            }
            (None, Some(flag)) => {
                Err(ChatError::Flags(format!("`{flag}` needs a chat template, and the model has none")))
            }
            (None, None) => Ok(None),
        };
        let chat = chat.map_err(|error| vec![chat_problem(files, error)])?;
        end_ids.extend(chat.iter().flat_map(|chat| chat.format(true).end_ids()));
        end_ids.sort_unstable();
        end_ids.dedup();
        let known = vocabulary.tokenizer.get_vocab_size(true);
        if model_vocabulary > 0 && known > model_vocabulary as usize {
            warn!(
                "The tokenizer has {known} tokens and the model {model_vocabulary}: prompts with the others are refused"
            );
        }
        if let Some(id) = end_ids.last().filter(|&&id| model_vocabulary > 0 && id >= model_vocabulary) {
            warn!(
                "The end token {id} is outside the model's {model_vocabulary} tokens, so it will end no answer"
            );
        }
        let sampling_defaults = files.sampling_defaults.clone();
        let reranker = model.pooling.as_ref().filter(|pooling| pooling.reranks);
        let pair_form = reranker.map(|pooling| pair_form(files, pooling, &vocabulary)).transpose()?;
        Ok(Self { vocabulary, chat, pair_form, end_ids, sampling_defaults, checksum: checksum(files) })
    }
}

fn pair_form(
    files: &TextFiles,
    pooling: &Pooling,
    vocabulary: &Arc<Vocabulary>,
) -> Result<PairForm, Vec<Problem>> {
    let source = files.chat_template.as_ref();
    match source.and_then(|source| PairTemplate::new(source, &files.special_tokens, vocabulary)) {
        Some(template) => Ok(PairForm::Templated(template.into())),
        None if !pooling.uses_template => Ok(PairForm::Framed(Frame::of(vocabulary))),
        None => Err(vec![Problem {
            kind: "chat_template".into(),
            subject: "chat_template".into(),
            message:
                "a yes-or-no reranker needs the prompt that it was trained with, and this one has no chat \
                template that writes messages with the roles `query` and `document`"
                    .into(),
            hint: "Write the prompt of its model card as such a template, and give it with `--chat-template`"
                .into(),
        }]),
    }
}

fn checksum(files: &TextFiles) -> u32 {
    let tokenizer = crc32fast::hash(files.tokenizer_json.as_bytes());
    let templates = [&files.chat_template, &files.tool_template, &files.response_template];
    let special_tokens = std::collections::BTreeMap::from_iter(&files.special_tokens);
    crc32fast::hash(json_line(&(tokenizer, templates, special_tokens)).as_bytes())
}

pub fn json_line(value: &impl serde::Serialize) -> String {
    one_json_line(&serde_json::to_string(value).expect("a reply's keys are strings"))
}

/// JSON allows these three characters raw, but Python takes them for line ends.
pub fn one_json_line(line: &str) -> String {
    line.replace('\u{85}', "\\u0085").replace('\u{2028}', "\\u2028").replace('\u{2029}', "\\u2029")
}

fn chat_problem(files: &TextFiles, error: ChatError) -> Problem {
    match error {
        ChatError::Template(cause) => {
            let hint = "Repair it, or give another with `--chat-template`";
            problem(
                "chat_template",
                &files.chat_template_path,
                format!("has a broken chat template: {cause}"),
                hint,
            )
        }
        ChatError::Flags(message) => {
            let hint = "Leave the flag out, or give a template that suits it with `--chat-template`".into();
            Problem { kind: "chat_template".into(), subject: "chat_template".into(), message, hint }
        }
    }
}

fn problem(kind: &str, path: &str, what: String, hint: &str) -> Problem {
    let name = Path::new(path).file_name().unwrap_or_default().display();
    Problem {
        kind: kind.into(),
        subject: name.to_string(),
        message: format!("`{name}` {what}"),
        hint: hint.into(),
    }
}

/// The special tokens, by their spellings.
pub type SpecialIds = HashMap<String, u32>;

pub struct Vocabulary {
    tokenizer: Tokenizer,
    special: HashSet<u32>,
    pub special_ids: SpecialIds,
    special_spellings: Spellings,
    /// The special token that stands for a character that the vocabulary lacks.
    unknown_id: Option<u32>,
    /// What the tokenizer puts in front of every text, such as a start token.
    start_ids: Vec<u32>,
    /// What it puts behind every text.
    closing_ids: Vec<u32>,
    /// The bytes of each token's spelling, which are at least about those of its text.
    lengths: Vec<u16>,
    /// A plain token to decode others after, since some tokenizers strip the first one's space.
    anchor: Vec<u32>,
}

impl Vocabulary {
    fn parse(json: &str) -> tokenizers::Result<Self> {
        let mut tokenizer: Tokenizer = json.parse()?;
        // Settings left over from training would silently cut prompts, or pad them.
        tokenizer.with_truncation(None)?.with_padding(None);
        // The library's cache of words can grow to 80 MB on each thread.
        let mut model = tokenizer.get_model().clone();
        model.resize_cache(0);
        tokenizer.with_model(model);
        let added = tokenizer.get_added_tokens_decoder();
        let special = added.iter().filter(|(_, token)| token.special);
        let special_spellings =
            Spellings::new(special.clone().map(|(&id, token)| (id, token.content.as_str())));
        let special_ids = special.clone().map(|(&id, token)| (token.content.clone(), id)).collect();
        let special: HashSet<_> = special.map(|(&id, _)| id).collect();
        let unassigned = tokenizer.encode_fast("\u{10fffd}", false).unwrap_or_default();
        let unknown_id = unassigned.get_ids().iter().copied().find(|id| special.contains(id));
        let sample = tokenizer.encode("a", true)?;
        let starts = sample.get_special_tokens_mask().iter().take_while(|&&added| added == 1).count();
        let (start_ids, rest) = sample.get_ids().split_at(starts);
        let (start_ids, anchor) = (start_ids.to_vec(), rest.iter().copied().take(1).collect());
        let closers =
            sample.get_special_tokens_mask()[starts..].iter().rev().take_while(|&&added| added == 1);
        let closing_ids = rest[rest.len() - closers.count()..].to_vec();
        let mut lengths = Vec::new();
        for (spelling, id) in tokenizer.get_vocab(true).into_iter().filter(|&(_, id)| id < MAX_IDS) {
            lengths.resize(lengths.len().max(id as usize + 1), 0);
            lengths[id as usize] = spelling.len().try_into().unwrap_or(u16::MAX);
        }
        Ok(Self {
            tokenizer,
            special,
            special_ids,
            special_spellings,
            unknown_id,
            start_ids,
            closing_ids,
            lengths,
            anchor,
        })
    }

    /// For a short text. With `add_special`, adds the start token unless the text begins with it already.
    pub fn encode(&self, text: &str, add_special: bool) -> Result<Vec<u32>, String> {
        let tokens = self.encode_with_offsets(text)?;
        let tokens = if add_special { self.with_special_tokens(tokens) } else { tokens };
        Ok(tokens.into_iter().map(|(id, _)| id).collect())
    }

    /// The text's own tokens, with the bytes that each stands for. A long text must come in [`windows`].
    pub fn encode_with_offsets(&self, text: &str) -> Result<Vec<PlacedId>, String> {
        let encoding = self.tokenizer.encode(text, false).map_err(|error| error.to_string())?;
        let places = encoding.get_offsets().iter().map(|&(start, stop)| start..stop);
        Ok(encoding.get_ids().iter().copied().zip(places).collect())
    }

    /// Adds what the tokenizer puts around every text, but no second start token.
    pub fn with_special_tokens(&self, mut tokens: Vec<PlacedId>) -> Vec<PlacedId> {
        let placeless = |&id: &u32| (id, 0..0);
        if !tokens.iter().map(|(id, _)| id).take(self.start_ids.len()).eq(&self.start_ids) {
            tokens.splice(..0, self.start_ids.iter().map(placeless));
        }
        tokens.extend(self.closing_ids.iter().map(placeless));
        tokens
    }

    /// What the tokenizer puts in front of every text, and what it puts behind.
    pub fn frame(&self) -> (&[u32], &[u32]) {
        (&self.start_ids, &self.closing_ids)
    }

    /// About the bytes of the token's text. It is 0 for an id that the tokenizer lacks.
    pub fn token_length(&self, id: u32) -> usize {
        self.lengths.get(id as usize).map_or(0, |&length| length.into())
    }

    /// The special token that is spelled so, if there is one.
    pub fn special_id(&self, spelling: &str) -> Option<u32> {
        self.special_ids.get(spelling).copied()
    }

    /// Whether the tokenizer has an added token, special or not, that is spelled so.
    fn is_added(&self, spelling: &str) -> bool {
        self.tokenizer.get_added_vocabulary().get_vocab().contains_key(spelling)
    }

    /// Whether this token of the text stands for characters that the vocabulary lacks.
    fn is_unknown(&self, (id, span): &PlacedId, text: &str) -> bool {
        self.unknown_id == Some(*id) && !text[span.clone()].contains(&self.decode(&[*id]))
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.special.contains(&id)
    }

    /// Special tokens are spelled out. An id that the tokenizer lacks has no text.
    pub fn decode(&self, ids: &[u32]) -> String {
        self.tokenizer.decode(ids, false).unwrap_or_default()
    }

    /// One token as it reads in the middle of a text.
    pub fn token_text(&self, id: u32) -> String {
        let after_anchor = self.decode(&[&self.anchor[..], &[id]].concat());
        after_anchor.strip_prefix(&self.decode(&self.anchor)).map_or_else(|| self.decode(&[id]), String::from)
    }

    /// Like [`Self::token_text`], but exact for a token that holds part of a character.
    pub fn token_bytes(&self, id: u32) -> Vec<u8> {
        let text = self.token_text(id);
        let Some(piece) =
            self.tokenizer.id_to_token(id).filter(|_| text.contains(char::REPLACEMENT_CHARACTER))
        else {
            return text.into_bytes();
        };
        let fallback =
            piece.strip_prefix("<0x").and_then(|hex| u8::from_str_radix(hex.strip_suffix('>')?, 16).ok());
        fallback
            .map(|byte| vec![byte])
            .or_else(|| piece.chars().map(byte_of_letter).collect())
            .unwrap_or(text.into_bytes())
    }
}

/// Byte-level vocabularies write a printable byte as itself, and number the others from U+0100.
fn byte_of_letter(letter: char) -> Option<u8> {
    let mut unprintable = (0..=u8::MAX).filter(|byte| !matches!(byte, 33..=126 | 161..=172 | 174..=255));
    u8::try_from(letter).ok().or_else(|| unprintable.nth(letter as usize - 0x100))
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use serde_json::json;

    /// Like Llama 2's: a start token, `▁` for a space, the first space stripped, and bytes as a fallback.
    pub fn sentencepiece() -> Arc<Vocabulary> {
        let pieces = ["<s>", "▁", "a", "b", "▁a"].map(String::from).into_iter();
        let pieces = pieces.chain((0..=255).map(|byte| format!("<0x{byte:02X}>")));
        let start = json!({"SpecialToken": {"id": "<s>", "type_id": 0}});
        build(json!({
            "added_tokens": [{"id": 0, "content": "<s>", "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false}],
            "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
            "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
            "post_processor": {
                "type": "TemplateProcessing", "single": [start, {"Sequence": {"id": "A", "type_id": 0}}], "pair": [],
                "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
            },
            "decoder": {"type": "Sequence", "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"},
                {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ]},
            "model": {"type": "BPE", "byte_fallback": true, "vocab": numbered(pieces), "merges": ["▁ a"]},
        }))
    }

    /// Like GPT-2's, with a token that joins a space to the first byte of `é`.
    pub fn byte_level() -> Arc<Vocabulary> {
        let mut letters: Vec<_> =
            tokenizers::pre_tokenizers::byte_level::ByteLevel::alphabet().into_iter().collect();
        letters.sort_unstable();
        let level =
            json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false});
        let vocab = numbered(letters.into_iter().map(String::from).chain(["ĠÃ".into()]));
        build(
            json!({"pre_tokenizer": level, "decoder": level, "model": {"type": "BPE", "vocab": vocab, "merges": ["Ġ Ã"]}}),
        )
    }

    /// Like [`byte_level`], with an end token `</s>` and these special tokens.
    pub fn with_special(markers: &[&str]) -> Arc<Vocabulary> {
        with_added(markers, &[])
    }

    /// Like [`with_special`], with further added tokens that are not special.
    pub fn with_added(special: &[&str], plain: &[&str]) -> Arc<Vocabulary> {
        let mut description = serde_json::to_value(&byte_level().tokenizer).unwrap();
        let token = |(content, id): (&&str, u32)| {
            json!({"id": id, "content": content, "special": !plain.contains(content), "single_word": false, "lstrip": false,
                "rstrip": false, "normalized": false})
        };
        description["added_tokens"] =
            ["</s>"].iter().chain(special).chain(plain).zip(257..).map(token).collect();
        build(description)
    }

    fn numbered(pieces: impl Iterator<Item = String>) -> serde_json::Value {
        pieces.zip(0..).collect::<Vec<(String, u32)>>().into_iter().collect()
    }

    pub fn build(description: serde_json::Value) -> Arc<Vocabulary> {
        Arc::new(Vocabulary::parse(&description.to_string()).unwrap())
    }

    #[test]
    fn the_start_token_is_added_once_and_nothing_is_truncated() {
        let vocabulary = sentencepiece();
        assert_eq!(vocabulary.encode("a ab", true).unwrap(), [0, 4, 4, 3]);
        assert_eq!(vocabulary.encode("<s>b", true).unwrap(), [0, 3]);
        assert_eq!(vocabulary.encode("a", false).unwrap(), [4]);
    }

    #[test]
    fn the_bytes_of_a_texts_tokens_spell_it() {
        for (vocabulary, expected) in [(sentencepiece(), " a é\u{ad}日🙂"), (byte_level(), "a é\u{ad}日🙂")]
        {
            let ids = vocabulary.encode("a é\u{ad}日🙂", false).unwrap();
            let bytes: Vec<_> = ids.iter().flat_map(|&id| vocabulary.token_bytes(id)).collect();
            assert_eq!(bytes, expected.as_bytes());
        }
    }
}
