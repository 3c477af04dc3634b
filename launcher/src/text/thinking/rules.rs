//! Lets a model think freely, and holds it to a grammar from where the thinking ends.

use super::{Phase, Style, Thinking, harmony::*};
use crate::text::{
    Grammar, Vocabulary,
    lark::{Lark, TEXT},
    schema::Notation,
};

const LINE_ENDS: &str = r"/\n{1,2}/?";

impl Thinking {
    /// Thinking, then an answer in this format or in any.
    pub fn before(self, format: Option<Grammar>, vocabulary: &Vocabulary) -> Grammar {
        let mut lark = Lark::new(vocabulary);
        let answer = match format {
            Some(format) if self.phase == Phase::Answering => return format,
            None => TEXT.into(),
            Some(Grammar::Json(schema)) => {
                schema.rule(&mut lark, &Notation::Json).expect("any schema has a rule")
            }
            Some(Grammar::Lark(rules)) => lark.rule(format!("%lark {{\n{rules}\n}}")),
            Some(Grammar::Regex(pattern)) => {
                // The reader would take a line end in front for the closer's.
                let but = if self.style == Style::Harmony { "" } else { r" & ~/\n(.|\n)*/" };
                lark.terminal(format!("/{}/{but}", llguidance::regex_to_lark(&pattern, "")))
            }
        };
        let start = self.then_answer(&mut lark, &answer);
        lark.finish(&start)
    }

    pub(in crate::text) fn then_answer(self, lark: &mut Lark, answer: &str) -> String {
        if self.style == Style::Harmony {
            return self.then_messages(lark, Some(answer), None);
        }
        let rest = format!("{} {LINE_ENDS}", lark.until(TEXT, self.style.closer()));
        match self.phase {
            Phase::Undecided => {
                let blank = lark.terminal(r"/[ \n]{0,2}/".into());
                format!("({} {rest})? ({answer})", lark.until(&blank, self.style.opener()))
            }
            Phase::Labelling | Phase::Thinking => format!("{rest} ({answer})"),
            Phase::Closed => format!("{LINE_ENDS} ({answer})"),
            Phase::Answering => answer.into(),
        }
    }

    /// Harmony's analysis, then either a final message with the `answer` or a message that is a `call`.
    pub(in crate::text) fn then_messages(
        self,
        lark: &mut Lark,
        answer: Option<&str>,
        call: Option<&str>,
    ) -> String {
        let [start, channel, constrain, message] =
            [START, CHANNEL, CONSTRAIN, MESSAGE].map(|m| lark.marker(m));
        let rest = format!(r#"{} {start} "assistant""#, lark.until(TEXT, END));
        let mut endings = Vec::new();
        if self.phase == Phase::Answering {
            endings.extend(answer.map(String::from));
            let closed = format!(r#"{} {start} "assistant""#, lark.marker(END));
            let lead = if answer == Some(TEXT) { &rest } else { &closed };
            endings.extend(call.map(|call| format!("{lead} {call}")));
            return endings.join(" | ");
        }
        let last = format!(r#"{channel} "final" (" " {constrain} "json")? {message}"#);
        endings.extend(answer.map(|answer| format!("{last} ({answer})")));
        // Only where any text would do may the model say what it is about to call.
        let preamble = if answer == Some(TEXT) {
            format!(r#"({channel} "commentary" {message} {rest})?"#)
        } else {
            String::new()
        };
        endings.extend(call.map(|call| format!("{preamble} {call}")));
        match self.phase {
            Phase::Undecided => {
                format!(r#"({channel} "analysis" {message} {rest})? ({})"#, endings.join(" | "))
            }
            _ => format!("{rest} ({})", endings.join(" | ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::{grammar::tests::admits_in, tests::with_special};
    use serde_json::json;

    #[test]
    fn a_format_holds_from_where_the_thinking_ends() {
        let analysis = "<|channel|>analysis<|message|>{ Hm<|end|><|start|>assistant";
        let cases = [
            (Style::Think, "", "\n<think>\n{ Hm\n</think>\n\n", true),
            (Style::Think, "", "", true),
            (Style::Think, "", "Hm</think>", false),
            (Style::Think, "<think>\n", "{ Hm</think>", true),
            (Style::Think, "<think>\n", "", false),
            (Style::Think, "<think></think>", "\n", true),
            (Style::Think, "</think>\n\n", "<think>Hm</think>", false),
            (Style::Gemma4, "", "<|channel>thought\n{ Hm<channel|>", true),
            (Style::Harmony, "", &format!("{analysis}<|channel|>final<|message|>"), true),
            (Style::Harmony, "", "<|channel|>final <|constrain|>json<|message|>", true),
            (Style::Harmony, "", "", false),
        ];
        for (style, prompt, thinking, expected) in cases {
            for vocabulary in [with_special(&[]), with_special(&style.markers())] {
                let admits = |format, answer| {
                    let grammar = Thinking::after(style, prompt, None).before(Some(format), &vocabulary);
                    admits_in(&vocabulary, grammar, &format!("{thinking}{answer}"))
                };
                let (json, regex) = (
                    || {
                        Grammar::Json(
                            crate::text::Schema::new(&json!({"type": "array"}), true).unwrap().into(),
                        )
                    },
                    || Grammar::Regex(r"^a/\d$".into()),
                );
                assert_eq!([admits(json(), "[1]"), admits(regex(), "a/1")], [expected; 2], "{thinking}");
                assert!(!admits(json(), "a/1") && !admits(regex(), "[1]"), "{thinking}");
            }
        }
    }
}
