//! A model's thinking: how it is marked, how it is told from the answer, and how a grammar waits for its end.

mod budget;
pub mod harmony;
mod reader;
mod rules;

pub use budget::Budget;
pub use reader::{Reader, Split};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Style {
    /// `<think>...</think>` before the answer, as Qwen, GLM and DeepSeek write it.
    Think,
    /// `<|channel>thought ...<channel|>`.
    Gemma4,
    /// gpt-oss's messages, each with a header that names its channel. `analysis` holds the thinking.
    Harmony,
}

/// Follows Gemma's opener.
const LABEL: &str = "thought";

impl Style {
    pub fn of_template(source: &str) -> Option<Self> {
        let styles = [Self::Harmony, Self::Gemma4, Self::Think];
        let is_closed = |style: Self| style == Self::Think && source.contains(style.closer());
        styles.into_iter().find(|&style| source.contains(style.opener()) || is_closed(style))
    }

    fn opener(self) -> &'static str {
        match self {
            Self::Think => "<think>",
            Self::Gemma4 => "<|channel>",
            Self::Harmony => harmony::CHANNEL,
        }
    }

    fn closer(self) -> &'static str {
        match self {
            Self::Think => "</think>",
            Self::Gemma4 => "<channel|>",
            Self::Harmony => harmony::END,
        }
    }

    /// All that a tokenizer may have special tokens for.
    pub fn markers(self) -> Vec<&'static str> {
        match self {
            Self::Harmony => harmony::MARKERS.into(),
            _ => vec![self.opener(), self.closer()],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    /// What comes next says whether the model thinks.
    Undecided,
    /// Just after Gemma's opener.
    Labelling,
    Thinking,
    /// Just after the closer, where line ends belong to neither side.
    Closed,
    Answering,
}

/// Where one answer stands when it begins.
#[derive(Clone, Copy, Debug)]
pub struct Thinking {
    pub style: Style,
    phase: Phase,
    /// The most tokens that the thinking may take. Only a grammar's guide enforces it.
    pub budget: Option<usize>,
}

impl Thinking {
    /// A template may open the thinking itself, or close it. `continued` is the message that the answer
    /// goes on from. Tags anywhere else in the prompt are somebody's text.
    pub fn after(style: Style, prompt: &str, continued: Option<&str>) -> Self {
        let (opener, closer) = (style.opener(), style.closer());
        let ending = prompt.trim_end();
        let ending = ending.strip_suffix(LABEL).filter(|_| style == Style::Gemma4).unwrap_or(ending);
        let phase = match continued.map(str::trim).filter(|begun| !begun.is_empty()) {
            _ if style == Style::Harmony => harmony::phase_after(prompt),
            _ if prompt.ends_with(closer) => Phase::Closed,
            Some(begun) if begun.starts_with(opener) && !begun.contains(closer) => Phase::Thinking,
            Some(_) => Phase::Answering,
            None if ending.ends_with(opener) => Phase::Thinking,
            None if ending.ends_with(closer) => Phase::Answering,
            None => Phase::Undecided,
        };
        Self { style, phase, budget: None }
    }

    pub fn may_think(self) -> bool {
        !matches!(self.phase, Phase::Closed | Phase::Answering)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_end_of_a_prompt_says_where_the_answer_begins() {
        let cases = [
            (Style::Think, "user: what is <think>?\nassistant:", None, Phase::Undecided),
            (Style::Think, "assistant\n<think>\n", None, Phase::Thinking),
            (Style::Think, "assistant\n<think>\n\n</think>\n\n", None, Phase::Answering),
            (Style::Think, "assistant\n<think></think>", None, Phase::Closed),
            (Style::Think, "assistant\n<think>Well", Some("<think>Well"), Phase::Thinking),
            (Style::Think, "assistant\nWrite <think>", Some("Write <think>"), Phase::Answering),
            (Style::Gemma4, "<|channel>thought\n", None, Phase::Thinking),
            (Style::Gemma4, "<|channel>thought\n<channel|>", None, Phase::Closed),
            (Style::Harmony, "<|start|>user<|message|>Hi<|end|><|start|>assistant", None, Phase::Undecided),
            (Style::Harmony, "<|start|>assistant<|channel|>final<|message|>So", Some("So"), Phase::Answering),
            (Style::Harmony, "<|start|>assistant<|channel|>analysis<|message|>", None, Phase::Thinking),
        ];
        for (style, prompt, continued, expected) in cases {
            assert_eq!(Thinking::after(style, prompt, continued).phase, expected, "{prompt}");
        }
    }
}
