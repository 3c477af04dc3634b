//! Settles on a model's format. For thinking and for calls alike, a flag comes first, then the tokenizer's
//! config, then what the template writes, and last the markers that the template or the tokenizer has.

use super::{
    CallEvent, CallFormat, Callable, ExpectedReply, FormatFlags, Function, Origin, ReplyFormat, Span, Symbol,
    Syntax, declared,
    flags::{CallStyle, ThinkingStyle},
    learn::{self, Learnt, Sampler},
    pattern::Pattern,
    presets,
    units::{self, marks},
};
use crate::text::{Vocabulary, conversation::Call, schema::Source};
use serde_json::Value;
use std::sync::Arc;
use tracing::warn;

/// All that can tell how a model writes.
pub struct Evidence<'a> {
    pub vocabulary: &'a Arc<Vocabulary>,
    pub end_ids: &'a [u32],
    pub flags: &'a FormatFlags,
    /// `response_template` from the tokenizer's config.
    pub declared: Option<&'a Value>,
}

impl ReplyFormat {
    /// `source` is the template's, and `sampler` renders it.
    pub fn choose(evidence: &Evidence, source: &str, sampler: &dyn Sampler) -> Result<Self, String> {
        let Evidence { vocabulary, flags, .. } = *evidence;
        let mut known = learn::learn(evidence, source, sampler);
        let (mut thinking_origin, mut calls_origin) = (Origin::ChatTemplate, Origin::ChatTemplate);
        if !known.shows_thinking {
            thinking_origin = Origin::Markers;
        }
        let wants_harmony = flags.reasoning_parser == Some(ThinkingStyle::Harmony)
            || flags.tool_call_parser == Some(CallStyle::Harmony);
        if wants_harmony && flags.reasoning_parser.is_some_and(|style| style != ThinkingStyle::Harmony) {
            return Err("`--tool-call-parser harmony` needs `--reasoning-parser harmony`".into());
        }
        if wants_harmony || known.content.open.written().contains("<|channel|>final") {
            known = presets::harmony(vocabulary);
            (thinking_origin, calls_origin) = (Origin::Markers, Origin::Markers);
        } else if let Some(declared) = evidence.declared {
            let declared = declared::read(vocabulary, declared);
            if declared.thinking.is_some() {
                (known.thinking, thinking_origin) = (declared.thinking, Origin::TokenizerConfig);
            }
            if known.content.open.is_blank() && !declared.content.open.is_blank() {
                known.content = declared.content;
            }
            // Where the two agree the template is kept, since only it shows the white space around a value.
            if let Some(calls) = declared.calls.filter(|calls| !reads_alike(vocabulary, calls, &known)) {
                (known.calls, calls_origin) = (Some(calls), Origin::TokenizerConfig);
            }
        }

        if let Some(style) = flags.reasoning_parser {
            (known.thinking, thinking_origin) = (presets::thinking(vocabulary, style), Origin::Flag);
        }
        let has = |marker: &str| source.contains(marker) || vocabulary.is_added(marker);
        // Many models have the tokens of calls and were never taught them. Those list no tools.
        let signs = presets::CALL_SIGNS.iter().filter(|_| sampler.lists_tools());
        let sign = signs
            .clone()
            .find(|(sign, _)| source.contains(sign))
            .or(signs.clone().find(|(sign, _)| has(sign)));
        let (calls, calls_origin) = match (flags.tool_call_parser, known.calls.take(), sign) {
            (Some(style), ..) => (presets::calls(vocabulary, style), Origin::Flag),
            (None, Some(calls), _) => (calls, calls_origin),
            (None, None, Some(&(_, style))) => (presets::calls(vocabulary, style), Origin::Markers),
            (None, None, None) => (presets::default_calls(vocabulary), Origin::Default),
        };
        if calls_origin == Origin::Default && sampler.lists_tools() {
            warn!(
                "The chat template lists tools, but nothing shows how the model calls them. Calls in JSON are \
                 read; for another format, give `--tool-call-parser`"
            );
        }
        let openers =
            presets::UNWRITTEN_OPENERS.iter().filter(|opener| has(opener) || calls_origin == Origin::Flag);
        let openers: Vec<_> = openers.map(|opener| units::parse(vocabulary, opener)).collect();
        Ok(Self { thinking_origin, calls_origin, ..Self::assemble(vocabulary, known, calls, &openers) })
    }

    pub(super) fn assemble(
        vocabulary: &Arc<Vocabulary>,
        known: Learnt,
        calls: CallFormat,
        openers: &[Pattern],
    ) -> Self {
        let Learnt { thinking, content, header, closer_ends_any_message, .. } = known;
        let trimmed = |span: Span| Span { open: span.open.trim_start(), close: span.close.trim_start() };
        let calls = calls.with_slips(thinking.as_ref(), openers);
        Self {
            vocabulary: vocabulary.clone(),
            syntax: Syntax {
                thinking: thinking.map(trimmed),
                content: trimmed(content),
                header: header.trim_start(),
                openings: calls.openings(),
                calls,
            },
            closer_ends_any_message,
            thinking_origin: Origin::Default,
            calls_origin: Origin::Default,
        }
    }

    /// A format of nothing but these calls.
    pub(super) fn of_calls(vocabulary: &Arc<Vocabulary>, calls: &CallFormat) -> Arc<Self> {
        Arc::new(Self::assemble(vocabulary, Learnt::default(), calls.clone(), &[]))
    }

    /// Whether the parser finds just these sample calls in the text.
    pub(super) fn reads_back(self: Arc<Self>, text: &str, calls: &[Call]) -> bool {
        let function = |name: &str| Function { name: name.into(), schema: Source::any_arguments() };
        let callable = Callable::new([marks::NAME, marks::SECOND_NAME].map(function).into(), false, true);
        let symbols = Symbol::of_text(&self.vocabulary, text);
        let reading = ExpectedReply::new(self, Some(callable)).reader().push(symbols, true);
        let read = reading.calls.into_iter().filter_map(|event| match event {
            CallEvent::Ended { name, arguments } => Some((name, serde_json::from_str(&arguments).ok()?)),
            _ => None,
        });
        read.eq(calls.iter().map(|call| (call.name.clone(), Value::Object(call.arguments.clone()))))
    }

    /// Special tokens that end a reply in this format, whatever the checkpoint declares.
    pub fn end_ids(&self) -> Vec<u32> {
        let ends = presets::HARMONY_END_TOKENS.iter().filter(|_| self.is_harmony());
        ends.filter_map(|end| self.vocabulary.special_id(end)).collect()
    }

    pub fn is_harmony(&self) -> bool {
        self.content.open.written().contains("<|channel|>final")
    }
}

/// Whether a call in the template's format is one in the declared format too.
fn reads_alike(vocabulary: &Arc<Vocabulary>, declared: &CallFormat, known: &Learnt) -> bool {
    let Some(shown) = &known.calls else { return false };
    let call = learn::sample_call(0, learn::one_string());
    let written = ReplyFormat::of_calls(vocabulary, shown).write_calls([&call]);
    ReplyFormat::of_calls(vocabulary, declared).reads_back(&written, &[call])
}
