//! The flags that `shardline generate` has besides those of `serve`.

use serde_json::{Map, Value};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct BatchFiles {
    /// JSON Lines with a request on each line, OpenAI's batch file, a JSON array, or a text file with a prompt on each line
    #[arg(long, value_name = "FILE")]
    pub input: PathBuf,
    /// Gets one record for each request; a run that was interrupted goes on where this file ends
    #[arg(long, value_name = "FILE")]
    pub output: PathBuf,
    /// Answer each plain prompt as a user's message, in place of continuing it
    #[arg(long)]
    pub chat: bool,
    /// The fields that each plain prompt's request gets, such as {"max_tokens": 100, "temperature": 0}
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    pub fields: Option<Map<String, Value>>,
}
