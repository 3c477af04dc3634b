//! The flags that overrule the format that is learnt from a model's files. The aliases are vLLM's names.

#[derive(Clone, Default, clap::Args)]
pub struct FormatFlags {
    /// How the model marks its thinking; `none` leaves it in the answer [default: as the chat template shows]
    #[arg(long, env = "SHARDLINE_REASONING_PARSER")]
    pub reasoning_parser: Option<ThinkingStyle>,
    /// How the model writes tool calls [default: as the chat template shows]
    #[arg(long, env = "SHARDLINE_TOOL_CALL_PARSER")]
    pub tool_call_parser: Option<CallStyle>,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum ThinkingStyle {
    None,
    #[value(aliases = ["qwen3", "deepseek_r1", "glm45"])]
    Think,
    Gemma4,
    #[value(alias = "openai_gptoss")]
    Harmony,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum CallStyle {
    Hermes,
    #[value(alias = "llama3_json")]
    Llama3,
    Mistral,
    MistralArgs,
    #[value(aliases = ["qwen3_coder", "qwen3_xml"])]
    QwenXml,
    #[value(aliases = ["glm45", "glm47"])]
    Glm,
    Gemma4,
    #[value(alias = "openai")]
    Harmony,
    #[value(alias = "llama4_pythonic")]
    Pythonic,
    Lfm2,
    Granite,
    #[value(alias = "phi4_mini_json")]
    Phi4Mini,
}

impl FormatFlags {
    /// The first flag that needs a chat template.
    pub fn first_given(&self) -> Option<&'static str> {
        let reasoning = self.reasoning_parser.filter(|&style| style != ThinkingStyle::None);
        reasoning.map(|_| "--reasoning-parser").or(self.tool_call_parser.map(|_| "--tool-call-parser"))
    }
}
