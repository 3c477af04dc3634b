//! The flags that overrule how a model's answers are read.

use super::{thinking, tools};
use clap::{ValueEnum, builder::PossibleValue};

#[derive(Clone, Default, clap::Args)]
pub struct StyleFlags {
    /// How the model marks its thinking; `none` leaves it in the answer [default: as the chat template shows]
    #[arg(long, env = "SHARDLINE_REASONING_PARSER")]
    pub reasoning_parser: Option<ReasoningParser>,
    /// How the model writes tool calls [default: as the chat template shows]
    #[arg(long, env = "SHARDLINE_TOOL_CALL_PARSER")]
    pub tool_call_parser: Option<tools::Style>,
}

#[derive(Clone, Copy)]
pub struct ReasoningParser(pub Option<thinking::Style>);

// The aliases are vLLM's names.
impl ValueEnum for ReasoningParser {
    fn value_variants<'a>() -> &'a [Self] {
        use thinking::Style::*;
        &[Self(None), Self(Some(Think)), Self(Some(Gemma4)), Self(Some(Harmony))]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(match self.0 {
            None => PossibleValue::new("none"),
            Some(thinking::Style::Think) => {
                PossibleValue::new("think").aliases(["qwen3", "deepseek_r1", "glm45"])
            }
            Some(thinking::Style::Gemma4) => PossibleValue::new("gemma4"),
            Some(thinking::Style::Harmony) => PossibleValue::new("harmony").alias("openai_gptoss"),
        })
    }
}

impl ValueEnum for tools::Style {
    fn value_variants<'a>() -> &'a [Self] {
        use tools::Style::*;
        &[Hermes, Llama3, Mistral, MistralArgs, QwenXml, Glm, Gemma4, Harmony]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(match self {
            Self::Hermes => PossibleValue::new("hermes"),
            Self::Llama3 => PossibleValue::new("llama3").alias("llama3_json"),
            Self::Mistral => PossibleValue::new("mistral"),
            Self::MistralArgs => PossibleValue::new("mistral-args"),
            Self::QwenXml => PossibleValue::new("qwen-xml").aliases(["qwen3_coder", "qwen3_xml"]),
            Self::Glm => PossibleValue::new("glm").aliases(["glm45", "glm47"]),
            Self::Gemma4 => PossibleValue::new("gemma4"),
            Self::Harmony => PossibleValue::new("harmony").alias("openai"),
        })
    }
}

impl StyleFlags {
    /// The style of thinking, given the one that the template shows.
    pub fn thinking(&self, shown: Option<thinking::Style>) -> Result<Option<thinking::Style>, String> {
        let harmony = Some(thinking::Style::Harmony);
        match (self.reasoning_parser, self.tool_call_parser) {
            (Some(ReasoningParser(style)), Some(tools::Style::Harmony)) if style != harmony => {
                Err("`--tool-call-parser harmony` needs `--reasoning-parser harmony`".into())
            }
            (Some(ReasoningParser(style)), _) => Ok(style),
            (None, Some(tools::Style::Harmony)) => Ok(harmony),
            (None, _) => Ok(shown),
        }
    }

    pub fn first_given(&self) -> Option<&'static str> {
        let reasoning = self.reasoning_parser.and_then(|parser| parser.0).map(|_| "--reasoning-parser");
        reasoning.or(self.tool_call_parser.map(|_| "--tool-call-parser"))
    }
}
